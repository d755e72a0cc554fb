//! Submits runs for `runs.py`, one call each: `callers JOB RUNS CALLERS PAUSE_MILLIS LANES`.
//! Prints each run's id and the time of its call, then the time when none is left unfinished.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use chrono::Utc;
use tideload_proto::{Client, ListRunsRequest, RunState, SubmitRunRequest};
use tonic::Status;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().collect();
    let [_, job, runs, callers, pause, lanes] = &args[..] else {
        return Err("usage: callers JOB RUNS CALLERS PAUSE_MILLIS LANES".into());
    };
    let (runs, callers, pause, lanes): (u32, u32, u64, u32) =
        (runs.parse()?, callers.parse()?, pause.parse()?, lanes.parse()?);
    let client = &Client::new(
        &std::env::var("TIDELOAD_SERVER")?,
        &std::env::var("TIDELOAD_TOKEN")?,
        &Default::default(),
    )?;
    let is_unfinished = async |state: RunState| {
        let request = &ListRunsRequest {
            job: job.clone(),
            state: state.into(),
            page_size: 1,
            ..ListRunsRequest::default()
        };
        Ok::<_, Status>(
            !client
                .scheduler(|mut client| async move { client.list_runs(request.clone()).await })
                .await?
                .runs
                .is_empty(),
        )
    };
    is_unfinished(RunState::Running).await?;

    let next = AtomicU32::new(0);
    let caller = async || {
        let mut calls = Vec::new();
        while let Some(n) = Some(next.fetch_add(1, Relaxed)).filter(|&n| n < runs) {
            let params =
                (lanes > 0).then(|| ("lane".to_owned(), (n % lanes).to_string())).into_iter().collect();
            let (request, at) =
                (&SubmitRunRequest { job: job.clone(), params, ..SubmitRunRequest::default() }, Utc::now());
            calls.push((
                client
                    .scheduler(|mut client| async move { client.submit_run(request.clone()).await })
                    .await?
                    .id,
                at,
            ));
            if pause > 0 {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
        }
        Ok::<_, Status>(calls)
    };
    let calls = futures::future::try_join_all((0..callers).map(|_| caller())).await?;
    while is_unfinished(RunState::Waiting).await? || is_unfinished(RunState::Running).await? {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let end = Utc::now();
    calls.concat().iter().for_each(|(run, at)| println!("{run} {}", at.timestamp_micros()));
    println!("end {}", end.timestamp_micros());
    Ok(())
}
