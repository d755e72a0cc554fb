//! Keeps from a limited token what it does not reach. Changes are judged in their turn.

use std::collections::HashSet;

use tonic::Status;

use crate::Shared;
use crate::access::Caller;
use crate::run::{Run, RunId};

/// A run goes by the definition that it started with. One with no job is its caller's alone.
pub async fn retain_runs(shared: &Shared, caller: &Caller, runs: &mut Vec<Run>) -> Result<(), Status> {
    if caller.is_limited() {
        let versions = HashSet::<_>::from_iter(runs.iter().map(|run| (run.job.clone(), run.version)));
        let definitions =
            shared.definitions.get(&mut shared.store.connect().await?, Vec::from_iter(versions)).await?;
        let reaches = |run: &Run| {
            let own = definitions.iter().find(|own| own.name() == run.job && own.version == run.version);
            own.map_or(run.by == caller.name(), |own| caller.reach_excerpt(&own.file).is_ok())
        };
        runs.retain(reaches);
    }
    Ok(())
}

pub async fn run(shared: &Shared, caller: &Caller, id: RunId) -> Result<RunId, Status> {
    // What a worker has shown to others, such as a preview, is not for a viewer either.
    if caller.is_limited() || !caller.operates() {
        let mut runs: Vec<Run> =
            shared.store.connect().await?.bodies("select body from runs where id = $1", [id.into()]).await?;
        let exists = !runs.is_empty();
        runs.retain(|run| run.has_job() || run.by == caller.name());
        retain_runs(shared, caller, &mut runs).await?;
        if exists && runs.is_empty() {
            return Err(caller.denied(format!("use run {id}")));
        }
    }
    Ok(id)
}

/// Keeps the `items` whose job it reaches.
pub async fn retain_of_jobs<T>(
    shared: &Shared,
    caller: &Caller,
    items: &mut Vec<T>,
    job: fn(&T) -> &String,
) -> Result<(), Status> {
    if caller.is_limited() {
        let mut jobs = shared.store.connect().await?.jobs(items.iter().map(job).cloned().collect()).await?;
        jobs.retain(|job| caller.reach_job(job).is_ok());
        items.retain(|item| jobs.iter().any(|reached| reached.name == *job(item)));
    }
    Ok(())
}
