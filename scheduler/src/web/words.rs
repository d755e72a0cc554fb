//! Times, numbers and runs as the pages word them.

use std::fmt;

use chrono::{DateTime, TimeDelta, Utc};
use tideload_proto::{
    Counts, Error, ErrorKind, Run, RunState, Task, TaskState, Timestamp, grouped, task_name, time,
};

/// To its two largest units.
pub fn span(span: TimeDelta) -> String {
    match span.num_seconds() {
        ..1 => format!("{} ms", span.num_milliseconds().max(0)),
        1..60 => format!("{:.1} s", span.as_seconds_f64()),
        seconds @ 60..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// A `<time>` element that says how long ago it was, and in its title when.
pub struct Ago(Option<DateTime<Utc>>);

impl askama::filters::HtmlSafe for Ago {}

impl fmt::Display for Ago {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(time) = self.0 else { return f.write_str("–") };
        let (now, exact) = (Utc::now(), time.format("%F %T UTC"));
        let length = match (now - time).num_seconds().abs() {
            ..60 => {
                return write!(
                    f,
                    "<time title=\"{exact}\">{}</time>",
                    if time > now + TimeDelta::seconds(1) { "within a minute" } else { "just now" }
                );
            }
            seconds @ 60..7200 => format!("{} min", seconds / 60),
            seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
            seconds => format!("{} days", seconds / 86_400),
        };
        let (before, after) = if time > now { ("in ", "") } else { ("", " ago") };
        write!(f, "<time title=\"{exact}\">{before}{length}{after}</time>")
    }
}

/// The error's own, or else what usually helps with its kind.
pub fn remedy(error: &Error) -> &str {
    match error.kind() {
        _ if !error.help.is_empty() => &error.help,
        ErrorKind::BadRow => {
            "correct the row at its source and retry, or keep such rows aside with `on_bad_row: reject`"
        }
        ErrorKind::Definition => {
            "see that the source is there and retry, or edit the job to fit it and run it anew"
        }
        ErrorKind::Refused => "check the connection's account and the statement, and retry",
        ErrorKind::Unavailable => "retry when the other system is back",
        _ => "read the run's log, and retry",
    }
}

pub trait TimeWords {
    fn ago(&self) -> Ago;
    fn exact(&self) -> String;
}

impl TimeWords for Option<Timestamp> {
    fn ago(&self) -> Ago {
        Ago(time(*self))
    }

    fn exact(&self) -> String {
        time(*self).map_or_else(|| "–".to_owned(), |time| time.format("%F %T UTC").to_string())
    }
}

pub trait NumberWords {
    fn grouped(&self) -> String;
}

impl NumberWords for u64 {
    fn grouped(&self) -> String {
        grouped(*self)
    }
}

pub trait RunWords {
    fn length(&self) -> Option<TimeDelta>;
    fn took(&self) -> String;
    fn rows(&self) -> Counts;
    /// Of a job's, and not a look at a connection or at rejects.
    fn has_job(&self) -> bool;
    fn may_retry(&self) -> bool;
    /// The first of its steps', unless it has succeeded.
    fn error(&self) -> Option<&Error>;
    /// What it works on, or waits for.
    fn doing(&self) -> String;
}

impl RunWords for Run {
    fn length(&self) -> Option<TimeDelta> {
        Some(time(self.finished_at).unwrap_or_else(Utc::now) - time(self.started_at)?)
    }

    fn took(&self) -> String {
        self.length().map_or_else(|| "–".to_owned(), span)
    }

    fn rows(&self) -> Counts {
        self.counts.unwrap_or_default()
    }

    fn has_job(&self) -> bool {
        tideload_proto::names_job(&self.job)
    }

    fn may_retry(&self) -> bool {
        self.has_job()
            && self.state().has_ended()
            && !matches!(self.state(), RunState::Succeeded | RunState::Skipped)
    }

    fn error(&self) -> Option<&Error> {
        self.tasks
            .iter()
            .filter(|task| !task.notification && task.state() != TaskState::Succeeded)
            .find_map(|task| task.error.as_ref())
    }

    fn doing(&self) -> String {
        let first = |state| self.tasks.iter().find(|task| task.state() == state);
        match [TaskState::Running, TaskState::Queued, TaskState::Waiting].into_iter().find_map(first) {
            _ if self.state() == RunState::Waiting => format!("waiting {}", self.reason),
            Some(task) if self.reason.is_empty() => format!("{}: {}", task.name(), task.doing()),
            _ => self.reason.clone(),
        }
    }
}

pub trait TaskWords {
    fn name(&self) -> String;
    fn doing(&self) -> String;
}

impl TaskWords for Task {
    fn name(&self) -> String {
        task_name(&self.step, &self.part, &self.tables)
    }

    fn doing(&self) -> String {
        match (self.state(), &self.progress, &self.outcome) {
            (TaskState::Running, Some(progress), _) if progress.rows > 0 => {
                format!("{}, {} rows", progress.phase, grouped(progress.rows))
            }
            (TaskState::Running, ..) => "running".to_owned(),
            (TaskState::Waiting | TaskState::Queued, ..) => format!("waiting {}", self.reason),
            (.., Some(outcome)) => outcome.summary(),
            _ => self.reason.clone(),
        }
    }
}
