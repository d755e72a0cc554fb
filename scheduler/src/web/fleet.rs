//! What jobs share: workers, locks, connections and imports. And the audit trail.

use askama::Template;
use tideload_proto::*;

use super::session::{Posted, Visitor};
use super::words::{NumberWords, TimeWords};
use super::{Page, errand, page};

const ALL: u32 = 1000;

#[derive(Template)]
#[template(path = "workers.html")]
struct Workers {
    me: Visitor,
    workers: Vec<Worker>,
    locks: ListLocksResponse,
}

async fn all_workers(me: &Visitor) -> Page<Vec<Worker>> {
    let request = ListWorkersRequest { page_size: ALL, ..Default::default() };
    Ok(me.api().list_workers(request).await?.into_inner().workers)
}

pub async fn workers(me: Visitor) -> Page {
    let workers = all_workers(&me).await?;
    let locks = me
        .api()
        .list_locks(ListLocksRequest { page_size: 0, page_token: me.query.get("after").to_owned() })
        .await?
        .into_inner();
    page(Workers { me, workers, locks })
}

#[derive(Template)]
#[template(path = "connections.html")]
struct Connections<'a> {
    me: Visitor,
    list: ListConnectionsResponse,
    pools: Vec<String>,
    /// The connection, and what the worker has found or what went wrong.
    tested: Option<(&'a str, Result<String, String>)>,
}

/// Those that have a worker.
pub async fn pools(me: &Visitor) -> Page<Vec<String>> {
    let workers = all_workers(me).await?;
    let mut pools: Vec<_> = workers.into_iter().map(|worker| worker.pool).collect();
    pools.sort_by_key(|pool| (pool != tideload_common::definition::DEFAULT_POOL, pool.clone()));
    pools.dedup();
    Ok(pools)
}

async fn connections_after(me: Visitor, tested: Option<(&str, Result<String, String>)>) -> Page {
    let request = ListConnectionsRequest { page_size: 0, page_token: me.query.get("after").to_owned() };
    page(Connections {
        list: me.api().list_connections(request).await?.into_inner(),
        pools: pools(&me).await?,
        me,
        tested,
    })
}

pub async fn connections(me: Visitor) -> Page {
    connections_after(me, None).await
}

pub async fn test(Posted(me, form): Posted) -> Page {
    let request =
        TestConnectionRequest { name: form.get("name").to_owned(), pool: form.get("pool").to_owned() };
    let found = match errand::result(me.api(), me.api().test_connection(request).await?).await {
        Ok(run) => Ok(run
            .tasks
            .into_iter()
            .filter_map(|task| task.outcome)
            .flat_map(|outcome| outcome.notes)
            .collect::<Vec<_>>()
            .join("; ")),
        Err(status) => Err(status.message().to_owned()),
    };
    connections_after(me, Some((form.get("name"), found))).await
}

#[derive(Template)]
#[template(path = "imports.html")]
struct Imports {
    me: Visitor,
    list: ListImportsResponse,
}

pub async fn imports(me: Visitor) -> Page {
    let request = ListImportsRequest { page_size: 0, page_token: me.query.get("after").to_owned() };
    page(Imports { list: me.api().list_imports(request).await?.into_inner(), me })
}

#[derive(Template)]
#[template(path = "audit.html")]
struct Audit {
    me: Visitor,
    list: ListAuditResponse,
}

pub async fn audit(me: Visitor) -> Page {
    let request = ListAuditRequest { page_size: 0, page_token: me.query.get("after").to_owned() };
    page(Audit { list: me.api().list_audit(request).await?.into_inner(), me })
}
