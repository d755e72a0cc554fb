//! A lookup. A small table is read whole. Of a large one, the keys that a batch lacks are fetched
//! together, and kept within a bound. Keys are matched here, exactly, whatever the database's collation.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_array::ArrayRef;
use async_trait::async_trait;
use futures::TryStreamExt;
use futures::future::{join_all, try_join_all};
use tideload_common::definition;
use tokio::sync::Mutex;

use super::Stage;
use super::layer::{Input, Maker};
use crate::batch::{ColumnBuilder, ColumnReader, Faults, convert};
use crate::column::{self, Column, Kind};
use crate::error::{Error, Result};
use crate::source::{Read, Shape, Source, rows_of};
use crate::value::{Value, describe_key, number, parse_bytes};

/// The connections over which a large table is asked at once.
const CONNECTIONS: usize = 4;
/// The cache holds up to twice this.
const GENERATION_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 100;

#[derive(Clone)]
enum Found {
    Nothing,
    One(Option<Box<str>>),
    Several,
}

#[derive(Default)]
struct Generation {
    entries: HashMap<Box<str>, Found>,
    bytes: usize,
}

/// The side that is looked in.
pub struct Table {
    name: String,
    keys: Vec<Column>,
    /// What it gives.
    pub value: Column,
    default: Option<Option<String>>,
    /// All its rows, if they are few.
    whole: Generation,
    remote: Option<Remote>,
}

/// A table that is asked for the keys that are wanted.
struct Remote {
    sources: Vec<Mutex<Box<dyn Source>>>,
    /// Which of them is next.
    next: AtomicUsize,
    /// The values in one statement.
    most_asked: usize,
    /// The keys' columns and then the value's.
    read: Read,
    /// What has been fetched: the newer and the older.
    generations: Mutex<[Generation; 2]>,
}

/// Adds a part of a key, in a form that is the same for equal values.
fn spell(value: Value, column: &Column, key: &mut String) {
    let base = column.native.as_ref().map_or("", |native| &native.base);
    // Writing to a string cannot fail.
    let _ = match value {
        Value::Text(text) if ["character", "bpchar", "char", "nchar"].contains(&base) => {
            key.write_str(text.trim_end_matches(' '))
        }
        Value::Text(text) if ["uuid", "uniqueidentifier"].contains(&base) => {
            key.write_str(&text.to_lowercase())
        }
        Value::Text(text) => key.write_str(text),
        Value::Decimal(digits) => key.write_str(number::shortest(digits)),
        Value::Integer(number) => key.write_str(itoa::Buffer::new().format(number)),
        other => write!(key, "{other}"),
    };
}

/// Sets `key` to that of a row, unless a part of it is NULL.
fn key_of(readers: &[ColumnReader], columns: &[Column], row: usize, key: &mut String) -> bool {
    key.clear();
    readers.iter().zip(columns).all(|(reader, column)| {
        spell(reader.get(row), column, key);
        if columns.len() > 1 {
            let _ = write!(key, ":{};", key.len());
        }
        reader.get(row) != Value::Null
    })
}

impl Generation {
    fn note(&mut self, key: &str, found: Found) {
        self.bytes +=
            ENTRY_BYTES + key.len() + if let Found::One(Some(text)) = &found { text.len() } else { 0 };
        let is_second = matches!(self.entries.get(key), Some(Found::One(_) | Found::Several));
        self.entries.insert(key.into(), if is_second { Found::Several } else { found });
    }

