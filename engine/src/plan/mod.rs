//! Decides how a source meets its target: which column goes where, the mode, the key, what the
//! target needs changed, and what is staged beside the data. No I/O.

mod evolve;
mod key;
mod mapping;

pub use evolve::Remembered;
use tideload_common::definition::{self, Mode, SchemaChanges, Step};

use self::mapping::Mapped;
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

/// What a plan is made from.
pub struct Brief<'a> {
    pub step: &'a Step,
    pub shape: &'a Shape,
    pub target: &'a Target,
    /// Tells apart the tables of one task.
    pub slot: usize,
    /// The step is for many tables, and not each has every column that it names.
    pub is_one_of_many: bool,
    /// A load with neither a mode nor a key is safe to append.
    pub may_append: bool,
    /// The target of an incremental step is to be replaced.
    pub refreshes: bool,
    /// The source's columns as the last load found them.
    pub remembered: Option<&'a Remembered>,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub slot: usize,
    /// With the columns that `added` and `widened` will have given it.
    pub target: Target,
    pub to: definition::Destination,
    pub mode: Mode,
    /// Its ordinary mode is `append`, whatever this run does.
    pub appends: bool,
    /// The staged data: the `written` columns of the target, then those that only order the rows.
    pub columns: Vec<Column>,
    pub written: usize,
    /// For each of `columns`, the source's column and its index there.
    pub sources: Vec<(usize, Column)>,
    guessed: Vec<bool>,
    /// As indexes into `columns`, like all that follow. Empty where there is none.
    pub key: Vec<usize>,
    /// The source cannot hold one key twice.
    pub key_is_distinct: bool,
    /// The target cannot hold one key twice.
    pub key_is_indexed: bool,
    /// The columns that identify a row in the source.
    pub source_key: Vec<usize>,
    pub latest_by: Option<usize>,
    pub watermark: Option<usize>,
    /// The column whose numbers we make, if the target does not.
    pub assigned_id: Option<Column>,
    /// The target's columns to add and to widen, and the indexes to create, each by its columns' names.
    pub added: Vec<Column>,
    pub widened: Vec<Column>,
    pub indexes: Vec<Vec<String>>,
    pub encoding: Encoding,
    /// Bad rows are staged too.
    pub rejects: bool,
    /// Its table is one of several that the rows of one source choose.
    pub is_routed: bool,
    /// The rows are written as they come, in the commit's transaction.
    pub is_direct: bool,
    /// The name of the staging table that several tasks fill.
    pub shared_staging: Option<String>,
    /// What is added to the source's places, so that those of a part follow those of the parts before.
    pub first_place: i64,
    /// Nothing will be committed.
    pub is_rehearsal: bool,
    /// The rows come from files, which have an order.
    pub is_ordered: bool,
    /// A column is computed, or may be bad, so it says less of its row than the source does.
    pub is_derived: bool,
    has_checks: bool,
    /// Our columns that follow the data, apart from `PLACE`.
    pub extras: Vec<Column>,
    pub notes: Vec<String>,
}

