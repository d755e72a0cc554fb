//! `tideload rejects`.

use std::path::Path;

use serde_json::json;
use tideload_proto::rejects_request::Action;
use tideload_proto::{Client, ListRejects, Reject, RejectsRequest, ResolveRejects, RetryRejects, Run, RunId};

use crate::cli::{Rejects, Whose};
use crate::failure::{Failure, Result};
use crate::follow::{Follower, verdict};
use crate::output::{self, Output};

const USUALLY_LISTED: u32 = 50;
const SHOWN_BYTES: usize = 400;

async fn start(client: &Client, whose: &Whose, action: Action) -> Result<i64> {
    let request = &RejectsRequest {
        job: whose.job.clone(),
        step: whose.step.clone().unwrap_or_default(),
        action: Some(action),
    };
    Ok(client.scheduler(|mut client| async move { client.see_to_rejects(request.clone()).await }).await?.id)
}

pub async fn run(client: &Client, command: Rejects, output: Output) -> Result {
    let (whose, ids, action) = match command {
        Rejects::List { whose, state, limit, export } => {
            let most = limit.unwrap_or(if export.is_some() { u32::MAX } else { USUALLY_LISTED });
            let (rejects, has_more) = list(client, &whose, state.replace("all", ""), most).await?;
            match export {
                Some(path) => write(rejects, &path)?,
                None => output.show(&json!({ "rejects": rejects }), |_| describe(&rejects)),
            }
            has_more.then(|| output::tell("note: there are more; raise --limit, or give --export FILE"));
            return Ok(());
        }
        Rejects::Retry { whose, id, set, record, overwrite } => (
            whose,
            id.len(),
            Action::Retry(RetryRejects { ids: id, record, set: set.into_iter().collect(), overwrite }),
        ),
        Rejects::Resolve { whose, id, .. } => (whose, id.len(), Action::Resolve(ResolveRejects { ids: id })),
    };
    let run = Follower::new(output, true)
        .without_closing_line()
        .follow(client, start(client, &whose, action).await?)
        .await?;
    if output.json {
        output.show(&run, |_| String::new());
    }
    verdict(&run)?;
    match run.counts.unwrap_or_default() {
        counts if counts.rejected > 0 => {
            Err(Failure::failed(format!("{} still open; `tideload rejects list` says why", counts.rejected)))
        }
        counts if counts.read < ids as u64 => {
            Err(Failure::failed("not each of these ids is an open reject of this job"))
        }
        _ => Ok(()),
    }
}

async fn await_end(client: &Client, id: i64) -> Result<Run> {
    let mut views =
        client.scheduler(|mut client| async move { client.watch_run(RunId { id }).await }).await?;
    while let Some(run) = views.message().await? {
        match run.tasks.iter().find_map(|task| task.error.as_ref()) {
            Some(error) => return Err(Failure::explained(&error.message, Some(&error.help))),
            None if run.state().has_ended() => return verdict(&run).map(|()| run),
            None => {}
        }
    }
    Err(Failure::failed("the scheduler went away"))
}

/// Up to `most` of each step, and whether there are more.
async fn list(client: &Client, whose: &Whose, state: String, most: u32) -> Result<(Vec<Reject>, bool)> {
    let page = async |whose: &Whose, page_size, page_token| {
        await_end(
            client,
            start(client, whose, Action::List(ListRejects { state: state.clone(), page_size, page_token }))
                .await?,
        )
        .await
    };
    let (mut all, mut has_more) = (Vec::new(), false);
    for task in page(whose, most, String::new()).await?.tasks {
        let (whose, mut outcome) =
            (Whose { job: whose.job.clone(), step: Some(task.step) }, task.outcome.unwrap_or_default());
        while outcome.has_more_rejects && outcome.rejects.len() < most as usize {
            let after = outcome.rejects.last().map(|last| last.turn.clone()).unwrap_or_default();
            let next = page(&whose, most - outcome.rejects.len() as u32, after)
                .await?
                .tasks
                .pop()
                .and_then(|task| task.outcome)
                .unwrap_or_default();
            outcome.has_more_rejects = next.has_more_rejects;
            outcome.rejects.extend(next.rejects);
        }
        has_more |= outcome.has_more_rejects;
        all.extend(outcome.rejects);
    }
    Ok((all, has_more))
}

fn describe(rejects: &[Reject]) -> String {
    let one = |Reject { id, step, state, place, column, reason, record, record_url, .. }: &Reject| {
        let column = if column.is_empty() { String::new() } else { format!(", column {column:?}") };
        let record = if record.len() > SHOWN_BYTES {
            format!("{}...", &record[..record.floor_char_boundary(SHOWN_BYTES)])
        } else {
            record.clone()
        };
        format!("{id}  {step}  {state}\n  {place}{column}: {reason}\n  {record}\n  {record_url}")
            .trim_end()
            .to_owned()
    };
    if rejects.is_empty() {
        "no rejects".to_owned()
    } else {
        rejects.iter().map(one).collect::<Vec<_>>().join("\n")
    }
}

fn write(rejects: Vec<Reject>, path: &Path) -> Result {
    let rows: Vec<_> = rejects.into_iter().map(Reject::into_cells).collect();
    tideload_engine::export(Reject::COLUMNS, &rows, path)?;
    output::print(format!("wrote {} to {}", rows.len(), path.display()));
    Ok(())
}
