//! The files that a pattern matches, and whether they hold still.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};
use tideload_common::definition::Format;
use xxhash_rust::xxh3::Xxh3;

use super::lease::is_being_written;
use crate::connectors::bucket::Bucket;
use crate::connectors::shelf::Shelf;
use crate::error::{Error, Result};
use crate::large_rows::LargeRows;

/// Reading these as text would give nonsense, or worse, something plausible.
const OTHER_FORMATS: [&str; 11] =
    ["ods", "xlsb", "xml", "avro", "orc", "bz2", "xz", "zip", "pdf", "tar", "tgz"];
/// What programs call a file until it is complete.
const DRAFTS: [&str; 5] = ["part", "partial", "filepart", "tmp", "crdownload"];

#[derive(Clone, Debug)]
pub struct Found {
    path: PathBuf,
    /// The path within the connection's folder.
    pub name: String,
    pub size: u64,
    modified: Option<SystemTime>,
    /// As in `Stamp`.
    changed: i64,
    pub format: Format,
    /// What is read in its place.
    copy: Option<Arc<TempPath>>,
    /// Its bucket, and once it has been fetched, where it is here.
    remote: Option<(Bucket, Arc<OnceLock<TempPath>>)>,
    /// Those of the attempt that reads it.
    pub large_rows: Arc<LargeRows>,
}

/// What tells one content of a file from another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    size: u64,
    /// In nanoseconds since 1970.
    modified: u64,
    /// When the file system last noted a change, which a program cannot set back.
    changed: i64,
    pub hash: String,
    /// It has at most one line.
    pub is_short: bool,
}

