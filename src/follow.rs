//! Follows a run to its end: a bar for each running task on a terminal, and then each task's
//! closing line, which accounts for every row.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures::{Stream, TryStreamExt};
use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use tideload_common::backoff::Reconnect;
use tideload_proto::{Client, Run, RunId, RunState, Task, TaskState, task_name};
use tonic::Status;

use crate::failure::{Failure, Result};
use crate::output::{self, Output, span};

/// How long a stream that has broken is opened again and again.
const PATIENCE: Duration = Duration::from_secs(60);

/// Passes on a stream's messages until it ends. If it breaks, it is opened anew at any scheduler,
/// and `each` sees `None`.
pub async fn stream<T, S, F>(open: impl Fn() -> F, mut each: impl FnMut(Option<T>)) -> Result
where
    S: Stream<Item = Result<T, Status>> + Unpin,
    F: Future<Output = Result<S, Status>>,
{
    let (mut reconnect, mut broke_at) = (Reconnect::default(), None);
    loop {
        let status = match open().await {
            Err(status) if broke_at.is_none_or(|at: Instant| at.elapsed() > PATIENCE) => {
                return Err(status.into());
            }
            Err(status) => status,
            Ok(mut messages) => loop {
                match messages.try_next().await {
                    Ok(Some(message)) => each(Some(message)),
                    Ok(None) => return Ok(()),
                    Err(status) => {
                        broke_at = Some(Instant::now());
                        each(None);
                        break status;
                    }
                }
            },
        };
        if !Client::is_passing(&status) {
            return Err(status.into());
        }
        reconnect.wait(status.message()).await;
    }
}

pub struct Follower {
    /// Where the closing lines go.
    say: fn(String),
    /// Whether lines name their step.
    is_job: bool,
    closes: bool,
    bars: MultiProgress,
    running: HashMap<u32, ProgressBar>,
    /// The tasks, and their attempts, whose end has been told.
    told: HashSet<(u32, Option<u32>)>,
}

impl Follower {
    /// The closing lines are the result, unless JSON is.
    pub fn new(output: Output, is_job: bool) -> Self {
        let say = if output.json { output::tell } else { output::print };
        Self {
            say,
            is_job,
            closes: is_job,
            bars: MultiProgress::new(),
            running: HashMap::new(),
            told: HashSet::new(),
        }
    }

    /// For a command whose result is something else.
    pub fn aside() -> Self {
        Self::new(Output { json: true }, true)
    }

    pub fn without_closing_line(self) -> Self {
        Self { closes: false, ..self }
    }

    /// Gives the run as it ended.
    pub async fn follow(mut self, client: &Client, id: i64) -> Result<Run> {
        let mut last = Run::default();
        let open = || client.scheduler(|mut client| async move { client.watch_run(RunId { id }).await });
        stream(open, |run| {
            if let Some(run) = run {
                run.tasks.iter().filter(|task| !task.notification).for_each(|task| self.update(task));
                last = run;
            }
        })
        .await?;
        let steps = last.tasks.iter().filter(|task| !task.notification && task.part.is_empty()).count();
        if self.closes || steps > 1 || last.state() == RunState::TimedOut {
            (self.say)(closing_line(&last));
        }
        Ok(last)
    }

    fn update(&mut self, task: &Task) {
        let name = task_name(if self.is_job { &task.step } else { "" }, &task.part, &task.tables);
        let name = if name.is_empty() { name } else { format!("{}: ", name.trim_start_matches('/')) };
        let is_over = task.state().has_ended();
        if task.state() == TaskState::Running {
            self.draw(task, &name);
        } else if let Some(bar) = self.running.remove(&task.number) {
            bar.finish_and_clear();
        }
        let repeated = task.attempts.iter().filter(|attempt| attempt.finished_at.is_some() && !is_over);
        for attempt in repeated.filter(|attempt| self.told.insert((task.number, Some(attempt.number)))) {
            self.bars
                .suspend(|| output::tell(format!("{name}attempt {}: {}", attempt.number, attempt.result)));
        }
        if is_over && self.told.insert((task.number, None)) {
            self.bars.suspend(|| {
                // The step's own task tells of a part's error, and has the result.
                if !task.part.is_empty() {
                    return output::tell(format!("{name}{}", task_line(task)));
                }
                details(task, &name).into_iter().for_each(output::tell);
                for table in task.outcome.iter().flat_map(|outcome| &outcome.tables) {
                    (self.say)(format!("  {} -> {}", table.summary(), table.target));
                }
                if !name.is_empty() || task.outcome.as_ref().is_some_and(|outcome| !outcome.target.is_empty())
                {
                    (self.say)(format!("{name}{}", task_line(task)));
                }
            });
        }
    }

