//! What a database file says of a table.

use rusqlite::Connection;

use super::dialect::declared_column;
use super::file::query;
use crate::database::{TableName, quote};
use crate::destination::Target;
use crate::error::Result;

/// The table, or the place for it. SQLite has no schemas, so a dot is part of the name.
pub fn table(connection: &Connection, file: &str, typed: &str) -> Result<Target> {
    let name = match TableName::parse(typed) {
        Ok(name) if name.schema.as_deref().is_none_or(|schema| schema == "main") => name.table,
        _ => typed.to_owned(),
    };
    let sql = "select name from sqlite_schema where type in ('table', 'view') and name = $1 collate nocase";
    let found = query(connection, sql, &[Some(name.clone())])?.into_iter().flatten().flatten().next();
    let (exists, name) = (found.is_some(), found.unwrap_or(name));
    let mut target = Target {
        name: name.clone(),
        schema: Some("main".to_owned()),
        table: name.clone(),
        exists,
        ..Target::default()
    };
    if !exists {
        return Ok(target);
    }
    target.identity = Some(format!("{file} {name}"));
    let params = [Some(name.clone())];
    let mut key = Vec::new();
    let sql = "select name, type, \"notnull\", pk, hidden from pragma_table_xinfo($1) where hidden <> 1 order by cid";
    for (index, row) in query(connection, sql, &params)?.into_iter().enumerate() {
        let [column, declared, not_null, key_place, hidden] =
            std::array::from_fn(|n| row[n].as_deref().unwrap_or_default());
        let mut column = declared_column(column, declared);
        column.nullable = not_null == "0";
        let collation = connection
            .column_metadata(None, name.as_str(), column.name.as_str())
            .ok()
            .and_then(|metadata| metadata.1);
        let collation =
            collation.map(|name| name.to_string_lossy().to_uppercase()).filter(|name| name != "BINARY");
        column.native.iter_mut().for_each(|native| native.collation = collation.as_deref().map(quote));
        key.extend(key_place.parse::<u32>().ok().filter(|&place| place > 0).map(|place| (place, index)));
        target.generated.extend((hidden != "0").then_some(index));
        target.columns.push(column);
    }
    key.sort_unstable();
    target.primary_key = key.into_iter().map(|(_, index)| index).collect();
    target.unique.push(target.primary_key.clone());
    target.unique.retain(|unique| !unique.is_empty());
    let sql =
        "select group_concat(i.cid, ' ') from pragma_index_list($1) as l, pragma_index_info(l.name) as i
               where l.\"unique\" and not l.partial group by l.name having min(i.cid) >= 0";
    for columns in query(connection, sql, &params)?.into_iter().flatten().flatten() {
        target.unique.push(columns.split(' ').filter_map(|index| index.parse().ok()).collect());
    }
    Ok(target)
}
