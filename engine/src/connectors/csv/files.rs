//! The files that a pattern matches, and whether they hold still.

use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Error, Result};

/// Reading these as text would give nonsense, or worse, something plausible.
const OTHER_FORMATS: [&str; 17] = [
    "json", "jsonl", "ndjson", "parquet", "xlsx", "xlsm", "xls", "ods", "xml", "avro", "orc", "gz", "zst",
    "bz2", "xz", "zip", "pdf",
];

#[derive(Clone, Debug)]
pub struct Found {
    pub path: PathBuf,
    /// The path within the connection's folder.
    pub name: String,
    pub size: u64,
    modified: Option<SystemTime>,
}

impl Found {
    fn at(path: PathBuf, folder: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let name = path.strip_prefix(folder).unwrap_or(&path).display().to_string();
        Some(Self { path, name, size: metadata.len(), modified: metadata.modified().ok() })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        match Self::at(self.path.clone(), Path::new("")) {
            Some(now) if (now.size, now.modified) == (self.size, self.modified) => Ok(()),
            _ => Err(Error::unavailable(format!("{} changed while it was being read", self.name))
                .help("write files under another name, and rename them when they are complete")),
        }
    }
}

/// The matching files, by name. A name that exists is taken as it is, even with `[` in it.
pub fn find(folder: &Path, pattern: &str) -> Result<Vec<Found>> {
    if !Path::new(pattern).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(Error::definition(format!("{pattern:?} leads outside the connection's folder")));
    }
    let mut files = Vec::from_iter(Found::at(folder.join(pattern), folder));
    if files.is_empty() {
        let escaped = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let paths = glob::glob_with(&escaped.to_string_lossy(), options).map_err(|error| {
            Error::definition(format!("{pattern:?} is not a valid pattern: {}", error.msg))
        })?;
        for path in paths {
            files.extend(Found::at(path.map_err(|error| Error::definition(error.to_string()))?, folder));
        }
    }
    files.retain(|file| !Path::new(&file.name).components().any(|part| part.as_os_str() == "_tideload"));
    if files.is_empty() {
        return Err(Error::definition(format!("no file matches {}", folder.join(pattern).display())));
    }
    for file in &files {
        let extension = file.path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if OTHER_FORMATS.contains(&extension.as_str()) {
            return Err(Error::definition(format!("{}: .{extension} files cannot be read", file.name))
                .help("save it as CSV"));
        }
    }
    Ok(files)
}
