//! What a step would do: its first rows, their types, and its SQL. Nothing is changed.

use std::sync::Arc;

use futures::TryStreamExt;
use serde::Serialize;
use serde_json::Value as Json;
use tideload_common::definition::{self, Action, Method, OnBadRow, Step, TablePair};
use tideload_common::task::TaskSpec;

use crate::attempt::Attempt;
use crate::batch::{ColumnReader, Rows};
use crate::checks::Checks;
use crate::connectors::{Choice, Connectors, Endpoint};
use crate::database::{self, Records, Rehearsal, Rehearsed, Session};
use crate::destination::{Destination, Load, Target};
use crate::error::{Error, Result};
use crate::outcome::{Counts, Outcome, count_of};
use crate::plan::{Brief, Plan};
use crate::source::{Source, rows_of};
use crate::tables;
use crate::transform::{Transform, render_sql};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Preview {
    pub target: String,
    /// Each with its type.
    pub columns: Vec<(String, String)>,
    pub rows: Vec<Vec<Option<String>>>,
    /// What is wrong with the bad ones among the first rows.
    pub bad: Vec<String>,
    pub statements: Vec<Rehearsed>,
    pub notes: Vec<String>,
}

pub struct Previewer<'a> {
    pub connectors: &'a Connectors,
    pub spec: TaskSpec,
    pub step: Step,
    pub most_rows: usize,
    pub attempt: Arc<Attempt>,
}

