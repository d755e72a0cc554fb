//! What is wrong with a definition, and where.

use std::fmt;

pub(super) const WOULD_STORE: &str = "which the scheduler would store";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problem {
    pub message: String,
    pub help: Option<String>,
    /// The keys that lead to the place.
    pub path: Vec<String>,
    /// Line and column, from 1.
    pub at: Option<(usize, usize)>,
}

/// A definition that was refused, with every problem found in it.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Invalid {
    pub file: String,
    /// Each problem, and the text of its line.
    pub problems: Vec<(Problem, Option<String>)>,
}

impl Problem {
    /// It is about a secret that is spelt out.
    pub fn is_secret(&self) -> bool {
        self.message.ends_with(WOULD_STORE)
    }
}

impl Invalid {
    const SHOWN: usize = 20;

    pub fn new(file: &str, text: &str, problems: Vec<Problem>) -> Self {
        // A line with a URL is not echoed: it may hold a password or a webhook's secret path.
        let safe = |line: &&str| {
            line.len() <= 240
                && !line.contains("://")
                && !["password", "pwd=", "secret", "token", "bearer", "auth", "api_key"]
                    .iter()
                    .any(|word| line.to_lowercase().contains(word))
                && !line.contains("odbc:")
        };
        let with_line = |problem: Problem| {
            let line = problem.at.and_then(|(line, _)| text.lines().nth(line.checked_sub(1)?));
            (problem, line.filter(safe).map(str::to_owned))
        };
        Self {
            file: file.to_owned(),
            problems: problems.into_iter().take(Self::SHOWN).map(with_line).collect(),
        }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (n, (problem, text)) in self.problems.iter().enumerate() {
            if n > 0 {
                f.write_str("\n\nerror: ")?;
            }
            match problem.at {
                Some((line, column)) => write!(f, "{}, line {line}, column {column}: ", self.file)?,
                None if !self.file.is_empty() => write!(f, "{}: ", self.file)?,
                None => {}
            }
            f.write_str(&problem.message)?;
            if let (Some((line, column)), Some(text)) = (problem.at, text) {
                write!(f, "\n{line:>5} | {text}\n      | {:>column$}", "^")?;
            }
            if let Some(help) = &problem.help {
                write!(f, "\n  help: {help}")?;
            }
        }
        Ok(())
    }
}