impl Stamp {
    /// A file keeps its content and its time when it is renamed.
    pub fn identity(&self) -> (u64, String) {
        (self.modified, self.hash.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl Found {
    fn at(path: PathBuf, folder: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let name = path.strip_prefix(folder).unwrap_or(&path).display().to_string();
        Some(Self {
            path,
            name,
            size: metadata.len(),
            modified: metadata.modified().ok(),
            changed: metadata.ctime().wrapping_mul(1_000_000_000).wrapping_add(metadata.ctime_nsec()),
            format: Format::Csv,
            copy: None,
            remote: None,
            large_rows: Arc::default(),
        })
    }

    /// A file of our own, which goes when it is no longer needed.
    pub fn temporary(file: NamedTempFile, name: &str, format: Format) -> Result<Self> {
        let found = Self::at(file.path().to_owned(), Path::new(""))
            .ok_or_else(|| Error::unavailable("a temporary file has gone"))?;
        Ok(Self { name: name.to_owned(), format, ..found }.with_copy(file))
    }

    pub fn with_copy(self, copy: NamedTempFile) -> Self {
        Self { copy: Some(Arc::new(copy.into_temp_path())), ..self }
    }

    pub fn unreadable(&self, error: impl std::fmt::Display) -> Error {
        self.check_unchanged()
            .err()
            .unwrap_or_else(|| Error::definition(format!("cannot read {}: {error}", self.name)))
    }

    fn file(&self) -> Result<File> {
        let fetched = self.remote.as_ref().and_then(|(_, fetched)| fetched.get());
        File::open(self.copy.as_deref().or(fetched).map_or(&*self.path, |copy| copy))
            .map_err(|error| self.unreadable(error))
    }

    fn fetch(&self) -> Result<()> {
        let Some((bucket, fetched)) = self.remote.as_ref().filter(|(_, fetched)| fetched.get().is_none())
        else {
            return Ok(());
        };
        let mut copy = NamedTempFile::new().map_err(Error::no_room)?;
        if !bucket.download(&self.name, &mut copy)? {
            return Err(Error::unavailable(format!("{} has gone from {}", self.name, bucket.url)));
        }
        fetched.get_or_init(|| copy.into_temp_path());
        Ok(())
    }

    fn packing(&self) -> Option<String> {
        Some(extension(&self.path))
            .filter(|word| self.copy.is_none() && ["gz", "gzip", "zst", "zstd"].contains(&word.as_str()))
    }

    pub fn open(&self) -> Result<Box<dyn Read + Send>> {
        Ok(match self.packing().as_deref() {
            None => Box::new(self.file()?),
            Some("gz" | "gzip") => Box::new(flate2::read::MultiGzDecoder::new(self.file()?)),
            Some(_) => Box::new(zstd::Decoder::new(self.file()?).map_err(|error| self.unreadable(error))?),
        })
    }

    /// For a format that is not read from its start to its end.
    pub fn seekable(&mut self) -> Result<File> {
        if self.packing().is_some() {
            let mut copy = NamedTempFile::new().map_err(Error::no_room)?;
            io::copy(&mut self.open()?, &mut copy).map_err(|error| self.unreadable(error))?;
            *self = self.clone().with_copy(copy);
        }
        self.file()
    }

    pub fn check_unchanged(&self) -> Result<()> {
        match Self::at(self.path.clone(), Path::new("")) {
            _ if self.remote.is_some() => Ok(()),
            Some(now) if (now.size, now.modified) == (self.size, self.modified) => Ok(()),
            _ => Err(unfinished(format!("{} changed while it was being read", self.name))),
        }
    }

    pub fn nanoseconds(&self) -> u64 {
        self.modified
            .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok())
            .unwrap_or_default()
            .as_nanos() as u64
    }

    /// By its size and its times.
    pub fn has(&self, stamp: &Stamp) -> bool {
        (stamp.size, stamp.modified, stamp.changed) == (self.size, self.nanoseconds(), self.changed)
    }

    pub fn stamp(&self) -> Result<Stamp> {
        let (size, modified) = (self.size, self.nanoseconds());
        let mut hash = Xxh3::new();
        io::copy(&mut io::BufReader::with_capacity(1 << 18, self.file()?), &mut hash)
            .map_err(|error| self.unreadable(error))?;
        let mut start = Vec::new();
        let is_whole = self.open()?.take(1 << 16).read_to_end(&mut start).is_ok_and(|read| read < 1 << 16);
        let is_short = is_whole && !start.trim_ascii().iter().any(|byte| b"\r\n".contains(byte));
        let hash = format!("{:032x}", hash.digest128());
        self.check_unchanged().map(|()| Stamp { size, modified, changed: self.changed, hash, is_short })
    }

    fn recognise(&self) -> Result<Format> {
        let inner = if self.packing().is_some() { self.path.with_extension("") } else { self.path.clone() };
        Ok(match extension(&inner).as_str() {
            "json" => Format::Json,
            "jsonl" | "ndjson" => Format::Jsonl,
            "parquet" => Format::Parquet,
            "xlsx" | "xlsm" | "xls" => Format::Xlsx,
            other if OTHER_FORMATS.contains(&other) => {
                return Err(Error::definition(format!("{}: .{other} files cannot be read", self.name))
                    .help("save it as CSV or .xlsx"));
            }
            _ => Format::Csv,
        })
    }
}

fn unfinished(message: String) -> Error {
    Error::unavailable(message).help("write files under another name, and rename them when they are complete")
}

fn in_folder(folder: &Path, pattern: &str) -> Result<Vec<Found>> {
    if !folder.is_dir() {
        return Err(Error::definition(format!(
            "no file matches {}: there is no such folder",
            folder.join(pattern).display()
        )));
    }
    if let Some(exact) = Found::at(folder.join(pattern), folder) {
        return Ok(vec![exact]);
    }
    let escaped = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    let paths =
        glob::glob_with(&escaped.to_string_lossy(), glob::MatchOptions { case_sensitive: false, ..MATCHING })
            .map_err(|error| invalid(pattern, error))?;
    paths
        .filter_map(|path| {
            path.map(|path| Found::at(path, folder))
                .map_err(|error| Error::definition(error.to_string()))
                .transpose()
        })
        .collect()
}

fn in_bucket(bucket: &Bucket, pattern: &str) -> Result<Vec<Found>> {
    let folder = pattern[..pattern.find(['*', '?', '[']).unwrap_or(pattern.len())]
        .rsplit_once('/')
        .map_or("", |(folder, _)| folder);
    let mut objects = bucket.list(folder, pattern[folder.len()..].trim_start_matches('/').contains('/'))?;
    objects.sort_by(|one, other| one.name.cmp(&other.name));
    let found = |object: crate::connectors::bucket::Object| {
        let remote = Some((bucket.clone(), Arc::default()));
        Found {
            path: object.name.clone().into(),
            name: object.name,
            size: object.size,
            modified: Some(object.modified),
            changed: 0,
            format: Format::Csv,
            copy: None,
            remote,
            large_rows: Arc::default(),
        }
    };
    Ok(objects.into_iter().map(found).collect())
}

const MATCHING: glob::MatchOptions = glob::MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

fn invalid(pattern: &str, error: glob::PatternError) -> Error {
    Error::definition(format!("{pattern:?} is not a valid pattern: {}", error.msg))
}

/// The matching files, by name. A name that exists is taken as it is, even with `[` in it.
pub fn find(shelf: &Shelf, pattern: &str, format: Option<Format>) -> Result<Vec<Found>> {
    if !Path::new(pattern).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(Error::definition(format!("{pattern:?} leads outside the connection's folder")));
    }
    let pattern = &pattern.split('/').filter(|part| !["", "."].contains(part)).collect::<Vec<_>>().join("/");
    let mut files = match shelf {
        Shelf::Folder(folder) => in_folder(folder, pattern)?,
        Shelf::Bucket(bucket) => in_bucket(bucket, pattern)?,
    };
    if files.iter().any(|file| file.name == *pattern) {
        files.retain(|file| file.name == *pattern);
    } else {
        // `*.csv` is meant to find `EXPORT.CSV` too. Letter case counts before the extension.
        let lowered = |name: &str| {
            name.rsplit_once('.')
                .map_or(name.to_owned(), |(stem, word)| format!("{stem}.{}", word.to_lowercase()))
        };
        let exact = glob::Pattern::new(&lowered(pattern)).map_err(|error| invalid(pattern, error))?;
        let is_meant = |name: &str| exact.matches_with(&lowered(name.trim_start_matches("./")), MATCHING);
        // Excel keeps a `~$` file beside each that it has open.
        files.retain(|file| {
            let (word, name) =
                (extension(&file.path), file.path.file_name().unwrap_or_default().to_string_lossy());
            is_meant(&file.name)
                && !name.starts_with("~$")
                && (!DRAFTS.contains(&word.as_str()) || word == extension(Path::new(pattern)))
        });
    }
    // A pattern such as `.*` matches `..` too.
    files.retain(|file| !file.name.split('/').any(|part| ["_tideload", ".."].contains(&part)));
    files
        .into_iter()
        .map(|file| Ok(Found { format: format.map_or_else(|| file.recognise(), Ok)?, ..file }))
        .collect()
}

/// Fails if a file is open for writing. With `left`, takes such a file out instead, and notes its
/// name there; so too one that does not rest for a second. Those in a bucket are fetched.
pub fn without_unfinished(files: &mut Vec<Found>, left: Option<&mut Vec<String>>) -> Result<()> {
    const REST: Duration = Duration::from_secs(1);
    if files.iter().any(|file| file.remote.is_some()) {
        // An object is whole when it appears.
        return std::thread::scope(|scope| {
            let fetchers: Vec<_> = files
                .chunks(files.len().div_ceil(8))
                .map(|files| scope.spawn(|| files.iter().try_for_each(Found::fetch)))
                .collect();
            fetchers
                .into_iter()
                .try_for_each(|fetcher| fetcher.join().map_err(|_| Error::internal("a panic"))?)
        });
    }
    let Some(left) = left else {
        let open = files.iter().find(|file| is_being_written(&file.path));
        return open.map_or(Ok(()), |file| Err(unfinished(format!("{} is still being written", file.name))));
    };
    let youngest = files.iter().filter_map(|file| Some(file.modified?.elapsed().unwrap_or_default())).min();
    std::thread::sleep(REST.saturating_sub(youngest.unwrap_or(REST)));
    left.extend(
        files
            .extract_if(.., |file| is_being_written(&file.path) || file.check_unchanged().is_err())
            .map(|file| file.name),
    );
    Ok(())
}
