//! Picks the new lines out of a log that is read again and again from its start.

use std::collections::HashMap;

use crate::LogLine;

#[derive(Default)]
pub struct UnseenLines {
    /// For each step and message: how often it has come in this reading, and in any.
    counts: HashMap<(String, String), (usize, usize)>,
}

impl UnseenLines {
    pub fn start_over(&mut self) {
        self.counts.values_mut().for_each(|(now, _)| *now = 0);
    }

    pub fn is_new(&mut self, line: &LogLine) -> bool {
        let (now, most) = self.counts.entry((line.step.clone(), line.message.clone())).or_default();
        *now += 1;
        *now > std::mem::replace(most, (*now).max(*most))
    }
}
