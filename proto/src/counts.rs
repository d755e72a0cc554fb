//! The account of a task's rows, in words.

use std::fmt;
use std::iter::Sum;

use crate::{Counts, Outcome};

/// A number with commas between its thousands.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

impl Counts {
    fn fields(&mut self) -> [(&'static str, &mut u64); 8] {
        [
            ("read", &mut self.read),
            ("written", &mut self.written),
            ("unchanged", &mut self.unchanged),
            ("superseded", &mut self.superseded),
            ("unmatched", &mut self.unmatched),
            ("filtered", &mut self.filtered),
            ("rejected", &mut self.rejected),
            ("removed", &mut self.removed),
        ]
    }

    /// Each count with its name.
    pub fn named(mut self) -> [(&'static str, u64); 8] {
        self.fields().map(|(name, count)| (name, *count))
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        for counts in all {
            sum.fields().into_iter().zip(counts.named()).for_each(|((_, sum), (_, count))| *sum += count);
        }
        sum
    }
}

impl fmt::Display for Counts {
    /// `1,200 read: 1,000 written, 200 unchanged; 3 removed`
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, count) in self.named() {
            let lead = match name {
                "read" => "",
                "written" => ": ",
                _ if count == 0 => continue,
                "removed" => "; ",
                _ => ", ",
            };
            write!(f, "{lead}{} {name}", grouped(count))?;
        }
        Ok(())
    }
}

impl Outcome {
    /// One line on what was done.
    pub fn summary(&self) -> String {
        let counts = self.counts.unwrap_or_default();
        match (self.target.as_str(), counts.written) {
            _ if let Some(staged) = self.staged => format!("{} staged", grouped(staged)),
            _ if !self.tables.is_empty() => counts.to_string(),
            ("", 0) => "done".to_owned(),
            ("", written) => format!("done, {} written", grouped(written)),
            _ => counts.to_string(),
        }
    }
}
