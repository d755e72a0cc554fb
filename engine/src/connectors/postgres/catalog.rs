//! What the catalog says of a table or a query.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio_postgres::Statement;
use tokio_postgres::types::{Kind as Category, Type};

use super::link::{Link, lock};
use super::{SYSTEM, binary};
use crate::column::{Column, Native};
use crate::database::{Listed, TableName, listing_of, texts};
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
    /// Its rows were stamped elsewhere, or earlier: a foreign table, a materialized view.
    pub is_copy: bool,
}

/// The tables that were described a moment ago, by the versions of their rows in the catalog. Those change
/// with any column or index. Types and sequences can change apart from them, so nothing is kept for long.
#[derive(Default)]
pub struct Described(Mutex<HashMap<String, (Instant, Target)>>);

impl Described {
    const LIFE: Duration = Duration::from_millis(250);

    fn get(&self, key: &str) -> Option<Target> {
        lock(&self.0)
            .get(key)
            .filter(|(since, _)| since.elapsed() < Self::LIFE)
            .map(|(_, target)| target.clone())
    }

    fn keep(&self, key: String, target: &Target) {
        let mut all = lock(&self.0);
        all.retain(|_, (since, _)| since.elapsed() < Self::LIFE);
        if target.columns.iter().flat_map(|column| &column.native).all(|native| native.custom.is_none()) {
            all.insert(key, (Instant::now(), target.clone()));
        }
    }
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
    let mut found = link.query_often(&lookup(""), &params).await?;
    if found.is_empty() && !name.is_quoted {
        found = link.query_often(&lookup("lower"), &params).await?;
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
        return Ok(Table { target: named(schema, name.table), pages: 0, estimated_rows: 0, is_copy: false });
    };
    let mut values = row.into_iter().map(Option::unwrap_or_default);
    let [oid, schema, table, pages, rows, database, incarnation, is_copy, edition] =
        std::array::from_fn(|_| values.next().unwrap_or_default());
    let mut target = Target { exists: true, incarnation, ..named(schema, table) };
    target.identity = Some(format!("{database} {}", target.sql()));
    let key = format!("{:?} {oid} {edition}", target.identity);
    match link.server.described.get(&key) {
        Some(known) => target = known,
        None => {
            describe_table(link, &oid, &mut target).await?;
            link.server.described.keep(key, &target);
        }
    }
    Ok(Table {
        target,
        pages: pages.parse().unwrap_or(0),
        estimated_rows: rows.parse().unwrap_or(0),
        is_copy: is_copy == "true",
    })
}

fn named(schema: String, table: String) -> Target {
    Target::named(Some(schema.clone()), table.clone(), format!("{schema}.{table}"))
}