impl Previewer<'_> {
    /// One for each target.
    pub async fn run(mut self) -> Result<Vec<Preview>> {
        match self.step.action() {
            Some(Action::Sql { connection, sql, .. }) => {
                let rehearsal = self.rehearsal(connection).await?;
                rehearsal.run(&render_sql(sql, &self.spec.context)?).await?;
                return Ok(vec![Preview {
                    target: connection.to_owned(),
                    statements: rehearsal.script(),
                    ..Preview::default()
                }]);
            }
            Some(Action::Import { .. }) => {}
            _ => return Ok(Vec::new()),
        }
        let mocked = self
            .step
            .mock
            .as_ref()
            .and_then(|mock| mock.input.as_ref())
            .map(|records| Json::from(records.clone()).to_string());
        let (is_one_of_many, mut notes) = (self.step.has_tables(), Vec::new());
        if is_one_of_many && mocked.is_none() {
            notes.push(self.choose_table().await?);
        }
        (self.step.on_bad_row, self.spec.context["is_preview"]) = (OnBadRow::Fail, true.into());
        let from = self.step.from.get_or_insert_default();
        if from.incremental.is_some() || from.only_new {
            notes.push("these are the source's first rows, whether they have been loaded or not".to_owned());
        }
        if let Some(records) = mocked {
            // Records that stand in for a database are what that has selected.
            let is_selected = from.files.is_none() && !from.input && !from.is_request();
            *from = definition::Source {
                input: true,
                format: None,
                encoding: None,
                query: from.query.take().filter(|_| !is_selected),
                filter: from.filter.take().filter(|_| !is_selected),
                ..from.clone()
            };
            self.spec.input = Some(records.into_bytes().into());
        }
        let (from, Self { connectors, spec, step, attempt, .. }) = (from.clone(), &self);
        let source = connectors.source(spec, &from, Choice::All, attempt).await?;
        let transformed =
            Transform { connectors, spec, step, attempt, is_preview: true }.apply(source, None).await?;
        notes.extend(transformed.notes);
        let mut previews = Vec::new();
        for (name, mut source) in
            transformed.targets.into_iter().filter(|(_, source)| !source.shape().columns.is_empty())
        {
            let previewed = match self.table(&name, &mut *source, is_one_of_many).await {
                Err(error) if error.is_misfit && source.reconsider().await? => {
                    self.table(&name, &mut *source, is_one_of_many).await
                }
                previewed => previewed,
            };
            previews.push(previewed.map_err(|error| error.located(&source.shape().name, &*source.places()))?);
        }
        if previews.is_empty() {
            previews.push(Preview { notes: vec!["the source has no rows".to_owned()], ..Preview::default() });
        }
        previews[0].notes.extend(notes);
        Ok(previews)
    }

    async fn rehearsal(&self, connection: &str) -> Result<Rehearsal> {
        self.connectors.rehearsal(&self.spec, connection, self.step.mock.is_some(), &self.attempt).await
    }

    async fn choose_table(&mut self) -> Result<String> {
        let (from, to) =
            (self.step.from.clone().unwrap_or_default(), self.step.to.clone().unwrap_or_default());
        let session = self
            .connectors
            .session(&Endpoint::of(&self.spec, &from.connection)?, false, &self.attempt)
            .await?;
        let found = tables::select(session.tables().await?, &from.tables)?;
        let pair = TablePair {
            schema: found[0].schema.clone(),
            table: found[0].table.clone(),
            target: tables::usual_target(&self.step, &to, &found[0]),
        };
        self.step = self.step.for_table(&pair);
        Ok(format!("this is {}, the first of {}", pair.name(), count_of(found.len() as u64, "table")))
    }

    async fn table(&self, name: &str, source: &mut dyn Source, is_one_of_many: bool) -> Result<Preview> {
        let (step, to, context) = (&self.step, self.step.to.clone().unwrap_or_default(), &self.spec.context);
        let rehearsal = if !to.is_in_folder() { Some(self.rehearsal(&to.connection).await?) } else { None };
        let named = Target::named(None, name.to_owned(), name.to_owned());
        let (destination, target): (Box<dyn Destination>, _) = match &rehearsal {
            Some(rehearsal) if to.sql.is_some() => (
                Box::new(Records::new(rehearsal.database(), to.clone(), context.clone())?),
                Target { name: "the statement".to_owned(), ..named },
            ),
            Some(rehearsal) => (Box::new(rehearsal.database()), rehearsal.target(name).await?),
            None => (self.connectors.destination(&self.spec, step, &self.attempt).await?, named),
        };
        // A table that cannot be looked at is taken to have what the rows need.
        let is_assumed = step.mock.is_some()
            && to.table.is_some()
            && matches!(to.mode, Some(definition::Mode::Update | definition::Mode::Delete));
        let target = Target { exists: target.exists || is_assumed, ..target };
        let brief = Brief {
            step,
            shape: source.shape(),
            target: &target,
            slot: 1,
            is_one_of_many,
            may_append: true,
            refreshes: false,
            remembered: None,
        };
        let mut plan = Plan::new(&brief, &*destination)?;
        plan.is_rehearsal = true;
        let checks = Checks::new(step, plan.written(), &target.name, is_one_of_many, context)?;

        let type_of = |column: &crate::column::Column| match column.declared() {
            declared if !declared.is_empty() && to.table.is_some() => declared.to_lowercase(),
            _ => column.type_in_words(),
        };
        let columns = plan.written().iter().map(|column| (column.name.clone(), type_of(column))).collect();
        let mut preview = Preview {
            target: target.name.clone(),
            columns,
            notes: std::mem::take(&mut plan.notes),
            ..Preview::default()
        };
        let (mut batches, mut records) = (rows_of(source.read(plan.read(1)).await?), Vec::new());
        while preview.rows.len() + preview.bad.len() < self.most_rows
            && let Some(rows) = batches.try_next().await?
        {
            self.take(&rows, &plan, source, &mut preview, &mut records);
        }
        drop(batches);

        match (rehearsal, &to.sql) {
            (Some(rehearsal), Some(sql)) if !records.is_empty() => {
                let mut context = context.clone();
                (context["lookup"], context["record"]) = (records[0]["lookup"].clone(), records[0].clone());
                context["records"] = if to.method() == Method::PerPage { records.into() } else { Json::Null };
                rehearsal.run(&render_sql(sql, &context)?).await?;
                preview.statements = rehearsal.script();
            }
            (Some(rehearsal), None) => {
                let outcome =
                    Outcome { counts: Counts { read: 1, ..Counts::default() }, ..Outcome::default() };
                preview.statements = rehearsal
                    .commit(&Load {
                        plan,
                        outcome,
                        advance: None,
                        memo: None,
                        refresh: None,
                        swap: None,
                        checks,
                        rejects: None,
                    })
                    .await?;
            }
            _ => {}
        }
        Ok(preview)
    }

    fn take(
        &self,
        rows: &Rows,
        plan: &Plan,
        source: &dyn Source,
        preview: &mut Preview,
        records: &mut Vec<Json>,
    ) {
        let readers: Vec<_> = plan
            .written()
            .iter()
            .zip(&rows.columns)
            .map(|(column, array)| (column, ColumnReader::new(array, column.kind)))
            .collect();
        for row in 0..rows.places.len().min(self.most_rows - preview.rows.len() - preview.bad.len()) {
            if let Some(bad) = rows.bad.iter().find(|bad| bad.row == row) {
                let error: Error = bad.error.clone().at(rows.places.value(row));
                preview.bad.push(error.located(&source.shape().name, &*source.places()).to_string());
                continue;
            }
            preview.rows.push(readers.iter().map(|(_, reader)| reader.get(row).to_text()).collect());
            records.extend(
                plan.to.sql.as_ref().map(|sql| database::record(&readers, row, database::bindable, sql)),
            );
        }
    }
}
