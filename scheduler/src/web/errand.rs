//! Waits for a run, for a page or a reply that needs its result.

use std::time::Duration;

use serde::de::DeserializeOwned;
use tideload_proto::{Run, RunId, RunState, Task};
use tonic::{Response, Status};

use super::Api;
use super::words::RunWords;

const PATIENCE: Duration = Duration::from_secs(20);

/// The run when it has ended, or as it is after `patience`.
pub async fn follow(api: &mut Api, id: i64, patience: Duration) -> Result<Run, Status> {
    let (mut views, mut last) = (api.watch_run(RunId { id }).await?.into_inner(), Run::default());
    let deadline = tokio::time::Instant::now() + patience;
    while let Ok(view) = tokio::time::timeout_at(deadline, views.message()).await {
        let Some(view) = view? else { break };
        last = view;
    }
    Ok(last)
}

/// What a worker has found, or why it has not.
pub async fn result(mut api: Api, started: Response<Run>) -> Result<Run, Status> {
    let run = follow(&mut api, started.get_ref().id, PATIENCE).await?;
    match (run.state(), run.error()) {
        (RunState::Succeeded, _) => Ok(run),
        (_, Some(error)) if error.help.is_empty() => Err(Status::failed_precondition(&error.message)),
        (_, Some(error)) => {
            Err(Status::failed_precondition(format!("{}\nhelp: {}", error.message, error.help)))
        }
        (state, None) => Err(Status::deadline_exceeded(format!(
            "no worker has answered: run {} is {} {}",
            run.id,
            state.in_words(),
            run.doing()
        ))),
    }
}

/// The field of that name in what the task returned.
pub fn answer<T: DeserializeOwned>(task: Option<&Task>, name: &str) -> Result<T, Status> {
    let text = task.and_then(|task| task.outcome.as_ref()).map_or("", |outcome| &outcome.row_json);
    let read = serde_json::from_str(text)
        .and_then(|mut row: serde_json::Value| serde_json::from_value(row[name].take()));
    read.map_err(|error| Status::internal(format!("cannot read the worker's answer: {error}")))
}
