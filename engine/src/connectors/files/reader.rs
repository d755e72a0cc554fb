//! Files of text as one source. Columns are matched by name. Types are guessed from the first
//! rows, and decided by all rows only if one of them surprises.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::{ArrayRef, Int64Array, StringArray};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tideload_common::definition;
use tokio::task::spawn_blocking;

use super::block::{Block, Cursor, File, describe};
use super::find::Found;
use super::guess::{Conventions, Tally};
use super::layout::SNIFFED_BYTES;
use super::originals::Finder;
use super::parse::ColumnParser;
use super::{FILE, Gathered, LINE, MAX_COLUMNS, RECORD};
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, Bad, Rows, convert, place, split_place};
use crate::column::{Column, Kind, folded};
use crate::error::{Error, Result};
use crate::outcome::count_of;
use crate::source::{Originals, Part, Places, Read, Shape, Source, blocking_parts};

/// The guess is made from the first chunk of each file, until this much has been counted.
const SAMPLE_BYTES: usize = 4 * BATCH_BYTES;
pub const BYTES_PER_PART: u64 = 2 << 20;

pub struct Reader {
    input: Arc<Input>,
    attempt: Arc<Attempt>,
    shape: Shape,
    census: Arc<Census>,
    /// The census counts every row.
    is_complete: bool,
    blank_rows: Arc<AtomicU64>,
    /// Those of the last read.
    parsers: Vec<ColumnParser>,
}

pub struct Input {
    pub from: definition::Source,
    pub files: Vec<File>,
    pub gathered: Option<Gathered>,
    /// Those of the files that are delimited, each once.
    delimiters: Vec<u8>,
}

/// The columns that have been met, and what their values could be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Census {
    names: Vec<String>,
    /// By the folded name.
    indexes: HashMap<String, usize>,
    tallies: Vec<Tally>,
}

/// All that decides the columns, and how their values are read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    census: Census,
    delimiters: Vec<u8>,
    pub is_complete: bool,
}

impl Census {
    fn meet(&mut self, name: &str) -> Result<usize> {
        let index = *self.indexes.entry(folded(name)).or_insert_with(|| {
            self.names.push(name.to_owned());
            self.tallies.push(Tally::default());
            self.names.len() - 1
        });
        match index {
            ..MAX_COLUMNS => Ok(index),
            _ => Err(Error::definition(format!(
                "the files have more than the limit of {MAX_COLUMNS} different columns"
            ))),
        }
    }

    fn count(&mut self, block: &Block, from: &definition::Source) -> Result<()> {
        let cells = block.chunk.cells()?;
        for (field, name) in
            block.names.iter().enumerate().filter_map(|(field, name)| Some((field, name.as_ref()?)))
        {
            let index = self.meet(name)?;
            for record in &cells.tokens.records {
                let Some(field) = cells.field(record, Some(field)) else { continue };
                let text = cells.text(field).trim();
                if !text.is_empty() && !from.null_values.iter().any(|null| null == text) {
                    self.tallies[index].add(
                        text,
                        (block.style, field.is_quoted()),
                        place(block.chunk.file, record.line),
                        from,
                    );
                }
            }
        }
        Ok(())
    }

    /// For each column, its field in `block`. `None` if that has a column that has not been met.
    fn fields(&self, block: &Block) -> Option<Vec<Option<usize>>> {
        let mut fields = vec![None; self.names.len()];
        for (field, name) in
            block.names.iter().enumerate().filter_map(|(field, name)| Some((field, name.as_ref()?)))
        {
            fields[*self.indexes.get(&folded(name))?] = Some(field);
        }
        Some(fields)
    }
}

/// An array that has one file's name in every row.
pub fn repeated(name: &str, count: usize) -> ArrayRef {
    Arc::new(StringArray::new_repeated(name, count))
}

