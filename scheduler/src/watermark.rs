//! The scheduler's copy of a watermark, and a user's request to move it.

use serde::{Deserialize, Serialize};
use tideload_common::task::WatermarkRequest;
use tideload_proto::WatermarkValue;

use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WatermarkCopy {
    pub job: String,
    pub step: String,
    pub scope: String,
    pub current: Option<WatermarkValue>,
    pub updated_at: Option<Time>,
    pub request: Option<WatermarkRequest>,
}

impl WatermarkCopy {
    pub fn new(job: &str, step: &str, scope: &str) -> Self {
        Self { job: job.to_owned(), step: step.to_owned(), scope: scope.to_owned(), ..Self::default() }
    }

    /// Its name in the store, and its owner's in the destination.
    pub fn name(&self) -> String {
        // An index entry is limited in size, and a parameter nearly not.
        const LONGEST_SCOPE: usize = 500;
        let scope = match self.scope.len() {
            ..=LONGEST_SCOPE => self.scope.clone(),
            _ => crate::access::tokens::hash(&self.scope),
        };
        format!("{} {} {scope}", self.job, self.step)
    }
}
