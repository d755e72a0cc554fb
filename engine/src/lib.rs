//! Executes one task: an import from a source to a destination, a SQL statement, a sleep or a
//! notification. Knows nothing of gRPC, the queue or the scheduler's store.

mod attempt;
mod batch;
mod checks;

mod column;
mod connectors;
mod database;
mod destination;
mod discover;
mod error;
mod import;
mod incremental;
mod lanes;
mod large_rows;
mod only_new;
mod order;
mod outcome;
mod parts;
mod plan;
mod preview;
mod rejects;
mod source;
mod sql;
mod tables;
mod transform;
mod value;
mod webhook;

use std::sync::Arc;

pub use attempt::{Attempt, Progress};
pub use connectors::folder::export;
pub use discover::Discovered;
pub use error::{Error, ErrorKind, Result};
pub use outcome::{Counts, Outcome, WatermarkReport};
pub use preview::Preview;
pub use rejects::Reject;
use tideload_common::definition::{Action, Connection, Step};
use tideload_common::task::{Errand, ProgressSpec, TaskSpec, Work};
use tideload_common::template;

use self::connectors::{Connectors, Endpoint};
use self::destination::Destination;

/// Keeps connections open between tasks, and nothing else that a task depends on.
#[derive(Default)]
pub struct Engine {
    connectors: Connectors,
}

impl Engine {
    /// Does the task's work, unless an earlier attempt has committed it. Dropping the future stops
    /// the work; `settle` then tells whether it had committed.
    pub async fn execute(&self, spec: &TaskSpec, attempt: &Arc<Attempt>) -> Result<Outcome> {
        if attempt.number > 1
            && let Some(outcome) = self.fence(spec, attempt, attempt.number).await?
        {
            return Ok(outcome);
        }
        if let Some((name, _)) = spec.connections.iter().find(|(_, connection)| !connection.is_active()) {
            return Err(Error::definition(format!("the connection `{name}` is not active"))
                .help("remove its `active: false`"));
        }
        let steps = match &spec.work {
            Work::Steps(steps) => steps,
            Work::Notify { connection, body } => {
                return webhook::post(&Endpoint::of(spec, connection)?, body).await;
            }
            Work::Rejects { job, name, step, errand } => {
                return rejects::run(&self.connectors, spec, [job, name], step, errand, attempt).await;
            }
            Work::Discover { connection, table } => {
                return discover::for_form(
                    &self.connectors,
                    &Endpoint::of(spec, connection)?,
                    table.as_deref(),
                    attempt,
                )
                .await;
            }
            Work::Preview(step) => {
                return Outcome::answering(
                    "previews",
                    &self.preview(spec.clone(), (**step).clone(), 10).await?,
                );
            }
            Work::Test { connection } => {
                return discover::test(&self.connectors, &Endpoint::of(spec, connection)?, attempt).await;
            }
        };
        let (step, _) = steps.first().ok_or_else(|| Error::internal("a task has no step"))?;
        match step.action().ok_or_else(|| Error::internal("a step has no action"))? {
            Action::Sleep(duration) => {
                // Even a timer of zero waits for the next millisecond.
                if !duration.is_zero() {
                    tokio::time::sleep(duration).await;
                }
                Ok(Outcome::default())
            }
            Action::Sql { connection, sql, transaction } => {
                let statement = template::render_sql(sql, &spec.context).map_err(Error::definition)?;
                let mut database =
                    self.connectors.database(&Endpoint::of(spec, connection)?, attempt).await?;
                if transaction {
                    database.run_once(&statement).await
                } else {
                    database.run_bare(&statement).await
                }
            }
            Action::Import { .. } if step.has_tables() => {
                tables::find(&self.connectors, spec, step, attempt).await
            }
            Action::Import { .. } => {
                let blank = TaskSpec {
                    work: Work::Steps(steps[..1].to_vec()),
                    connections: spec.connections.clone(),
                    context: spec.context.clone(),
                    input: spec.input.clone(),
                };
                let import = |(step, progress): &(Step, ProgressSpec)| import::Import {
                    spec: blank.clone(),
                    step: step.clone(),
                    progress: progress.clone(),
                    source: None,
                    replay: None,
                    is_child: false,
                };
                match &steps[..] {
                    [only] if step.has_parts() => parts::run(&self.connectors, import(only), attempt).await,
                    _ => import::run(&self.connectors, steps.iter().map(import).collect(), attempt).await,
                }
            }
        }
    }

    /// Shows what `step` would do with its first rows, for each of its targets.
    pub async fn preview(&self, spec: TaskSpec, step: Step, most_rows: usize) -> Result<Vec<Preview>> {
        let attempt = Arc::new(Attempt::new(uuid::Uuid::now_v7(), 1, false));
        preview::Previewer { connectors: &self.connectors, spec, step, most_rows, attempt }.run().await
    }

    /// Describes the tables of a database that `patterns` select.
    pub async fn discover(&self, connection: &Connection, patterns: &[String]) -> Result<Vec<Discovered>> {
        discover::tables(&self.connectors, connection, patterns).await
    }

    /// Makes sure that neither this attempt nor an earlier one commits from now on, and gives the
    /// outcome if one has.
    pub async fn settle(&self, spec: &TaskSpec, attempt: &Arc<Attempt>) -> Result<Option<Outcome>> {
        self.fence(spec, attempt, attempt.number + 1).await
    }

    /// Notes that the scheduler has recorded the attempt's success. If it was the only attempt,
    /// none can follow, so its mark may go.
    pub fn release(&self, spec: &TaskSpec, attempt: &Attempt) {
        let to = writing_step(spec)
            .and_then(|step| step.connections().last())
            .and_then(|name| spec.connections.get(name));
        if let Some(connection) = to.filter(|_| attempt.number == 1) {
            self.connectors.spent_marks(connection).add(attempt.task);
        }
    }

    async fn fence(&self, spec: &TaskSpec, attempt: &Arc<Attempt>, fence: u32) -> Result<Option<Outcome>> {
        let outcome = match writing_step(spec).and_then(|step| Some((step, step.action()?))) {
            Some((step, Action::Import { to, .. })) if step.has_parts() => {
                let mut database =
                    self.connectors.database(&Endpoint::of(spec, &to.connection)?, attempt).await?;
                let outcome = database.fence(fence).await?;
                // The division that the scheduler names is still to be committed.
                let named = spec
                    .progress()
                    .and_then(|progress| progress.division.as_ref())
                    .filter(|_| outcome.is_none());
                let is_over = |name: &str| {
                    (1..fence).any(|number| name == attempt.tag_of(number))
                        && named.is_none_or(|named| named.name != name)
                };
                database.end_divisions(is_over).await.map(|()| outcome)?
            }
            Some((step, Action::Import { .. })) => {
                self.connectors.destination(spec, step, attempt).await?.fence(fence).await?
            }
            Some((_, Action::Sql { connection, transaction, .. })) => {
                let mut database =
                    self.connectors.database(&Endpoint::of(spec, connection)?, attempt).await?;
                if transaction {
                    database.fence(fence).await?
                } else {
                    database.fence_bare(fence).await.map(|()| None)?
                }
            }
            _ => None,
        };
        attempt.set_in_doubt(false);
        Ok(outcome)
    }
}

/// The task's step, unless it only looks for tables.
fn writing_step(spec: &TaskSpec) -> Option<&Step> {
    match &spec.work {
        Work::Steps(steps) => steps.first().map(|(step, _)| step).filter(|step| !step.has_tables()),
        Work::Rejects { step, errand: Errand::Retry { .. }, .. } => Some(step),
        _ => None,
    }
}
