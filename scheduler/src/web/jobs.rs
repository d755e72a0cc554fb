//! The list of jobs, and one job.

use std::collections::{BTreeMap, HashMap};

use askama::Template;
use axum::extract::Path;
use chrono::{TimeDelta, Utc};
use tideload_common::calendar;
use tideload_common::definition::{self, INVOKED, JobFile, Step, parse_value};
use tideload_proto::*;
use tonic::Status;

use super::graph::Graph;
use super::plot::{Column, Plot};
use super::session::{Fields, Posted, Visitor};
use super::words::{NumberWords, RunWords, TimeWords, span};
use super::{Page, attachment, go_to, page};

const HISTORY: u32 = 40;
const LISTED_VERSIONS: i64 = 12;

#[derive(Template)]
#[template(path = "jobs.html")]
struct List {
    me: Visitor,
    list: ListJobsResponse,
}

pub async fn list(me: Visitor) -> Page {
    let (name_contains, page_token) = (me.query.get("q").trim().to_owned(), me.query.get("after").to_owned());
    let list =
        me.api().list_jobs(ListJobsRequest { name_contains, page_token, page_size: 0 }).await?.into_inner();
    page(List { me, list })
}

/// A job as it was in one version, or with 0 as it is.
pub struct Defined {
    pub job: Job,
    pub file: JobFile,
    pub own: definition::Job,
}

impl Defined {
    pub async fn get(me: &Visitor, name: &str, version: i64) -> Result<Self, Status> {
        let job = me.api().get_job(GetJobRequest { name: name.to_owned(), version }).await?.into_inner();
        let file: JobFile =
            parse_value(&job.definition).map_err(|problem| Status::internal(problem.message))?;
        Ok(Self { own: file.jobs.get(name).cloned().unwrap_or_default(), job, file })
    }

    pub fn steps(&self) -> impl Iterator<Item = (&String, Step)> {
        self.own.steps.iter().map(|(name, step)| (name, self.file.resolve(step)))
    }
}

#[derive(Template)]
#[template(path = "job.html")]
struct View {
    me: Visitor,
    job: Job,
    graph: Graph,
    plots: [Plot; 2],
    runs: Vec<Run>,
    watermarks: ListWatermarksResponse,
    next_times: Vec<String>,
    /// Each with its default.
    params: BTreeMap<String, Option<String>>,
    /// Newest first.
    versions: Vec<i64>,
    /// The version that is asked for, and how it differs from the one before.
    shown: Job,
    diff: String,
    invoke_path: String,
    takes_input: bool,
    has_rejects: bool,
    is_incremental: bool,
    is_import: bool,
}

fn plots(runs: &[Run]) -> [Plot; 2] {
    let ended: Vec<&Run> =
        runs.iter().rev().filter(|run| run.state().has_ended() && run.started_at.is_some()).collect();
    let plot = |title, parts: &dyn Fn(&Run) -> Vec<(String, u64)>, in_words| {
        let column = |run: &&Run| Column {
            title: format!("Run {} {} after {}. {}", run.id, run.state().in_words(), run.took(), run.rows()),
            link: format!("/runs/{}", run.id),
            parts: parts(run),
        };
        Plot::new(
            title,
            ended.iter().map(column).collect(),
            ["earlier runs", "latest"].map(str::to_owned),
            in_words,
        )
    };
    let millis = |run: &Run| run.length().unwrap_or_default().num_milliseconds().max(1) as u64;
    [
        plot("Duration", &|run| vec![(run.state().in_words(), millis(run))], |millis| {
            span(TimeDelta::milliseconds(millis as i64))
        }),
        plot(
            "Rows",
            &|run| {
                vec![("running".to_owned(), run.rows().written), ("waiting".to_owned(), run.rows().rejected)]
            },
            grouped,
        ),
    ]
}

async fn older(me: &Visitor, name: &str) -> Result<Option<(Job, String)>, Status> {
    let Ok(version @ 1..) = me.query.get("version").parse::<i64>() else { return Ok(None) };
    let job = Defined::get(me, name, version).await?.job;
    let before = if version > 1 {
        Defined::get(me, name, version - 1).await?.job.definition
    } else {
        job.definition.clone()
    };
    let diff = similar::TextDiff::from_lines(&before, &job.definition).unified_diff().to_string();
    Ok(Some((job, diff)))
}

