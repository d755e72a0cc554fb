//! What a worker is told when it claims a task.

use std::time::SystemTime;

use serde_json::{Map, Value};
use tideload_common::definition::{Step, TablePair};
use tideload_common::task::{ProgressSpec, TaskSpec, Work};
use tideload_common::telemetry;
use tideload_proto::{Assignment, Counts, Lease, TaskRef};

use super::{Needs, Turn};
use crate::job::Definition;
use crate::run::{Run, Task};
use crate::sequencer::Fault;
use crate::store::StoreError;
use crate::watermark::WatermarkCopy;

/// A task's step, or its step for each of its tables, each with the watermark that it moves.
pub(super) fn imports(
    definition: &Definition,
    run: &Run,
    task: &Task,
) -> Vec<(Step, Option<TablePair>, Option<WatermarkCopy>)> {
    let Some(step) = definition
        .job()
        .steps
        .get(&task.step)
        .filter(|_| task.is_step())
        .map(|step| definition.file.resolve(step))
    else {
        return Vec::new();
    };
    let import = |own: Step, table: Option<TablePair>| {
        let moves = own.incremental().is_some() && !own.has_tables();
        let watermark = moves.then(|| {
            WatermarkCopy::new(
                &run.job,
                &task.step,
                &step.watermark_scope(&run.params, table.as_ref().map(TablePair::name).as_deref()),
            )
        });
        (own, table, watermark)
    };
    match &task.tables[..] {
        [] => vec![import(step.clone(), None)],
        tables => tables.iter().map(|pair| import(step.for_table(pair), Some(pair.clone()))).collect(),
    }
}

impl Turn<'_> {
    pub(super) async fn assignment(&mut self, at: TaskRef) -> Result<Assignment, Fault> {
        let task = &self.run(at.run)?.tasks[at.number as usize];
        let spec = match task.errand.clone() {
            Some(spec) => serde_json::from_value(spec).map_err(StoreError::from)?,
            None => self.spec(at).await?,
        };
        let (now, metrics, run) = (self.now, &self.shared.metrics, self.run(at.run)?);
        let task = &run.tasks[at.number as usize];
        metrics.note_start(&task.pool, task.since.until(now));
        Ok(Assignment {
            lease: Some(Lease {
                task: Some(at),
                task_id: task.id.unwrap_or_default().to_string(),
                attempt: task.attempts.len() as u32,
            }),
            job: run.job.clone(),
            step: task.full_name(),
            spec_json: serde_json::to_string(&spec).map_err(StoreError::from)?,
            traceparent: telemetry::past_span(
                "queue",
                &run.trace,
                SystemTime::now() - task.since.until(now),
                &run.job,
                run.id,
            ),
            settle: task.verdict.is_some(),
            in_doubt: task.in_doubt,
            has_input: run.input.is_some()
                && matches!(&spec.work, Work::Steps(steps) if steps.iter().any(|(step, _)| step.takes_input())),
        })
    }

    async fn spec(&mut self, at: TaskRef) -> Result<TaskSpec, Fault> {
        let number = at.number as usize;
        let run = self.run(at.run)?;
        let (job, version) = (run.job.clone(), run.version);
        let refresh = run.full_refresh.then(|| format!("{} {}", run.id, run.created_at.0));
        let definition = self.definition(&job, version).await?;
        let run = self.run(at.run)?;
        let (imports, mut steps) = (imports(&definition, run, &run.tasks[number]), Vec::new());
        let (names, division) =
            ([job.clone(), run.tasks[number].step.clone()], run.division_for(&run.tasks[number]));
        let is_transient = self.shared.settings.is_transient;
        for (step, table, watermark) in imports {
            let owner = watermark.as_ref().map(|watermark| watermark.name().trim_end().to_owned());
            let owner = owner
                .or_else(|| step.only_new().then(|| names.join(" ")))
                .filter(|_| !definition.job().ad_hoc);
            let mut progress = ProgressSpec {
                owner,
                refresh: refresh.clone(),
                table,
                names: names.clone(),
                request: None,
                division: division.clone(),
                is_transient,
            };
            if let Some(blank) = watermark {
                progress.request = self.watermark(blank).await?.request.clone();
            }
            steps.push((step, progress));
        }

        let run = self.run(at.run)?;
        if let Some(attempt) = run.tasks[number].attempts.last_mut() {
            attempt.requests =
                steps.iter().filter_map(|(_, progress)| Some(progress.request.as_ref()?.id)).collect();
        }
        let (task, mut context) = (&run.tasks[number], run.context(definition.job()));
        context["steps"] = steps
            .iter()
            .flat_map(|(step, _)| step.steps_used())
            .map(|name| (name, result(run, name)))
            .collect();
        let used: Vec<&str> =
            steps.first().map_or_else(|| vec![task.step.as_str()], |(step, _)| step.connections().collect());
        let connections = definition.file.connections_for(used);
        let work = match &task.notification {
            Some(body) => Work::Notify { connection: task.step.clone(), body: body.clone() },
            None => Work::Steps(steps),
        };
        let mut spec = TaskSpec { work, connections, context, input: None };
        self.refresh_activity(&job, version, &mut spec).await?;
        Ok(spec)
    }

    /// `active` is the one thing that a run takes from the job as it is now: switching a connection
    /// off must also stop the runs that wait, and switching it on must let them be retried.
    async fn refresh_activity(&mut self, job: &str, version: i64, spec: &mut TaskSpec) -> Result<(), Fault> {
        if spec.connections.is_empty() {
            return Ok(());
        }
        self.load(Needs { jobs: vec![job.to_owned()], ..Needs::default() }).await?;
        if self.job(job).is_ok_and(|job| job.version != version) {
            let current = self.current_definition(job).await?;
            for (name, connection) in &mut spec.connections {
                connection.active =
                    current.file.connections.get(name).map_or(connection.active, |current| current.active);
            }
        }
        Ok(())
    }
}

/// What `steps.NAME` holds.
fn result(run: &Run, step: &str) -> Value {
    let outcomes = || run.tasks_of(step).filter_map(|task| task.outcome.as_ref());
    let counts: Counts = outcomes().filter_map(|outcome| outcome.counts).sum();
    let mut result: Map<_, _> =
        counts.named().into_iter().map(|(name, count)| (name.to_owned(), count.into())).collect();
    result.insert("state".to_owned(), run.step_state(step).map(|state| state.in_words()).into());
    result.insert(
        "error".to_owned(),
        run.tasks_of(step).find_map(|task| Some(task.error.as_ref()?.message.clone())).into(),
    );
    result.extend(
        outcomes()
            .find_map(|outcome| serde_json::from_str(&outcome.row_json).ok())
            .map(|row| ("row".to_owned(), row)),
    );
    result.into()
}