fn lookup(fold: &str) -> String {
    // Ranges of `ctid` are scanned as ranges from version 14.
    format!(
        "select c.oid::text, n.nspname, c.relname,
                case when c.relkind in ('r', 'm') and not c.relhassubclass and current_setting('server_version_num')::int >= 140000
                     then pg_relation_size(c.oid) / current_setting('block_size')::int end,
                c.reltuples::bigint, extract(epoch from pg_postmaster_start_time()) || current_database(),
                c.oid || ' ' || c.relfilenode, c.relkind in ('m', 'f'),
                concat(c.xmin, c.ctid, array(select concat(xmin, ctid) from pg_attribute where attrelid = c.oid and attnum > 0),
                       array(select concat(xmin, ctid) from pg_index where indrelid = c.oid))
         from pg_class c join pg_namespace n on n.oid = c.relnamespace
         where {fold}(c.relname) = {fold}((select $1::text::name)) and c.relkind in ('r', 'p', 'v', 'm', 'f')
           and case (select $2::text) when '' then n.nspname = any(current_schemas(false)) else {fold}(n.nspname) = {fold}((select $2::text::name)) end
         order by (select min(i) from generate_subscripts(current_schemas(false), 1) i where (current_schemas(false))[i] = n.nspname)"
    )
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
            ..Native::default()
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
               from unnest((select $1::oid[]), (select $2::int[])) with ordinality as t(oid, modifier, n) order by t.n";
    let rows = link
        .query_often(sql, &[&format!("{{{}}}", oids.join(",")), &format!("{{{}}}", modifiers.join(","))])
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
    // `row_to_json` reaches the columns that the catalog of an old server lacks.
    let columns = "
        select a.attnum, a.attnotnull, row_to_json(a) ->> 'attgenerated' <> '',
               case when a.attcollation <> t.typcollation then (select format('%I.%I', nspname, collname)
                 from pg_collation c join pg_namespace n on n.oid = c.collnamespace where c.oid = a.attcollation) end,
               case when a.atthasdef or row_to_json(a) ->> 'attidentity' <> '' then pg_get_serial_sequence(a.attrelid::regclass::text, a.attname) end,
               own.name || case when e.oid <> t.oid then '[]' else '' end,
               case when e.typtype = 'e' then
                      format('create type %s as enum (%s)', own.name, (select string_agg(quote_literal(enumlabel), ', ' order by enumsortorder) from pg_enum where enumtypid = e.oid))
                    when e.typtype = 'd' and e.oid = t.oid and e.typbasetype < 16384 then
                      format('create domain %s as %s %s', own.name, format_type(e.typbasetype, e.typtypmod),
                             (select string_agg(pg_get_constraintdef(oid), ' ') from pg_constraint where contypid = e.oid and contype = 'c' and convalidated)) end
        from pg_attribute a join pg_type t on t.oid = a.atttypid
             join pg_type e on e.oid = case when t.typcategory = 'A' and t.typtype = 'b' then t.typelem else t.oid end,
             lateral (select format('%I.%I', nspname, e.typname) as name from pg_namespace where oid = e.typnamespace) own
        where a.attrelid = (select $1::oid) and a.attnum > 0 and not a.attisdropped order by a.attnum";
    let indexes = "select indisprimary, indisunique, array_to_string((indkey::int2[])[0:coalesce((row_to_json(i) ->> 'indnkeyatts')::int, indnatts) - 1], ' ')
                   from pg_index i where indrelid = (select $1::oid) and indisvalid and indpred is null and indexprs is null order by indexrelid";
    let (params, all) = ([oid], format!("select * from {}", target.sql()));
    let own = async { self::columns(link, &link.call(link.client().prepare(&all)).await?).await };
    let (own, columns, indexes) =
        futures::try_join!(own, link.query_often(columns, &params), link.query_often(indexes, &params))?;
    target.columns = own;
    for (index, (column, row)) in target.columns.iter_mut().zip(&columns).enumerate() {
        let [_, not_null, is_generated] = texts(row);
        column.nullable = not_null != "true";
        target.generated.extend((is_generated == "true").then_some(index));
        target.numbered.extend(row[4].clone().map(|sequence| (index, sequence)));
        if let Some(native) = &mut column.native {
            (native.collation, native.custom) = (row[3].clone(), row[5].clone().zip(row[6].clone()));
        }
    }
    for row in &indexes {
        let [is_primary, is_unique, numbers] = texts(row);
        let index_of = |number: &str| columns.iter().position(|column| column[0].as_deref() == Some(number));
        target.add_index(
            numbers.split(' ').filter_map(index_of).collect(),
            is_unique == "true",
            is_primary == "true",
        );
    }
    Ok(())
}

pub const TABLES: &str = "
    select nspname as table_schema, relname as table_name,
           (relkind not in ('r', 'p') or exists (select from pg_inherits where inhrelid = c.oid))::int as is_view,
           (nspname = current_schema())::int as is_at_home
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where relkind in ('r', 'p', 'v', 'm', 'f') and nspname !~ '^(pg_|gp_toolkit$|information_schema$)'";

pub const FOREIGN_KEYS: &str = "
    select cn.nspname, c.relname, pn.nspname, p.relname, k.oid::text, a.attname
    from pg_constraint k join pg_class c on c.oid = k.conrelid join pg_namespace cn on cn.oid = c.relnamespace
         join pg_class p on p.oid = k.confrelid join pg_namespace pn on pn.oid = p.relnamespace
         join pg_attribute a on a.attrelid = c.oid and a.attnum = any(k.conkey)
    where k.contype = 'f' order by k.oid";

pub async fn tables(link: &Link) -> Result<Vec<Listed>> {
    link.query(TABLES, &[]).await.map(listing_of)
}
