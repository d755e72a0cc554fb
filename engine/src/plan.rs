//! Decides how a source meets its target: which column goes where, the mode, the key, and what is
//! staged beside the data. No I/O.

use tideload_common::definition::{self, Mode};
use tideload_common::suggest;

use crate::batch::Encoding;
use crate::column::{self, Column, Kind};
use crate::destination::{Destination, Target};
use crate::error::{Error, Result};
use crate::source::{Read, Shape};

/// The staged columns that are ours, in the order in which they follow the data.
pub const POSITION: &str = "_tideload_position";
pub const HASH: &str = "_tideload_hash";
pub const EARLIER_HASH: &str = "_tideload_earlier_hash";
pub const PLACE: &str = "_tideload_place";

#[derive(Clone, Debug)]
pub struct Plan {
    pub target: Target,
    pub mode: Mode,
    /// The target's columns that are written.
    pub columns: Vec<Column>,
    /// For each of them, the source's column and its index there.
    pub sources: Vec<(usize, Column)>,
    guessed: Vec<bool>,
    /// As indexes into `columns`. Empty where there is none.
    pub key: Vec<usize>,
    /// The source cannot hold one key twice.
    pub key_is_distinct: bool,
    /// The target cannot hold one key twice.
    pub key_is_indexed: bool,
    /// The columns that identify a row in the source, as indexes into `columns`.
    pub source_key: Vec<usize>,
    pub allow_empty: bool,
    pub encoding: Encoding,
    /// Our columns that follow the data, apart from `PLACE`.
    pub extras: Vec<Column>,
    pub notes: Vec<String>,
}

impl Plan {
    /// `may_append` says whether a load with neither a mode nor a key is safe to append.
    pub fn new(
        shape: &Shape,
        target: Target,
        to: &definition::Destination,
        may_append: bool,
        destination: &dyn Destination,
    ) -> Result<Self> {
        if shape.identity.is_some() && shape.identity == target.identity {
            return Err(Error::definition(format!("{} is both the source and the target", target.name)));
        }
        let mut plan = Self {
            target,
            mode: Mode::Append,
            columns: Vec::new(),
            sources: Vec::new(),
            guessed: Vec::new(),
            key: Vec::new(),
            key_is_distinct: false,
            key_is_indexed: false,
            source_key: Vec::new(),
            allow_empty: to.allow_empty,
            encoding: Encoding::Arrow,
            extras: Vec::new(),
            notes: Vec::new(),
        };
        plan.map_columns(shape, destination)?;
        plan.choose_key_and_mode(shape, to, may_append)?;
        Ok(plan)
    }

    fn map_columns(&mut self, shape: &Shape, destination: &dyn Destination) -> Result<()> {
        let target = &self.target;
        for (index, source) in shape.columns.iter().enumerate() {
            let existing = column::find(&target.columns, &source.name);
            if target.exists && existing.is_none() {
                let nearest =
                    suggest::nearest(&source.name, target.columns.iter().map(|column| &column.name));
                return Err(Error::definition(format!(
                    "{} has no column for {:?} of {}",
                    target.name, source.name, shape.name
                ))
                .help(format!("add the column to the table, or rename it in the source ({nearest})")));
            }
            if existing.is_some_and(|existing| target.generated.contains(&existing)) {
                self.notes
                    .push(format!("{:?} is computed by the target, so it was not written", source.name));
                continue;
            }
            let planned =
                destination.column_for(source, existing.map(|existing| &target.columns[existing]))?;
            if let Some(twin) = self.columns.iter().position(|column| column.name == planned.column.name) {
                let names = format!("{:?} and {:?}", self.sources[twin].1.name, source.name);
                return Err(Error::definition(format!(
                    "{names} of {} would be one column in {}",
                    shape.name, target.name
                )));
            }
            if matches!((source.kind, planned.column.kind), (Kind::Timestamp(_), Kind::Instant(_))) {
                self.notes
                    .push(format!("{:?} has no time zone in the source, and was taken as UTC", source.name));
            }
            self.columns.push(planned.column);
            self.guessed.push(planned.guessed);
            self.sources.push((index, source.clone()));
        }
        if self.columns.is_empty() {
            return Err(Error::definition(format!("{} has no column to load", shape.name)));
        }
        self.source_key =
            shape.key.iter().map(|&index| self.column_of(index)).collect::<Option<_>>().unwrap_or_default();
        Ok(())
    }

    /// The written column that the source's column `index` feeds.
    pub fn column_of(&self, index: usize) -> Option<usize> {
        self.sources.iter().position(|(source, _)| *source == index)
    }

    /// The written columns that are these of the target's, if all of them are written.
    fn written(&self, target_columns: &[usize]) -> Option<Vec<usize>> {
        let written = |&index: &usize| {
            self.columns.iter().position(|column| column.name == self.target.columns[index].name)
        };
        target_columns.iter().map(written).collect()
    }