impl Reader {
    /// With a `known` survey no rows are counted, and there need be no files.
    pub fn open(
        mut shape: Shape,
        files: Vec<Found>,
        from: definition::Source,
        gathered: Option<Gathered>,
        known: Option<Survey>,
        attempt: Arc<Attempt>,
    ) -> Result<Option<Self>> {
        let (is_known, mut sampled) = (known.is_some(), 0);
        let Survey { mut census, delimiters, mut is_complete } =
            known.unwrap_or(Survey { is_complete: true, ..Survey::default() });
        let mut input = Input { from, files: Vec::new(), gathered, delimiters };
        for found in files {
            let (number, is_sampled) = (input.files.len(), sampled < SAMPLE_BYTES && !is_known);
            let located = |error: Error| error.located(&found.name, &|place| describe(&found, place));
            let step = if is_sampled { BATCH_BYTES } else { SNIFFED_BYTES };
            let Some((mut file, first, is_all)) =
                File::open(found.clone(), number, &input.from, step).map_err(located)?
            else {
                continue;
            };
            input.gathered.iter().for_each(|gathered| file.style = gathered.style);
            if let Some(layout) = &file.layout {
                let is_stranger =
                    !layout.names.iter().flatten().any(|name| census.indexes.contains_key(&folded(name)));
                if is_stranger && !census.names.is_empty() && input.from.header.is_none() {
                    return Err(Error::definition(format!("{} has none of the columns of {}", found.name, input.files.first().map_or("the other files", |first| &first.found.name)))
                        .help("if its first row is data, give it the header; if it belongs here as it is, set `from.header: true`"));
                }
                layout.names.iter().flatten().try_for_each(|name| census.meet(name).map(drop))?;
                if found.format == definition::Format::Csv
                    && !input.delimiters.contains(&layout.syntax.delimiter)
                {
                    input.delimiters.push(layout.syntax.delimiter);
                }
            }
            is_complete &= is_known || (is_all && is_sampled);
            if let Some(first) = first.filter(|_| is_sampled) {
                sampled += first.size();
                let mut block = file.block(first).map_err(located)?;
                let records = &block.chunk.tokens.records;
                // Then it is the layout that is wrong, and not the rows.
                if 2 * block.faults.len() > records.len() && input.gathered.is_none() {
                    let (row, error) = block.faults.swap_remove(0);
                    return Err(located(error.at(place(number, records[row].line))));
                }
                census.count(&block, &input.from).map_err(located)?;
            }
            input.files.push(file);
        }
        if input.files.is_empty() && !is_known {
            return Ok(None);
        }
        shape.parts = (input.size() / BYTES_PER_PART) as usize;
        let (input, census) = (Arc::new(input), Arc::new(census));
        let mut reader = Self {
            input,
            attempt,
            shape,
            census,
            is_complete,
            blank_rows: Arc::default(),
            parsers: Vec::new(),
        };
        reader.decide_columns();
        Ok(Some(reader))
    }

    pub fn survey(&self) -> Survey {
        Survey {
            census: (*self.census).clone(),
            delimiters: self.input.delimiters.clone(),
            is_complete: self.is_complete,
        }
    }

    fn conventions(&self) -> Conventions<'_> {
        Conventions::new(&self.census.tallies, &self.input.from, &self.input.delimiters, self.is_complete)
    }

    fn decide_columns(&mut self) {
        let conventions = self.conventions();
        let column = |(name, tally): (&String, &Tally)| {
            let kind = conventions.kind(tally);
            let is_hidden = self.input.gathered.is_some()
                && (name == FILE || name == LINE || name.starts_with("parent."));
            Column {
                is_hidden,
                nearly: tally.nearly(),
                ..if kind == Kind::Other { Column::json(name) } else { Column::new(name, kind) }
            }
        };
        let has_records =
            self.input.from.keeps_records && self.input.files.iter().all(|file| file.layout.is_none());
        let own = [(FILE, Kind::TEXT), (LINE, Kind::INTEGER)]
            .into_iter()
            .chain(has_records.then_some((RECORD, Kind::TEXT)))
            .filter(|(name, _)| !self.census.indexes.contains_key(*name));
        let own = own.map(|(name, kind)| Column::new(name, kind).hidden(name));
        self.shape.columns =
            self.census.names.iter().zip(&self.census.tallies).map(column).chain(own).collect();
    }

    fn parser(&self, index: usize, column: &Column, guessed: bool) -> Result<ColumnParser> {
        let tally = self.census.tallies.get(index).cloned().unwrap_or_default();
        let reading = self
            .conventions()
            .reading(&tally, column.kind, guessed)
            .map_err(|error| error.in_column(&column.name))?;
        let is_json =
            column.is_json() && self.input.gathered.as_ref().is_none_or(|gathered| gathered.is_json);
        Ok(ColumnParser {
            name: self.shape.columns[index].name.clone(),
            kind: column.kind,
            reading,
            guessed,
            is_json,
        })
    }
}

impl Input {
    fn size(&self) -> u64 {
        self.files.iter().map(|file| file.found.size).sum()
    }

