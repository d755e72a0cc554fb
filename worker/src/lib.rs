//! Takes tasks from the queue, holds their leases, has the engine execute them, and reports.
//! It keeps nothing that a task depends on, so any worker can take any task's next attempt.

mod execute;
mod intake;
mod leases;
mod metrics;
mod report;

use std::sync::Arc;
use std::time::Duration;

use tideload_common::backoff::Reconnect;
use tideload_common::queue::Queue;
use tideload_engine::Engine;
use tideload_proto::Client;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;

use self::leases::Leases;
use self::report::Reporter;

/// How long a worker that is exiting tries to hand its tasks back. After that their leases do it.
const PARTING_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Settings {
    pub slots: u16,
    pub pool: String,
    /// The longest between two renewals while a task runs, and so between two words on its progress.
    pub pulse: Duration,
}

/// The two stages of a shutdown.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// Take no more tasks, and exit when those that run have ended.
    pub drain: CancellationToken,
    /// Stop those too, and hand them back.
    pub hand_back: CancellationToken,
}

struct Worker {
    id: String,
    settings: Settings,
    shutdown: Shutdown,
    client: Client,
    engine: Engine,
    slots: Arc<Semaphore>,
    leases: Leases,
    metrics: metrics::Metrics,
    reporter: Reporter,
    tasks: TaskTracker,
}

/// Works until it is shut down. Waits for a scheduler or a queue that is away; fails only if the
/// scheduler refuses it.
pub async fn run(
    settings: Settings,
    client: Client,
    queue: Arc<dyn Queue>,
    shutdown: Shutdown,
) -> Result<(), Status> {
    let id = format!(
        "{}-{}",
        gethostname::gethostname().to_string_lossy(),
        &uuid::Uuid::new_v4().simple().to_string()[..8]
    );
    tracing::info!(worker = id, pool = settings.pool, slots = settings.slots, "starting");
    let slots = Arc::new(Semaphore::new(settings.slots.into()));
    let (reporter, reports) = Reporter::new();
    let (engine, leases, tasks) = Default::default();
    let worker = Arc::new(Worker {
        id,
        settings,
        shutdown,
        client,
        engine,
        metrics: metrics::Metrics::new(&slots),
        slots,
        leases,
        reporter,
        tasks,
    });
    let work = async {
        let working = async {
            intake::run(&worker, &*queue).await?;
            worker.tasks.close();
            worker.tasks.wait().await;
            Ok::<_, Status>(())
        };
        let give_up = async {
            worker.shutdown.hand_back.cancelled().await;
            tokio::time::sleep(PARTING_TIME).await;
        };
        tokio::select! {
            worked = working => worked,
            () = give_up => Ok(()),
        }
    };
    tokio::select! {
        worked = work => worked?,
        refusal = leases::keep(&worker) => return Err(refusal),
        refusal = report::deliver(&worker, reports) => return Err(refusal),
    }
    leases::leave(&worker).await;
    Ok(())
}

/// Repeats a call until a scheduler answers it.
async fn persist<T, F: Future<Output = Result<T, Status>>>(call: impl Fn() -> F) -> Result<T, Status> {
    let mut reconnect = Reconnect::default();
    loop {
        match call().await {
            Err(status)
                if !matches!(
                    status.code(),
                    tonic::Code::Unauthenticated | tonic::Code::PermissionDenied | tonic::Code::Unimplemented
                ) =>
            {
                reconnect.wait(status.message()).await;
            }
            answer => return answer,
        }
    }
}
