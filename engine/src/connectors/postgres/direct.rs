//! A large load that needs nothing of staging, in one transaction over one connection. An `append`
//! is copied into its target. A `replace` is copied into a twin that then takes the target's place,
//! unless anything would be lost with the old table; then the target is emptied, and copied into.

use super::dialect::staged_type;
use super::link::Link;
use crate::batch::Encoding;
use crate::column::{Column, Kind};
use crate::database::{Staging, quote, quoted_list};
use crate::error::{ErrorKind, Result};
use crate::plan::Plan;

/// COPY would pass over rules and policies, and a trigger should not fire twice if the load is staged after all.
const TAKES_COPY: &str = "
    select relkind = 'r' and not relhasrules and not relrowsecurity
        and not exists (select from pg_trigger where tgrelid = c.oid and not tgisinternal)
    from pg_class c where oid = (select $1::text::regclass)";

/// Whether the table `$1` has nothing that its twin `$2` lacks: no index, constraint, default, view,
/// comment, grant or setting. Readers of the server's log expect its rows to be deleted, and a
/// snapshot that is open in another program expects them to stay.
const IS_PLAIN: &str = "
    select (c.relowner, c.relacl::text, c.reloptions, c.reltablespace, c.relam, c.relpersistence, c.relreplident, c.reloftype)
            is not distinct from
            (n.relowner, n.relacl::text, n.reloptions, n.reltablespace, n.relam, n.relpersistence, n.relreplident, n.reloftype)
        and current_setting('wal_level') <> 'logical' and not c.relforcerowsecurity and not c.relrowsecurity
        and not exists (select from pg_depend where refobjid in (c.oid, c.reltype, t.typarray) and deptype <> 'i')
        and not exists (select from pg_depend where objid = c.oid and refclassid in ('pg_class'::regclass, 'pg_extension'::regclass))
        and not exists (select from pg_description where objoid = c.oid and objsubid = 0)
        and not exists (select from pg_stat_activity where datname = current_database() and backend_xmin is not null
            and usesysid is not null and pid <> pg_backend_pid() and application_name not like 'tideload %')
        and not exists (select from pg_seclabel where objoid = c.oid)
        and not exists (select from pg_subscription_rel where srrelid = c.oid)
        and not exists (select from pg_class where oid = c.reltoastrelid and reloptions is not null)
        and not exists (select from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped
            and (attnotnull or attacl is not null or attoptions is not null or attstattarget >= 0))
    from pg_class c join pg_type t on t.oid = c.reltype, pg_class n
    where c.oid = $1::text::regclass and n.oid = $2::text::regclass";

pub async fn is_possible(link: &Link, plan: &Plan) -> Result<bool> {
    // Staging holds the others as text, and the commit casts them.
    let is_in_its_type = |((_, source), column): (&(usize, Column), &Column)| match plan.encoding {
        _ if column.kind != Kind::Other => true,
        Encoding::Postgres => source.has_type_of(column) && staged_type(column, plan.encoding) != "text",
        Encoding::Arrow => staged_type(column, plan.encoding) == "uuid",
    };
    Ok(!link.home().is_greenplum
        && plan.sources.iter().zip(&plan.columns).all(is_in_its_type)
        && link.query_often(TAKES_COPY, &[&plan.target.sql()]).await? == [[Some("true".to_owned())]])
}

/// In the transaction. `twin` is the name for one, if the target is to be replaced.
pub async fn open(link: &Link, plan: &Plan, twin: Option<String>) -> Result<Staging> {
    let target = plan.target.sql();
    let Some(twin) = twin else { return Ok(Staging { sql: target, ..Staging::default() }) };
    let create = format!("savepoint twin; create table {twin} (like {target} including all)");
    let is_plain = match link.script(&create).await {
        Err(error) if error.kind == ErrorKind::Refused => false,
        created => created.and(link.query_row(IS_PLAIN, &[&target, &twin]).await)? == ["true"],
    };
    if is_plain {
        link.script("release twin").await?;
        return Ok(Staging { sql: twin, becomes_target: true, ..Staging::default() });
    }
    link.script("rollback to twin; release twin").await?;
    let removed = link.execute(&format!("delete from {target}"), &[]).await?;
    Ok(Staging { sql: target, removed, ..Staging::default() })
}

/// Puts the twin, whose rows are frozen and so seen by every snapshot, in the target's place. Gives the
/// number of rows that this removes. Readers are not made to wait: if there is one, the rows are moved.
pub async fn swap(link: &Link, plan: &Plan, twin: &str) -> Result<u64> {
    let target = plan.target.sql();
    let sql = format!(
        "select count(*), (select reltuples > 0 from pg_class where oid = $1::text::regclass) from {target}"
    );
    let [count, has_statistics] = link.query_row(&sql, &[&target]).await?;
    if has_statistics == "true" {
        link.script(&format!("analyze {twin}")).await?;
    }
    let is_free = link
        .script(&format!("select pg_stat_clear_snapshot(); savepoint swap; lock table {target} nowait"))
        .await
        .is_ok();
    if is_free && link.query_row(IS_PLAIN, &[&target, twin]).await? == ["true"] {
        link.script(&format!(
            "drop table {target}; alter table {twin} rename to {}",
            quote(&plan.target.table)
        ))
        .await?;
        return Ok(count.parse().unwrap_or(0));
    }
    link.script("rollback to swap").await?;
    let removed = link.execute(&format!("delete from {target}"), &[]).await?;
    let columns = quoted_list(plan.written().iter().map(|column| &column.name));
    link.script(&format!("insert into {target} ({columns}) select {columns} from {twin}; drop table {twin}"))
        .await?;
    Ok(removed)
}