    fn rows(
        &self,
        block: Block,
        fields: &[Option<usize>],
        indexes: &[usize],
        parsers: &[ColumnParser],
    ) -> Result<Rows> {
        let (cells, file) = (block.chunk.cells()?, block.chunk.file);
        let lines = || cells.tokens.records.iter().map(|record| record.line);
        let mut rows =
            Rows::new(Vec::new(), Int64Array::from_iter_values(lines().map(|line| place(file, line))));
        rows.bad.extend(block.faults.into_iter().map(|(row, error)| Bad { row, column: None, error }));
        for (parser, &index) in parsers.iter().zip(indexes) {
            let parsed = match fields.get(index) {
                Some(&field) => parser.parse(cells, field, block.style, &self.from.null_values),
                None if let Some(piece) = block.piece.as_ref().filter(|_| parser.name == RECORD) => {
                    let texts = piece
                        .records
                        .iter()
                        .map(|(_, range)| str::from_utf8(&piece.data[range.clone()]).ok());
                    (Arc::new(texts.collect::<StringArray>()) as _, Vec::new())
                }
                None if parser.name == FILE => convert(
                    &repeated(&self.files[file].found.name, rows.places.len()),
                    Kind::TEXT,
                    parser.kind,
                ),
                None => convert(
                    &(Arc::new(Int64Array::from_iter_values(lines().map(|line| line as i64))) as _),
                    Kind::INTEGER,
                    parser.kind,
                ),
            };
            rows.push(parsed, &parser.name);
        }
        Ok(rows)
    }
}

#[async_trait]
impl Source for Reader {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        let wanted = read.indexes.iter().zip(&*read.columns).zip(&read.guessed);
        self.parsers = wanted
            .map(|((&index, column), &guessed)| self.parser(index, column, guessed))
            .collect::<Result<_>>()?;
        let (input, attempt, blank_rows) =
            (self.input.clone(), self.attempt.clone(), self.blank_rows.clone());
        let (census, parsers, is_complete, cursor) =
            (self.census.clone(), self.parsers.clone(), self.is_complete, Mutex::new(Cursor::default()));
        attempt.start_reading(input.size());
        blank_rows.store(0, Relaxed);
        // The parts take chunks in turn, and parse them side by side.
        Ok(blocking_parts(read.parts, move || {
            let taken =
                cursor.lock().unwrap_or_else(PoisonError::into_inner).next(&input.files, &input.from)?;
            let Some(taken) = taken else { return Ok(None) };
            let (size, block) = (taken.size(), input.files[taken.file()].block(taken)?);
            let fields = census
                .fields(&block)
                .ok_or_else(|| Error::bad_row("a record has a key that no earlier one had").misfit())?;
            blank_rows.fetch_add(block.chunk.tokens.blank.len() as u64, Relaxed);
            let rows = input.rows(block, &fields, &read.indexes, &parsers)?;
            attempt.advance(rows.places.len(), size);
            match rows.bad.iter().find(|bad| bad.error.is_misfit && !is_complete) {
                Some(bad) => Err(bad.error.clone().at(rows.places.value(bad.row))),
                None => Ok(Some(rows)),
            }
        }))
    }

    async fn reconsider(&mut self) -> Result<bool> {
        if self.is_complete {
            return Ok(false);
        }
        let blank =
            Census { tallies: vec![Tally::default(); self.census.names.len()], ..(*self.census).clone() };
        let (mut state, mut has_more) = ((blank, Cursor::default()), true);
        // A chunk at a time, so that a cancelled task stops here too.
        while has_more {
            let (input, (mut census, mut cursor)) = (self.input.clone(), state);
            let count = move || {
                let taken = cursor.next(&input.files, &input.from)?;
                let counted = taken
                    .map(|taken| census.count(&input.files[taken.file()].block(taken)?, &input.from))
                    .transpose()?;
                Ok::<_, Error>(((census, cursor), counted.is_some()))
            };
            (state, has_more) = spawn_blocking(count).await??;
        }
        (self.census, self.is_complete) = (Arc::new(state.0), true);
        self.decide_columns();
        Ok(true)
    }

    fn places(&self) -> Places {
        let input = self.input.clone();
        Arc::new(move |place| match (&input.gathered, input.files.get(split_place(place).0)) {
            (Some(gathered), _) => (gathered.places)(place),
            (None, file) => file.map(|file| describe(&file.found, place)).unwrap_or_default(),
        })
    }

    fn originals(&self) -> Option<Box<dyn Originals>> {
        let own = self
            .shape
            .columns
            .iter()
            .enumerate()
            .filter_map(|(index, column)| self.parser(index, column, false).ok());
        Some(Box::new(Finder::new(self.input.clone(), self.parsers.iter().cloned().chain(own))))
    }

    fn scale(&self, column: usize) -> u8 {
        self.census.tallies.get(column).map_or(0, |tally| tally.scale)
    }

    fn notes(&self) -> Vec<String> {
        let blank = self.blank_rows.load(Relaxed);
        let fetched = self.input.gathered.as_ref().and_then(|gathered| gathered.fetched.clone()?.1);
        (blank > 0)
            .then(|| format!("skipped {}", count_of(blank, "blank row")))
            .into_iter()
            .chain(fetched)
            .collect()
    }

    async fn clock(&self) -> Result<i64> {
        let began = self.input.gathered.as_ref().and_then(|gathered| Some(gathered.fetched.as_ref()?.0));
        Ok(began.unwrap_or_else(|| chrono::Utc::now().timestamp_micros()))
    }
}
