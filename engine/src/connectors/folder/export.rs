//! A table of text as a file for people to open. No value in it becomes a formula.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{Int64Array, StringArray};

use super::name::FileName;
use crate::batch::Rows;
use crate::column::{Column, Kind};
use crate::connectors::shelf::failed;
use crate::error::{Error, Result};

/// As many as a cell is sure to hold.
const MOST_CHARACTERS: usize = 16_000;

/// Writes a workbook or a CSV file, by the extension of `path`.
pub fn export<const N: usize>(names: [&str; N], rows: &[[String; N]], path: &Path) -> Result<()> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if extension != "xlsx" && extension != "csv" {
        return Err(Error::definition("an export ends in .xlsx or .csv"));
    }
    let safe = |text: &String| match extension == "csv" {
        _ if text.is_empty() => None,
        true => Some(tideload_common::spreadsheet::as_text(text)),
        false => Some(text.chars().take(MOST_CHARACTERS).collect()),
    };
    let column =
        |index: usize| Arc::new(rows.iter().map(|row| safe(&row[index])).collect::<StringArray>()) as _;
    let (rows, file) = (
        Rows::new((0..N).map(column).collect(), Int64Array::from_iter_values(1..=rows.len() as i64)),
        File::create(path).map_err(failed(path))?,
    );
    let mut encoder = FileName::new(&format!("export.{extension}"))?.encoder(
        file,
        &names.map(|name| Column::new(name, Kind::TEXT)),
        &Default::default(),
    )?;
    encoder.encode(&rows).map_err(failed(path))??;
    encoder.finish().map(drop).map_err(failed(path))
}
