//! Rejects are in the destination, so it takes a worker to see to them.

use async_trait::async_trait;

use tideload_common::suggest;
use tideload_common::task::{self, Errand, TaskSpec, Work};
use tideload_proto::RejectsRequest;
use tideload_proto::rejects_request::Action;
use tonic::Status;

use super::{Needs, Turn};
use crate::run::{Run, RunId, Task};
use crate::sequencer::{Command, Fault};

const STATES: [&str; 4] = ["open", "loaded", "resolved", "superseded"];
const MOST_AT_ONCE: usize = 1000;

fn errand(action: Option<Action>) -> Result<Errand, String> {
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    match action {
        None => Err("say what to do with the rejects".to_owned()),
        Some(Action::List(list)) if !list.state.is_empty() && !STATES.contains(&list.state.as_str()) => {
            Err(format!("a reject has no state {:?}; {}", list.state, suggest::nearest(&list.state, STATES)))
        }
        Some(Action::List(list)) => {
            let limit = Some(list.page_size as usize)
                .filter(|size| (1..MOST_AT_ONCE).contains(size))
                .unwrap_or(MOST_AT_ONCE);
            Ok(Errand::List { state: given(list.state), after: given(list.page_token), limit })
        }
        Some(Action::Retry(retry)) if retry.record.is_some() && retry.ids.len() != 1 => {
            Err("a record takes the place of one reject; give its id".to_owned())
        }
        Some(Action::Retry(retry)) if retry.ids.len() <= MOST_AT_ONCE => Ok(Errand::Retry {
            ids: retry.ids,
            record: retry.record,
            set: retry.set.into_iter().collect(),
            overwrite: retry.overwrite,
        }),
        Some(Action::Resolve(resolve)) if resolve.ids.len() <= MOST_AT_ONCE => {
            Ok(Errand::Resolve { ids: resolve.ids })
        }
        Some(_) => Err(format!("name at most {MOST_AT_ONCE} rejects at once")),
    }
}

#[async_trait]
impl Command for RejectsRequest {
    type Reply = RunId;

    fn needs(&self, needs: &mut Needs) {
        needs.jobs.push(self.job.clone());
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RunId, Fault> {
        let (errand, definition) = (
            errand(self.action).map_err(Status::invalid_argument)?,
            turn.current_definition(&self.job).await?,
        );
        let verb = match errand {
            Errand::List { .. } => None,
            Errand::Retry { .. } => Some("retry"),
            Errand::Resolve { .. } => Some("resolve"),
        };
        turn.permit(|caller| {
            verb.filter(|_| !caller.operates())
                .map_or(Ok(()), |verb| Err(caller.denied(format!("{verb} rejects"))))
        })?;
        let (job, file, id) = (definition.job(), &definition.file, turn.next_id());
        let context = task::context(job, &self.job, id, &job.params, turn.now.utc());
        let mut tasks: Vec<Task> = Vec::new();
        for (name, step) in job.steps.iter().map(|(name, step)| (name, file.resolve(step))) {
            if !(*name == self.step && step.to.is_some() || self.step.is_empty() && step.rejects()) {
                continue;
            }
            let connections = file.connections_for(step.connections());
            let work = Work::Rejects {
                job: self.job.clone(),
                name: name.clone(),
                step: step.into(),
                errand: errand.clone(),
            };
            let spec = TaskSpec { work, connections, context: context.clone(), input: None };

            let writes = matches!(errand, Errand::Retry { .. });
            // In the job's order, since a later step's rows may refer to an earlier one's.
            let after = Vec::from_iter((tasks.len() as u32).checked_sub(1).filter(|_| writes));
            tasks.push(Task { writes, after, ..super::inspect::errand(name, job.pool(), &spec)? });
        }
        match self.step.as_str() {
            _ if !tasks.is_empty() => {
                if let Some(verb) = verb {
                    turn.audit(format!("had run {id} {verb} rejects of {}", self.job))?;
                }
                Ok(turn.add(Run::without_job(id, "(rejects)", job.timeout, tasks, turn.now)))
            }
            "" => Err(Status::failed_precondition(format!(
                "no step of `{}` has `on_bad_row: reject`",
                self.job
            ))
            .into()),
            step => Err(Status::not_found(format!(
                "`{}` has no import `{step}`; {}",
                self.job,
                suggest::nearest(step, job.steps.keys())
            ))
            .into()),
        }
    }
}
