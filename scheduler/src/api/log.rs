//! A run's log: what its record says happened, and what its attempts said.

use tideload_proto::{LogLine, TaskState};

use super::view;
use crate::run::Run;
use crate::time::Time;

/// The lines in the order of their times. As the run goes on, lines are only added.
pub fn lines(run: &Run) -> Vec<LogLine> {
    let line = |time: Time, step: &str, message: String| LogLine {
        time: time.stamp(),
        step: step.to_owned(),
        message,
    };
    let mut lines =
        vec![line(run.created_at, "", format!("run {} of {}, version {}", run.id, run.job, run.version))];
    for task in &run.tasks {
        let step = task.full_name();
        for (number, attempt) in (1..).zip(&task.attempts) {
            let purpose = if attempt.settles { ", to find out whether the task committed" } else { "" };
            lines.push(line(
                attempt.started_at,
                &step,
                format!("attempt {number} on {}{purpose}", attempt.worker),
            ));
            // The worker's clock is not ours.
            let within =
                |time: Time| time.max(attempt.started_at).min(attempt.finished_at.unwrap_or(Time(i64::MAX)));
            lines.extend(attempt.log.iter().map(|said| {
                line(
                    within(tideload_proto::time(said.time).unwrap_or_default().into()),
                    &step,
                    said.message.clone(),
                )
            }));
            lines.extend(
                attempt.finished_at.map(|time| {
                    line(time, &step, format!("attempt {number}: {}", view::result(task, attempt)))
                }),
            );
        }
        lines.extend(
            task.outcome
                .iter()
                .flat_map(|outcome| &outcome.notes)
                .map(|note| line(task.since, &step, note.clone())),
        );
        if let Some(state) = task.ended().filter(|&state| state != TaskState::Succeeded) {
            lines.push(line(
                task.since,
                &step,
                [state.in_words(), task.reason.clone()].join(": ").trim_end_matches(": ").to_owned(),
            ));
        }
    }
    lines.extend(run.finished_at.map(|time| {
        line(time, "", format!("{} {}", run.state.in_words(), run.reason).trim_end().to_owned())
    }));
    lines.sort_by_key(|line| tideload_proto::time(line.time));
    lines
}
