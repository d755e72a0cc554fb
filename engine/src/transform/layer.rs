//! A source that passes on another's columns, makes more from them, and may leave rows out. Only
//! what is read is made.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BooleanArray};
use async_trait::async_trait;
use futures::StreamExt;
use tokio_util::task::AbortOnDropHandle;

use tideload_common::position::Position;

use crate::batch::{Bad, Batch, Faults, Rows, convert};
use crate::column::{Column, Kind};
use crate::error::Result;
use crate::source::{Originals, Part, Places, Read, Shape, Source, Transactions};

/// A column of the inner source, as it is to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Input {
    pub index: usize,
    pub kind: Kind,
    pub guessed: bool,
    /// It is wanted for a JSON column.
    pub is_json: bool,
}

impl Input {
    pub fn natural(shape: &Shape, index: usize) -> Self {
        match shape.columns[index].kind {
            Kind::Any => Self::of(index, Kind::TEXT, false),
            kind => Self::of(index, kind, !shape.is_typed),
        }
    }

    pub fn of(index: usize, kind: Kind, guessed: bool) -> Self {
        Self { index, kind, guessed, is_json: false }
    }

    pub fn wanted(index: usize, column: &Column, guessed: bool) -> Self {
        Self { is_json: column.is_json(), ..Self::of(index, column.kind, guessed) }
    }

    pub fn read(inputs: &[Self], shape: &Shape) -> Read {
        let column = |input: &Input| match &shape.columns[input.index] {
            own if input.is_json && !shape.is_typed => Column::json(&own.name),
            own => own.as_kind(input.kind),
        };
        let columns = inputs.iter().map(|input| (input.index, column(input)));
        Read { guessed: inputs.iter().map(|input| input.guessed).collect(), ..Read::of(columns) }
    }
}

#[async_trait]
pub trait Maker: Send + Sync {
    fn inputs(&self) -> &[Input];

    /// Whether it asks a server, so that several batches are worth having under way.
    fn waits(&self) -> bool {
        false
    }

    /// `count` values, with NULL for each that cannot be made.
    async fn make(&self, inputs: &[ArrayRef], count: usize) -> Result<(ArrayRef, Faults)>;
}

#[derive(Clone)]
pub enum Output {
    Pass(usize),
    Made(Arc<dyn Maker>),
}

pub struct Design {
    pub outputs: Vec<(Column, Output)>,
    pub filter: Option<Arc<dyn Maker>>,
    /// The rows that it leaves out are part of the load's account.
    pub counts_filtered: bool,
}

impl Design {
    pub fn passing(shape: &Shape) -> Self {
        let outputs = shape
            .columns
            .iter()
            .enumerate()
            .map(|(index, column)| (column.clone(), Output::Pass(index)))
            .collect();
        Self { outputs, filter: None, counts_filtered: true }
    }
}

/// Is asked again when the inner source has reconsidered its types.
type Designer = Box<dyn Fn(&Shape) -> Result<Design> + Send + Sync>;

pub struct Layer {
    inner: Box<dyn Source>,
    designer: Designer,
    design: Design,
    shape: Shape,
}

impl Layer {
    pub fn over(
        inner: Box<dyn Source>,
        designer: impl Fn(&Shape) -> Result<Design> + Send + Sync + 'static,
    ) -> Result<Box<dyn Source>> {
        let design = designer(inner.shape())?;
        Ok(Box::new(Self {
            shape: shape_of(&design, inner.shape()),
            inner,
            designer: Box::new(designer),
            design,
        }))
    }

    fn inner_index(&self, index: usize) -> Option<usize> {
        if let Output::Pass(inner) = self.design.outputs[index].1 { Some(inner) } else { None }
    }
}

fn shape_of(design: &Design, inner: &Shape) -> Shape {
    let outer = |key: &usize| {
        design.outputs.iter().position(|(_, output)| matches!(output, Output::Pass(index) if index == key))
    };
    let key = inner.key.iter().map(outer).collect::<Option<_>>().unwrap_or_default();
    Shape {
        columns: design.outputs.iter().map(|(column, _)| column.clone()).collect(),
        key,
        encoding: None,
        ..inner.clone()
    }
}

/// A column, its inputs, and unless it is passed on, its maker and the kind that that gives.
type Wanted = (Column, Vec<usize>, Option<(Arc<dyn Maker>, Kind)>);

/// What one read does to each batch. Inputs are by their slots in the inner read.
struct Recipe {
    outputs: Vec<Wanted>,
    filter: Option<(Arc<dyn Maker>, Vec<usize>)>,
    counts_filtered: bool,
}

async fn make(maker: &dyn Maker, slots: &[usize], rows: &Rows) -> Result<(ArrayRef, Faults)> {
    let inputs: Vec<ArrayRef> = slots.iter().map(|&slot| rows.columns[slot].clone()).collect();
    maker.make(&inputs, rows.places.len()).await
}

