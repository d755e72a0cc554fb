//! Submissions and backfills.

use async_trait::async_trait;
use chrono::{DateTime, NaiveDate, TimeDelta, Utc};
use chrono_tz::Tz;

use tideload_common::calendar::{Calendar, instant};
use tideload_proto::{BackfillRequest, MAX_INPUT_BYTES, SubmitRunRequest, Trigger};
use tonic::Status;

use super::{Needs, TASKS_PER_TURN, Turn};
use crate::job::Definition;
use crate::run::{Run, RunId, Start};
use crate::sequencer::{Command, Fault};

const MAX_KEY_BYTES: usize = 256;
const MAX_BACKLOG_BYTES: i64 = 4 << 30;
const MAX_BACKFILL_RUNS: usize = 10_000;

fn once(job: &str, key: &str) -> Result<Option<String>, Status> {
    if key.len() > MAX_KEY_BYTES || key.contains(char::is_control) {
        return Err(Status::invalid_argument(format!(
            "an idempotency key has at most {MAX_KEY_BYTES} bytes, and no control characters"
        )));
    }
    Ok((!key.is_empty()).then(|| format!("{} key {key}", job.escape_debug())))
}

impl Turn<'_> {
    /// Makes the run, or finds the one that an earlier call with the same key made.
    fn start(&mut self, definition: &Definition, start: Start, input_bytes: i64) -> Result<RunId, Status> {
        if let Some(id) = start.once.as_ref().and_then(|once| *self.once.get(once)?) {
            let earlier = self.run(id)?;
            let same_params = earlier.version != definition.version || earlier.params == start.params;
            if !same_params || earlier.full_refresh != start.full_refresh || earlier.input != start.input {
                return Err(Status::already_exists(format!(
                    "run {id} has this idempotency key, and other parameters or input"
                )));
            }
            return Ok(id);
        }
        let run = Run::new(self.next_id(), definition, start, self.now).map_err(Status::invalid_argument)?;
        self.check_room(definition.name(), 1, input_bytes)?;
        let accepted = self.accepted.entry(run.job.clone()).or_default();
        *accepted = (accepted.0 + 1, accepted.1 + input_bytes);
        Ok(self.add(Run { input_bytes, ..run }))
    }

    fn check_room(&mut self, job: &str, runs: usize, input_bytes: i64) -> Result<(), Status> {
        let (stored, accepted, most) = (
            self.job(job)?.summary,
            self.accepted.get(job).copied().unwrap_or_default(),
            self.shared.settings.max_backlog,
        );
        let full = |limit: String| {
            Err(Status::resource_exhausted(format!(
                "the backlog of `{job}` is full: {limit}; try again when some have ended"
            )))
        };
        if stored.unfinished + accepted.0 + runs as i64 > most.into() {
            return full(format!("at most {most} of its runs may be unfinished"));
        }
        if stored.input_bytes + accepted.1 + input_bytes > MAX_BACKLOG_BYTES {
            return full(format!(
                "its unfinished runs may hold at most {} GiB of input",
                MAX_BACKLOG_BYTES >> 30
            ));
        }
        Ok(())
    }
}

#[async_trait]
impl Command for SubmitRunRequest {
    type Reply = RunId;

