//! The first page: what failed, what is late, what runs and what waits.

use askama::Template;
use chrono::{DurationRound, TimeDelta, Utc};
use tideload_proto::{
    GetOverviewRequest, Hour, ListJobsRequest, ListRunsRequest, ListWorkersRequest, Overview, Run, grouped,
    time,
};

use super::plot::{Column, Plot};
use super::session::Visitor;
use super::words::{NumberWords, RunWords, TimeWords};
use super::{Page, page};

const LATEST: usize = 8;

#[derive(Template)]
#[template(path = "overview.html")]
struct View {
    me: Visitor,
    all: Overview,
    latest: Vec<Run>,
    plots: [Plot; 2],
    is_week: bool,
    has_jobs: bool,
    has_workers: bool,
}

impl View {
    fn lists(&self) -> [(&str, &[Run]); 4] {
        [
            ("Failed", &self.all.failed),
            ("Late", &self.all.late),
            ("Running", &self.all.running),
            ("Waiting", &self.all.waiting),
        ]
    }
}

/// Its name, its colour, and how much of it an hour has.
type Series = (&'static str, &'static str, fn(&Hour) -> u64);

fn plot(title: &'static str, hours: &[Hour], is_week: bool, series: [Series; 2]) -> Plot {
    let (count, length) = if is_week { (42, TimeDelta::hours(4)) } else { (24, TimeDelta::hours(1)) };
    let now = Utc::now().duration_trunc(length).unwrap_or_default();
    let column = |back| {
        let start = now - length * back;
        let within =
            |hour: &&Hour| time(hour.start).is_some_and(|time| (start..start + length).contains(&time));
        let sums = series.map(|(name, colour, amount)| {
            (name, colour, hours.iter().filter(within).map(amount).sum::<u64>())
        });
        let told = sums.map(|(name, _, sum)| format!("{} {name}", grouped(sum))).join(", ");
        Column {
            title: format!("From {}: {told}", start.format("%a %H:%M UTC")),
            link: String::new(),
            parts: sums.map(|(_, colour, sum)| (colour.to_owned(), sum)).into(),
        }
    };
    let ends = [if is_week { "7 days ago" } else { "24 h ago" }, "now"].map(str::to_owned);
    Plot::new(title, (0..count).rev().map(column).collect(), ends, grouped)
}

pub async fn show(me: Visitor) -> Page {
    let (mut api, is_week) = (me.api(), me.query.get("span") == "week");
    let mut all = api.get_overview(GetOverviewRequest {}).await?.into_inner();
    if me.caller.is_limited() {
        [all.failing_jobs, all.running_runs, all.waiting_runs] =
            [&all.failed, &all.running, &all.waiting].map(|runs| runs.len() as u64);
    }
    let runs = api.list_runs(ListRunsRequest::default()).await?.into_inner().runs;
    let jobs = api.list_jobs(ListJobsRequest { page_size: 1, ..Default::default() }).await?.into_inner();
    let workers = api
        .list_workers(ListWorkersRequest { page_size: 1, ..Default::default() })
        .await?
        .into_inner()
        .workers;
    let plots = [
        plot(
            "Runs",
            &all.hours,
            is_week,
            [("succeeded", "succeeded", |hour| hour.succeeded), ("failed", "failed", |hour| hour.failed)],
        ),
        plot(
            "Rows",
            &all.hours,
            is_week,
            [("written", "running", |hour| hour.written), ("rejected", "waiting", |hour| hour.rejected)],
        ),
    ];
    let latest: Vec<_> =
        runs.into_iter().filter(|run| run.has_job() && run.state().has_ended()).take(LATEST).collect();
    let has_jobs = !(jobs.jobs.is_empty() && jobs.next_page_token.is_empty() && latest.is_empty());
    page(View { me, all, latest, plots, is_week, has_jobs, has_workers: !workers.is_empty() })
}
