//! The list of runs, and one run.

use askama::Template;
use axum::extract::Path;
use chrono::Utc;
use tideload_proto::{
    Attempt, ListRunsRequest, ListRunsResponse, LogLine, Run, RunId, RunState, Task, TaskState, time,
};

use super::session::{Posted, Visitor};
use super::words::{NumberWords, RunWords, TaskWords, TimeWords, span};
use super::{Page, go_to, page};

const TASKS_PER_PAGE: usize = 200;
const LAST_LINES: usize = 1000;

#[derive(Template)]
#[template(path = "runs.html")]
struct List {
    me: Visitor,
    list: ListRunsResponse,
    states: Vec<String>,
}

pub async fn list(me: Visitor) -> Page {
    let states = (1..).map_while(|number| RunState::try_from(number).ok());
    let state =
        states.clone().find(|state| state.in_words() == me.query.get("state")).unwrap_or_default().into();
    let (job, page_token) = (me.query.get("job").trim().to_owned(), me.query.get("after").to_owned());
    let mut list =
        me.api().list_runs(ListRunsRequest { job, state, page_size: 50, page_token }).await?.into_inner();
    list.runs.retain(Run::has_job);
    page(List { me, list, states: states.map(RunState::in_words).collect() })
}

/// An attempt on the timeline, in hundredths of the run's time.
struct Stretch {
    start: f64,
    length: f64,
    state: String,
    told: String,
}

#[derive(Template)]
#[template(path = "run.html")]
struct View {
    me: Visitor,
    run: Run,
    params: Vec<(String, String)>,
    tasks: Vec<(Task, Vec<Stretch>)>,
    /// Where the next page of tasks starts, if there is one.
    more_tasks: String,
    length: String,
    log: Vec<LogLine>,
    earlier_lines: usize,
    is_live: bool,
}

pub async fn show(me: Visitor, Path(id): Path<String>) -> Page {
    let id = id.parse().map_err(|_| tonic::Status::not_found("a run's id is a number"))?;
    let run = me.api().get_run(RunId { id }).await?.into_inner();
    let mut log = me.api().get_log(RunId { id }).await?.into_inner().lines;
    let earlier_lines = log.drain(..log.len().saturating_sub(LAST_LINES)).count();
    let (now, start) = (Utc::now(), time(run.created_at).unwrap_or_default());
    let ends = run
        .tasks
        .iter()
        .flat_map(|task| &task.attempts)
        .map(|attempt| attempt.finished_at)
        .chain([run.finished_at]);
    let length = ends.map(|end| time(end).unwrap_or(now)).max().unwrap_or(now) - start;
    let share = |part: chrono::TimeDelta| part.as_seconds_f64() / length.as_seconds_f64().max(1e-6) * 100.0;
    let stretch = |task: &Task, attempt: &Attempt| {
        let (from, to) =
            (time(attempt.started_at).unwrap_or(start), time(attempt.finished_at).unwrap_or(now));
        let is_last = attempt.number as usize == task.attempts.len()
            && (task.state().has_ended() || attempt.finished_at.is_none());
        Stretch {
            start: share(from - start).min(99.4),
            length: share(to - from).max(0.6),
            state: if is_last { task.state() } else { TaskState::Failed }.in_words(),
            told: format!(
                "Attempt {} on {}, {}. {}",
                attempt.number,
                attempt.worker,
                span(to - from),
                attempt.result
            ),
        }
    };
    let mut tasks: Vec<&Task> = run.tasks.iter().collect();
    if tasks.len() > TASKS_PER_PAGE {
        tasks.sort_by_key(|task| (task.error.is_none(), task.state() != TaskState::Running));
    }
    let first = me.query.get("after").parse().unwrap_or(0usize).min(tasks.len());
    let more_tasks = Some(first + TASKS_PER_PAGE)
        .filter(|&next| next < tasks.len())
        .map(|next| next.to_string())
        .unwrap_or_default();
    let with_attempts =
        |&task: &&Task| (task.clone(), task.attempts.iter().map(|attempt| stretch(task, attempt)).collect());
    let tasks = tasks.iter().skip(first).take(TASKS_PER_PAGE).map(with_attempts).collect();
    let mut params = Vec::from_iter(run.params.clone());
    params.sort();
    let is_live = !run.state().has_ended() || run.tasks.iter().any(|task| !task.state().has_ended());
    page(View { me, run, params, tasks, more_tasks, length: span(length), log, earlier_lines, is_live })
}

pub async fn act(Path(id): Path<i64>, Posted(me, form): Posted) -> Page {
    match form.get("do") {
        "retry" => me.api().retry_run(RunId { id }).await?,
        "cancel" => me.api().cancel_run(RunId { id }).await?,
        _ => return Err(tonic::Status::invalid_argument("this form says nothing to do").into()),
    };
    go_to(format!("/runs/{id}"))
}
