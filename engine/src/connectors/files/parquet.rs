//! Parquet files as one source. Columns are matched by name, and nested ones are read as JSON.

use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::{Int64Array, RecordBatch, new_null_array};
use arrow_schema::DataType;
use async_trait::async_trait;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};

use super::block::describe;
use super::find::Found;
use super::reader::{BYTES_PER_PART, repeated};
use super::{FILE, LINE, MAX_COLUMNS};
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, Rows, column_of, convert, from_arrow, place, split_place};
use crate::column::{self, Column, Kind, folded};
use crate::error::{Error, Result};
use crate::source::{Part, Places, Read, Shape, Source, blocking_parts};

pub struct Reader {
    files: Arc<[Found]>,
    attempt: Arc<Attempt>,
    shape: Shape,
    rows: u64,
    pub survey: Survey,
}

#[derive(Default)]
struct Cursor {
    file: usize,
    /// Of that file.
    passed: u64,
    batches: Option<ParquetRecordBatchReader>,
}

fn open(found: &mut Found) -> Result<ParquetRecordBatchReaderBuilder<std::fs::File>> {
    ParquetRecordBatchReaderBuilder::try_new(found.seekable()?).map_err(|error| found.unreadable(error))
}

/// Each column's name, and its kind unless it has had nothing but NULL.
pub type Survey = Vec<(String, Option<Kind>)>;

/// The kind that holds the values of both.
fn wider(one: Kind, other: Kind) -> Kind {
    let is_exact = |kind| matches!(kind, Kind::Integer(_) | Kind::Decimal(_));
    match (one, other) {
        (wide, narrow) | (narrow, wide) if wide.holds(narrow) => wide,
        _ if one.is_number() && other.is_number() && (is_exact(one) || is_exact(other)) => Kind::DECIMAL,
        _ => Kind::TEXT,
    }
}

impl Reader {
    /// `survey` is of other files that belong with these.
    pub fn open(
        mut shape: Shape,
        mut files: Vec<Found>,
        mut survey: Survey,
        attempt: Arc<Attempt>,
    ) -> Result<Self> {
        let mut rows = 0;
        for found in &mut files {
            let opened = open(found)?;
            let mut names = std::collections::HashSet::new();
            rows += opened.metadata().file_metadata().num_rows() as u64;
            for field in opened.schema().fields() {
                let name = folded(field.name());
                let new = (!field.data_type().is_null()).then(|| column_of(&name, field.data_type()).kind);
                match survey.iter_mut().find(|(known, _)| known == field.name() || folded(known) == name) {
                    None => survey.push((field.name().clone(), new)),
                    Some((_, kind)) => *kind = kind.iter().copied().chain(new).reduce(wider),
                }
                if !names.insert(name) || names.len() > MAX_COLUMNS {
                    return Err(found.unreadable(format!(
                        "it has {:?} twice, or more than {MAX_COLUMNS} columns",
                        field.name()
                    )));
                }
            }
        }
        let column = |(name, kind): &(String, Option<Kind>)| match (column_of(name, &DataType::Null), *kind) {
            (_, Some(Kind::Other)) => Column::json(name),
            (column, kind) => column.as_kind(kind.unwrap_or(column.kind)),
        };
        shape.columns = survey.iter().map(column).collect();
        for (name, kind) in [(FILE, Kind::TEXT), (LINE, Kind::INTEGER)] {
            if column::find(&shape.columns, name).is_none() {
                shape.columns.push(Column::new(name, kind).hidden(name));
            }
        }
        (shape.is_typed, shape.parts) =
            (true, (4 * files.iter().map(|found| found.size).sum::<u64>() / BYTES_PER_PART) as usize);
        Ok(Self { files: files.into(), attempt, shape, rows, survey })
    }
}

impl Cursor {
    /// A batch, its file, and the rows before it there.
    fn next(&mut self, files: &[Found], wanted: &[Column]) -> Result<Option<(RecordBatch, usize, u64)>> {
        while let Some(found) = files.get(self.file) {
            let batches = match &mut self.batches {
                Some(batches) => batches,
                none => {
                    let opened = open(&mut found.clone())?;
                    let fields = opened.schema().fields().iter().enumerate();
                    let roots = fields.filter(|(_, field)| {
                        wanted.iter().any(|column| folded(&column.name) == folded(field.name()))
                    });
                    let mask = ProjectionMask::roots(opened.parquet_schema(), roots.map(|(index, _)| index));
                    let widest = opened
                        .metadata()
                        .row_groups()
                        .iter()
                        .map(|group| group.total_byte_size() / group.num_rows().max(1))
                        .max();
                    found.large_rows.admit(widest.unwrap_or(0) as usize);
                    let rows = (2 * BATCH_BYTES / widest.unwrap_or(1).max(1) as usize).clamp(1, 4096);
                    none.insert(
                        opened
                            .with_projection(mask)
                            .with_batch_size(rows)
                            .build()
                            .map_err(|error| found.unreadable(error))?,
                    )
                }
            };
            if let Some(batch) = batches.next().transpose().map_err(|error| found.unreadable(error))? {
                self.passed += batch.num_rows() as u64;
                return Ok(Some((batch.clone(), self.file, self.passed - batch.num_rows() as u64)));
            }
            found.check_unchanged()?;
            *self = Self { file: self.file + 1, ..Self::default() };
        }
        Ok(None)
    }
}

#[async_trait]
impl Source for Reader {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        let wanted: Vec<Column> = read
            .indexes
            .iter()
            .zip(&*read.columns)
            .map(|(&index, column)| self.shape.columns[index].as_kind(column.kind))
            .collect();
        let (files, attempt, cursor) =
            (self.files.clone(), self.attempt.clone(), Mutex::new(Cursor::default()));
        attempt.start_reading(self.rows);
        Ok(blocking_parts(read.parts, move || {
            let next = cursor.lock().unwrap_or_else(PoisonError::into_inner).next(&files, &wanted)?;
            let Some((batch, file, before)) = next else { return Ok(None) };
            let (count, numbers) = (batch.num_rows(), before + 1..=before + batch.num_rows() as u64);
            let mut rows = Rows::new(Vec::new(), numbers.clone().map(|number| place(file, number)).collect());
            for column in &wanted {
                let array = match batch
                    .schema_ref()
                    .fields()
                    .iter()
                    .position(|field| folded(field.name()) == folded(&column.name))
                {
                    Some(index) => batch.column(index).clone(),
                    None if column.is_hidden && column.name == FILE => repeated(&files[file].name, count),
                    None if column.is_hidden => {
                        Arc::new(Int64Array::from_iter_values(numbers.clone().map(|number| number as i64)))
                    }
                    None => new_null_array(&DataType::Utf8, count),
                };
                let (array, kind) =
                    from_arrow(&array).map_err(|error: Error| error.in_column(&column.name))?;
                rows.push(convert(&array, kind, column.kind), &column.name);
            }
            attempt.advance(count, count);
            Ok(Some(rows))
        }))
    }

    fn places(&self) -> Places {
        let files = self.files.clone();
        Arc::new(move |place| {
            files.get(split_place(place).0).map(|found| describe(found, place)).unwrap_or_default()
        })
    }

    fn scale(&self, column: usize) -> u8 {
        match self.shape.columns[column].kind {
            Kind::Decimal(Some((_, scale))) => scale.clamp(0, 38) as u8,
            _ => 17,
        }
    }
}
