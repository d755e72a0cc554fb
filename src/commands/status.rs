//! `tideload watermarks`, `workers` and `locks`.

use tideload_proto::{
    Client, ListLocksRequest, ListWatermarksRequest, ListWorkersRequest, Lock, SetWatermarkRequest,
    Watermark, Worker,
};

use super::remote::{all_pages, call};
use crate::cli::Watermarks;
use crate::failure::Result;
use crate::output::{Output, table, when};

pub async fn watermarks(client: &Client, command: Watermarks, output: Output) -> Result {
    let (job, step, params, value) = match command {
        Watermarks::Set { job, step, params, value } => (job, step, params, Some(value)),
        Watermarks::Reset { job, step, params } => (job, step, params, None),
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
                    ["JOB", "STEP", "PARAMETERS", "COLUMN", "VALUE", "UPDATED", "PENDING"],
                    reply.watermarks.iter().map(row),
                )
            });
            return Ok(());
        }
    };
    let request = SetWatermarkRequest {
        job,
        step: step.unwrap_or_default(),
        params: params.pairs.into_iter().collect(),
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
