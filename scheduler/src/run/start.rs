//! Makes a run from a job's definition.

use serde_json::Value;
use tideload_common::definition::{Action, Job, JobFile, Mode, Params};
use tideload_common::{suggest, template};
use tideload_proto::{RunState, Trigger};

use super::{Run, RunId, Task};
use crate::job::Definition;
use crate::time::Time;

const MAX_PARAM_BYTES: usize = 64 << 10;

const MAX_ID_BYTES: usize = 256;

/// What one run has of its own.
#[derive(Clone, Debug, Default)]
pub struct Start {
    pub trigger: Trigger,
    /// With the job's defaults, as `Definition::params` gives them.
    pub params: Params,
    pub scheduled_at: Time,
    pub full_refresh: bool,
    pub once: Option<String>,
    pub input: Option<String>,
}

impl Definition {
    /// The job's defaults with `given` over them. Every parameter must be known, and none missing.
    pub fn params(&self, given: impl IntoIterator<Item = (String, String)>) -> Result<Params, String> {
        let mut params = self.job().params.clone();
        for (name, value) in given {
            if !params.contains_key(&name) && !self.params_used.contains(&name) {
                let known: std::collections::BTreeSet<_> =
                    self.job().params.keys().chain(&self.params_used).collect();
                return Err(format!(
                    "the job `{}` has no parameter `{name}`; {}",
                    self.name(),
                    suggest::nearest(&name, known)
                ));
            }
            params.insert(name, value);
        }
        if params.values().map(String::len).sum::<usize>() > MAX_PARAM_BYTES {
            return Err(format!("parameters may hold at most {} KiB", MAX_PARAM_BYTES >> 10));
        }
        match self.params_used.iter().find(|name| !params.contains_key(*name)) {
            Some(name) => Err(format!(
                "the job `{}` needs the parameter `{name}`; give --param {name}=VALUE",
                self.name()
            )),
            None => Ok(params),
        }
    }
}

impl Run {
    pub fn new(id: RunId, definition: &Definition, start: Start, now: Time) -> Result<Self, String> {
        let job = definition.job();
        let mut run = Self::record(id, definition, start, now);
        let lock = match &job.concurrency_id {
            Some(id) if id.is_empty() => None,
            Some(id) => Some(template::render(id, &run.context(job))?),
            None => Some(run.job.clone()),
        };
        if lock
            .as_ref()
            .is_some_and(|id| id.is_empty() || id.len() > MAX_ID_BYTES || id.contains(char::is_control))
        {
            return Err(format!(
                "the concurrency ID must come out as 1 to {MAX_ID_BYTES} bytes, with no control characters"
            ));
        }
        run.lock = lock.map(|id| (id, job.concurrency_limit.unwrap_or(1)));
        run.timeout = job.timeout;
        run.tasks = tasks(&definition.file, job);
        if run.lock.is_none() {
            run.admit(now);
        }
        Ok(run)
    }

    /// A run that is no part of any job's history. It is called `title`.
    pub fn without_job(
        id: RunId,
        title: &str,
        timeout: Option<std::time::Duration>,
        tasks: Vec<Task>,
        now: Time,
    ) -> Self {
        let (job, trigger) = (title.to_owned(), Trigger::Submit);
        let mut run = Self {
            id,
            job,
            timeout,
            trigger,
            scheduled_at: now,
            created_at: now,
            queued_at: now,
            tasks,
            ..Self::default()
        };
        run.admit(now);
        run
    }

    /// A run that never starts, as the record of why.
    pub fn unstarted(
        id: RunId,
        definition: &Definition,
        start: Start,
        state: RunState,
        reason: String,
        now: Time,
    ) -> Self {
        Self { state, reason, finished_at: Some(now), ..Self::record(id, definition, start, now) }
    }

    fn record(id: RunId, definition: &Definition, start: Start, now: Time) -> Self {
        let Start { trigger, params, scheduled_at, full_refresh, once, input } = start;
        let (job, version) = (definition.name().to_owned(), definition.version);
        Self {
            id,
            job,
            version,
            state: RunState::Waiting,
            trigger,
            params,
            full_refresh,
            once,
            input,
            scheduled_at,
            created_at: now,
            queued_at: now,
            notify: definition.job().notify.clone(),
            ..Self::default()
        }
    }

    /// What templates see, apart from `steps`.
    pub fn context(&self, job: &Job) -> Value {
        tideload_common::task::context(job, &self.job, self.id, &self.params, self.scheduled_at.utc())
    }
}

fn tasks(file: &JobFile, job: &Job) -> Vec<Task> {
    let numbers = |names: &[String]| {
        names.iter().filter_map(|name| job.steps.get_index_of(name)).map(|number| number as u32).collect()
    };
    let task = |(name, step): (&String, _)| {
        let step = file.resolve(step);
        let limit = |name: &str| Some((name.to_owned(), file.connections.get(name)?.max_concurrency?));
        let mut limits: Vec<_> = step.connections().filter_map(limit).collect();
        limits.sort();
        limits.dedup();
        Task {
            step: name.clone(),
            after: numbers(&step.after),
            after_failure: numbers(&step.after_failure),
            pool: job.pool().to_owned(),
            retries: job.retries(),
            limits,
            fills: step
                .to
                .as_ref()
                .filter(|_| step.has_tables())
                .map(|to| (to.connection.clone(), to.mode == Some(Mode::Replace) || to.delete_missing)),
            writes: !matches!(step.action(), Some(Action::Sleep(_))) && !step.has_tables(),
            ..Task::default()
        }
    };
    job.steps.iter().map(task).collect()
}
