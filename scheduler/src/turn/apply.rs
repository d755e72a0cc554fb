//! Stores a job file. Connections and imports are shared by name, so a change to one gives every
//! job that uses it a new version, whichever file the job came from.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::Value;
use tideload_common::definition::{INVOKED, JobFile, Step, to_yaml};
use tideload_proto::{Change, ChangeAction, Role};
use tonic::Status;

use super::{Needs, Turn};
use crate::access::Caller;
use crate::job::JobState;
use crate::sequencer::{Command, Fault};
use crate::store::{Result, Table};

pub struct Apply {
    pub file: JobFile,
    pub prune: bool,
    pub dry_run: bool,
}

/// One name's definition before and after.
struct Edit<T> {
    name: String,
    before: Option<T>,
    after: Option<T>,
}

impl<T: PartialEq + serde::Serialize> Edit<T> {
    fn change(&self, kind: &str, name: &str, with_diff: bool) -> Change {
        let action = match (&self.before, &self.after) {
            (None, _) => ChangeAction::Created,
            (_, None) => ChangeAction::Deleted,
            (before, after) if before == after => ChangeAction::Unchanged,
            _ => ChangeAction::Updated,
        };
        let mut change = Change {
            kind: kind.to_owned(),
            name: name.to_owned(),
            action: action.into(),
            ..Change::default()
        };
        if with_diff && action != ChangeAction::Unchanged {
            let [before, after] =
                [&self.before, &self.after].map(|side| side.as_ref().map(to_yaml).unwrap_or_default());
            change.diff = similar::TextDiff::from_lines(&before, &after).unified_diff().to_string();
        }
        change
    }
}

/// A file's connections and imports, under their stored names.
fn shared_definitions(file: &JobFile) -> Result<Vec<(String, Value)>> {
    let connections = file
        .connections
        .iter()
        .map(|(name, connection)| Ok((format!("connection {name}"), serde_json::to_value(connection)?)));
    let imports = file
        .imports
        .iter()
        .map(|(name, import)| Ok((format!("import {name}"), serde_json::to_value(import)?)));
    connections.chain(imports).collect()
}

#[async_trait]
impl Command for Apply {
    type Reply = Vec<Change>;

    const IS_SOLITARY: bool = true;

    async fn apply(mut self, turn: &mut Turn<'_>) -> Result<Vec<Change>, Fault> {
        self.file.jobs.extend(self.file.invoked_jobs());
        let shared = self.shared_edits(turn).await?;
        let jobs = self.job_edits(turn, &shared).await?;
        turn.permit(|caller| permit(caller, &shared, &jobs))?;
        let mut changes = Vec::new();
        for edit in shared {
            let (kind, name) = edit.name.split_once(' ').unwrap_or_default();
            changes.push(edit.change(kind, name, self.dry_run));
            match &edit.after {
                _ if self.dry_run || edit.before == edit.after => {}
                Some(body) => turn.writes.definition(&edit.name, body)?,
                None => turn.writes.delete(Table::Definitions, &edit.name),
            }
        }
        for edit in jobs {
            let Some(stored) = turn.jobs.get_mut(&edit.name).map(|job| &mut job.now) else { continue };
            let job = edited(stored.clone(), &edit, turn.now)?;
            changes.push(Change { version: job.version, ..edit.change("job", &edit.name, self.dry_run) });
            if !self.dry_run {
                if let Some(file) = edit.after.filter(|_| job.version != stored.version) {
                    turn.writes.job_version(&job, &file)?;
                }
                *stored = job;
            }
        }
        changes.retain(|change| !change.name.starts_with(INVOKED));
        for change in
            changes.iter().filter(|change| !self.dry_run && change.action() != ChangeAction::Unchanged)
        {
            let version =
                if change.version > 0 { format!(", version {}", change.version) } else { String::new() };
            turn.audit(format!(
                "{} the {} {}{version}",
                change.action().in_words(),
                change.kind,
                change.name
            ))?;
        }
        Ok(changes)
    }
}

/// Connections, and a job's limit to some of them, are an admin's to change.
fn permit(caller: &Caller, shared: &[Edit<Value>], jobs: &[Edit<JobFile>]) -> Result<(), Status> {
    if caller.role() == Role::Admin {
        return Ok(());
    }
    for edit in shared {
        match edit.name.strip_prefix("connection ") {
            Some(name) if edit.before != edit.after => {
                return Err(caller.denied(format!(
                    "change the connection `{name}`; leave it out of the file, and the stored one is used"
                )));
            }
            Some(name) => caller.reach_connection(name)?,
            None => {
                for import in
                    edit.before.iter().chain(&edit.after).filter_map(|import| Step::deserialize(import).ok())
                {
                    import.connections().try_for_each(|name| caller.reach_connection(name))?;
                }
            }
        }
    }
    for Edit { name, before, after } in jobs {
        before.iter().chain(after).try_for_each(|file| caller.reach_excerpt(file))?;
        let [before, after] = [before, after].map(|file| file.as_ref().map(|file| &file.jobs[0].connections));
        if before.is_some_and(|before| !before.is_empty()) && before != after {
            return Err(caller.denied(format!("change the `connections` that `{name}` is limited to")));
        }
    }
    Ok(())
}

