//! What the catalog says of a table or a query.

use tideload_common::suggest;
use tokio_postgres::Statement;
use tokio_postgres::types::{Kind as Category, Type};

use super::link::Link;
use super::{SYSTEM, binary};
use crate::column::{Column, Native};
use crate::database::TableName;
use crate::destination::Target;
use crate::error::{Error, Result};

/// Longer names are cut short by the server, without an error.
pub const MAX_NAME_BYTES: usize = 63;

/// A table, or the place for one.
pub struct Table {
    pub target: Target,
    /// Its size in pages, if it can be read in ranges of them.
    pub pages: u64,
    pub estimated_rows: u64,
}

pub fn check_length(name: &str) -> Result<()> {
    match name.len() {
        ..=MAX_NAME_BYTES => Ok(()),
        _ => Err(Error::definition(format!(
            "the name {name:?} is longer than PostgreSQL's limit of {MAX_NAME_BYTES} bytes"
        ))),
    }
}

/// Finds a table by its exact name, or else as the only one that has it in another letter case.
pub async fn table(link: &Link, typed: &str) -> Result<Table> {
    let name = TableName::parse(typed)?;
    name.schema.iter().chain([&name.table]).try_for_each(|part| check_length(part))?;
    let params = [name.table.as_str(), name.schema.as_deref().unwrap_or_default()];
    let mut found = link.query(&lookup(""), &params).await?;
    if found.is_empty() && !name.is_quoted {
        found = link.query(&lookup("lower"), &params).await?;
        if let [one, other, ..] = &found[..]
            && one[1] == other[1]
        {
            let [one, other] = [one, other].map(|row| row[2].clone().unwrap_or_default());
            return Err(Error::definition(format!("{typed:?} could be {one:?} or {other:?}"))
                .help("write it in its exact letter case"));
        }
    }
    let Some(row) = found.into_iter().next() else {
        let schema = name.schema.or(link.home().schema.clone()).ok_or_else(|| {
            Error::definition(format!("there is no schema on the search path to hold {typed:?}"))
                .help("write it as `schema.table`")
        })?;
        return Ok(Table { target: named(schema, name.table), pages: 0, estimated_rows: 0 });
    };
    let mut values = row.into_iter().map(Option::unwrap_or_default);
    let [oid, schema, table, pages, rows, database] =
        std::array::from_fn(|_| values.next().unwrap_or_default());
    let mut target =
        Target { exists: true, identity: Some(format!("{database} {oid}")), ..named(schema, table) };
    let statement = link.call(link.client().prepare(&format!("select * from {}", target.sql()))).await?;
    target.columns = columns(link, &statement).await?;
    describe_table(link, &oid, &mut target).await?;
    Ok(Table { target, pages: pages.parse().unwrap_or(0), estimated_rows: rows.parse().unwrap_or(0) })
}

fn named(schema: String, table: String) -> Target {
    Target { name: format!("{schema}.{table}"), schema: Some(schema), table, ..Target::default() }
}

fn lookup(fold: &str) -> String {
    // Ranges of `ctid` are scanned as ranges from version 14.
    format!(
        "select c.oid::text, n.nspname, c.relname,
                case when c.relkind in ('r', 'm') and not c.relhassubclass and current_setting('server_version_num')::int >= 140000
                     then pg_relation_size(c.oid) / current_setting('block_size')::int end,
                c.reltuples::bigint, extract(epoch from pg_postmaster_start_time()) || current_database()
         from pg_class c join pg_namespace n on n.oid = c.relnamespace
         where {fold}(c.relname) = {fold}($1::text::name) and c.relkind in ('r', 'p', 'v', 'm', 'f')
           and case $2::text when '' then n.nspname = any(current_schemas(false)) else {fold}(n.nspname) = {fold}($2::text::name) end
         order by array_position(current_schemas(false), n.nspname)"
    )
}

/// The error for a source table that is not there.
pub async fn missing(link: &Link, target: &Target) -> Error {
    let sql = "select relname from pg_class c join pg_namespace n on n.oid = c.relnamespace
               where nspname = $1 and relkind in ('r', 'p', 'v', 'm', 'f') and relname not like '\\_tideload%' order by 1";
    let tables = link.query(sql, &[target.schema.as_deref().unwrap_or_default()]).await.unwrap_or_default();
    Error::definition(format!("{} has no table {}", link.server.name(), target.name))
        .help(suggest::nearest(&target.table, tables.into_iter().flatten().flatten()))
}

