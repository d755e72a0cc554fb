//! One transaction, under the lock that all schedulers share. It loads what its commands need,
//! lets them change it in memory, lets through whoever can now pass a gate, and writes the difference.

mod access;
mod admission;
mod apply;
mod assignment;
mod control;
mod cron;
mod dispatch;
mod inspect;
mod rejects;
mod submit;
mod tick;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

pub use access::{By, Revoke};
pub use admission::Shares;
pub use apply::Apply;
pub use control::{Cancel, ChangeJob, JobChange, Retry};
pub use inspect::Preview;
pub use submit::Backfill;
pub use tick::{Republish, Tick};
use tideload_common::queue::TaskRef;
use tideload_common::telemetry;
use tideload_proto::{RunState, Worker};
use tonic::Status;

use crate::Shared;
use crate::access::Caller;
use crate::job::{Definition, JobState};
use crate::run::{Run, RunId, Stage};
use crate::sequencer::{Committed, Fault};
use crate::store::{Db, Result, StoreError, Table, Writes};
use crate::summary::Sums;
use crate::time::Time;
use crate::watermark::WatermarkCopy;

/// A turn that has made this many new tasks leaves further runs to the next, to bound its memory.
const TASKS_PER_TURN: usize = 2000;

#[derive(Default)]
pub struct Needs {
    pub runs: Vec<RunId>,
    pub jobs: Vec<String>,
    pub once: Vec<String>,
}

/// A record as it was loaded, and as it is now.
struct Loaded<T> {
    before: Option<T>,
    now: T,
}

impl<T: Clone + PartialEq> Loaded<T> {
    fn new(record: T) -> Self {
        Self { before: Some(record.clone()), now: record }
    }

    fn changed(&self) -> Option<&T> {
        Some(&self.now).filter(|now| self.before.as_ref() != Some(now))
    }
}

pub struct Turn<'a> {
    shared: &'a Shared,
    db: &'a mut Db,
    now: Time,
    last_run: RunId,
    runs: BTreeMap<RunId, Loaded<Run>>,
    /// A job that was looked for and is not stored counts as deleted.
    jobs: HashMap<String, Loaded<JobState>>,
    once: HashMap<String, Option<RunId>>,
    watermarks: HashMap<String, Loaded<WatermarkCopy>>,
    /// For each job, the runs that this turn has accepted, and the bytes of their inputs.
    accepted: HashMap<String, (i64, i64)>,
    /// `None` for one that has left.
    workers: HashMap<String, Option<Worker>>,
    writes: Writes,
    /// Of the command that is being carried out.
    caller: Option<Caller>,
    trace: String,
}

impl<'a> Turn<'a> {
    pub fn new(shared: &'a Shared, db: &'a mut Db, now: Time, last_run: RunId) -> Self {
        let (runs, jobs, once, watermarks, workers, writes) = Default::default();
        Self {
            shared,
            db,
            now,
            last_run,
            runs,
            jobs,
            once,
            watermarks,
            workers,
            writes,
            accepted: HashMap::new(),
            caller: None,
            trace: String::new(),
        }
    }

    /// Loads whatever of `needs` is not here yet.
    pub async fn load(&mut self, mut needs: Needs) -> Result<()> {
        needs.once.retain(|once| !self.once.contains_key(once));
        if !needs.once.is_empty() {
            self.once.extend(needs.once.iter().map(|once| (once.clone(), None)));
            for row in self
                .db
                .query(
                    "select once, id from runs where once in list($1) and once is not null",
                    [needs.once.into()],
                )
                .await?
            {
                self.once.insert(row.text(0)?.to_owned(), Some(row.int(1)?));
                needs.runs.push(row.int(1)?);
            }
        }
        needs.runs.retain(|id| !self.runs.contains_key(id));
        if !needs.runs.is_empty() {
            self.runs
                .extend(self.db.runs(needs.runs).await?.into_iter().map(|(id, run)| (id, Loaded::new(run))));
        }
        // PostgreSQL cannot even look for a NUL.
        let jobs: BTreeSet<String> =
            needs.jobs.into_iter().filter(|name| !self.jobs.contains_key(name)).collect();
        if !jobs.is_empty() {
            let stored =
                self.db.jobs(jobs.iter().filter(|name| !name.contains('\0')).cloned().collect()).await?;
            let absent =
                jobs.into_iter().map(|name| JobState { name, is_deleted: true, ..JobState::default() });
            self.jobs.extend(absent.chain(stored).map(|job| (job.name.clone(), Loaded::new(job))));
        }
        Ok(())
    }

    /// For a solitary command.
    pub fn db(&mut self) -> &mut Db {
        self.db
    }

    /// A run that `load` has been asked for.
    fn run(&mut self, id: RunId) -> Result<&mut Run, Status> {
        self.runs.get_mut(&id).map(|run| &mut run.now).ok_or_else(|| crate::api::no_run(id))
    }

    /// A job that `load` has been asked for.
    fn job(&mut self, name: &str) -> Result<&mut JobState, Status> {
        self.jobs
            .get_mut(name)
            .map(|job| &mut job.now)
            .filter(|job| !job.is_deleted)
            .ok_or_else(|| crate::api::no_job(name))
    }

    async fn definition(&mut self, job: &str, version: i64) -> Result<Arc<Definition>> {
        let found = self.shared.definitions.get(self.db, vec![(job.to_owned(), version)]).await?.pop();
        found.ok_or_else(|| StoreError::Unusable(format!("version {version} of the job `{job}` is missing")))
    }