    fn needs(&self, needs: &mut Needs) {
        needs.jobs.push(self.job.clone());
        needs.once.extend(once(&self.job, &self.idempotency_key).ok().flatten());
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RunId, Fault> {
        let once = once(&self.job, &self.idempotency_key)?;
        let definition = turn.current_definition(&self.job).await?;
        let params = definition.params(self.params).map_err(Status::invalid_argument)?;
        let takes_input =
            definition.job().steps.values().any(|step| definition.file.resolve(step).takes_input());
        let problem = match &self.input {
            Some(input) if input.len() > MAX_INPUT_BYTES => Some(format!(
                "an input may hold at most {} MiB; load more from a file",
                MAX_INPUT_BYTES >> 20
            )),
            Some(_) if !takes_input => Some(format!("no step of `{}` has `from: input`", self.job)),
            None if takes_input => {
                Some(format!("`{}` reads `input`; send its records, or give --input FILE", self.job))
            }
            _ => None,
        };
        problem.map_or(Ok(()), |problem| Err(Status::invalid_argument(problem)))?;
        turn.permit(|caller| {
            if self.full_refresh && !caller.operates() {
                Err(caller.denied("ask for a full refresh"))
            } else {
                Ok(())
            }
        })?;
        let input = self.input.as_deref().map(crate::access::tokens::hash);
        let id = turn.start(
            &definition,
            Start {
                trigger: Trigger::Submit,
                params,
                scheduled_at: turn.now,
                full_refresh: self.full_refresh,
                once,
                input,
            },
            self.input.as_ref().map_or(0, |input| input.len() as i64),
        )?;
        if let Some(input) = self.input {
            let sql = "insert into inputs (run, body) values ($1, $2) on conflict do nothing";
            turn.db().query(sql, [id.into(), serde_json::Value::from(input).to_string().into()]).await?;
        }
        Ok(id)
    }
}

/// As much of a backfill as one turn takes, after the runs that earlier turns have `made`.
pub struct Backfill {
    pub request: BackfillRequest,
    pub made: usize,
}

#[async_trait]
impl Command for Backfill {
    /// The runs, and whether there are more to make.
    type Reply = (Vec<RunId>, bool);

    fn needs(&self, needs: &mut Needs) {
        needs.jobs.push(self.request.job.clone());
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<Self::Reply, Fault> {
        let BackfillRequest { job, from, to, params, idempotency_key } = self.request;
        let key = once(&job, &idempotency_key)?;
        let definition = turn.current_definition(&job).await?;
        let params = definition.params(params).map_err(Status::invalid_argument)?;
        let times = times(&definition, &from, &to).map_err(Status::invalid_argument)?;
        let start = |time: &DateTime<Utc>| Start {
            trigger: Trigger::Backfill,
            params: params.clone(),
            scheduled_at: (*time).into(),
            full_refresh: false,
            input: None,
            once: key.as_ref().map(|key| format!("{key}\t{}", time.timestamp())),
        };
        let starts: Vec<Start> = times
            .iter()
            .skip(self.made)
            .take(TASKS_PER_TURN / definition.job().steps.len())
            .map(start)
            .collect();
        turn.load(Needs {
            once: starts.iter().filter_map(|start| start.once.clone()).collect(),
            ..Needs::default()
        })
        .await?;
        let has_more = self.made + starts.len() < times.len();
        // The runs differ only in their dates, so if one is refused, it is the first.
        turn.check_room(&job, times.len() - self.made, 0)?;
        let runs =
            starts.into_iter().map(|start| turn.start(&definition, start, 0)).collect::<Result<_, _>>()?;
        if self.made == 0 {
            turn.audit(format!("backfilled {job} from {from} to {to}"))?;
        }
        Ok((runs, has_more))
    }
}

fn times(definition: &Definition, from: &str, to: &str) -> Result<Vec<DateTime<Utc>>, String> {
    let (job, second) = (definition.job(), TimeDelta::seconds(1));
    let calendar = job
        .schedule
        .as_ref()
        .map_or_else(|| Calendar::new("@daily", Tz::UTC), |schedule| schedule.calendar())?;
    let first = instant(from, job.timezone())?;
    let last = match to.trim().parse::<NaiveDate>().ok().and_then(|day| day.succ_opt()) {
        Some(next_day) => instant(&next_day.to_string(), job.timezone())? - second,
        None => instant(to, job.timezone())?,
    };
    let times: Vec<_> = calendar
        .after(first - TimeDelta::microseconds(1))
        .take_while(|&time| time <= last)
        .take(MAX_BACKFILL_RUNS + 1)
        .collect();
    match times.len() {
        0 => Err(format!("the job's schedule has no time from {from} to {to}")),
        1..=MAX_BACKFILL_RUNS => Ok(times),
        _ => Err(format!("a backfill makes at most {MAX_BACKFILL_RUNS} runs; split the range")),
    }
}