/// The columns that a statement returns. A domain counts as the type under it.
pub async fn columns(link: &Link, statement: &Statement) -> Result<Vec<Column>> {
    let described = statement.columns();
    let names =
        type_names(link, described.iter().map(|column| (column.type_(), column.type_modifier()))).await?;
    let column = |(column, (declared, base)): (&tokio_postgres::Column, _)| Column {
        native: Some(Native {
            system: SYSTEM,
            declared,
            base,
            built_in: is_portable(column.type_()),
            collation: None,
        }),
        ..Column::new(column.name(), binary::kind(column.type_(), column.type_modifier()))
    };
    Ok(described.iter().zip(names).map(column).collect())
}

/// Each type's name with its modifier, and without.
pub async fn type_names(
    link: &Link,
    types: impl Iterator<Item = (&Type, i32)>,
) -> Result<Vec<(String, String)>> {
    let (oids, modifiers): (Vec<_>, Vec<_>) =
        types.map(|(of, modifier)| (of.oid().to_string(), modifier.to_string())).unzip();
    if oids.is_empty() {
        return Ok(Vec::new());
    }
    let sql = "select format_type(t.oid, t.modifier), format_type(t.oid, -1)
               from unnest($1::oid[], $2::int[]) with ordinality as t(oid, modifier, n) order by t.n";
    let rows = link
        .query(sql, &[&format!("{{{}}}", oids.join(",")), &format!("{{{}}}", modifiers.join(","))])
        .await?;
    Ok(rows
        .into_iter()
        .map(|row| (row[0].clone().unwrap_or_default(), row[1].clone().unwrap_or_default()))
        .collect())
}

/// Whether a type, and its binary form, mean the same in every database.
fn is_portable(of: &Type) -> bool {
    let is_local = ["reg", "pg_", "aclitem", "gtsvector"].iter().any(|prefix| of.name().starts_with(prefix));
    match of.kind() {
        _ if is_local || Type::from_oid(of.oid()).is_none() => false,
        Category::Array(element) => is_portable(element),
        Category::Pseudo => false,
        _ => true,
    }
}

async fn describe_table(link: &Link, oid: &str, target: &mut Target) -> Result<()> {
    let columns = "select a.attnum, a.attnotnull, a.attgenerated <> '',
                          case when a.attcollation <> t.typcollation then (select format('%I.%I', nspname, collname)
                            from pg_collation c join pg_namespace n on n.oid = c.collnamespace where c.oid = a.attcollation) end,
                          case when a.atthasdef or a.attidentity <> '' then pg_get_serial_sequence(a.attrelid::regclass::text, a.attname) end
                   from pg_attribute a join pg_type t on t.oid = a.atttypid
                   where a.attrelid = $1::oid and a.attnum > 0 and not a.attisdropped order by a.attnum";
    let indexes = "select indisprimary, array_to_string((indkey::int2[])[:indnkeyatts - 1], ' ') from pg_index
                   where indrelid = $1::oid and indisunique and indisvalid and indpred is null and indexprs is null order by indexrelid";
    let params = [oid];
    let (columns, indexes) = futures::try_join!(link.query(columns, &params), link.query(indexes, &params))?;
    let is_true = |value: &Option<String>| value.as_deref() == Some("true");
    for (index, (column, row)) in target.columns.iter_mut().zip(&columns).enumerate() {
        column.nullable = !is_true(&row[1]);
        target.generated.extend(is_true(&row[2]).then_some(index));
        column.native.iter_mut().for_each(|native| native.collation.clone_from(&row[3]));
        target.numbered.extend(row[4].clone().map(|sequence| (index, sequence)));
    }
    for row in indexes {
        let index_of = |number: &str| columns.iter().position(|column| column[0].as_deref() == Some(number));
        let unique: Vec<usize> =
            row[1].iter().flat_map(|numbers| numbers.split(' ')).filter_map(index_of).collect();
        if is_true(&row[0]) {
            target.primary_key.clone_from(&unique);
        }
        target.unique.push(unique);
    }
    Ok(())
}
