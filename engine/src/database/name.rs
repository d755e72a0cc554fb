//! Names as users type them, and as SQL needs them. Every name that reaches SQL is quoted.

use crate::error::{Error, Result};

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn quoted_list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ")
}

/// `table` or `schema.table`. A part in double quotes may hold dots, and must match in letter case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableName {
    pub schema: Option<String>,
    pub table: String,
    pub is_quoted: bool,
}

impl TableName {
    pub fn parse(typed: &str) -> Result<Self> {
        let mut in_quotes = false;
        let parts = typed.trim().split(|c| {
            in_quotes ^= c == '"';
            c == '.' && !in_quotes
        });
        let unquote = |part: &str| match part.strip_prefix('"').and_then(|part| part.strip_suffix('"')) {
            Some(inner) => (inner.replace("\"\"", "\""), true),
            None => (part.to_owned(), false),
        };
        let mut parts: Vec<_> = parts.map(unquote).collect();
        match (
            parts.iter().any(|(part, _)| part.is_empty() || part.contains('\0')),
            parts.pop(),
            parts.pop(),
            parts.pop(),
        ) {
            (false, Some((table, is_quoted)), schema, None) => {
                Ok(Self { schema: schema.map(|(schema, _)| schema), table, is_quoted })
            }
            _ => Err(Error::definition(format!("{typed:?} is not a table's name"))
                .help("write `table` or `schema.table`, with double quotes around a part that holds a dot")),
        }
    }
}
