//! The matched files as one source. Columns are matched by name. Types are guessed from the first
//! rows, and decided by all rows only if one of them surprises.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use tideload_common::definition;
use tokio::task::spawn_blocking;

use super::chunks::{Chunk, Chunks};
use super::files;
use super::guess::{Conventions, Tally};
use super::layout::Layout;
use super::parse::{self, ColumnParser};
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, Batch, place, split_place};
use crate::column::{Column, Kind, folded};
use crate::error::{Error, Result};
use crate::outcome::count_of;
use crate::source::{Part, Read, Shape, Source};

/// The guess is made from the first chunk of each file, until this much has been counted.
const SAMPLE_BYTES: usize = 4 * BATCH_BYTES;
const BYTES_PER_PART: u64 = 2 << 20;

pub struct Reader {
    input: Arc<Input>,
    attempt: Arc<Attempt>,
    shape: Shape,
    tallies: Vec<Tally>,
    /// The tallies count every row.
    is_complete: bool,
    blank_rows: Arc<AtomicU64>,
}

struct Input {
    from: definition::Source,
    /// Each file, and for each of the source's columns its field there.
    files: Vec<(Layout, Vec<Option<usize>>)>,
}

/// Where the parts have got to. They take chunks in turn, and parse them side by side.
#[derive(Default)]
struct Cursor {
    file: usize,
    chunks: Option<Chunks>,
}

impl Reader {
    pub async fn open(
        folder: &Path,
        pattern: String,
        from: &definition::Source,
        attempt: Arc<Attempt>,
    ) -> Result<Self> {
        let (folder, from) = (folder.to_owned(), from.clone());
        spawn_blocking(move || Self::sample(&folder, pattern, from, attempt)).await?
    }

    fn sample(
        folder: &Path,
        pattern: String,
        from: definition::Source,
        attempt: Arc<Attempt>,
    ) -> Result<Self> {
        let origin = folder.canonicalize().unwrap_or_else(|_| folder.to_owned()).display().to_string();
        // The pattern as it is written: a date in it names other files of the same source.
        let relation = from.files.clone().unwrap_or_default();
        let files = glob::Pattern::new(&format!("{}/{pattern}", glob::Pattern::escape(&origin))).ok();
        let mut shape =
            Shape { name: pattern, files, origin, selection: relation.clone(), relation, ..Shape::default() };
        let mut input = Input { from, files: Vec::new() };
        let (mut indexes, mut tallies, mut sampled, mut is_complete) = (HashMap::new(), Vec::new(), 0, true);
        for found in files::find(folder, &shape.name)? {
            let (file, name, size) = (input.files.len(), found.name.clone(), found.size);
            let located = |error: Error| error.located(&name, &|place| describe(&name, place));
            let Some((layout, sample)) = Layout::read(found, file, &input.from).map_err(located)? else {
                continue;
            };
            let mut fields = vec![None; shape.columns.len()];
            for (field, name) in
                layout.names.iter().enumerate().filter_map(|(field, name)| Some((field, name.as_ref()?)))
            {
                let index = *indexes.entry(folded(name)).or_insert_with(|| {
                    shape.columns.push(Column::new(name, Kind::TEXT));
                    shape.columns.len() - 1
                });
                fields.resize(shape.columns.len(), None);
                fields[index] = Some(field);
            }
            input.files.push((layout, fields));
            tallies.resize(shape.columns.len(), Tally::default());
            is_complete &= size < BATCH_BYTES as u64 / 4 && sampled < SAMPLE_BYTES;
            if let Some(chunk) = sample.filter(|_| sampled < SAMPLE_BYTES) {
                sampled += chunk.size();
                input.count(&chunk, &mut tallies).map_err(located)?;
            }
        }
        if input.files.is_empty() {
            return Err(Error::definition(format!("{} is empty: it has not even a header", shape.name)));
        }
        shape.parts = (input.size() / BYTES_PER_PART) as usize;
        let mut reader =
            Self { input: Arc::new(input), attempt, shape, tallies, is_complete, blank_rows: Arc::default() };
        reader.decide_kinds();
        Ok(reader)
    }

    fn conventions(&self) -> Conventions<'_> {
        let semicolons = self.input.files.iter().any(|(layout, _)| layout.syntax.delimiter == b';');
        Conventions::new(&self.tallies, &self.input.from, semicolons, self.is_complete)
    }

    fn decide_kinds(&mut self) {
        let conventions = self.conventions();
        let kinds: Vec<Kind> = self.tallies.iter().map(|tally| conventions.kind(tally)).collect();
        self.shape.columns.iter_mut().zip(kinds).for_each(|(column, kind)| column.kind = kind);
    }

    /// All that the tallies decide, to see whether counting more has changed any of it.
    fn conclusions(&self) -> impl PartialEq + use<> {
        let conventions = self.conventions();
        let of = |tally| {
            (
                conventions.kind(tally),
                [Kind::TEXT, Kind::DECIMAL, Kind::Date]
                    .map(|kind| conventions.reading(tally, kind, kind == Kind::TEXT)),
            )
        };
        self.tallies.iter().map(of).collect::<Vec<_>>()
    }
}