impl Plan {
    pub fn new(brief: &Brief, destination: &dyn Destination) -> Result<Self> {
        let (shape, target, to) = (brief.shape, brief.target, brief.step.to.clone().unwrap_or_default());
        if shape.includes(target) {
            return Err(Error::definition(format!("{} is both the source and the target", target.name)));
        }
        let mut plan = Self {
            slot: brief.slot,
            target: target.clone(),
            to,
            rejects: brief.step.rejects(),
            is_routed: !brief.step.routes().is_empty(),
            is_ordered: shape.stage < crate::transform::Stage::Selected || !shape.is_typed,
            has_checks: !brief.step.checks.is_empty(),
            ..Self::default()
        };
        let mut mapped = mapping::map(brief, destination.folds_names())?;
        plan.leave_out_unwritable(&mut mapped, shape)?;
        let key = plan.choose_key_and_mode(brief, &mapped)?;
        if plan.mode == Mode::Delete {
            mapped.retain(|column| key.contains(&column.name));
        }
        for column in &mapped {
            let lists = std::iter::once(&key).chain(&plan.to.indexes);
            let indexed = lists
                .filter(|names| names.iter().any(|name| column::folded(name) == column::folded(&column.name)))
                .map(Vec::len)
                .max();
            plan.add_written(column, indexed.unwrap_or(0), brief, destination)?;
        }
        plan.written = plan.columns.len();
        plan.is_derived = plan.rejects || plan.sources.iter().any(|(_, source)| source.is_hidden);
        plan.note_lost_columns(brief)?;
        plan.source_key =
            shape.key.iter().map(|&index| plan.column_of(index)).collect::<Option<_>>().unwrap_or_default();
        plan.settle_key(&key)?;
        if let Some(name) = plan.to.latest_by.clone().filter(|_| plan.to.dataset.is_none()) {
            let by_target = column::find(&plan.columns, &name).map(Ok);
            plan.latest_by = Some(by_target.unwrap_or_else(|| {
                plan.carry(column::require(&shape.columns, &name, &shape.name)?, shape, destination)
            })?);
        }
        if let Some(index) =
            plan.latest_by.filter(|&index| matches!(plan.columns[index].kind, crate::column::Kind::Text(_)))
        {
            plan.sources[index].1.check_order().map_err(Error::definition)?;
        }
        plan.plan_id(destination)?;
        plan.plan_indexes(brief.is_one_of_many)?;
        if !target.exists {
            let in_indexes =
                plan.indexes.iter().flatten().filter_map(|name| column::find(&plan.columns, name));
            let indexed: Vec<usize> = in_indexes.chain(plan.key.iter().copied()).collect();
            destination.fit_row(&mut plan.columns, &indexed);
        }
        Ok(plan)
    }

    /// The column that says which of two rows with one key is the newer.
    pub fn newer_by(&self) -> Option<usize> {
        self.latest_by.or(self.watermark)
    }

    /// Drops the columns that the target computes, and by `schema_changes` those that it lacks.
    fn leave_out_unwritable(&mut self, mapped: &mut Vec<Mapped>, shape: &Shape) -> Result<()> {
        let (target, to) = (&self.target, &self.to);
        let is_new = |column: &&Mapped| {
            target.has_columns() && column.existing.is_none() && to.mode != Some(Mode::Delete)
        };
        let none_match = mapped.iter().filter(is_new).count() == mapped.len();
        if let Some(column) =
            mapped.iter().find(is_new).filter(|_| none_match || to.schema_changes == SchemaChanges::Fail)
        {
            let nearest = tideload_common::suggest::nearest(
                &column.name,
                target.columns.iter().map(|column| &column.name),
            );
            return Err(Error::definition(format!(
                "{} has no column for {:?} of {}",
                target.name, column.name, shape.name
            ))
            .help(format!("add the column to the table, or `rename` it ({nearest})")));
        }
        mapped.retain(|column| {
            let reason = match column.existing {
                Some(existing) if target.generated.contains(&existing) => "is computed by the target",
                None if is_new(&column) && to.schema_changes == SchemaChanges::Ignore => {
                    "is not in the target"
                }
                _ => return true,
            };
            self.notes.push(format!("{:?} {reason}, so it was not written", column.name));
            false
        });
        if mapped.is_empty() {
            Err(Error::definition(format!("{} has no column to load", shape.name)))
        } else {
            Ok(())
        }
    }

