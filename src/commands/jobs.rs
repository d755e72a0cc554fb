//! `tideload apply` and `tideload jobs`.

use std::path::Path;

use tideload_common::definition::{JobFile, Passwords};
use tideload_proto::{
    ApplyRequest, Change, ChangeAction, Client, GetJobRequest, Job, JobName, ListJobsRequest,
};

use super::file;
use super::remote::{all_pages, call};
use crate::cli::Jobs;
use crate::failure::Result;
use crate::output::{Output, table, when};

pub async fn apply(client: &Client, path: &Path, prune: bool, dry_run: bool, output: Output) -> Result {
    let (text, folder) = file::read(path)?;
    // The scheduler checks it, beside what it has stored. But a secret should not even be sent.
    if let Err(mut invalid) = JobFile::parse(&text, path, &folder, Passwords::Refused) {
        invalid.problems.retain(|(problem, _)| problem.is_secret() || problem.path.is_empty());
        if !invalid.problems.is_empty() {
            return Err(invalid.into());
        }
    }
    let request = ApplyRequest {
        text,
        file_name: path.display().to_string(),
        folder: folder.display().to_string(),
        prune,
        dry_run,
    };
    output.show(&call!(client.apply(request))?, |reply| {
        reply.changes.iter().map(|change| describe(change, dry_run)).collect::<Vec<_>>().join("\n")
    });
    Ok(())
}

pub fn describe(change: &Change, dry_run: bool) -> String {
    let action = change.action().in_words();
    let would = if dry_run && change.action() != ChangeAction::Unchanged { "would be " } else { "" };
    let version = if change.version > 0 && change.action() != ChangeAction::Deleted {
        format!(" (version {})", change.version)
    } else {
        String::new()
    };
    format!("{} {}: {would}{action}{version}\n{}", change.kind, change.name, change.diff)
        .trim_end()
        .to_owned()
}

pub async fn run(client: &Client, command: Jobs, output: Output) -> Result {
    let next = |job: &Job| if job.paused { "paused".to_owned() } else { when(job.next_run_at) };
    match command {
        Jobs::List => output.show(&all_pages!(client.list_jobs(ListJobsRequest::default()).jobs), |reply| {
            let row = |job: &Job| {
                [
                    job.name.clone(),
                    job.version.to_string(),
                    format!("{} {}", job.cron, job.timezone),
                    next(job),
                    job.description.clone(),
                ]
            };
            table(["JOB", "VERSION", "SCHEDULE", "NEXT RUN", "DESCRIPTION"], reply.jobs.iter().map(row))
        }),
        Jobs::Show { job, version } => output.show(
            &call!(client.get_job(GetJobRequest { name: job, version: version.unwrap_or(0) }))?,
            |job| {
                let next = Some(next(job))
                    .filter(|next| !next.is_empty())
                    .map(|next| format!("; next run: {next}"))
                    .unwrap_or_default();
                format!("# {}, version {}{next}\n{}", job.name, job.version, job.definition.trim_end())
            },
        ),
        Jobs::Pause { job } => output
            .show(&call!(client.pause_job(JobName { name: job }))?, |job| format!("{} is paused", job.name)),
        Jobs::Resume { job } => {
            output.show(&call!(client.resume_job(JobName { name: job }))?, |job| match job.next_run_at {
                Some(_) => format!("{} runs next at {}", job.name, next(job)),
                None => format!("{} has no schedule", job.name),
            })
        }
        Jobs::Delete { job } => output.show(&call!(client.delete_job(JobName { name: job }))?, |job| {
            format!("{} is deleted", job.name)
        }),
    }
    Ok(())
}
