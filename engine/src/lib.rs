//! Executes one task: an import from a source to a destination, a SQL statement, a sleep or a
//! notification. Knows nothing of gRPC, the queue or the scheduler's store.

mod attempt;
mod batch;
mod column;
mod connectors;
mod database;
mod destination;
mod error;
mod import;
mod incremental;
mod lanes;
mod outcome;
mod plan;
mod source;
mod value;
mod webhook;

use std::sync::Arc;

pub use attempt::{Attempt, Progress};
pub use error::{Error, ErrorKind, Result};
pub use outcome::{Counts, Outcome, WatermarkReport};
use tideload_common::definition::Action;
use tideload_common::task::{TaskSpec, Work};
use tideload_common::template;

use self::connectors::{Connectors, Endpoint};
use self::destination::Destination;
use self::import::Import;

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
        let (step, progress) = match &spec.work {
            Work::Step { step, progress } => (step, progress),
            Work::Notify { connection, body } => {
                return webhook::post(&Endpoint::of(spec, connection)?, body).await;
            }
        };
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
            Action::Import { from, to } => {
                let table = template::render(&to.table, &spec.context).map_err(Error::definition)?;
                let (origin, goal) =
                    (Endpoint::of(spec, &from.connection)?, Endpoint::of(spec, &to.connection)?);
                let source = self.connectors.source(&origin, from, &spec.context, attempt).await?;
                let destination = Box::new(self.connectors.database(&goal, attempt).await?);
                Import { source, destination, table, to, incremental: step.incremental(), progress, attempt }
                    .run()
                    .await
            }
        }
    }

    /// Makes sure that neither this attempt nor an earlier one commits from now on, and gives the
    /// outcome if one has.
    pub async fn settle(&self, spec: &TaskSpec, attempt: &Arc<Attempt>) -> Result<Option<Outcome>> {
        self.fence(spec, attempt, attempt.number + 1).await
    }

    /// Notes that the scheduler has recorded the attempt's success. If it was the only attempt,
    /// none can follow, so its mark may go.
    pub fn release(&self, spec: &TaskSpec, attempt: &Attempt) {
        if let Some((connection, true)) = written_connection(spec).filter(|_| attempt.number == 1) {
            self.connectors.spent_marks(&spec.connections[connection]).add(attempt.task);
        }
    }

    async fn fence(&self, spec: &TaskSpec, attempt: &Arc<Attempt>, fence: u32) -> Result<Option<Outcome>> {
        let mut outcome = None;
        if let Some((connection, has_mark)) = written_connection(spec) {
            let mut database = self.connectors.database(&Endpoint::of(spec, connection)?, attempt).await?;
            if has_mark {
                outcome = database.fence(fence).await?;
            } else {
                database.end_attempts(fence).await?;
                if attempt.in_doubt() {
                    return Err(Error::new(ErrorKind::Refused, "the statement was interrupted, and with `transaction: false` nothing records whether it took effect")
                        .help("look at the database, and submit the job again if it did not"));
                }
            }
        }
        attempt.set_in_doubt(false);
        Ok(outcome)
    }
}

/// The connection that a task writes to, and whether it leaves a mark there.
fn written_connection(spec: &TaskSpec) -> Option<(&str, bool)> {
    let Work::Step { step, .. } = &spec.work else { return None };
    match step.action()? {
        Action::Import { to, .. } => Some((&to.connection, true)),
        Action::Sql { connection, transaction, .. } => Some((connection, transaction)),
        Action::Sleep(_) => None,
    }
}
