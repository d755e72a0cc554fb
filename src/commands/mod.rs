//! From a parsed command line to the code that carries it out.

mod access;
mod discover;
mod file;
mod jobs;
mod load;
mod manual;
mod preview;
mod rejects;
mod remote;
mod roles;
mod runs;
mod status;

use tideload_common::definition::Passwords;

use crate::cli::{Cli, Command, Connections, Jobs, Runs, Tokens, Watermarks};
use crate::failure::Result;
use crate::local::Local;
use crate::output::Output;

pub async fn run(cli: Cli) -> Result {
    let output = Output { json: cli.json };
    match cli.command {
        Command::Load(load) => load::run(load, output).await,
        Command::Run { file, job, params, input, full_refresh } => {
            file::run(&file, job, params, file::input(input)?, full_refresh, output).await
        }
        Command::Preview { file, job, step, params, input, rows } => {
            let request = preview::Request {
                job,
                step,
                params: params.pairs.into_iter().collect(),
                input: file::input(input)?,
                rows: rows.into(),
            };
            preview::run(&file::parse(&file, Passwords::Allowed)?, request, output).await
        }
        Command::Rejects { command, file: Some(file), .. } => {
            Local::start(file::parse(&file, Passwords::Allowed)?)
                .await?
                .serve(async |client| rejects::run(client, command, output).await)
                .await
        }
        Command::Rejects { command, remote, .. } => rejects::run(&remote.client()?, command, output).await,
        Command::Check { file } => file::check(&file),
        Command::Schedule { cron, timezone, after, count } => {
            file::schedule(&cron, &timezone, after.as_deref(), count)
        }
        Command::Serve { file, access, scheduling, working } => {
            roles::serve(file.as_deref(), &access, &scheduling, &working).await
        }
        Command::Scheduler { database_url, broker, token, scheduling } => {
            roles::scheduler(&database_url, &broker, token, &scheduling).await
        }
        Command::Worker { remote, broker, pool, metrics_listen, working } => {
            roles::worker(&remote, &broker, pool, metrics_listen, &working).await
        }
        Command::Apply { file, prune, dry_run, remote } => {
            jobs::apply(&remote.client()?, &file, prune, dry_run, output).await
        }
        Command::Submit { job, params, idempotency_key, input, full_refresh, wait, remote } => {
            let idempotency_key = idempotency_key.unwrap_or_else(|| remote.key_for_failover());
            let request = tideload_proto::SubmitRunRequest {
                job,
                params: params.pairs.into_iter().collect(),
                idempotency_key,
                full_refresh,
                input: file::input(input)?,
            };
            runs::submit(&remote.client()?, &request, wait, output).await
        }
        Command::Backfill { job, from, to, params, remote } => {
            let params = params.pairs.into_iter().collect();
            let request = tideload_proto::BackfillRequest {
                job,
                from,
                to,
                params,
                idempotency_key: remote.key_for_failover(),
            };
            runs::backfill(&remote.client()?, &request, output).await
        }
        Command::Jobs { command, remote } => {
            jobs::run(&remote.client()?, command.unwrap_or(Jobs::List), output).await
        }
        Command::Runs { command, remote } => {
            runs::run(&remote.client()?, command.unwrap_or_else(|| Runs::List(Default::default())), output)
                .await
        }
        Command::Watermarks { command, remote } => {
            status::watermarks(&remote.client()?, command.unwrap_or(Watermarks::List { job: None }), output)
                .await
        }
        Command::Discover { source, patterns, emit_job, to } => {
            discover::run(source, patterns, emit_job.then_some(to), output).await
        }
        Command::Connections { command, remote } => {
            status::connections(&remote.client()?, command.unwrap_or(Connections::List), output).await
        }
        Command::Workers { remote } => status::workers(&remote.client()?, output).await,
        Command::Tokens { command, remote } => {
            access::tokens(&remote.client()?, command.unwrap_or(Tokens::List), output).await
        }
        Command::Audit { limit, page_token, remote } => {
            let request = tideload_proto::ListAuditRequest {
                page_size: limit,
                page_token: page_token.unwrap_or_default(),
            };
            access::audit(&remote.client()?, request, output).await
        }
        Command::Completions { shell } => manual::completions(shell),
        Command::Schema => manual::schema(),
        Command::Man { folder } => manual::man_pages(&folder),
        Command::Locks { remote } => status::locks(&remote.client()?, output).await,
    }
}
