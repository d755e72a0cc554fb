//! `one_to_many`: a row for each element of a column. The rows are written out as JSON Lines, and
//! then read like any such file.

use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::{TryFutureExt, TryStreamExt};
use serde_json::value::RawValue;
use tempfile::NamedTempFile;
use tideload_common::definition::{self, Format};
use tokio::task::{block_in_place, spawn_blocking};

use super::spool::Kept;
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, ColumnReader, Rows, split_place};
use crate::column::{self, Column, Kind};
use crate::connectors::files::{self, Found, Gathered, Style, refused_line};
use crate::error::{Error, Result};
use crate::outcome::count_of;
use crate::source::{Originals, Shape, Source, rows_of};
use crate::value::{Value, json_object};

struct Children {
    lines: BufWriter<NamedTempFile>,
    /// For each line, its parent's place and its number there, in eight bytes each.
    origins: BufWriter<std::fs::File>,
    childless: u64,
}

/// The lines of one record's children, and their number; or why it has none, and the record.
type Brood = Result<(String, i64), (Error, String)>;

fn broods(rows: &Rows, columns: &[Column], many: usize) -> Vec<Brood> {
    let readers = ColumnReader::all(&rows.columns, columns);
    let name = |column: &Column| {
        if column.is_hidden { column.name.clone() } else { format!("parent.{}", column.name) }
    };
    let names: Vec<String> = columns.iter().map(name).collect();
    let brood = |row: usize| {
        let own = (0..columns.len()).filter(|&index| index != many);
        let parent = json_object(
            own.map(|index| (names[index].as_str(), readers[index].get(row), columns[index].is_json())),
        );
        if let Some(bad) = rows.bad.iter().find(|bad| bad.row == row) {
            return Err((bad.error.clone(), parent));
        }
        let mut text = readers[many].get(row).to_text().unwrap_or_default();
        if memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_some() {
            text = text.replace(['\n', '\r'], " ");
        }
        let elements = match text.trim_start().bytes().next() {
            None => Ok(Vec::new()),
            // Where there is one, some systems leave the brackets out.
            Some(b'{') => serde_json::from_str(&text).map(|only| vec![only]),
            Some(_) => serde_json::from_str::<Vec<&RawValue>>(&text),
        };
        let Ok(elements) = elements else {
            let message =
                format!("{} in {:?} is not a JSON array", Value::Text(&text).shown(), columns[many].name);
            return Err((Error::bad_row(message), parent));
        };
        let mut lines = String::with_capacity(text.len() + elements.len() * (parent.len() + 16));
        for element in elements.iter().map(|element| element.get()) {
            let members = match element.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
                Some(members) => ["", members.trim()],
                None => ["\"value\":", element],
            };
            let comma = if members[1].is_empty() || parent == "{}" { "" } else { "," };
            lines.extend(["{", members[0], members[1], comma, &parent[1..], "\n"]);
        }
        Ok((lines, elements.len() as i64))
    };
    (0..rows.places.len()).map(brood).collect()
}

impl Children {
    fn add(&mut self, place: i64, brood: Brood, originals: &mut Option<Box<dyn Originals>>) -> Result<()> {
        let (lines, numbers) = match brood {
            Ok((lines, count)) => (lines, 1..=count),
            Err((error, parent)) => {
                let original = originals.as_mut().map(|originals| originals.at(place)).transpose()?;
                let record = original.map_or(parent, |original| original.record);
                (refused_line(&error, &format!("[{record}]")) + "\n", 0..=0)
            }
        };
        self.childless += u64::from(numbers.is_empty());
        for nth in numbers {
            self.origins
                .write_all([place, nth].map(i64::to_le_bytes).as_flattened())
                .map_err(Error::no_room)?;
        }
        self.lines.write_all(lines.as_bytes()).map_err(Error::no_room)
    }
}

async fn gather(source: &mut dyn Source, name: &str) -> Result<Children> {
    let shape = source.shape().clone();
    let (many, mut read) = (column::require(&shape.columns, name, &shape.name)?, shape.whole());
    let mut columns = shape.columns;
    (columns[many].kind, read.guessed[many]) = (Kind::TEXT, false);
    read.columns = columns.into();
    let (lines, origins) =
        (NamedTempFile::new().map_err(Error::no_room)?, tempfile::tempfile().map_err(Error::no_room)?);
    let mut children = Children {
        lines: BufWriter::with_capacity(BATCH_BYTES, lines),
        origins: BufWriter::new(origins),
        childless: 0,
    };
    let columns = read.columns.clone();
    let part = |rows: Rows| {
        let columns = columns.clone();
        spawn_blocking(move || (broods(&rows, &columns, many), rows.places)).err_into()
    };
    let (mut batches, mut originals) =
        (rows_of(source.read(read).await?).map_ok(part).try_buffered(4), source.originals());
    while let Some((broods, places)) = batches.try_next().await? {
        let mut parents = places.values().iter().zip(broods);
        block_in_place(|| {
            parents.try_for_each(|(&place, brood)| children.add(place, brood, &mut originals))
        })?;
    }
    Ok(children)
}

pub async fn explode(
    mut source: Box<dyn Source>,
    name: &str,
    from: &definition::Source,
    notes: &mut Vec<String>,
    attempt: &Arc<Attempt>,
) -> Result<Box<dyn Source>> {
    let children = match gather(&mut *source, name).await {
        Err(error) if error.is_misfit && source.reconsider().await? => gather(&mut *source, name).await,
        gathered => gathered,
    };
    let (shape, places) = (source.shape(), source.places());
    let Children { lines, origins, childless } =
        children.map_err(|error| error.located(&shape.name, &*places))?;
    notes.extend(source.notes());
    notes.extend(
        (childless > 0).then(|| format!("{} had nothing in {name:?}", count_of(childless, "record"))),
    );
    let (origins, name) = (origins.into_inner().map_err(Error::no_room)?, name.to_owned());
    let places = Arc::new(move |place| {
        let mut bytes = [[0; 8]; 2];
        let read =
            origins.read_exact_at(bytes.as_flattened_mut(), split_place(place).1.saturating_sub(1) * 16);
        match bytes.map(i64::from_le_bytes) {
            [parent, nth] if nth > 0 && read.is_ok() => {
                format!("{}, element {nth} of {name}", places(parent))
            }
            [parent, _] => places(parent),
        }
    });
    let file = Found::temporary(lines.into_inner().map_err(Error::no_room)?, &shape.name, Format::Jsonl)?;
    let shape =
        Shape { columns: Vec::new(), key: Vec::new(), is_typed: false, encoding: None, ..shape.clone() };
    let from = definition::Source { encoding: None, ..from.clone() };
    let opened = files::open(
        shape.clone(),
        vec![file],
        &from,
        Some(Gathered { style: Style::Json, is_json: true, places, fetched: None }),
        attempt,
    )
    .await?;
    Ok(opened.unwrap_or_else(|| Kept::nothing(shape)))
}
