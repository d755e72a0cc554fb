//! Files as a source. What a file leaves open is read from its content where that decides it, and
//! is otherwise an error that names the option. Nothing is guessed silently.

mod block;
mod chunks;
mod find;
mod guess;
mod json;
mod layout;
mod lease;
mod originals;
mod parquet;
mod parse;
mod reader;
mod share;
mod spelling;
mod splitter;
mod tokenizer;
mod workbook;

use std::io::Write;

use std::sync::Arc;

pub use find::{Found, Stamp, without_unfinished};
pub use json::{members, refused_line};
pub use parse::Style;
pub use share::{Listing, Survey, divide, read_share};
use tideload_common::definition::{self, Format};
use tokio::task::{block_in_place, spawn_blocking};

use super::shelf::Shelf;
use crate::attempt::Attempt;
use crate::error::{Error, Result};
use crate::only_new::NewFiles;
use crate::source::{Places, Shape, Source};
use crate::transform::Kept;

/// The hidden columns that say where a row stands.
pub const FILE: &str = "_file";
pub const LINE: &str = "_line";

/// A JSON record as it came, where that is asked for.
pub const RECORD: &str = "_tideload_record";

pub const MAX_COLUMNS: usize = 1600;

/// The files that `pattern`, which has been rendered, matches: all, or those that `new_files` picks.
pub async fn matching(
    shelf: &Shelf,
    pattern: String,
    from: &definition::Source,
    new_files: Option<&mut NewFiles>,
    attempt: &Arc<Attempt>,
) -> Result<Box<dyn Source>> {
    let is_picked = new_files.is_some();
    let found = block_in_place(|| match (find::find(shelf, &pattern, from.format)?, new_files) {
        (found, Some(new_files)) => new_files.pick(found),
        (found, None) if found.is_empty() => {
            Err(Error::definition(format!("no file matches {}/{pattern}", shelf.origin())))
        }
        (mut found, None) => without_unfinished(&mut found, None).map(|()| found),
    })?;
    let may_be_blank =
        is_picked || found.iter().all(|file| matches!(file.format, Format::Json | Format::Jsonl));
    let shape = shape(shelf, pattern, from);
    match open(shape.clone(), found, from, None, attempt).await? {
        None if !may_be_blank => {
            Err(Error::definition(format!("{} is empty: it has not even a header", shape.name)))
        }
        opened => Ok(opened.unwrap_or_else(|| Kept::nothing(shape))),
    }
}

/// The records that were sent with a run: JSON, unless `from.format` says otherwise.
pub async fn of_input(
    input: Option<&[u8]>,
    from: &definition::Source,
    attempt: &Arc<Attempt>,
) -> Result<Box<dyn Source>> {
    let input = input.ok_or_else(|| {
        Error::definition("this step reads `input`, and the run has none").help("give --input FILE")
    })?;
    let (name, mut file) = ("the input".to_owned(), tempfile::NamedTempFile::new().map_err(Error::no_room)?);
    file.write_all(input).map_err(Error::no_room)?;
    let found = Found::temporary(file, &name, from.format.unwrap_or(Format::Json))?;
    let shape = Shape { relation: name.clone(), name, ..Shape::default() };
    Ok(open(shape.clone(), vec![found], from, None, attempt).await?.unwrap_or_else(|| Kept::nothing(shape)))
}

/// Records that we have put into a file ourselves, with their hidden columns.
pub struct Gathered {
    pub style: Style,
    /// As in `Original`.
    pub is_json: bool,
    pub places: Places,
    /// From an API: when the first was asked for, in microseconds since 1970, and a note.
    pub fetched: Option<(i64, Option<String>)>,
}

/// `None` if the files have not even a column.
pub async fn open(
    shape: Shape,
    mut files: Vec<Found>,
    from: &definition::Source,
    gathered: Option<Gathered>,
    attempt: &Arc<Attempt>,
) -> Result<Option<Box<dyn Source>>> {
    let (from, attempt, is_parquet) =
        (from.clone(), attempt.clone(), files.iter().any(|file| file.format == Format::Parquet));
    admit(&shape, &mut files, is_parquet, &attempt)?;
    let open = move || match is_parquet {
        true => Ok(Some(Box::new(parquet::Reader::open(shape, files, Default::default(), attempt)?) as _)),
        false => Ok(reader::Reader::open(shape, files, from, gathered, None, attempt)?
            .map(|reader| Box::new(reader) as _)),
    };
    spawn_blocking(open).await?
}

/// Sees that one reader can take the files, and makes them the attempt's.
fn admit(shape: &Shape, files: &mut [Found], is_parquet: bool, attempt: &Attempt) -> Result<()> {
    files.iter_mut().for_each(|file| file.large_rows = attempt.large_rows.clone());
    if files.iter().any(|file| (file.format == Format::Parquet) != is_parquet) {
        return Err(Error::definition(format!("{} matches both Parquet and other files", shape.name)));
    }
    Ok(())
}

/// Apart from the columns.
fn shape(shelf: &Shelf, pattern: String, from: &definition::Source) -> Shape {
    // The pattern as it is written: a date in it names other files of the same source.
    let (origin, relation) = (shelf.origin(), from.files.clone().unwrap_or_default());
    let files = glob::Pattern::new(&format!("{}/{pattern}", glob::Pattern::escape(&origin))).ok();
    let selection = [&from.files, &from.query, &from.filter].into_iter().flatten().map(String::as_str);
    Shape {
        name: pattern,
        files,
        origin,
        selection: selection.collect::<Vec<_>>().join(" "),
        relation,
        ..Shape::default()
    }
}