pub async fn show(me: Visitor, Path(name): Path<String>) -> Page {
    let (mut api, defined) = (me.api(), Defined::get(&me, &name, 0).await?);
    let runs = api
        .list_runs(ListRunsRequest { job: name.clone(), page_size: HISTORY, ..Default::default() })
        .await?
        .into_inner()
        .runs;
    let request = ListWatermarksRequest {
        job: name.clone(),
        page_size: 0,
        page_token: me.query.get("after").to_owned(),
    };
    let (own, any) = (&defined.own, |is: fn(&Step) -> bool| defined.steps().any(|(_, step)| is(&step)));
    let calendar = own.schedule.as_ref().and_then(|schedule| schedule.calendar().ok());
    let times = calendar.iter().flat_map(|calendar| calendar.after(Utc::now()).take(5));
    let params = defined.file.params_used(own).into_iter().chain(own.params.keys().cloned());
    let (shown, diff) = older(&me, &name).await?.unwrap_or_else(|| (defined.job.clone(), String::new()));
    let view = View {
        graph: Graph::of(&defined.file, own),
        plots: plots(&runs),
        runs,
        watermarks: api.list_watermarks(request).await?.into_inner(),
        next_times: times
            .map(|time| time.with_timezone(&own.timezone()).format("%a %F %T %Z").to_string())
            .collect(),
        params: params.map(|name| (name.clone(), own.params.get(&name).cloned())).collect(),
        versions: (1..=defined.job.version).rev().take(LISTED_VERSIONS as usize).collect(),
        shown,
        diff,
        invoke_path: name
            .strip_prefix(INVOKED)
            .map_or_else(|| format!("jobs/{name}"), |import| format!("imports/{import}")),
        takes_input: any(Step::takes_input),
        has_rejects: any(Step::rejects),
        is_incremental: any(|step| step.incremental().is_some() || step.only_new()),
        is_import: name.starts_with(INVOKED),
        job: defined.job.clone(),
        me,
    };
    page(view)
}

pub async fn download(me: Visitor, Path(name): Path<String>) -> Page {
    let job = Defined::get(&me, &name, me.query.get("version").parse().unwrap_or(0)).await?.job;
    attachment(format!("{}.yaml", job.name), "application/yaml", job.definition.into())
}

/// Undoes `Step::watermark_scope`.
fn unscope(mut scope: &str) -> Vec<(String, String)> {
    let mut pairs = Vec::new();
    while let Some((name, rest)) = scope.split_once('=') {
        let mut quoted = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        let plain = rest.split(", ").next().unwrap_or_default();
        let (value, length) = quoted
            .next()
            .and_then(Result::ok)
            .map_or((plain.to_owned(), plain.len()), |value| (value, quoted.byte_offset()));
        pairs.push((name.to_owned(), value));
        scope = rest[length..].trim_start_matches(", ");
    }
    pairs
}

async fn watermark_request(me: &Visitor, job: &str, form: &Fields) -> Result<SetWatermarkRequest, Status> {
    let (step, mut pairs) = (form.get("step").to_owned(), unscope(form.get("scope")).into_iter());
    let has_tables =
        Defined::get(me, job, 0).await?.steps().any(|(name, own)| *name == step && own.has_tables());
    let table = if has_tables { pairs.next().unwrap_or_default().1 } else { String::new() };
    let value = (form.get("do") == "set").then(|| form.get("value").to_owned());
    Ok(SetWatermarkRequest { job: job.to_owned(), step, params: pairs.collect(), value, table })
}

pub async fn act(Path(job): Path<String>, Posted(me, form): Posted) -> Page {
    let (mut api, here) = (me.api(), format!("/jobs/{job}"));
    let params: HashMap<_, _> =
        form.under("param.").map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    // It is made with the page, so a form that is sent twice runs once.
    let idempotency_key = form.get("once").to_owned();
    match form.get("do") {
        "run" => {
            let (full_refresh, input) =
                (!form.get("full_refresh").is_empty(), form.all("input").next().map(str::to_owned));
            let run = api
                .submit_run(SubmitRunRequest { job, params, idempotency_key, full_refresh, input })
                .await?;
            return go_to(format!("/runs/{}", run.get_ref().id));
        }
        "backfill" => {
            let (from, to) = (form.get("from").to_owned(), form.get("to").to_owned());
            api.backfill(BackfillRequest { job: job.clone(), from, to, params, idempotency_key }).await?;
            return go_to(format!("/runs?job={job}"));
        }
        "pause" => drop(api.pause_job(JobName { name: job }).await?),
        "resume" => drop(api.resume_job(JobName { name: job }).await?),
        "set" | "reset" => drop(api.set_watermark(watermark_request(&me, &job, &form).await?).await?),
        _ => return Err(Status::invalid_argument("this form says nothing to do").into()),
    }
    go_to(here)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_scope_gives_back_its_values() {
        let pairs = super::unscope(r#"table=a.b, city="x, y=\"z\"", n=12, none="#);
        let expected = [("table", "a.b"), ("city", "x, y=\"z\""), ("n", "12"), ("none", "")];
        assert_eq!(pairs, expected.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
}
