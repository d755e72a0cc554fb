//! One try at a task: who it is to the destination, and what its worker may see of it meanwhile.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use chrono::{DateTime, Utc};
use uuid::Uuid;

use crate::error::{Error, ErrorKind};
use crate::large_rows::LargeRows;

const MAX_LOG_LINES: usize = 200;
const MAX_LOG_LINE_BYTES: usize = 2000;

#[derive(Debug, Default)]
pub struct Attempt {
    /// A version 7 UUID, made when the task was first claimed.
    pub task: Uuid,
    /// From 1.
    pub number: u32,
    in_doubt: AtomicBool,
    rows: AtomicU64,
    done: AtomicU64,
    size: AtomicU64,
    committing: AtomicBool,
    log: Mutex<Vec<(DateTime<Utc>, String)>>,
    pub(crate) large_rows: Arc<LargeRows>,
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub rows: u64,
    pub fraction: Option<f64>,
    pub committing: bool,
}

impl Attempt {
    pub fn new(task: Uuid, number: u32, in_doubt: bool) -> Self {
        Self { task, number, in_doubt: in_doubt.into(), ..Self::default() }
    }

    /// The same attempt, for reading what is no part of its progress.
    pub(crate) fn aside(&self) -> Arc<Self> {
        Arc::new(Self { large_rows: self.large_rows.clone(), ..Self::new(self.task, self.number, false) })
    }

    /// Whether the task may have committed, or an earlier attempt still could, for all we know.
    pub fn in_doubt(&self) -> bool {
        self.in_doubt.load(SeqCst)
    }

    pub(crate) fn set_in_doubt(&self, in_doubt: bool) {
        self.in_doubt.store(in_doubt, SeqCst);
    }

    /// The error for an attempt that finds itself fenced. It cannot know what its successor has done.
    pub(crate) fn overtaken(&self) -> Error {
        self.set_in_doubt(true);
        Error::new(ErrorKind::Stopped, "a later attempt has taken this task over")
    }

    /// Its name on a server.
    pub(crate) fn tag(&self) -> String {
        self.tag_of(self.number)
    }

    /// The name of the task's attempt `number`.
    pub(crate) fn tag_of(&self, number: u32) -> String {
        format!("{}_{number}", self.task.simple())
    }

    pub fn progress(&self) -> Progress {
        let size = self.size.load(Relaxed);
        Progress {
            rows: self.rows.load(Relaxed),
            fraction: (size > 0).then(|| (self.done.load(Relaxed) as f64 / size as f64).min(1.0)),
            committing: self.committing.load(Relaxed),
        }
    }

    /// Starts counting anew, towards `size` in any unit, or 0 if that is not known.
    pub(crate) fn start_reading(&self, size: u64) {
        self.rows.store(0, Relaxed);
        self.done.store(0, Relaxed);
        self.size.store(size, Relaxed);
    }

    pub(crate) fn advance(&self, rows: usize, done: usize) {
        self.rows.fetch_add(rows as u64, Relaxed);
        self.done.fetch_add(done as u64, Relaxed);
    }

    pub(crate) fn start_committing(&self) {
        self.large_rows.end_turn();
        self.committing.store(true, Relaxed);
    }

    pub fn log(&self) -> Vec<(DateTime<Utc>, String)> {
        self.lines().clone()
    }

    /// Adds a line to the run's log.
    pub(crate) fn say(&self, mut line: String) {
        let mut lines = self.lines();
        line.truncate(line.floor_char_boundary(MAX_LOG_LINE_BYTES));
        match lines.len() {
            ..MAX_LOG_LINES => lines.push((Utc::now(), line)),
            MAX_LOG_LINES => {
                lines.push((Utc::now(), "the rest of this attempt's log is left out".to_owned()))
            }
            _ => {}
        }
    }

    fn lines(&self) -> MutexGuard<'_, Vec<(DateTime<Utc>, String)>> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