    fn choose_key_and_mode(
        &mut self,
        shape: &Shape,
        to: &definition::Destination,
        may_append: bool,
    ) -> Result<()> {
        let given = to
            .key
            .iter()
            .map(|name| column::require(&self.columns, name, &shape.name))
            .collect::<Result<Vec<_>>>()?;
        let primary = self.written(&self.target.primary_key).unwrap_or_default();
        // With any key of the target's, `replace` leaves surviving rows, and what refers to them, in place.
        let unique = self
            .target
            .unique
            .iter()
            .filter(|_| to.mode == Some(Mode::Replace))
            .filter_map(|unique| self.written(unique));
        let required = unique.filter(|unique| unique.iter().all(|&column| !self.columns[column].nullable));
        let mut keys = [given, primary].into_iter().chain(required).chain([self.source_key.clone()]);
        let key = keys.find(|key| !key.is_empty()).unwrap_or_default();
        self.mode = match to.mode {
            Some(Mode::Upsert) if key.is_empty() => {
                return Err(Error::definition(format!(
                    "`upsert` needs a key, and neither {} nor {} gives one",
                    shape.name, self.target.name
                ))
                .help("name the columns that identify a row with `to.key` (--key)"));
            }
            Some(mode) => mode,
            None if !key.is_empty() => Mode::Upsert,
            None if may_append => Mode::Append,
            None => {
                return Err(Error::definition(format!(
                    "{} already has rows, and no key says which of them are the same",
                    self.target.name
                ))
                .help("choose --mode append or --mode replace, or give --key to upsert"));
            }
        };
        let within_key =
            |columns: &[usize]| !columns.is_empty() && columns.iter().all(|column| key.contains(column));
        self.key_is_indexed = self
            .target
            .unique
            .iter()
            .any(|unique| self.written(unique).is_some_and(|unique| within_key(&unique)));
        self.key_is_distinct =
            within_key(&self.source_key) && self.source_key.iter().all(|&column| self.keeps_apart(column));
        // Without a `key` of its own, an append makes no primary key that a second run would break.
        if self.mode != Mode::Append || (!self.target.exists && !to.key.is_empty()) {
            self.key = key;
        }
        Ok(())
    }

    /// Whether values that differ in the source are sure to differ in the target.
    fn keeps_apart(&self, column: usize) -> bool {
        let (source, target) = (&self.sources[column].1, &self.columns[column]);
        let same_kind = std::mem::discriminant(&source.kind) == std::mem::discriminant(&target.kind);
        let comparison = |column: &Column| {
            column.native.as_ref().map(|native| (native.base.clone(), native.collation.clone()))
        };
        match source.kind {
            _ if !same_kind => false,
            Kind::Integer(_) => true,
            _ => comparison(source) == comparison(target),
        }
    }

    /// Passes rows through undecoded, if both sides can.
    pub fn try_encoding(&mut self, encoding: Encoding, destination: &dyn Destination) {
        if self
            .sources
            .iter()
            .zip(&self.columns)
            .all(|((_, source), target)| destination.takes(encoding, source, target))
        {
            self.encoding = encoding;
        }
    }

    /// Whether a column's text may be something that its target type does not take.
    pub fn casts(&self, column: usize) -> bool {
        let (source, target) = (&self.sources[column].1, &self.columns[column]);
        let base = |column: &Column| {
            column
                .native
                .as_ref()
                .filter(|native| native.built_in)
                .map(|native| (native.system, native.base.clone()))
        };
        target.kind == Kind::Other && (base(source).is_none() || base(source) != base(target))
    }

    /// Whether one key may come twice, so that the latest row must be picked.
    pub fn deduplicates(&self) -> bool {
        self.mode != Mode::Append && !self.key.is_empty() && !self.key_is_distinct
    }

    /// Whether each staged row carries its place: to order rows, or to name the one that the
    /// destination refuses. A new table with no key refuses none.
    pub fn stages_places(&self) -> bool {
        self.target.exists
            || !self.extras.is_empty()
            || !(self.key.is_empty() || self.key_is_distinct && self.key_is_required())
    }

    fn key_is_required(&self) -> bool {
        self.key.iter().all(|&column| !self.sources[column].1.nullable)
    }

    /// All staged columns.
    pub fn staged(&self) -> Vec<Column> {
        let place = self.stages_places().then(|| Column::new(PLACE, Kind::INTEGER));
        self.columns.iter().chain(&self.extras).cloned().chain(place).collect()
    }

    pub fn read(&self, parts: usize) -> Read {
        let wanted = |((_, source), target): (&(usize, Column), &Column)| Column {
            kind: target.kind,
            ..source.clone()
        };
        Read {
            indexes: self.sources.iter().map(|(index, _)| *index).collect(),
            columns: self.sources.iter().zip(&self.columns).map(wanted).collect(),
            guessed: self.guessed.clone(),
            encoding: self.encoding,
            places: self.stages_places(),
            since: None,
            parts,
        }
    }
}
