//! Ranges of a table's primary key that hold equal numbers of rows. The database itself walks the key,
//! so they are equal however the values are spread, and follow its own order.

use serde_json::Value;
use tideload_common::template::{BoundSql, Form};

use super::Reason;
use crate::column::{Column, Kind};
use crate::database::{Session, quote};
use crate::error::{ErrorKind, Result};
use crate::incremental::{Increment, position};
use crate::source::{Selection, Source};
use crate::value::{self, number};

/// Whether its values compare with their own text as they sort.
fn has_order(column: &Column) -> bool {
    let (system, base) =
        column.native.as_ref().map_or(("", ""), |native| (native.system, native.base.as_str()));
    match column.kind {
        Kind::Integer(_) | Kind::Decimal(_) | Kind::Date | Kind::Timestamp(_) => base != "bit",
        Kind::Text(_) => !["enum", "set"].contains(&base),
        // Elsewhere the text of an instant has no zone.
        Kind::Instant(_) => system == "postgres",
        Kind::Other => ["uuid", "uniqueidentifier"].contains(&base),
        _ => false,
    }
}

/// A column's name, and a value of it.
type Bound = Vec<(String, BoundSql)>;

/// That the key is beyond `bound`, or with `is_above` false that it is not.
fn compare(bound: &[(String, BoundSql)], is_above: bool) -> BoundSql {
    let [(name, value), rest @ ..] = bound else { return "1 = 1".into() };
    let test = |operator: &str| value.within(&format!("{name} {operator} "), "");
    let (strict, loose) = if is_above { (">", ">=") } else { ("<", "<=") };
    match rest {
        [] => test(if is_above { strict } else { loose }),
        _ => test(loose)
            .followed_by(&test(strict).within(" and (", " or "))
            .followed_by(&compare(rest, is_above).within("", ")")),
    }
}

async fn first_row(session: &dyn Session, sql: &BoundSql) -> Result<Vec<String>> {
    let values =
        session.run(sql).await?.first_row.into_iter().flatten().filter(|(_, value)| !value.is_null());
    Ok(values
        .map(|(_, value)| if let Value::String(text) = value { text } else { value.to_string() })
        .collect())
}

/// Conditions, of which each row meets exactly one. They divide the rows that the run will read.
pub async fn ranges(
    session: &dyn Session,
    source: &dyn Source,
    selection: Option<Selection>,
    increment: Option<&mut Increment>,
    count: usize,
) -> Result<Result<Vec<BoundSql>, Reason>> {
    let shape = source.shape();
    let key: Vec<&Column> =
        shape.key.iter().map(|&index| &shape.columns[index]).take_while(|column| has_order(column)).collect();
    let Some(selection) = selection.filter(|_| !key.is_empty()) else {
        let which = if shape.key.is_empty() { "" } else { " of numbers, text, dates or UUIDs" };
        return Ok(Err(format!("{} has no primary key{which}", shape.name)));
    };
    let window = increment
        .as_ref()
        .and_then(|increment| increment.since)
        .and_then(|(column, bound)| source.window(column, bound));
    let condition =
        selection.within(&format!("({})", window.as_deref().unwrap_or("1 = 1")).as_str().into()).filter;
    let rows =
        condition.unwrap_or_default().within(&format!(" from {} where ", session.spelt(&shape.relation)), "");
    if let Some(increment) = increment.filter(|increment| increment.needs_ceiling()) {
        let column = &shape.columns[increment.column];
        let highest = session.dialect().text(&format!("max({})", quote(&column.name)), column.kind);
        let highest =
            first_row(session, &rows.within(&session.spelt(&format!("select {highest} as highest")), ""))
                .await?;
        increment.set_ceiling(highest.first().and_then(|text| position(value::Value::Text(text))));
    }
    // SQLite lets a key be NULL. Such rows are the first part's.
    let nullable = key.iter().filter(|column| column.nullable);
    let is_whole: String =
        nullable.map(|column| session.spelt(&format!(" and {} is not null", quote(&column.name)))).collect();
    let bounds = match bounds(session, &key, &rows.within("", &is_whole), count as u64).await {
        Err(error) if error.kind == ErrorKind::Refused => {
            return Ok(Err(format!("its key cannot be divided: {error}")));
        }
        bounds => bounds?,
    };
    let range = |number: usize| {
        let above = compare(number.checked_sub(1).map_or(&[], |before| &bounds[before]), true);
        let range = above.followed_by(
            &compare(bounds.get(number).map_or(&[], |bound| bound), false).within(" and ", &is_whole),
        );
        if number == 0 && !is_whole.is_empty() {
            range.within("(", &format!(" or not (1 = 1{is_whole}))"))
        } else {
            range
        }
    };
    Ok(if bounds.is_empty() {
        Err("there are few rows".to_owned())
    } else {
        Ok((0..=bounds.len()).map(range).collect())
    })
}

/// The last key of each part but the last.
async fn bounds(session: &dyn Session, key: &[&Column], rows: &BoundSql, count: u64) -> Result<Vec<Bound>> {
    let total = first_row(session, &rows.within("select count(*) as total", "")).await?;
    let step = total.first().and_then(|text| number::whole_number(text)).unwrap_or(0) as u64 / count;
    let (dialect, mut bounds) = (session.dialect(), Vec::<Bound>::new());
    let list = |item: &dyn Fn(usize, &Column) -> String| {
        session.spelt(
            &key.iter().enumerate().map(|(nth, column)| item(nth, column)).collect::<Vec<_>>().join(", "),
        )
    };
    let names = list(&|_, column| quote(&column.name));
    let texts = list(&|nth, column| {
        format!("{} as k{nth}", dialect.text(&format!("s.{}", quote(&column.name)), column.kind))
    });
    let last = dialect
        .first(&format!(") s order by {}", list(&|_, column| format!("s.{} desc", quote(&column.name)))), 1);
    let next = format!("{}{last}", dialect.first(&format!(" order by {names}"), step as usize));
    while step > 0 && bounds.len() as u64 + 1 < count {
        let above = compare(bounds.last().map_or(&[], |bound| bound), true).within(" and ", &next);
        let values = first_row(
            session,
            &rows.within(&format!("select {texts} from (select {names}"), "").followed_by(&above),
        )
        .await?;
        if values.len() < key.len() {
            break;
        }
        let bound = |(column, text): (&&Column, String)| {
            // Some databases would compare a number with bound text as floats.
            let is_number = column.kind.is_number() && number::is_canonical(&text);
            (
                session.spelt(&quote(&column.name)),
                if is_number { text.as_str().into() } else { BoundSql::value(Form::Quoted, &text) },
            )
        };
        bounds.push(key.iter().zip(values).map(bound).collect());
    }
    Ok(bounds)
}