    /// `indexed` is the number of columns in the widest index that it is part of.
    fn add_written(
        &mut self,
        mapped: &Mapped,
        indexed: usize,
        brief: &Brief,
        destination: &dyn Destination,
    ) -> Result<()> {
        let source = &brief.shape.columns[mapped.index];
        let mut wanted = Column { name: mapped.name.clone(), is_hidden: false, ..source.clone() };
        // As numbers, the keys 1.1 and 1.10 of a file would be one.
        let is_spelt = indexed > 0 && source.native.is_none() && matches!(source.kind, Kind::Decimal(_));
        if let Some(kind) = mapped.kind.or(is_spelt.then_some(Kind::TEXT)) {
            (wanted.kind, wanted.native) = (kind, None);
        }
        let mut planned = match mapped.existing {
            None => destination.column_for(&wanted, None, indexed)?,
            Some(existing) => {
                if mapped.kind.is_none() {
                    self.follow_source_type(source, existing, brief, || {
                        Ok(destination.column_for(&wanted, None, indexed)?.column)
                    })?;
                }
                destination.column_for(&wanted, Some(&self.target.columns[existing]), indexed)?
            }
        };
        // A size that was asked for is kept to, also where the target's own type has none.
        if let (Some(kind @ Kind::Text(_)), Kind::Text(None))
        | (Some(kind @ Kind::Decimal(_)), Kind::Decimal(None)) = (mapped.kind, planned.column.kind)
        {
            planned.column.kind = kind;
        }
        planned.guessed &= wanted.kind == source.kind && mapped.kind.is_none();
        if mapped.existing.is_none() && self.target.has_columns() {
            self.add_to_target(planned.column.clone());
        }
        if matches!(planned.column.kind, Kind::Instant(_)) && !matches!(source.kind, Kind::Instant(_)) {
            self.notes.push(format!("a value of {:?} that has no time zone was taken as UTC", source.name));
        }
        self.columns.push(planned.column);
        self.guessed.push(planned.guessed);
        self.sources.push((mapped.index, source.clone()));
        Ok(())
    }

    fn add_to_target(&mut self, column: Column) {
        self.notes.push(format!("added the column {:?}", column.name));
        self.target.columns.push(column.clone());
        self.added.push(column);
    }

    /// The staged column that holds the source's column `index`, which is added if it is not written.
    pub fn carry(&mut self, index: usize, shape: &Shape, destination: &dyn Destination) -> Result<usize> {
        if let Some(column) = self.column_of(index) {
            return Ok(column);
        }
        self.add_carried(
            index,
            &Column { name: format!("_tideload_carried_{index}"), ..shape.columns[index].clone() },
            shape,
            destination,
        )
    }

    /// Stages the source's column `index` once more, as its text, under a name that depends on its own alone.
    pub fn carry_text(
        &mut self,
        index: usize,
        shape: &Shape,
        destination: &dyn Destination,
    ) -> Result<usize> {
        let own = column::folded(&shape.columns[index].name);
        let name =
            if own.len() > 40 { format!("{:016x}", xxhash_rust::xxh3::xxh3_64(own.as_bytes())) } else { own };
        let carried = self.add_carried(
            index,
            &Column::new(&format!("_tideload_text_{name}"), Kind::TEXT),
            shape,
            destination,
        )?;
        self.guessed[carried] = false;
        Ok(carried)
    }

    fn add_carried(
        &mut self,
        index: usize,
        column: &Column,
        shape: &Shape,
        destination: &dyn Destination,
    ) -> Result<usize> {
        let planned = destination.column_for(column, None, 0)?;
        self.columns.push(planned.column);
        self.guessed.push(planned.guessed);
        self.sources.push((index, shape.columns[index].clone()));
        Ok(self.columns.len() - 1)
    }

    fn column_of(&self, index: usize) -> Option<usize> {
        self.sources.iter().position(|(source, _)| *source == index)
    }

    pub fn written(&self) -> &[Column] {
        &self.columns[..self.written]
    }

    /// The written columns that the target would otherwise number, each with its sequence.
    pub fn numbered(&self) -> impl Iterator<Item = (&Column, &String)> {
        let numbered = self.target.numbered.iter();
        numbered
            .filter_map(|(column, sequence)| Some((&self.columns[self.staged_as(&[*column])?[0]], sequence)))
            .filter(|(column, _)| column.kind.is_number())
    }

    fn plan_id(&mut self, destination: &dyn Destination) -> Result<()> {
        let Some(name) = self.to.assign_id.clone() else { return Ok(()) };
        if column::find(self.written(), &name).is_some() {
            return Err(Error::definition(format!("`assign_id` would overwrite the source's own {name:?}"))
                .help("give it another name"));
        }
        self.assigned_id = match column::find(&self.target.columns, &name) {
            Some(existing) if self.target.numbered.iter().any(|(numbered, _)| *numbered == existing) => None,
            Some(existing) => Some(self.target.columns[existing].clone()),
            None if self.target.exists => {
                return Err(Error::definition(format!("{} has no column {name:?} for `assign_id`", self.target.name))
                    .help("add it, with a number for each row that is there; a new table gets it as its primary key"));
            }
            None => Some(destination.column_for(&Column::new(&name, Kind::INTEGER), None, 1)?.column),
        };
        Ok(())
    }

