//! PostgreSQL's types and SQL.

use super::{SYSTEM, catalog};
use crate::batch::Encoding;
use crate::column::{Column, Kind, MICROSECONDS, Native};
use crate::database::Dialect;
use crate::destination::Planned;
use crate::error::Result;

pub struct Postgres;

/// The type in which a column's values cross the wire. Rows can pass undecoded between columns
/// that have the same.
pub fn wire_type(column: &Column, encoding: Encoding) -> String {
    match (column.kind, column.native_in(SYSTEM)) {
        (Kind::Text(_), _) => "text".to_owned(),
        (Kind::Other, Some(native)) if encoding == Encoding::Postgres && native.built_in => {
            native.base.clone()
        }
        (kind, _) => type_for(kind).base,
    }
}

/// The type that holds every value of `kind`.
fn type_for(kind: Kind) -> Native {
    let digits = |digits: u8| if digits == MICROSECONDS { String::new() } else { format!("({digits})") };
    let (name, size, zone) = match kind {
        Kind::Boolean => ("boolean", String::new(), ""),
        Kind::Integer(16) => ("smallint", String::new(), ""),
        Kind::Integer(32) => ("integer", String::new(), ""),
        Kind::Integer(_) => ("bigint", String::new(), ""),
        Kind::Real => ("real", String::new(), ""),
        Kind::Double => ("double precision", String::new(), ""),
        Kind::Decimal(limit) => (
            "numeric",
            limit.map(|(precision, scale)| format!("({precision},{scale})")).unwrap_or_default(),
            "",
        ),
        Kind::Text(Some(length)) => ("character varying", format!("({length})"), ""),
        Kind::Text(None) | Kind::Other | Kind::Any => ("text", String::new(), ""),
        Kind::Bytes => ("bytea", String::new(), ""),
        Kind::Date => ("date", String::new(), ""),
        Kind::Time(kept) => ("time", digits(kept), " without time zone"),
        Kind::Timestamp(kept) => ("timestamp", digits(kept), " without time zone"),
        Kind::Instant(kept) => ("timestamp", digits(kept), " with time zone"),
    };
    Native {
        system: SYSTEM,
        declared: format!("{name}{size}{zone}"),
        base: format!("{name}{zone}"),
        built_in: true,
        collation: None,
    }
}

impl Dialect for Postgres {
    fn column_for(&self, source: &Column, existing: Option<&Column>) -> Result<Planned> {
        if let Some(existing) = existing {
            return Ok(Planned { column: existing.clone(), guessed: false });
        }
        catalog::check_length(&source.name)?;
        let (kind, native) = match (source.kind, source.native_in(SYSTEM)) {
            (kind, Some(native)) if native.built_in => (kind, Native { collation: None, ..native.clone() }),
            (Kind::Other | Kind::Any, _) => (Kind::TEXT, type_for(Kind::TEXT)),
            (kind, _) => (kind, type_for(kind)),
        };
        Ok(Planned {
            column: Column { native: Some(native), ..Column::new(&source.name, kind) },
            guessed: true,
        })
    }

    fn takes(&self, encoding: Encoding, source: &Column, target: &Column) -> bool {
        let holds_all = match (source.kind, target.kind) {
            (_, Kind::Text(None) | Kind::Decimal(None)) => true,
            (Kind::Text(Some(from)), Kind::Text(Some(to))) => from <= to,
            (
                Kind::Time(from) | Kind::Timestamp(from) | Kind::Instant(from),
                Kind::Time(to) | Kind::Timestamp(to) | Kind::Instant(to),
            ) => from <= to,
            (from, to) => from == to,
        };
        encoding == Encoding::Postgres
            && holds_all
            && wire_type(source, encoding) == wire_type(target, encoding)
    }

    fn name_type(&self) -> &'static str {
        "text collate \"C\""
    }

    fn bytes_type(&self) -> &'static str {
        "bytea"
    }

    fn insert_into(&self, table: &str, columns: &str) -> String {
        format!("insert into {table} ({columns}) overriding system value")
    }

    fn update(&self) -> &'static str {
        "update"
    }

    fn cast(&self, value: &str, column: &Column) -> String {
        match column.native_in(SYSTEM) {
            Some(Native { declared, collation: Some(collation), .. }) => {
                format!("({value}::{declared} collate {collation})")
            }
            Some(Native { declared, .. }) => format!("{value}::{declared}"),
            None => value.to_owned(),
        }
    }

    fn cast_alters(&self, value: &str, column: &Column) -> Option<String> {
        let Native { declared, base, .. } = column
            .native_in(SYSTEM)
            .filter(|native| column.kind == Kind::Other && native.declared != native.base)?;
        // By value, so that padding a scale is no change; by text for types that have no equality.
        let as_text =
            if declared.starts_with("numeric") || declared.starts_with("character(") { "" } else { "::text" };
        Some(format!("{value}::{base}{as_text} <> {value}::{declared}{as_text}"))
    }

    fn differ(&self, pairs: &[(String, String)]) -> String {
        let (left, right): (Vec<&str>, Vec<&str>) =
            pairs.iter().map(|(left, right)| (left.as_str(), right.as_str())).unzip();
        // Compares the stored bytes, so it needs no equality operator and knows no collation.
        format!("row({})::record *<> row({})::record", left.join(", "), right.join(", "))
    }

    fn prepare_join(&self, staging: &str, key: &str) -> String {
        format!("analyze {staging} ({key})")
    }
}
