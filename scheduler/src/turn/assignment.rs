//! What a worker is told when it claims a task.

use serde_json::{Map, Value};
use tideload_common::task::{ProgressSpec, TaskSpec, Work};
use tideload_proto::{Assignment, Lease, TaskRef};

use super::{Needs, Turn};
use crate::run::Task;
use crate::sequencer::Fault;
use crate::store::StoreError;
use crate::watermark::WatermarkCopy;

impl Turn<'_> {
    pub(super) async fn assignment(&mut self, at: TaskRef) -> Result<Assignment, Fault> {
        let number = at.number as usize;
        let run = self.run(at.run)?;
        let (job, version, task) = (run.job.clone(), run.version, &run.tasks[number]);
        let mut progress = ProgressSpec { full_refresh: run.full_refresh, ..ProgressSpec::default() };
        let blank = task.scope.as_ref().map(|scope| WatermarkCopy::new(&job, &task.step, scope));
        let definition = self.definition(&job, version).await?;
        if let Some(blank) = blank {
            progress.owner = (!definition.job().ad_hoc).then(|| blank.name().trim_end().to_owned());
            progress.request = self.watermark(blank).await?.request.clone();
        }

        let run = self.run(at.run)?;
        if let Some(attempt) = run.tasks[number].attempts.last_mut() {
            attempt.request = progress.request.as_ref().map(|request| request.id);
        }
        let task = &run.tasks[number];
        let mut context = run.context(definition.job());
        let (work, used): (_, Vec<String>) = match &task.notification {
            Some(body) => {
                (Work::Notify { connection: task.step.clone(), body: body.clone() }, vec![task.step.clone()])
            }
            None => {
                let step = definition.file.resolve(&definition.job().steps[number]);
                let is_read = |earlier: &&Task| step.steps_used().any(|name| name == earlier.step);
                context["steps"] = run
                    .steps()
                    .filter(is_read)
                    .map(|earlier| (earlier.step.clone(), result(earlier)))
                    .collect();
                let used = step.connections().map(str::to_owned).collect();
                (Work::Step { step: Box::new(step), progress }, used)
            }
        };
        let assignment = Assignment {
            lease: Some(Lease {
                task: Some(at),
                task_id: task.id.unwrap_or_default().to_string(),
                attempt: task.attempts.len() as u32,
            }),
            job: job.clone(),
            step: task.name(),
            spec_json: String::new(),
            settle: task.verdict.is_some(),
            in_doubt: task.in_doubt,
        };
        let connection = |name: String| Some((name.clone(), definition.file.connections.get(&name)?.clone()));
        let mut spec =
            TaskSpec { work, connections: used.into_iter().filter_map(connection).collect(), context };
        self.refresh_activity(&job, version, &mut spec).await?;
        Ok(Assignment { spec_json: serde_json::to_string(&spec).map_err(StoreError::from)?, ..assignment })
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
fn result(task: &Task) -> Value {
    let outcome = task.outcome.clone().unwrap_or_default();
    let mut result: Map<_, _> = outcome
        .counts
        .unwrap_or_default()
        .named()
        .into_iter()
        .map(|(name, count)| (name.to_owned(), count.into()))
        .collect();
    result.insert("state".to_owned(), task.ended().map(|state| state.in_words()).into());
    result.insert("error".to_owned(), task.error.as_ref().map(|error| error.message.clone()).into());
    result.extend(serde_json::from_str(&outcome.row_json).ok().map(|row| ("row".to_owned(), row)));
    result.into()
}
