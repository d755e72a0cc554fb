//! What only a worker can look at. Each is a run of its own, which is no part of any job's history.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use tideload_common::definition::{Connection, DEFAULT_POOL, JobFile, is_name};
use tideload_common::task::{self, TaskSpec, Work};
use tideload_proto::{DiscoverRequest, TestConnectionRequest};
use tonic::Status;

use super::Turn;
use crate::run::{Run, RunId, Task};
use crate::sequencer::{Command, Fault};
use crate::store::StoreError;

const PATIENCE: Duration = Duration::from_secs(30);

impl Turn<'_> {
    async fn inspect_connection(
        &mut self,
        title: &str,
        name: &str,
        pool: &str,
        work: impl FnOnce(String) -> Work,
    ) -> Result<RunId, Fault> {
        let (name, pool) =
            (name.escape_debug().to_string(), if pool.is_empty() { DEFAULT_POOL } else { pool });
        if !is_name(pool) {
            return Err(Status::invalid_argument(format!("{pool:?} is not a pool's name")).into());
        }
        self.permit(|caller| caller.reach_connection(&name))?;
        let stored = self
            .db
            .bodies("select body from definitions where name = $1", [format!("connection {name}").into()])
            .await?
            .pop();
        let connection: Connection =
            stored.ok_or_else(|| Status::not_found(format!("there is no connection `{name}`")))?;
        let connections = BTreeMap::from([(name.clone(), connection)]);
        let spec =
            TaskSpec { work: work(name.clone()), connections, context: serde_json::Value::Null, input: None };
        let task = errand(&name, pool, &spec)?;
        Ok(self.add(Run::without_job(self.next_id(), title, Some(PATIENCE), vec![task], self.now)))
    }
}

pub(super) fn errand(step: &str, pool: &str, spec: &TaskSpec) -> Result<Task, StoreError> {
    Ok(Task {
        step: step.to_owned(),
        pool: pool.to_owned(),
        errand: Some(serde_json::to_value(spec)?),
        ..Task::default()
    })
}

#[async_trait]
impl Command for TestConnectionRequest {
    type Reply = RunId;

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RunId, Fault> {
        turn.inspect_connection("(connection test)", &self.name, &self.pool, |connection| Work::Test {
            connection,
        })
        .await
    }
}

#[async_trait]
impl Command for DiscoverRequest {
    type Reply = RunId;

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RunId, Fault> {
        let table = Some(self.table).filter(|table| !table.is_empty());
        turn.inspect_connection("(discovery)", &self.connection, &self.pool, |connection| Work::Discover {
            connection,
            table,
        })
        .await
    }
}

/// A file with one job, whose connections are stored ones.
pub struct Preview(pub JobFile);

#[async_trait]
impl Command for Preview {
    type Reply = RunId;

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RunId, Fault> {
        let (file, id) = (&self.0, turn.next_id());
        turn.permit(|caller| caller.reach_excerpt(file))?;
        let (name, job) =
            file.jobs.first().ok_or_else(|| Status::invalid_argument("this file defines no job"))?;
        let context = task::context(job, name, id, &job.params, turn.now.utc());
        let task = |(name, step): (&String, _)| {
            let step = file.resolve(step);
            let connections = file.connections_for(step.connections());
            errand(
                name,
                job.pool(),
                &TaskSpec {
                    work: Work::Preview(step.into()),
                    connections,
                    context: context.clone(),
                    input: None,
                },
            )
        };
        let tasks = job.steps.iter().map(task).collect::<Result<_, _>>()?;
        Ok(turn.add(Run::without_job(id, "(preview)", Some(PATIENCE), tasks, turn.now)))
    }
}
