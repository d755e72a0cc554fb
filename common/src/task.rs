//! Everything a worker needs to know to execute a task. It travels as JSON in the reply to a claim.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::definition::{Connection, Job, Params, Step, TablePair};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskSpec {
    pub work: Work,
    /// The connections that the work names, with their placeholders still unread.
    pub connections: BTreeMap<String, Connection>,
    /// What templates see.
    pub context: serde_json::Value,
    /// The records that were sent with the run. They travel apart.
    #[serde(skip)]
    pub input: Option<Arc<[u8]>>,
}

impl TaskSpec {
    /// That of its first step.
    pub fn progress(&self) -> Option<&ProgressSpec> {
        let Work::Steps(steps) = &self.work else { return None };
        steps.first().map(|(_, progress)| progress)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// One step, or for tables that commit together a step for each.
    Steps(Vec<(Step, ProgressSpec)>),
    /// See whether a connection can be opened.
    Test { connection: String },
    /// Describe a table, or name all of them.
    Discover { connection: String, table: Option<String> },
    /// Show what a step would do.
    Preview(Box<Step>),
    /// See to the rejects of the step with this job and name.
    Rejects { job: String, name: String, step: Box<Step>, errand: Errand },
    /// Tell a webhook how a run ended.
    Notify { connection: String, body: serde_json::Value },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Errand {
    /// Those in `state`, or in any, from the one after `after`.
    List {
        state: Option<String>,
        after: Option<String>,
        limit: usize,
    },
    /// With no `ids`, all that are open. `record` takes the place of each one's own, and `set` of single fields.
    Retry {
        ids: Vec<String>,
        record: Option<String>,
        set: BTreeMap<String, String>,
        overwrite: bool,
    },
    Resolve {
        ids: Vec<String>,
    },
}

/// What templates see in the run `id` of `job`, apart from `steps`.
pub fn context(
    job: &Job,
    name: &str,
    id: i64,
    params: &Params,
    scheduled_at: DateTime<Utc>,
) -> serde_json::Value {
    let scheduled = scheduled_at.with_timezone(&job.timezone());
    serde_json::json!({
        "params": params,
        "query_date": scheduled.date_naive(),
        "run": { "id": id, "job": name, "scheduled_at": scheduled.to_rfc3339_opts(chrono::SecondsFormat::Secs, true) },
    })
}

/// How an incremental step finds and treats its watermark.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProgressSpec {
    /// Whose watermark it is: the job, the step and the parameters that it uses. `None` for a load
    /// from the command line, whose watermark belongs to its source and target.
    pub owner: Option<String>,
    /// With `--full-refresh`, a name for the run that no other has.
    pub refresh: Option<String>,
    /// The step's table, where it has many. A column that the step excludes need not be in each.
    pub table: Option<TablePair>,
    /// The names of the job and the step.
    pub names: [String; 2],
    pub request: Option<WatermarkRequest>,
    /// In a step with `from.parts`, once it has been divided.
    pub division: Option<Division>,
    /// The scheduler ends with the worker's process, and then nobody is left to tidy up.
    pub is_transient: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Division {
    /// The id of the task that made it, in hexadecimal, with `_` and the number of the attempt.
    pub name: String,
    /// The part to stage, from 0. `None`: all have been, and are to be committed.
    pub part: Option<usize>,
}

/// A user's `watermarks set` or `reset`. The destination remembers the id, so it applies once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatermarkRequest {
    pub id: Uuid,
    /// `None` resets.
    pub value: Option<String>,
}

impl WatermarkRequest {
    pub fn in_words(&self) -> String {
        self.value.as_ref().map_or_else(|| "reset".to_owned(), |value| format!("set to {value}"))
    }
}