impl Apply {
    async fn shared_edits(&self, turn: &mut Turn<'_>) -> Result<Vec<Edit<Value>>> {
        let given = shared_definitions(&self.file)?;
        let names: Vec<String> = given.iter().map(|(name, _)| name.clone()).collect();
        let rows = turn
            .db
            .query(
                "select name, body from definitions where name in list($1) or $2 = 1",
                [names.into(), self.prune.into()],
            )
            .await?;
        let mut stored: BTreeMap<String, Value> =
            rows.iter().map(|row| Ok((row.text(0)?.to_owned(), row.body(1)?))).collect::<Result<_>>()?;
        let mut edits: Vec<_> = given
            .into_iter()
            .map(|(name, body)| Edit { before: stored.remove(&name), name, after: Some(body) })
            .collect();
        edits.extend(stored.into_iter().map(|(name, body)| Edit { name, before: Some(body), after: None }));
        Ok(edits)
    }

    /// The file's jobs, then the stored ones that it prunes or changes through what they use.
    async fn job_edits(
        &self,
        turn: &mut Turn<'_>,
        shared: &[Edit<Value>],
    ) -> Result<Vec<Edit<JobFile>>, Fault> {
        let changed = shared
            .iter()
            .filter(|edit| edit.before.is_some() && edit.before != edit.after)
            .map(|edit| format!("%,{},%", edit.name));
        let mut others = BTreeSet::new();
        for pattern in if self.prune { vec!["%".to_owned()] } else { changed.collect() } {
            for row in turn.db.query("select name from jobs where uses like $1", [pattern.into()]).await? {
                others.insert(row.text(0)?.to_owned());
            }
        }
        others.retain(|name| !self.file.jobs.contains_key(name));
        let names: Vec<String> = self.file.jobs.keys().cloned().chain(others).collect();
        turn.load(Needs { jobs: names.clone(), ..Needs::default() }).await?;
        let versions: Vec<_> =
            names.iter().filter_map(|name| Some((name.clone(), turn.job(name).ok()?.version))).collect();
        let stored = turn.db.definitions(&versions).await?;
        let mut stored: BTreeMap<String, JobFile> =
            stored.into_iter().map(|definition| (definition.name().to_owned(), definition.file)).collect();
        let mut edits = Vec::new();
        for name in names {
            let before = stored.remove(&name);
            let after = match (self.file.jobs.get(&name), before.clone().filter(|_| !self.prune)) {
                (Some(job), _) => Some(self.file.excerpt(&name, job)),
                (None, Some(mut merged)) => {
                    merged.connections.extend(self.file.connections.clone());
                    merged.imports.extend(self.file.imports.clone());
                    let breaks = |invalid| {
                        Status::invalid_argument(format!(
                            "this file would break the stored job `{name}`: {invalid}"
                        ))
                    };
                    Some(merged.excerpt(&name, &merged.jobs[0]).validated().map_err(breaks)?)
                }
                (None, None) => None,
            };
            if self.file.jobs.contains_key(&name) || before != after {
                edits.push(Edit { name, before, after });
            }
        }
        Ok(edits)
    }
}

fn edited(mut job: JobState, edit: &Edit<JobFile>, now: crate::time::Time) -> Result<JobState> {
    let timing = |job: &JobState| {
        (job.is_deleted, job.schedule.as_ref().map(|schedule| (schedule.cron.clone(), schedule.timezone())))
    };
    let timing_before = timing(&job);
    match &edit.after {
        None => (job.is_deleted, job.is_paused) = (true, false),
        Some(file) if edit.before != edit.after => {
            let uses = shared_definitions(file)?.into_iter().map(|(name, _)| name).collect();
            let (description, schedule) =
                (file.jobs[0].description.clone().unwrap_or_default(), file.jobs[0].schedule.clone());
            job = JobState {
                version: job.version + 1,
                steps: file.jobs[0].steps.len(),
                description,
                schedule,
                uses,
                is_deleted: false,
                ..job
            };
        }
        Some(_) => {}
    }
    if timing(&job) != timing_before {
        job.restart_schedule(now);
    }
    Ok(job)
}
