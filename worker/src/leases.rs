//! Renews every lease that the worker holds, in one call that also carries progress out and
//! cancellations back. A lease that is lost all the same does no harm: the fence stops its commit.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tideload_engine::Attempt;
use tideload_proto::{self as proto, Lease, RenewRequest, RenewResponse, Renewal};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{Worker, persist, report};

type Held = HashMap<Lease, (Arc<Attempt>, CancellationToken)>;

#[derive(Default)]
pub struct Leases(Mutex<Held>);

impl Leases {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn hold(&self, lease: Lease, attempt: Arc<Attempt>, stop: CancellationToken) {
        self.held().insert(lease, (attempt, stop));
    }

    pub fn let_go(&self, lease: &Lease) {
        self.held().remove(lease);
    }
}

/// Returns only if the scheduler refuses the worker.
pub async fn keep(worker: &Worker) -> Status {
    loop {
        let renewed_at = Instant::now();
        let was_busy = !worker.leases.held().is_empty();
        let reply = match persist(|| renew(worker, false)).await {
            Ok(reply) => reply,
            Err(refusal) => return refusal,
        };
        reply
            .stop
            .iter()
            .for_each(|lease| worker.leases.held().get(lease).iter().for_each(|(_, stop)| stop.cancel()));
        let third = Duration::from_millis(reply.lease_millis / 3);
        let pulse = worker.settings.pulse.min(third);
        // An idle worker only has to stay on the list.
        loop {
            tokio::time::sleep(pulse).await;
            if was_busy || !worker.leases.held().is_empty() || renewed_at.elapsed() + pulse > third {
                break;
            }
        }
    }
}

pub async fn leave(worker: &Worker) {
    // Otherwise it drops off the list after a lease.
    let _ = tokio::time::timeout(Duration::from_secs(1), renew(worker, true)).await;
}

async fn renew(worker: &Worker, leaving: bool) -> Result<RenewResponse, Status> {
    let renewal = |(lease, (attempt, _)): (&Lease, &(Arc<Attempt>, _))| {
        let progress = attempt.progress();
        let phase = if progress.committing { "committing" } else { "reading" };
        let shown =
            proto::Progress { rows: progress.rows, fraction: progress.fraction, phase: phase.to_owned() };
        Renewal {
            lease: Some(lease.clone()),
            progress: (progress.rows > 0).then_some(shown),
            log: report::log(attempt),
        }
    };
    let slots = u32::from(worker.settings.slots);
    let about = proto::Worker {
        id: worker.id.clone(),
        pool: worker.settings.pool.clone(),
        slots,
        busy: slots - worker.slots.available_permits() as u32,
        draining: worker.shutdown.drain.is_cancelled(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        seen_at: None,
    };
    let request = &RenewRequest {
        worker: Some(about),
        renewals: worker.leases.held().iter().map(renewal).collect(),
        leaving,
    };
    worker.client.dispatch(|mut client| async move { client.renew(request.clone()).await }).await
}
