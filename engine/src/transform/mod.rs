//! What happens to rows between the source and the plan. Each stage is a source over the one before:
//! `query`, `where`, `one_to_many`, `lookups`, and the expressions of `columns`. A step that has none
//! of them reads its source directly.

mod explode;
mod layer;
mod lookup;
mod route;
mod spool;

use std::sync::Arc;

pub use layer::{Design, Input, Maker, Output};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use spool::Kept;
use tideload_common::definition::{self, Step};
use tideload_common::task::TaskSpec;
use tideload_common::template::{self, BoundSql};

use self::layer::Layer;
use self::lookup::{Lookup, Table};
use crate::attempt::Attempt;
use crate::column;
use crate::connectors::{Choice, Connectors};
use crate::error::{Error, Result};
use crate::source::{Shape, Source};
use crate::sql::{Formula, Query, Statement};

/// How far records have come through a step's `from`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Read,
    Queried,
    Selected,
}

pub struct Transform<'a> {
    pub connectors: &'a Connectors,
    pub spec: &'a TaskSpec,
    pub step: &'a Step,
    pub attempt: &'a Arc<Attempt>,
    /// Lookups give what the step's `mock` says.
    pub is_preview: bool,
}

pub struct Transformed {
    /// Each target's name, and its rows. These have no columns if the source says nothing of any.
    pub targets: Vec<(String, Box<dyn Source>)>,
    /// That of the sources' `originals`.
    pub stage: Stage,
    pub notes: Vec<String>,
}

pub fn render_sql(sql: &str, context: &Value) -> Result<BoundSql> {
    template::render_sql(sql, context).map_err(Error::definition)
}

