//! What a task committed. It is stored in the destination as the task's mark, so that a later
//! attempt reports the same.

use serde::{Deserialize, Serialize};
use tideload_common::definition::TablePair;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub counts: Counts,
    pub target: String,
    pub notes: Vec<String>,
    pub watermark: Option<WatermarkReport>,
    /// The first row that a statement returned.
    pub row: Option<serde_json::Map<String, serde_json::Value>>,
    /// For tables that committed together, each one's own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<Outcome>,
    /// The rows that a part has staged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staged: Option<u64>,
    /// The task has committed nothing yet, and has divided its source into this many.
    #[serde(skip)]
    pub parts: u32,
    /// What a step with `from.tables` found.
    #[serde(skip)]
    pub groups: Vec<Vec<TablePair>>,
    /// What a list of rejects found, or a load of the run's input has rejected; and whether there are more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rejects: Vec<crate::Reject>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_more: bool,
}

impl Outcome {
    /// One whose row holds an answer.
    pub(crate) fn answering(name: &str, answer: &impl Serialize) -> crate::Result<Self> {
        let answer = serde_json::to_value(answer).map_err(crate::Error::internal)?;
        Ok(Self { row: Some([(name.to_owned(), answer)].into_iter().collect()), ..Self::default() })
    }

    pub(crate) fn of_tables(mut tables: Vec<Self>) -> Self {
        if tables.len() == 1 {
            return tables.remove(0);
        }
        let sum = |count: fn(&Counts) -> u64| tables.iter().map(|table| count(&table.counts)).sum();
        let counts = Counts {
            read: sum(|counts| counts.read),
            written: sum(|counts| counts.written),
            unchanged: sum(|counts| counts.unchanged),
            superseded: sum(|counts| counts.superseded),
            unmatched: sum(|counts| counts.unmatched),
            filtered: sum(|counts| counts.filtered),
            rejected: sum(|counts| counts.rejected),
            removed: sum(|counts| counts.removed),
        };
        Self { counts, target: count_of(tables.len() as u64, "table"), tables, ..Self::default() }
    }
}

/// For an import, read = written + unchanged + superseded + unmatched + filtered + rejected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub read: u64,
    pub written: u64,
    pub unchanged: u64,
    pub superseded: u64,
    pub unmatched: u64,
    pub filtered: u64,
    pub rejected: u64,
    pub removed: u64,
}

impl Counts {
    /// The rows that were neither filtered nor rejected.
    pub(crate) fn kept(&self) -> u64 {
        self.read - self.filtered - self.rejected
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WatermarkReport {
    pub column: String,
    pub value: String,
    pub bound: String,
    pub rule: String,
    /// The last `watermarks set` or `reset` that has been applied.
    pub request: Option<uuid::Uuid>,
}

/// `1 row`, `2 rows`.
pub(crate) fn count_of(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