    /// If the caller reaches it.
    async fn current_definition(&mut self, job: &str) -> Result<Arc<Definition>, Fault> {
        self.permit(|caller| caller.reach_job(&JobState { name: job.to_owned(), ..JobState::default() }))?;
        let version = self.job(job)?.version;
        let definition = self.definition(job, version).await?;
        self.permit(|caller| caller.reach_excerpt(&definition.file))?;
        Ok(definition)
    }

    async fn watermark(&mut self, blank: WatermarkCopy) -> Result<&mut WatermarkCopy> {
        let name = blank.name();
        let mut stored = None;
        if !self.watermarks.contains_key(&name) {
            stored = self
                .db
                .bodies("select body from watermarks where name = $1", [name.as_str().into()])
                .await?
                .pop();
        }
        Ok(&mut self.watermarks.entry(name).or_insert_with(|| Loaded::new(stored.unwrap_or(blank))).now)
    }

    fn next_id(&self) -> RunId {
        self.last_run + 1
    }

    /// Adds a run that was made with `next_id`.
    fn add(&mut self, mut run: Run) -> RunId {
        run.by = self.caller.as_ref().map(|caller| caller.name().to_owned()).unwrap_or_default();
        run.trace = telemetry::past_span("run", &self.trace, SystemTime::now(), &run.job, run.id);
        self.last_run = run.id;
        self.once.extend(run.once.clone().map(|once| (once, Some(run.id))));
        self.runs.insert(run.id, Loaded { before: None, now: run });
        self.last_run
    }

    /// Tells the log and the webhooks of the runs that have ended in this turn.
    async fn announce(&mut self) -> Result<()> {
        let has_just_ended = |run: &&Loaded<Run>| run.now.has_ended_since(run.before.as_ref());
        let mut needs = Needs::default();
        for Run { id, job, state, reason, notify, .. } in
            self.runs.values().filter(has_just_ended).map(|run| &run.now)
        {
            match state {
                RunState::Succeeded => tracing::debug!(run = id, job, "succeeded"),
                _ => tracing::info!(run = id, job, "{}", format!("{} {reason}", state.in_words()).trim_end()),
            }
            if !notify.is_empty() {
                needs.runs.push(*id);
                needs.jobs.push(job.clone());
            }
        }
        let ended = needs.runs.clone();
        self.load(needs).await?;
        for run in self.runs.values_mut().map(|run| &mut run.now).filter(|run| ended.contains(&run.id)) {
            let Some(job) = self.jobs.get_mut(&run.job).map(|job| &mut job.now) else { continue };
            run.add_notifications(job.is_failing, self.now);
            job.is_failing = run.has_failed() || (job.is_failing && run.state != RunState::Succeeded);
        }
        Ok(())
    }

    pub async fn commit(mut self) -> Result<Committed> {
        self.announce().await?;
        self.admit().await?;
        let Self { shared, db, now, mut runs, jobs, watermarks, workers, mut writes, .. } = self;
        let (mut outgoing, mut due, mut changed, mut seats_left) = (Vec::new(), Vec::new(), Vec::new(), 0);
        let mut sums = Sums::default();
        for run in runs.values_mut() {
            sums.add(run.before.as_ref(), &run.now, now);
            for (number, task) in (0..)
                .zip(&mut run.now.tasks)
                .filter(|(_, task)| task.stage == Stage::Outbox && task.due_at.is_none())
            {
                task.due_at = Some(now + shared.settings.beat());
                outgoing.push((task.pool.clone(), TaskRef { run: run.now.id, number }));
            }
            run.now.idle_since =
                run.now.finished_at.filter(|_| run.now.tasks.iter().all(|task| task.ended().is_some()));
            if run.changed().is_some() {
                seats_left += write_run(run, &mut writes)?;
                due.extend(run.now.tasks.iter().filter_map(|task| task.due_at).chain(run.now.due_at()).min());
                changed.push(run.now.id);
            }
        }
        for job in jobs.values().filter_map(Loaded::changed) {
            writes.job(job)?;
            due.extend(job.next_at);
        }
        watermarks
            .values()
            .filter_map(Loaded::changed)
            .try_for_each(|watermark| writes.watermark(watermark))?;
        for (name, worker) in &workers {
            match worker {
                Some(worker) => writes.worker(worker, now)?,
                None => writes.delete(Table::Workers, name),
            }
        }
        writes.sums(sums, now);
        db.commit(writes).await?;
        runs.values().for_each(|run| shared.metrics.count(run.before.as_ref(), &run.now));
        shared.outbox.send(outgoing);
        shared.clock.expect(due.into_iter().min());
        shared.watchers.wake(&changed);
        shared.chores.count_seats(seats_left);
        Ok(Arc::new(runs.into_iter().map(|(id, run)| (id, run.now)).collect()))
    }
}

/// Writes what has changed of a run, its tasks and its seats. Gives the number of seats left.
fn write_run(run: &mut Loaded<Run>, writes: &mut Writes) -> Result<usize> {
    let seats = |run: &Run| BTreeSet::from_iter(run.seats());
    let (before, after) = (run.before.as_ref().map(seats).unwrap_or_default(), seats(&run.now));
    after.difference(&before).for_each(|(gate, seat)| writes.seat(gate, seat, true));
    let left = before.difference(&after).inspect(|(gate, seat)| writes.seat(gate, seat, false)).count();

    let tasks = std::mem::take(&mut run.now.tasks);
    let tasks_before =
        run.before.as_mut().map(|before| std::mem::take(&mut before.tasks)).unwrap_or_default();
    if let Some(run) = run.changed() {
        writes.run(run)?;
    }
    for (number, task) in
        (0..).zip(&tasks).filter(|&(number, task)| tasks_before.get(number as usize) != Some(task))
    {
        writes.task(&run.now, number, task)?;
    }
    run.now.tasks = tasks;
    Ok(left)
}
