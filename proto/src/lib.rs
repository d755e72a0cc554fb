//! The gRPC API, package `tideload.v1`, and the way to call it.

mod client;
mod counts;
mod log;

use chrono::{DateTime, Utc};
pub use client::{Authorized, Client, ClientError, Security, scheduler_at};
pub use counts::grouped;
pub use generated::*;
pub use log::UnseenLines;
pub use pbjson_types::Timestamp;

#[allow(clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/tideload.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/tideload.v1.serde.rs"));
}

/// The encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest message that a scheduler or its clients take.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
pub const MAX_INPUT_BYTES: usize = 16 << 20;

/// A timestamp as a time, where it is present and in range.
pub fn time(timestamp: Option<Timestamp>) -> Option<DateTime<Utc>> {
    timestamp?.try_into().ok()
}

/// A task's step, with its part, its table or its tables.
pub fn task_name(step: &str, part: &str, tables: &[String]) -> String {
    match tables {
        [] if !part.is_empty() => format!("{step}/{part}"),
        [] => step.to_owned(),
        [table] => format!("{step}/{table}"),
        [first, others @ ..] => format!("{step}/{first} and {} more", others.len()),
    }
}

fn in_words(name: &str) -> String {
    name.split_once("_STATE_").map_or(name, |(_, state)| state).replace('_', " ").to_lowercase()
}

impl RunState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }

    pub fn in_words(self) -> String {
        in_words(self.as_str_name())
    }
}

impl ChangeAction {
    pub fn in_words(self) -> String {
        self.as_str_name().trim_start_matches("CHANGE_ACTION_").to_lowercase()
    }
}

impl Trigger {
    pub fn in_words(self) -> String {
        self.as_str_name().trim_start_matches("TRIGGER_").to_lowercase()
    }
}

impl Role {
    pub fn in_words(self) -> String {
        self.as_str_name().trim_start_matches("ROLE_").to_lowercase()
    }
}

impl TaskState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Queued | Self::Running)
    }

    pub fn in_words(self) -> String {
        in_words(self.as_str_name())
    }
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into(), ..Self::default() }
    }
}

/// Whether a run under this name is a job's. The others, such as a test of a connection, have a title in brackets.
pub fn names_job(name: &str) -> bool {
    !name.starts_with('(')
}

impl Reject {
    /// Those of an export.
    pub const COLUMNS: [&str; 9] =
        ["id", "step", "state", "rejected_at", "place", "column", "reason", "record", "record_url"];

    pub fn into_cells(self) -> [String; 9] {
        let Self { id, step, state, rejected_at, place, column, reason, record, record_url, .. } = self;
        [id, step, state, rejected_at, place, column, reason, record, record_url]
    }
}
