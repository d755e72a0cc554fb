//! Everything a worker needs to know to execute a task. It travels as JSON in the reply to a claim.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::definition::{Connection, Step};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskSpec {
    pub work: Work,
    /// The connections that the work names, with their placeholders still unread.
    pub connections: BTreeMap<String, Connection>,
    /// What templates see.
    pub context: serde_json::Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// One step, or for tables that commit together a step for each.
    Steps(Vec<(Step, ProgressSpec)>),
    /// See whether a connection can be opened.
    Test { connection: String },
    /// Tell a webhook how a run ended.
    Notify { connection: String, body: serde_json::Value },
}

/// How an incremental step finds and treats its watermark.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProgressSpec {
    /// Whose watermark it is: the job, the step and the parameters that it uses. `None` for a load
    /// from the command line, whose watermark belongs to its source and target.
    pub owner: Option<String>,
    /// With `--full-refresh`, a name for the run that no other has.
    pub refresh: Option<String>,
    /// The step's table, where it has many. A column that the step excludes need not be in each.
    pub table: Option<String>,
    pub request: Option<WatermarkRequest>,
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