impl Recipe {
    async fn apply(&self, mut rows: Rows) -> Result<Rows> {
        if let Some((filter, slots)) = &self.filter {
            let (holds, faults) = make(&**filter, slots, &rows).await?;
            rows.bad.extend(faults.into_iter().map(|(row, error)| Bad { row, column: None, error }));
            let mut keep: Vec<bool> = holds.as_boolean().iter().map(|holds| holds == Some(true)).collect();
            // Of these rows it cannot be said whether they are wanted.
            for bad in rows.bad.iter_mut().filter(|bad| bad.column.is_none_or(|slot| slots.contains(&slot))) {
                (keep[bad.row], bad.column) = (true, None);
            }
            let keep = BooleanArray::from(keep);
            rows.filtered += if self.counts_filtered { keep.false_count() as u64 } else { 0 };
            rows = rows.filter(&keep)?;
        }
        let mut made = Rows { filtered: rows.filtered, ..Rows::new(Vec::new(), rows.places.clone()) };
        made.bad.extend(rows.bad.iter().filter(|bad| bad.column.is_none()).cloned());
        for (column, slots, maker) in &self.outputs {
            let inherited =
                rows.bad.iter().filter(|bad| bad.column.is_some_and(|slot| slots.contains(&slot)));
            let own = Some(made.columns.len());
            made.bad.extend(inherited.map(|bad| Bad { column: own, ..bad.clone() }));
            let Some((maker, kind)) = maker else {
                made.columns.push(rows.columns[slots[0]].clone());
                continue;
            };
            let (array, faults) = make(&**maker, slots, &rows).await?;
            let (array, misfits) = convert(&array, *kind, column.kind);
            made.push((array, [faults, misfits].concat()), &column.name);
        }
        Ok(made)
    }
}

#[async_trait]
impl Source for Layer {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        let mut inputs: Vec<Input> = Vec::new();
        let mut slots = |wanted: &[Input]| -> Vec<usize> {
            let slot = |input: &Input| {
                inputs.iter().position(|known| known == input).unwrap_or_else(|| {
                    inputs.push(*input);
                    inputs.len() - 1
                })
            };
            wanted.iter().map(slot).collect()
        };
        let output =
            |((&index, column), &guessed): ((&usize, &Column), &bool)| match &self.design.outputs[index] {
                (_, Output::Pass(inner)) => {
                    (column.clone(), slots(&[Input::wanted(*inner, column, guessed)]), None)
                }
                (own, Output::Made(maker)) => {
                    (column.clone(), slots(maker.inputs()), Some((maker.clone(), own.kind)))
                }
            };
        let outputs = read.indexes.iter().zip(&*read.columns).zip(&read.guessed).map(output).collect();
        let filter = self.design.filter.clone().map(|filter| (filter.clone(), slots(filter.inputs())));
        let recipe = Arc::new(Recipe { outputs, filter, counts_filtered: self.design.counts_filtered });
        // A database cannot be asked for no columns.
        inputs.extend(inputs.is_empty().then(|| Input::natural(self.inner.shape(), 0)));
        let since = read.since.and_then(|(index, bound)| Some((self.inner_index(index)?, bound)));
        let parts = self
            .inner
            .read(Read { since, parts: read.parts, ..Input::read(&inputs, self.inner.shape()) })
            .await?;
        let waits =
            recipe.outputs.iter().filter_map(|(.., maker)| maker.as_ref()).any(|(maker, _)| maker.waits());
        let apply = |part: Part| {
            let recipe = recipe.clone();
            let apply = move |batch: Result<Batch>| {
                let recipe = recipe.clone();
                async move { recipe.apply(batch?.into_rows()?).await.map(Batch::Arrow) }
            };
            // In tasks of their own: one that held a connection and was not polled would stop other lanes.
            let spawned = |work| async { AbortOnDropHandle::new(tokio::spawn(work)).await? };
            if waits { part.map(apply).map(spawned).buffered(4).boxed() } else { part.then(apply).boxed() }
        };
        Ok(parts.into_iter().map(apply).collect())
    }

    async fn reconsider(&mut self) -> Result<bool> {
        let has_changed = self.inner.reconsider().await?;
        self.design = (self.designer)(self.inner.shape())?;
        self.shape = shape_of(&self.design, self.inner.shape());
        Ok(has_changed)
    }

    fn places(&self) -> Places {
        self.inner.places()
    }

    fn originals(&self) -> Option<Box<dyn Originals>> {
        self.inner.originals()
    }

    fn notes(&self) -> Vec<String> {
        self.inner.notes()
    }

    fn window(&self, column: usize, bound: Position) -> Option<String> {
        self.inner.window(self.inner_index(column)?, bound)
    }

    async fn clock(&self) -> Result<i64> {
        self.inner.clock().await
    }

    fn transactions(&self, column: usize) -> Option<&dyn Transactions> {
        self.inner.transactions(self.inner_index(column).filter(|&inner| inner == column)?)
    }
}
