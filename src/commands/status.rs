//! `tideload watermarks`, `connections`, `workers` and `locks`.

use tideload_proto::{
    Client, Connection, ListConnectionsRequest, ListLocksRequest, ListWatermarksRequest, ListWorkersRequest,
    Lock, SetWatermarkRequest, TestConnectionRequest, Watermark, Worker,
};

use super::remote::{all_pages, call};
use crate::cli::{Connections, Watermarks};
use crate::failure::Result;
use crate::follow::{Follower, verdict};
use crate::output::{Output, table, when};

pub async fn watermarks(client: &Client, command: Watermarks, output: Output) -> Result {
    let (job, step, scope, value) = match command {
        Watermarks::Set { job, step, scope, value } => (job, step, scope, Some(value)),
        Watermarks::Reset { job, step, scope } => (job, step, scope, None),
        Watermarks::List { job } => {
            let reply = all_pages!(
                client
                    .list_watermarks(ListWatermarksRequest {
                        job: job.unwrap_or_default(),
                        ..Default::default()
                    })
                    .watermarks
            );
            let row = |watermark: &Watermark| {
                let Watermark { job, step, scope, current, updated_at, pending } = watermark.clone();
                let current = current.unwrap_or_default();
                [job, step, scope, current.column, current.value, when(updated_at), pending]
            };
            output.show(&reply, |reply| {
                table(
                    ["JOB", "STEP", "SCOPE", "COLUMN", "VALUE", "UPDATED", "PENDING"],
                    reply.watermarks.iter().map(row),
                )
            });
            return Ok(());
        }
    };
    let request = SetWatermarkRequest {
        job,
        step: step.unwrap_or_default(),
        table: scope.table.unwrap_or_default(),
        params: scope.params.pairs.into_iter().collect(),
        value,
    };
    output.show(&call!(client.set_watermark(request))?, |watermark| {
        format!(
            "the watermark of {} in {} will be {} when the step next runs",
            watermark.step, watermark.job, watermark.pending
        )
    });
    Ok(())
}

pub async fn connections(client: &Client, command: Connections, output: Output) -> Result {
    let stored = all_pages!(client.list_connections(ListConnectionsRequest::default()).connections);
    let Connections::Test { name, pool } = command else {
        let row = |connection: &Connection| {
            let limit = (connection.max_concurrency > 0)
                .then(|| format!("at most {} at once", connection.max_concurrency));
            let about = [
                (!connection.active).then(|| "not active".to_owned()),
                connection.read_only.then(|| "read only".to_owned()),
                limit,
            ];
            [
                connection.name.clone(),
                connection.url.clone(),
                about.into_iter().flatten().collect::<Vec<_>>().join(", "),
            ]
        };
        output.show(&stored, |reply| table(["CONNECTION", "URL", ""], reply.connections.iter().map(row)));
        return Ok(());
    };
    let active = stored
        .connections
        .into_iter()
        .filter(|connection| connection.active)
        .map(|connection| connection.name);
    let mut result = Ok(());
    for name in name.map_or_else(|| active.collect(), |name| vec![name]) {
        let id = call!(client.test_connection(TestConnectionRequest { name, pool: pool.clone() }))?.id;
        let run = Follower::new(output, true).without_closing_line().follow(client, id).await?;
        if output.json {
            output.show(&run, |_| String::new());
        }
        result = result.and(verdict(&run));
    }
    result
}

pub async fn workers(client: &Client, output: Output) -> Result {
    let row = |worker: &Worker| {
        let busy =
            format!("{} of {}{}", worker.busy, worker.slots, if worker.draining { ", draining" } else { "" });
        [worker.id.clone(), worker.pool.clone(), busy, worker.version.clone(), when(worker.seen_at)]
    };
    let reply = all_pages!(client.list_workers(ListWorkersRequest::default()).workers);
    output.show(&reply, |reply| {
        table(["WORKER", "POOL", "BUSY", "VERSION", "SEEN"], reply.workers.iter().map(row))
    });
    Ok(())
}

pub async fn locks(client: &Client, output: Output) -> Result {
    let runs = |ids: &[i64]| ids.iter().map(i64::to_string).collect::<Vec<_>>().join(", ");
    let row = |lock: &Lock| {
        let more = lock.waiting.saturating_sub(lock.waiters.len() as u64);
        let waiting =
            if more > 0 { format!("{} and {more} more", runs(&lock.waiters)) } else { runs(&lock.waiters) };
        [lock.kind.clone(), lock.name.clone(), lock.limit.to_string(), runs(&lock.holders), waiting]
    };
    let reply = all_pages!(client.list_locks(ListLocksRequest::default()).locks);
    output.show(&reply, |reply| {
        table(["KIND", "NAME", "LIMIT", "HELD BY RUNS", "WAITING RUNS"], reply.locks.iter().map(row))
    });
    Ok(())
}