    fn plan_indexes(&mut self, may_lack: bool) -> Result<()> {
        let (target, own_id) = (&self.target, self.assigned_id.iter().cloned());
        let columns: Vec<Column> = if target.exists {
            target.columns.clone()
        } else {
            self.written().iter().cloned().chain(own_id).collect()
        };
        for names in self.to.indexes.iter().filter(|names| !names.is_empty()) {
            match names
                .iter()
                .map(|name| column::require(&columns, name, &target.name))
                .collect::<Result<Vec<_>>>()
            {
                Ok(index) if target.indexed.contains(&index) => {}
                Ok(index) => {
                    self.indexes.push(index.into_iter().map(|column| columns[column].name.clone()).collect())
                }
                Err(_) if may_lack => {}
                Err(error) => return Err(error),
            }
        }
        self.indexes.sort();
        self.indexes.dedup();
        Ok(())
    }

    /// Passes rows through undecoded, if both sides can.
    pub fn try_encoding(&mut self, encoding: Encoding, destination: &dyn Destination) {
        let mut pairs = self.sources.iter().zip(&self.columns);
        if self.to.method() == definition::Method::Bulk
            && pairs.all(|((_, source), target)| destination.takes(encoding, source, target))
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

    /// Whether the commit would only move the staged rows into the target, as they are.
    pub fn only_moves_rows(&self) -> bool {
        let alters = !(self.added.is_empty() && self.widened.is_empty() && self.indexes.is_empty());
        let is_whole = self.mode == Mode::Replace && !self.key_is_indexed && self.has_sound_key();
        self.target.exists
            && (self.mode == Mode::Append || is_whole)
            && self.to.method() == definition::Method::Bulk
            && !(alters
                || self.differs_from_staging()
                || self.rejects
                || self.has_checks
                || self.watermark.is_some())
    }

    /// Whether the key, if there is one, is sure to be there and to differ in every row.
    fn has_sound_key(&self) -> bool {
        self.key.is_empty()
            || (self.key_is_distinct && self.key.iter().all(|&column| !self.sources[column].1.nullable))
    }

    /// Whether staging, without our own columns, could not be a new target.
    pub fn differs_from_staging(&self) -> bool {
        self.columns.len() > self.written
            || self.assigned_id.is_some()
            || self.is_rehearsal
            || (self.rejects && !self.key.is_empty())
    }

    /// Whether each staged row carries its place: to order rows, or to name the one that the
    /// destination refuses. A new table with no key refuses none.
    pub fn stages_places(&self) -> bool {
        let is_sure = !(self.target.exists || self.rejects || self.has_checks || self.differs_from_staging())
            && self.extras.is_empty()
            && self.shared_staging.is_none()
            && self.has_sound_key();
        !(is_sure || self.is_direct)
    }

    /// As in `Read`.
    pub fn places(&self) -> Option<i64> {
        self.stages_places().then_some(self.first_place)
    }

    /// All staged columns.
    pub fn staged(&self) -> Vec<Column> {
        let place = self.stages_places().then(|| Column::new(PLACE, Kind::INTEGER));
        self.columns.iter().chain(&self.extras).cloned().chain(place).collect()
    }

    pub fn read(&self, parts: usize) -> Read {
        let wanted = |((_, source), target): (&(usize, Column), &Column)| match source.native {
            None if target.is_json() => Column { nullable: source.nullable, ..Column::json(&source.name) },
            _ => source.as_kind(target.kind),
        };
        Read {
            indexes: self.sources.iter().map(|(index, _)| *index).collect(),
            columns: self.sources.iter().zip(&self.columns).map(wanted).collect(),
            guessed: self.guessed.clone(),
            encoding: self.encoding,
            places: self.places(),
            since: None,
            among: Vec::new(),
            parts,
        }
    }
}