impl Input {
    fn size(&self) -> u64 {
        self.files.iter().map(|(layout, _)| layout.found.size).sum()
    }

    fn next(&self, cursor: &Mutex<Cursor>) -> Result<Option<Chunk>> {
        let cursor = &mut *cursor.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some((layout, _)) = self.files.get(cursor.file) {
            let chunks = match &mut cursor.chunks {
                Some(chunks) => chunks,
                none => none.insert(layout.rows(cursor.file)?),
            };
            match layout.next(chunks)? {
                None => *cursor = Cursor { file: cursor.file + 1, chunks: None },
                chunk => return Ok(chunk),
            }
        }
        Ok(None)
    }

    fn count(&self, chunk: &Chunk, tallies: &mut [Tally]) -> Result<()> {
        let ((layout, fields), cells) = (&self.files[chunk.file], chunk.cells()?);
        layout.check(cells, chunk.file)?;
        for (tally, field) in
            tallies.iter_mut().zip(fields).filter_map(|(tally, field)| Some((tally, (*field)?)))
        {
            for record in &cells.tokens.records {
                let text = cells.text(cells.tokens.fields_of(record)[field]).trim();
                if !text.is_empty() && !self.from.null_values.iter().any(|null| null == text) {
                    tally.add(text, place(chunk.file, record.line), &self.from);
                }
            }
        }
        Ok(())
    }
}

fn describe(file: &str, place: i64) -> String {
    format!("{file}, line {}", split_place(place).1)
}

#[async_trait]
impl Source for Reader {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        let conventions = self.conventions();
        let parser = |((column, &index), &guessed): ((&Column, &usize), &bool)| {
            let reading = conventions
                .reading(&self.tallies[index], column.kind, guessed)
                .map_err(|error| error.in_column(&column.name))?;
            Ok(ColumnParser { name: column.name.clone(), kind: column.kind, reading, guessed })
        };
        let parsers: Vec<_> =
            read.columns.iter().zip(&read.indexes).zip(&read.guessed).map(parser).collect::<Result<_>>()?;
        let (input, attempt, blank_rows, cursor) =
            (self.input.clone(), self.attempt.clone(), self.blank_rows.clone(), Mutex::default());
        attempt.start_reading(input.size());
        blank_rows.store(0, Relaxed);
        let next = Arc::new(move || {
            let Some(chunk) = input.next(&cursor)? else { return Ok(None) };
            let ((layout, fields), cells) = (&input.files[chunk.file], chunk.cells()?);
            layout.check(cells, chunk.file)?;
            let fields: Vec<_> =
                read.indexes.iter().map(|&index| fields.get(index).copied().flatten()).collect();
            let rows = parse::rows(cells, chunk.file, &parsers, &fields, &input.from.null_values)?;
            blank_rows.fetch_add(chunk.tokens.blank.len() as u64, Relaxed);
            attempt.advance(rows.places.len(), chunk.size());
            Ok::<_, Error>(Some(Batch::Arrow(rows)))
        });
        let part = || {
            stream::try_unfold(next.clone(), async |next| {
                let call = next.clone();
                Ok(spawn_blocking(move || call()).await??.map(|batch| (batch, next)))
            })
        };
        Ok((0..read.parts).map(|_| part().boxed()).collect())
    }

    async fn reconsider(&mut self) -> Result<bool> {
        if self.is_complete {
            return Ok(false);
        }
        let (before, cursor) = (self.conclusions(), Arc::new(Mutex::default()));
        let mut tallies = vec![Tally::default(); self.tallies.len()];
        // A chunk at a time, so that a cancelled task stops here too.
        loop {
            let (input, cursor) = (self.input.clone(), cursor.clone());
            let counted = move || {
                Ok::<_, Error>((
                    input.next(&cursor)?.map(|chunk| input.count(&chunk, &mut tallies)).transpose()?,
                    tallies,
                ))
            };
            let more;
            (more, tallies) = spawn_blocking(counted).await??;
            if more.is_none() {
                break;
            }
        }
        (self.tallies, self.is_complete) = (tallies, true);
        self.decide_kinds();
        Ok(self.conclusions() != before)
    }

    fn places(&self) -> Box<dyn Fn(i64) -> String + Send + Sync> {
        let input = self.input.clone();
        Box::new(move |place| {
            describe(
                input.files.get(split_place(place).0).map_or("", |(layout, _)| &layout.found.name),
                place,
            )
        })
    }

    fn notes(&self) -> Vec<String> {
        let blank = self.blank_rows.load(Relaxed);
        Vec::from_iter((blank > 0).then(|| format!("skipped {}", count_of(blank, "blank row"))))
    }
}
