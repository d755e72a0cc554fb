//! What happens because time has passed: cron times, time-outs, leases, back-offs and the outbox.

use std::collections::BTreeSet;
use std::time::Duration;

use async_trait::async_trait;
use tideload_common::queue::TaskRef;
use tideload_proto::{RunState, Worker};

use super::{Needs, Turn};
use crate::run::{Stage, Task};
use crate::sequencer::{Command, Fault};
use crate::store::Result;

/// Of each kind. The rest are still due in the next turn, after the commands that wait.
const MOST_PER_TURN: i64 = 500;

pub struct Tick {
    /// Leases are kept for this long yet: workers have had no scheduler to renew them at.
    pub grace: Duration,
}

#[async_trait]
impl Command for Tick {
    type Reply = ();

    const IS_SOLITARY: bool = true;

    async fn apply(self, turn: &mut Turn<'_>) -> Result<(), Fault> {
        let now = turn.now;
        let due = |table, column| {
            format!("select {column} from {table} where due_at <= $1 order by due_at limit {MOST_PER_TURN}")
        };
        let sql = format!(
            "select * from ({}) as r union select * from ({}) as t",
            due("runs", "id"),
            due("tasks", "run")
        );
        let runs =
            turn.db.query(&sql, [now.into()]).await?.iter().map(|row| row.int(0)).collect::<Result<_>>()?;
        turn.load(Needs { runs, ..Needs::default() }).await?;
        let is_watched = |task: &Task| task.needs_worker() && !turn.shared.queue.merges_pools();
        let mut pools = BTreeSet::new();
        if turn.runs.values().flat_map(|run| &run.now.tasks).any(is_watched) {
            let live = turn
                .db
                .bodies::<Worker>(
                    "select body from workers where seen_at > $1",
                    [(now - turn.shared.settings.lease).into()],
                )
                .await?;
            pools.extend(live.into_iter().filter(|worker| !worker.draining).map(|worker| worker.pool));
        }
        let next_look = now + 2 * turn.shared.settings.beat();
        for run in turn.runs.values_mut().map(|run| &mut run.now) {
            if let Some(timeout) = run.timeout.filter(|_| run.due_at().is_some_and(|due| due <= now)) {
                run.stop(RunState::TimedOut, format!("after {}", humantime::format_duration(timeout)), now);
            }
            for number in 0..run.tasks.len() {
                let is_stopping = run.is_stopping(&run.tasks[number]);
                let task = &mut run.tasks[number];
                match task.stage {
                    _ if task.due_at.is_none_or(|due| due > now) => {}
                    Stage::Running if !self.grace.is_zero() => task.due_at = Some(now + self.grace),
                    Stage::Running => {
                        let worker = task.attempts.last().map(|attempt| attempt.worker.as_str());
                        tracing::warn!(
                            run = run.id,
                            job = run.job,
                            step = task.step,
                            worker,
                            "a lease ran out"
                        );
                        task.lose(is_stopping, now);
                    }
                    Stage::Outbox
                        if turn
                            .shared
                            .outbox
                            .is_confirmed(TaskRef { run: run.id, number: number as u32 }) =>
                    {
                        (task.stage, task.due_at) = (Stage::Queued, is_watched(task).then_some(now));
                    }
                    Stage::Outbox => task.publish(now),
                    Stage::Queued | Stage::Unserved => task.look_for_worker(&pools, now, next_look),
                    _ => task.wake(now),
                }
            }
            run.advance(now);
        }
        if !turn.shared.settings.is_transient {
            let jobs = turn.db.query(&due("jobs", "name"), [now.into()]).await?;
            let jobs: Vec<String> =
                jobs.iter().map(|row| Ok(row.text(0)?.to_owned())).collect::<Result<_>>()?;
            if !jobs.is_empty() {
                turn.fire(jobs).await?;
            }
        }
        Ok(())
    }
}

/// Tasks whose messages the queue has lost.
pub struct Republish(pub Vec<TaskRef>);

#[async_trait]
impl Command for Republish {
    type Reply = ();

    fn needs(&self, needs: &mut Needs) {
        needs.runs.extend(self.0.iter().map(|task| task.run));
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<(), Fault> {
        let now = turn.now;
        for at in self.0 {
            let task = turn.run(at.run).ok().and_then(|run| run.tasks.get_mut(at.number as usize));
            task.into_iter().filter(|task| task.stage == Stage::Queued).for_each(|task| task.publish(now));
        }
        Ok(())
    }
}
