//! Tideload's own settings, which no placeholder may read.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const PREFIXES: [&str; 2] = ["TIDELOAD_", "OTEL_"];
const MAX_SECRET_BYTES: u64 = 1 << 20;

static OWN: OnceLock<(Vec<PathBuf>, Option<String>)> = OnceLock::new();

/// Names this process's own files and folders, and its token.
pub fn protect(paths: impl IntoIterator<Item = PathBuf>, token: Option<String>) {
    OWN.get_or_init(|| (paths.into_iter().collect(), token));
}

pub fn is_setting(variable: &str) -> bool {
    PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
}

/// A file's text without its last line break.
pub fn read_secret(path: &Path) -> io::Result<String> {
    let (paths, token) = OWN.get().cloned().unwrap_or_default();
    let (path, own) = (path.canonicalize()?, || {
        io::Error::other("it holds Tideload's own settings, which a job may not read")
    });
    // The first has every process's environment and flags.
    if [PathBuf::from("/proc")]
        .into_iter()
        .chain(paths)
        .filter_map(|own| own.canonicalize().ok())
        .any(|own| path.starts_with(own))
    {
        return Err(own());
    }
    if !path.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_SECRET_BYTES) {
        return Err(io::Error::other("it is not a file of at most 1 MiB"));
    }
    let mut text = String::new();
    std::fs::File::open(path)?.read_to_string(&mut text)?;
    let sets = |line: &str| line.contains('=') && is_setting(line.trim_start().trim_start_matches("export "));
    if text.lines().any(sets) || token.as_deref() == Some(text.trim()) {
        return Err(own());
    }
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}
