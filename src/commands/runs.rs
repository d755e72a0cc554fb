//! `tideload submit`, `backfill` and `runs`.

use tideload_proto::{
    BackfillRequest, Client, ListRunsRequest, LogLine, Run, RunId, RunState, SubmitRunRequest, UnseenLines,
    time,
};

use super::remote::{all_pages, call};
use crate::cli::{Runs, RunsList};
use crate::failure::Result;
use crate::follow::{self, Follower, closing_line, details, task_line, verdict};
use crate::output::{self, Output, span, table, when};

/// Standard output has only the id, or with `--json` only the run, so that a script can take it.
pub async fn submit(client: &Client, request: &SubmitRunRequest, wait: bool, output: Output) -> Result {
    let run = call!(client.submit_run(*request))?;
    if !(wait && output.json) {
        output.show(&run, |run| run.id.to_string());
    }
    if wait {
        watch(client, run.id, Follower::aside(), output).await.and_then(|run| verdict(&run))
    } else {
        Ok(())
    }
}

pub async fn backfill(client: &Client, request: &BackfillRequest, output: Output) -> Result {
    output.show(&call!(client.backfill(*request))?, |reply| {
        reply.runs.iter().map(|run| run.id.to_string()).collect::<Vec<_>>().join("\n")
    });
    Ok(())
}

async fn watch(client: &Client, id: i64, follower: Follower, output: Output) -> Result<Run> {
    let run = follower.follow(client, id).await?;
    if output.json {
        output.show(&run, |_| String::new());
    }
    Ok(run)
}

pub async fn run(client: &Client, command: Runs, output: Output) -> Result {
    let follow = async |id| watch(client, id, Follower::new(output, true), output).await;
    match command {
        Runs::List(list) => return self::list(client, list, output).await,
        Runs::Show { run } => output.show(&call!(client.get_run(RunId { id: run }))?, describe),
        Runs::Watch { run } => return verdict(&follow(run).await?),
        Runs::Logs { run } => return logs(client, run, output).await,
        Runs::Cancel { run: None, job, .. } => {
            return cancel_all(client, job.unwrap_or_default(), output).await;
        }
        Runs::Cancel { run: Some(run), wait, .. } => match call!(client.cancel_run(RunId { id: run }))? {
            _ if wait => drop(follow(run).await?),
            run => output.show(&run, closing_line),
        },
        Runs::Retry { run, wait } => match call!(client.retry_run(RunId { id: run }))? {
            _ if wait => return verdict(&follow(run).await?),
            run => output.show(&run, |run| run.id.to_string()),
        },
    }
    Ok(())
}

async fn list(client: &Client, list: RunsList, output: Output) -> Result {
    let state = list.state.and_then(|state| {
        RunState::from_str_name(&format!("RUN_STATE_{}", state.replace('-', "_").to_uppercase()))
    });
    let request = ListRunsRequest {
        job: list.job.unwrap_or_default(),
        state: state.unwrap_or_default().into(),
        page_size: list.limit.unwrap_or(20),
        page_token: list.page_token.unwrap_or_default(),
    };
    let reply = call!(client.list_runs(request))?;
    let row = |run: &Run| {
        let counts = run.counts.filter(|counts| counts.read > 0).map(|counts| counts.to_string());
        let about = counts.filter(|_| run.reason.is_empty()).unwrap_or_else(|| run.reason.clone());
        [
            run.id.to_string(),
            run.job.clone(),
            run.trigger().in_words(),
            when(run.scheduled_at),
            span(run.started_at, run.finished_at),
            run.state().in_words(),
            about,
        ]
    };
    output.show(&reply, |reply| {
        table(["RUN", "JOB", "BY", "SCHEDULED", "TOOK", "STATE", ""], reply.runs.iter().map(row))
    });
    if !output.json && !reply.next_page_token.is_empty() {
        output::tell(format!("There are more: add --page-token {}", reply.next_page_token));
    }
    Ok(())
}

/// Those that wait go first, so that none starts in the place of one that is stopped.
async fn cancel_all(client: &Client, job: String, output: Output) -> Result {
    for state in [RunState::Waiting, RunState::Running] {
        let request = ListRunsRequest { job: job.clone(), state: state.into(), ..ListRunsRequest::default() };
        for runs in all_pages!(client.list_runs(request).runs).runs.chunks(100) {
            for cancelled in futures::future::join_all(
                runs.iter().map(async |run| call!(client.cancel_run(RunId { id: run.id }))),
            )
            .await
            {
                match cancelled {
                    Err(status) if status.code() == tonic::Code::FailedPrecondition => {}
                    cancelled => output.show(&cancelled?, closing_line),
                }
            }
        }
    }
    Ok(())
}

fn describe(run: &Run) -> String {
    let mut params: Vec<_> = run.params.iter().map(|(name, value)| format!("{name}={value}")).collect();
    params.sort();
    let facts = [
        ("version", run.job_version.to_string()),
        ("scheduled", format!("{}, by {}", when(run.scheduled_at), run.trigger().in_words())),
        ("token", run.by.clone()),
        ("started", when(run.started_at)),
        ("ended", when(run.finished_at)),
        ("parameters", params.join(", ")),
        ("concurrency ID", run.concurrency_id.clone()),
    ];
    let mut lines = vec![closing_line(run)];
    lines.extend(
        facts
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| format!("  {name:<16}{value}")),
    );
    for task in &run.tasks {
        lines.push(format!(
            "\n{}: {}",
            tideload_proto::task_name(&task.step, &task.part, &task.tables),
            task_line(task)
        ));
        lines.extend(task.attempts.iter().map(|attempt| {
            let result = if attempt.finished_at.is_some() { &attempt.result } else { "running" };
            format!(
                "  attempt {} at {} on {}: {result}",
                attempt.number,
                when(attempt.started_at),
                attempt.worker
            )
        }));
        lines.extend(details(task, "").into_iter().map(|line| format!("  {line}")));
    }
    lines.join("\n")
}

async fn logs(client: &Client, id: i64, output: Output) -> Result {
    let mut shown = UnseenLines::default();
    let describe = |line: &LogLine| {
        let at = time(line.time).unwrap_or_default().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
        if line.step.is_empty() {
            format!("{at} {}", line.message)
        } else {
            format!("{at} {}: {}", line.step, line.message)
        }
    };
    let open = || client.scheduler(|mut client| async move { client.watch_logs(RunId { id }).await });
    follow::stream(open, |line| match line {
        Some(line) if shown.is_new(&line) => output.show(&line, describe),
        Some(_) => {}
        None => shown.start_over(),
    })
    .await
}