    fn draw(&mut self, task: &Task, name: &str) {
        const STEPS: u64 = 1000;
        let bar = self.running.entry(task.number).or_insert_with(|| {
            let bar = self.bars.add(ProgressBar::new(STEPS).with_prefix(name.to_owned()));
            bar.enable_steady_tick(Duration::from_millis(100));
            bar
        });
        let progress = task.progress.clone().unwrap_or_default();
        let template = if progress.fraction.is_some() {
            "{spinner} {prefix}{bar:30} {percent:>3}% {msg} {elapsed}"
        } else {
            "{spinner} {prefix}{msg} {elapsed}"
        };
        bar.set_style(
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner()),
        );
        bar.set_position((progress.fraction.unwrap_or(0.0) * STEPS as f64) as u64);
        bar.set_message(if progress.rows > 0 {
            format!("{} {} rows", progress.phase, HumanCount(progress.rows))
        } else {
            "running".to_owned()
        });
    }
}

/// What a task did, or how it stands, in one line.
pub fn task_line(task: &Task) -> String {
    let took =
        task.attempts.last().map(|attempt| span(attempt.started_at, attempt.finished_at)).unwrap_or_default();
    match (&task.outcome, &task.progress) {
        (Some(outcome), _) if outcome.target.is_empty() => format!("{} ({took})", outcome.summary()),
        (Some(outcome), _) => format!("{} -> {} ({took})", outcome.summary(), outcome.target),
        (None, Some(progress)) => format!("{} {} rows", progress.phase, HumanCount(progress.rows)),
        (None, None) if task.state() == TaskState::Skipped => format!("skipped: {}", task.reason),
        (None, None) => format!("{} {}", task.state().in_words(), task.reason).trim_end().to_owned(),
    }
}

/// A task's notes and watermark, or its error.
pub fn details(task: &Task, name: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for outcome in task.outcome.iter().flat_map(|outcome| outcome.tables.iter().chain([outcome])) {
        lines.extend(outcome.notes.iter().map(|note| format!("{name}note: {note}")));
        lines.extend(outcome.watermark.iter().filter(|watermark| !watermark.value.is_empty()).map(
            |watermark| {
                let bound = if watermark.bound.is_empty() { "the beginning" } else { &watermark.bound };
                format!(
                    "{name}watermark: {} = {}; the next run reads from {bound} ({})",
                    watermark.column, watermark.value, watermark.rule
                )
            },
        ));
    }
    if let Some(error) = &task.error {
        lines.push(format!("error: {name}{}", error.message));
        lines.extend((!error.help.is_empty()).then(|| format!("  help: {}", error.help)));
    }
    let target = task.error.as_ref().map_or("", |error| &error.target);
    match task.state() {
        TaskState::Failed | TaskState::Cancelled if !target.is_empty() => {
            lines.push(format!("  Nothing was written to {target}."))
        }
        TaskState::Cancelled if name.is_empty() => lines.push("Cancelled. Nothing was written.".to_owned()),
        TaskState::Unknown => lines.push("  It is not known whether this task committed.".to_owned()),
        _ => {}
    }
    lines
}

pub fn closing_line(run: &Run) -> String {
    let mut line = format!("run {} of {}: {} {}", run.id, run.job, run.state().in_words(), run.reason)
        .trim_end()
        .to_owned();
    let took = span(run.started_at, run.finished_at);
    if !took.is_empty() {
        line = format!("{line} ({took})");
    }
    match run.counts.filter(|counts| counts.read > 0) {
        Some(counts) => format!("{line}; {counts}"),
        None => line,
    }
}

/// The exit status of a command that has followed `run`.
pub fn verdict(run: &Run) -> Result {
    if run.state() == RunState::Succeeded { Ok(()) } else { Err(Failure::TOLD) }
}