impl Transform<'_> {
    /// `replayed` is the stage of records that have been rejected before.
    pub async fn apply(&self, source: Box<dyn Source>, replayed: Option<Stage>) -> Result<Transformed> {
        let (step, mut notes) = (self.step, Vec::new());
        let (mut source, stage) = self.select(source, replayed, &mut notes).await?;
        let named = step.to.as_ref().map_or("", definition::Destination::name);
        let is_empty = source.shape().columns.is_empty();
        if !is_empty {
            for (name, lookup) in &step.lookups {
                source = self.look_up(source, name, lookup).await?;
            }
            source = self.compute(source, step.columns.values().filter_map(|column| column.from.as_ref()))?;
        }
        let targets = match &step.routes()[..] {
            [] => vec![(template::render(named, &self.spec.context).map_err(Error::definition)?, source)],
            _ if is_empty => Vec::new(),
            lookups => route::split(source, named, lookups, &self.spec.context).await?,
        };
        Ok(Transformed { targets, stage, notes })
    }

    async fn select(
        &self,
        mut source: Box<dyn Source>,
        replayed: Option<Stage>,
        notes: &mut Vec<String>,
    ) -> Result<(Box<dyn Source>, Stage)> {
        let (step, from, context) =
            (self.step, self.step.from.clone().unwrap_or_default(), &self.spec.context);
        let mut stage = replayed.unwrap_or(source.shape().stage);
        if source.shape().columns.is_empty() {
            return Ok((source, stage));
        }
        let keep = |source| {
            if step.rejects() || self.is_preview || !step.routes().is_empty() {
                Kept::around(source)
            } else {
                source
            }
        };
        let query = from
            .query
            .as_ref()
            .filter(|_| stage == Stage::Read)
            .map(|query| Statement::parse(render_sql(query, context)?))
            .transpose()?;
        source = match query {
            Some(query) if query.row_by_row(source.shape()).is_some() => {
                let unfit =
                    || Error::definition("the query does not fit the types that all of the rows have");
                Layer::over(keep(source), move |shape| query.row_by_row(shape).ok_or_else(unfit))?
            }
            Some(query) => {
                let result = Box::new(Query::open(query, source).await?);
                if replayed.is_some() {
                    return Err(Error::definition(
                        "the query no longer takes each row by itself, so it cannot be run on the rejects alone",
                    ));
                }
                stage = Stage::Queried;
                keep(result)
            }
            None if step.one_to_many.is_some() && replayed.is_none() => source,
            None => keep(source),
        };
        if let Some(condition) = from.filter.as_ref().filter(|_| stage < Stage::Selected) {
            let (sql, counts_filtered) = (render_sql(condition, context)?, step.one_to_many.is_none());
            source = Layer::over(source, move |shape| {
                Ok(Design {
                    filter: Some(Arc::new(Formula::parse(&sql, shape, true)?)),
                    counts_filtered,
                    ..Design::passing(shape)
                })
            })?;
        }
        Ok(match step.one_to_many.as_ref().filter(|_| replayed.is_none()) {
            Some(name) => {
                (explode::explode(source, name, &from, notes, self.attempt).await?, Stage::Selected)
            }
            None => (source, stage),
        })
    }

    /// Adds a hidden column, named by its text, for each of these that is not a column already.
    fn compute<'a>(
        &self,
        source: Box<dyn Source>,
        texts: impl Iterator<Item = &'a String>,
    ) -> Result<Box<dyn Source>> {
        // Letter case counts in an expression's quotes.
        let is_named = |column: &column::Column, text: &str| {
            column.name == text
                || (column::folded(&column.name) == column::folded(text)
                    && !(column.is_hidden && text.contains('\'')))
        };
        let mut expressions: Vec<(String, BoundSql)> = Vec::new();
        for text in texts.filter(|text| !source.shape().columns.iter().any(|column| is_named(column, text))) {
            if expressions.iter().all(|(known, _)| known != text) {
                expressions.push((text.clone(), render_sql(text, &self.spec.context)?));
            }
        }
        if expressions.is_empty() {
            return Ok(source);
        }
        Layer::over(source, move |shape| {
            let mut design = Design::passing(shape);
            for (text, sql) in &expressions {
                let plain = text
                    .strip_prefix('"')
                    .and_then(|rest| column::find(&shape.columns, rest.strip_suffix('"')?));
                design.outputs.push(match plain {
                    Some(index) => (shape.columns[index].clone().hidden(text), Output::Pass(index)),
                    None => Formula::parse(sql, shape, false).map(|formula| {
                        (formula.column.clone().hidden(text), Output::Made(Arc::new(formula)))
                    })?,
                });
            }
            Ok(design)
        })
    }

    async fn look_up(
        &self,
        source: Box<dyn Source>,
        name: &str,
        lookup: &definition::Lookup,
    ) -> Result<Box<dyn Source>> {
        let mocked =
            self.step.mock.as_ref().and_then(|mock| mock.lookups.get(name)).filter(|_| self.is_preview);
        let table = Arc::new(match mocked {
            Some(value) => Table::of_values(
                name,
                &definition::Lookup { values: None, default: Some(value.clone()), ..lookup.clone() },
            ),
            None if lookup.values.is_some() => Table::of_values(name, lookup),
            None => {
                let connection = lookup
                    .connection
                    .clone()
                    .or_else(|| Some(self.step.to.as_ref()?.connection.clone()))
                    .unwrap_or_default();
                let from = definition::Source {
                    connection,
                    table: lookup.table.clone(),
                    query: lookup.query.clone(),
                    ..Default::default()
                };
                let attempt = self.attempt.aside();
                Table::open(lookup, || self.connectors.source(self.spec, &from, Choice::All, &attempt))
                    .await?
            }
        });
        let (names, name): (Vec<String>, _) =
            (lookup.matches.0.values().cloned().collect(), format!("lookup.{name}"));
        Layer::over(self.compute(source, names.iter())?, move |shape: &Shape| {
            let mut design = Design::passing(shape);
            design.outputs.push((
                table.value.clone().hidden(&name),
                Output::Made(Arc::new(Lookup::new(table.clone(), shape, &names)?)),
            ));
            Ok(design)
        })
    }
}
