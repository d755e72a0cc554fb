//! From YAML to a valid `JobFile`, or to problems with a line and a column.

use std::fmt;
use std::path::Path;

use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_saphyr::{Error, MessageFormatter, Spanned, UserMessageFormatter};

use super::{Invalid, JobFile, Problem, validate};
use crate::suggest;

pub const MAX_FILE_BYTES: usize = 2 << 20;

/// Whether a connection may spell out its password.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passwords {
    Allowed,
    /// The definition will be stored.
    Refused,
}

impl JobFile {
    /// Reads and validates the text of the job file at `path`.
    pub fn parse(text: &str, path: &Path, folder: &Path, passwords: Passwords) -> Result<Self, Invalid> {
        Self::parse_beside(&Self::default(), text, path, folder, passwords)
    }

    /// The same for a file that may use the imports and connections of `stored`.
    pub fn parse_beside(
        stored: &Self,
        text: &str,
        path: &Path,
        folder: &Path,
        passwords: Passwords,
    ) -> Result<Self, Invalid> {
        let text = text.trim_start_matches('\u{feff}');
        let invalid = |problems| Invalid::new(&path.display().to_string(), text, problems);
        let mut file: Self = parse_value(text).map_err(|problem| invalid(vec![problem]))?;
        let own = file.connections.len();
        file.borrow(stored);
        let mut problems = validate::problems(&file, passwords);
        for name in file.jobs.iter().filter(|(_, job)| job.ad_hoc).map(|(name, _)| name) {
            let path = ["jobs", name, "ad_hoc"].map(str::to_owned).to_vec();
            problems.push(Problem { message: "unknown key `ad_hoc`".to_owned(), path, ..Problem::default() });
        }
        if problems.is_empty() {
            file.connections.values_mut().take(own).for_each(|connection| connection.anchor(folder));
            return Ok(file);
        }
        let outline = parse_value::<Outline>(text).unwrap_or_default();
        for problem in &mut problems {
            problem.at = outline.find(&problem.path).or(Some((1, 1)));
            if own == 0
                && !stored.connections.is_empty()
                && problem.message.starts_with("there is no connection")
            {
                problem.help = Some("`tideload connections list` shows those that are stored".to_owned());
            }
        }
        problems.sort_by_key(|problem| problem.at);
        Err(invalid(problems))
    }

    /// Validates a definition that was built in memory.
    pub fn validated(self) -> Result<Self, Invalid> {
        let problems = validate::problems(&self, Passwords::Allowed);
        if problems.is_empty() { Ok(self) } else { Err(Invalid::new("", "", problems)) }
    }
}

/// Reads YAML into any part of a definition.
pub fn parse_value<T: DeserializeOwned>(text: &str) -> Result<T, Problem> {
    if text.len() > MAX_FILE_BYTES {
        let message = format!("a job file may hold at most {} MiB", MAX_FILE_BYTES >> 20);
        return Err(Problem {
            message,
            help: Some("split it into several files".to_owned()),
            ..Problem::default()
        });
    }
    let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let (message, help) = match &error {
            Error::SerdeUnknownField { field, expected, .. } => {
                let known = expected.iter().filter(|&&key| key != "ad_hoc");
                (format!("unknown key `{field}`"), Some(suggest::nearest(field, known)))
            }
            Error::SerdeUnknownVariant { variant, expected, .. } => {
                (format!("unknown value `{variant}`"), Some(suggest::nearest(variant, expected)))
            }
            other => (UserMessageFormatter.format_message(other).into_owned(), None),
        };
        let at = error.location().map(|at| (at.line() as usize, at.column() as usize));
        let line = at.and_then(|(line, _)| text.lines().nth(line.saturating_sub(1))).unwrap_or_default();
        let unquoted = [": *", ": {{", ": @", ": %"].iter().any(|start| line.contains(start));
        let help =
            help.or(unquoted.then(|| "put a value that starts with *, @, % or {{ in quotes".to_owned()));
        Problem { message, help, at, path: Vec::new() }
    })
}

pub fn to_yaml(value: &impl Serialize) -> String {
    serde_saphyr::to_string(value).unwrap_or_else(|error| format!("# cannot be shown as YAML: {error}\n"))
}

/// A document's keys and where they stand.
#[derive(Default)]
struct Outline(Vec<(String, (usize, usize), Outline)>);

impl Outline {
    /// The position of the last key on `path` that the document has.
    fn find(&self, path: &[String]) -> Option<(usize, usize)> {
        let (first, rest) = path.split_first()?;
        let (_, at, inner) = self.0.iter().find(|(key, ..)| key == first)?;
        inner.find(rest).or(Some(*at))
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! leaves {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E: de::Error>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    leaves!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(item) = list.next_element::<Spanned<Self>>()? {
            self.0.push((self.0.len().to_string(), position(&item), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<Spanned<String>, Self>()? {
            let at = position(&key);
            self.0.push((key.value, at, value));
        }
        Ok(self)
    }
}

fn position<T>(node: &Spanned<T>) -> (usize, usize) {
    (node.referenced.line() as usize, node.referenced.column() as usize)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const EXAMPLE: &str = include_str!("../../../examples/rejects/jobs.yaml");

    proptest! {
        #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_mistyped_file_is_kept_as_it_was_read_or_refused_with_a_place(at in 400..EXAMPLE.len(), cut in 0..4usize, typed in r#"[a-z0-9:{}\[\],'" \n.%-]{0,3}"#) {
            let text = format!("{}{typed}{}", &EXAMPLE[..at], &EXAMPLE[(at + cut).min(EXAMPLE.len())..]);
            let parse = |text: &str| JobFile::parse(text, Path::new("jobs.yaml"), Path::new("/jobs"), Passwords::Refused);
            match parse(&text) {
                Ok(file) => {
                    prop_assert_eq!(&serde_json::from_str::<JobFile>(&serde_json::to_string(&file).unwrap()).unwrap(), &file);
                    prop_assert_eq!(parse(&to_yaml(&file)).unwrap(), file);
                }
                Err(invalid) => prop_assert!(invalid.to_string().starts_with("jobs.yaml, line "), "{invalid}"),
            }
        }
    }
}