    /// Takes in what `read` gives: with `only_asked`, the keys that it has entries for, and otherwise
    /// all, for as long as they fit. Says whether it has come to the end.
    async fn fill(&mut self, source: &mut dyn Source, read: Read, only_asked: bool) -> Result<bool> {
        let (columns, mut key) = (read.columns.clone(), String::new());
        let mut batches = rows_of(source.read(read).await?);
        while let Some(rows) = batches.try_next().await? {
            let (rows, width) = (rows.sound()?, columns.len() - 1);
            let readers = ColumnReader::all(&rows.columns, &columns);
            for row in 0..rows.places.len() {
                if key_of(&readers[..width], &columns[..width], row, &mut key)
                    && (!only_asked || self.entries.contains_key(&*key))
                {
                    self.note(&key, Found::One(readers[width].get(row).to_text().map(Into::into)));
                }
            }
            if !only_asked && self.bytes > GENERATION_BYTES {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn wanted(shape: &Shape, lookup: &definition::Lookup) -> Result<Read> {
    let names = lookup.matches.0.keys().chain(&lookup.value);
    let inputs =
        names.map(|name| Ok(Input::natural(shape, column::require(&shape.columns, name, &shape.name)?)));
    Ok(Input::read(&inputs.collect::<Result<Vec<_>>>()?, shape))
}

impl Table {
    /// Fixed values, or with none `default` for every row.
    pub fn of_values(name: &str, lookup: &definition::Lookup) -> Self {
        let (values, mut whole) = (lookup.values.iter().flatten(), Generation::default());
        let given = values.clone().map(|(_, value)| value).chain(&lookup.default).flatten();
        let kind = if given.clone().count() > 0
            && given.clone().all(|text| number::canonical_integer(text).is_some())
        {
            Kind::INTEGER
        } else {
            Kind::TEXT
        };
        values.for_each(|(key, value)| whole.note(key, Found::One(value.as_deref().map(Into::into))));
        let keys = lookup.matches.0.keys().map(|name| Column::new(name, Kind::TEXT)).collect();
        Self {
            name: format!("the lookup `{name}`"),
            keys,
            value: Column::new(name, kind),
            default: lookup.default.clone(),
            whole,
            remote: None,
        }
    }

    /// `open` gives a new connection each time: a read that is broken off leaves its own unusable.
    pub async fn open<F: Future<Output = Result<Box<dyn Source>>>>(
        lookup: &definition::Lookup,
        open: impl Fn() -> F,
    ) -> Result<Self> {
        let (mut source, mut whole, mut remote) = (open().await?, Generation::default(), None);
        let mut read = wanted(source.shape(), lookup)?;
        let mut filled = whole.fill(&mut *source, read.clone(), false).await;
        if filled.as_ref().is_err_and(|error| error.is_misfit) && source.reconsider().await? {
            (whole, read) = (Generation::default(), wanted(source.shape(), lookup)?);
            filled = whole.fill(&mut *source, read.clone(), false).await;
        }
        let (name, mut keys) = (source.shape().name.clone(), read.columns.to_vec());
        if !filled.map_err(|error| foreign(error, &*source))? {
            // A server that has no connection to spare is asked over fewer.
            let more = if source.shape().stage == Stage::Selected { CONNECTIONS - 1 } else { 0 };
            let most_asked = source.shape().most_sought.max(1000);
            drop(source);
            let (first, more) = tokio::join!(open(), join_all((0..more).map(|_| open())));
            let sources = [first?].into_iter().chain(more.into_iter().flatten()).map(Mutex::new).collect();
            whole = Generation::default();
            remote =
                Some(Remote { sources, next: 0.into(), most_asked, read, generations: Mutex::default() });
        }
        let value = Column { nullable: true, ..keys.remove(keys.len() - 1) };
        if let Some(default) =
            lookup.default.iter().flatten().find(|text| !ColumnBuilder::holds(value.kind, Value::Text(text)))
        {
            return Err(Error::definition(format!(
                "the default {default:?} is not {}, like {:?} of {name}",
                value.kind, value.name
            )));
        }
        Ok(Self { name, keys, value, default: lookup.default.clone(), whole, remote })
    }
}

/// An error in the lookup's rows, which are not the load's.
fn foreign(error: Error, source: &dyn Source) -> Error {
    let mut error = error.located(&source.shape().name, &*source.places());
    error.is_misfit = false;
    error
}

impl Remote {
    /// An entry for each of these rows' keys.
    async fn fetch(&self, arrays: &[ArrayRef], keys: &[Column]) -> Result<Generation> {
        let (readers, mut key) = (ColumnReader::all(arrays, keys), String::new());
        let (mut known, mut missing) = (Generation::default(), Vec::new());
        let generations = self.generations.lock().await;
        for row in 0..arrays[0].len() {
            if key_of(&readers, keys, row, &mut key) && !known.entries.contains_key(&*key) {
                let found = generations.iter().find_map(|generation| generation.entries.get(&*key));
                missing.extend(found.is_none().then(|| (key.clone(), row)));
                known.note(&key, found.cloned().unwrap_or(Found::Nothing));
            }
        }
        drop(generations);
        let pages = try_join_all(
            missing.chunks((self.most_asked / keys.len()).max(1)).map(|page| self.ask(page, &readers)),
        )
        .await?;
        let mut generations = self.generations.lock().await;
        for page in pages {
            if generations[0].bytes > GENERATION_BYTES {
                *generations = [Generation::default(), std::mem::take(&mut generations[0])];
            }
            generations[0].bytes += page.bytes;
            generations[0].entries.extend(page.entries.clone());
            known.entries.extend(page.entries);
        }
        Ok(known)
    }

    /// For keys, each with a row that has it.
    async fn ask(&self, page: &[(String, usize)], readers: &[ColumnReader<'_>]) -> Result<Generation> {
        let texts = |reader: &ColumnReader| {
            page.iter().filter_map(|(_, row)| reader.get(*row).to_text()).collect::<BTreeSet<_>>()
        };
        let among = self
            .read
            .indexes
            .iter()
            .zip(readers)
            .map(|(&index, reader)| (index, texts(reader).into_iter().collect()));
        let (read, mut is_second) = (Read { among: among.collect(), ..self.read.clone() }, false);
        let mut source = self.sources[self.next.fetch_add(1, Relaxed) % self.sources.len()].lock().await;
        loop {
            let mut asked = Generation::default();
            page.iter().for_each(|(key, _)| asked.note(key, Found::Nothing));
            match asked.fill(&mut **source, read.clone(), true).await {
                Err(error) if error.is_misfit && !is_second && source.reconsider().await? => is_second = true,
                filled => return filled.map(|_| asked).map_err(|error| foreign(error, &**source)),
            }
        }
    }
}

/// A table, and the row's columns that are looked for in it.
pub struct Lookup {
    table: Arc<Table>,
    inputs: Vec<Input>,
}

impl Lookup {
    pub fn new(table: Arc<Table>, shape: &Shape, names: &[String]) -> Result<Self> {
        let input = |(name, theirs): (&String, &Column)| {
            let ours = Input::natural(shape, column::require(&shape.columns, name, &shape.name)?);
            // What a file spells is taken as the lookup's type; against a whole number, what is none is just not found.
            let follows = shape.columns[ours.index].native.is_none()
                && !matches!(theirs.kind, Kind::Integer(_) | Kind::Other);
            let kind = if matches!(theirs.kind, Kind::Text(_)) { Kind::TEXT } else { theirs.kind };
            Ok(if follows { Input { kind, guessed: false, ..ours } } else { ours })
        };
        Ok(Self { inputs: names.iter().zip(&table.keys).map(input).collect::<Result<_>>()?, table })
    }
}

#[async_trait]
impl Maker for Lookup {
    fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    fn waits(&self) -> bool {
        self.table.remote.is_some()
    }

    async fn make(&self, inputs: &[ArrayRef], count: usize) -> Result<(ArrayRef, Faults)> {
        let Table { name, keys, value, default, whole, remote } = &*self.table;
        let own = || inputs.iter().zip(&self.inputs);
        let (arrays, misfits): (Vec<_>, Vec<_>) =
            own().zip(keys).map(|((array, input), key)| convert(array, input.kind, key.kind)).unzip();
        let misfits: BTreeSet<usize> = misfits.into_iter().flatten().map(|(row, _)| row).collect();
        let fetched = match remote {
            Some(remote) => Some(remote.fetch(&arrays, keys).await?),
            None => None,
        };
        let entries = &fetched.as_ref().unwrap_or(whole).entries;
        let (readers, mut key) = (ColumnReader::all(&arrays, keys), String::new());
        let (mut values, mut faults) = (ColumnBuilder::new(value.kind, count), Vec::new());
        for row in 0..count {
            let has_key = key_of(&readers, keys, row, &mut key);
            let found = match (entries.get(&*key).filter(|_| has_key), default) {
                (Some(Found::One(text)), _) => Ok(text.as_deref()),
                (Some(Found::Several), _) => Err("several rows"),
                (_, Some(default)) => Ok(default.as_deref()),
                _ if !has_key && !misfits.contains(&row) => Ok(None),
                _ => Err("no row"),
            };
            let appended = match found {
                Ok(Some(text)) if values.append_plain(text) => Ok(()),
                Ok(Some(text)) if value.kind == Kind::Bytes => {
                    values.append(Value::Bytes(&parse_bytes(text).unwrap_or_else(|| text.into())))
                }
                Ok(text) => values.append(text.map_or(Value::Null, Value::Text)),
                Err(count) => {
                    let parts = own().zip(keys).map(|((array, input), key)| {
                        (key.name.as_str(), ColumnReader::new(array, input.kind).get(row))
                    });
                    Err(Error::bad_row(format!(
                        "{name} has {count} with {}",
                        describe_key(parts).unwrap_or_default()
                    )))
                }
            };
            if let Err(error) = appended {
                values.append_null();
                faults.push((row, error));
            }
        }
        Ok((values.finish(), faults))
    }
}
