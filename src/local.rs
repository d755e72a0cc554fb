//! A scheduler and a worker inside this process, for `load` and `run`. They leave nothing behind.

use std::sync::Arc;
use std::time::Duration;

use tideload_common::definition::{DEFAULT_POOL, JobFile};
use tideload_common::queue::MemoryQueue;
use tideload_proto::{Client, Run, RunId, SubmitRunRequest};
use tideload_scheduler::{Scheduler, Store};

use crate::cli::DEFAULT_DATA_DIR;
use crate::cli::DEFAULT_SLOTS;
use crate::failure::{Failure, Result};
use crate::follow::Follower;
use crate::output::{self, Output};
use crate::signals::Signals;

/// The worker cannot die alone, and a laptop may sleep for long.
const FOREVER: Duration = Duration::from_secs(365 * 86_400);

/// How long a run's webhooks may keep the command from ending.
const NOTIFYING_TIME: Duration = Duration::from_secs(15);

const INTERRUPTED: &str = "interrupted; a task that was committing may still have done so";

pub struct Local {
    client: Client,
    signals: Signals,
    pub was_interrupted: bool,
    _scheduler: Scheduler,
}

impl Local {
    pub async fn start(file: JobFile) -> Result<Self> {
        let queue = Arc::new(MemoryQueue::default());
        // As the commands that have flags for these find them by default.
        let setting = |name| std::env::var(name).ok();
        tideload_common::location::protect(
            [setting("TIDELOAD_DATA_DIR").unwrap_or(DEFAULT_DATA_DIR.to_owned()).into()],
            setting("TIDELOAD_TOKEN"),
        );
        let settings = tideload_scheduler::Settings {
            token: "local".to_owned(),
            tls: None,
            max_backlog: u32::MAX,
            lease: FOREVER,
            retention: FOREVER,
            is_transient: true,
        };
        let mut scheduler = Scheduler::start(settings, Store::in_memory(), queue.clone(), None);
        scheduler.opened().await?;
        scheduler.define(file).await?;
        let client = scheduler.client().map_err(Failure::failed)?;
        let settings = tideload_worker::Settings {
            slots: DEFAULT_SLOTS,
            pool: DEFAULT_POOL.to_owned(),
            pulse: Duration::from_millis(100),
        };
        tokio::spawn(tideload_worker::run(settings, client.clone(), queue, Default::default()));
        Ok(Self { client, signals: Signals::catch()?, was_interrupted: false, _scheduler: scheduler })
    }

    /// Lets `work` call the scheduler, until a signal comes.
    pub async fn serve(mut self, work: impl AsyncFnOnce(&Client) -> Result) -> Result {
        tokio::select! {
            result = work(&self.client) => result,
            () = self.signals.next() => Err(Failure::failed(INTERRUPTED)),
        }
    }

    /// Runs a job to its end. A first signal cancels it; a second does not wait for that.
    pub async fn run(&mut self, request: &SubmitRunRequest, output: Output, is_job: bool) -> Result<Run> {
        let client = &self.client;
        let id =
            client.scheduler(|mut client| async move { client.submit_run(request.clone()).await }).await?.id;
        let interrupted = async {
            self.signals.next().await;
            self.was_interrupted = true;
            // It may have ended meanwhile.
            let _ = client.scheduler(|mut client| async move { client.cancel_run(RunId { id }).await }).await;
            self.signals.next().await;
        };
        let mut run = tokio::select! {
            run = Follower::new(output, is_job).follow(client, id) => run?,
            () = interrupted => return Err(Failure::failed(INTERRUPTED)),
        };
        let deadline = tokio::time::Instant::now() + NOTIFYING_TIME;
        while run.tasks.iter().any(|task| !task.state().has_ended()) && tokio::time::Instant::now() < deadline
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
            run = client.scheduler(|mut client| async move { client.get_run(RunId { id }).await }).await?;
        }
        for task in run.tasks.iter().filter(|task| task.notification && task.outcome.is_none()) {
            output::tell(format!(
                "warning: {}: {}",
                task.step,
                task.error.as_ref().map_or("no answer", |error| &error.message)
            ));
        }
        if output.json {
            output.show(&run, |_| String::new());
        }
        Ok(run)
    }
}
