//! What a webhook is told of a run: `text` for Slack and its kind, and fields for programs.

use serde_json::{Value, json};
use tideload_common::definition::Event;

use crate::run::Run;

const MAX_ERRORS: usize = 5;

pub fn body(run: &Run, event: Event) -> Value {
    let what = if event == Event::Recovered { "succeeded again".to_owned() } else { run.state.in_words() };
    let errors = run
        .steps()
        .filter_map(|task| Some(format!("{}: {}", task.full_name(), task.error.as_ref()?.message)));
    let errors: Vec<String> = errors.take(MAX_ERRORS).collect();
    let text = [format!("Tideload: run {} of {}: {what}", run.id, run.job)]
        .into_iter()
        .chain((!run.reason.is_empty()).then(|| run.reason.clone()))
        .chain(errors.clone())
        .collect::<Vec<_>>()
        .join("\n");
    json!({
        // An error can quote a row, which must not become a link or a mention.
        "text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
        "mrkdwn": false,
        "event": event,
        "job": run.job,
        "run": run.id,
        "state": run.state.in_words(),
        "errors": errors,
    })
}
