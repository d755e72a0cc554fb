//! The rules that a definition must meet beyond its shape. Needs no server and reads no secret.

mod http;
mod import;
mod rows;

use std::collections::BTreeSet;

use super::problem::WOULD_STORE;
use super::{Action, Connection, INVOKED, Job, JobFile, Passwords, Problem, Step, timezone};
use crate::location::{self, Location};
use crate::{suggest, template};

const MAX_NAME_BYTES: usize = 128;
const MAX_STEPS: usize = 1000;
const MAX_RETRIES: u32 = 100;

pub fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
        && !matches!(name, "." | "..")
}

pub fn problems(file: &JobFile, passwords: Passwords) -> Vec<Problem> {
    let mut check = Check { file, passwords, path: Vec::new(), problems: Vec::new() };
    if file.jobs.is_empty() && file.connections.is_empty() {
        check.refuse(&[], "this file defines no job").help = Some("start it with `jobs:`".to_owned());
    }
    for (name, connection) in &file.connections {
        check.within("connections", name, |check| check.connection(name, connection));
    }
    for (name, import) in &file.imports {
        check.within("imports", name, |check| check.standalone(import));
    }
    for (name, job) in file.jobs.iter().filter(|(name, job)| !(job.ad_hoc && name.starts_with(INVOKED))) {
        check.within("jobs", name, |check| check.job(job));
    }
    check.problems
}

struct Check<'a> {
    file: &'a JobFile,
    passwords: Passwords,
    path: Vec<String>,
    problems: Vec<Problem>,
}

impl Check<'_> {
    fn refuse(&mut self, keys: &[&str], message: impl Into<String>) -> &mut Problem {
        let path = self.path.iter().cloned().chain(keys.iter().map(|&key| key.to_owned())).collect();
        self.problems.push_mut(Problem { message: message.into(), path, ..Problem::default() })
    }

    fn refuse_secret(&mut self, keys: &[&str], what: &str) {
        if self.passwords == Passwords::Refused {
            self.refuse(keys, format!("{what}, {WOULD_STORE}")).help =
                Some("write ${NAME} or ${file:PATH} in its place; the worker reads it".to_owned());
        }
    }

    fn require<T>(&mut self, keys: &[&str], result: Result<T, String>) {
        if let Err(message) = result {
            self.refuse(keys, message);
        }
    }

    fn within(&mut self, section: &str, name: &str, check: impl FnOnce(&mut Self)) {
        self.path.extend([section.to_owned(), name.to_owned()]);
        self.name(&[], name);
        check(self);
        self.path.truncate(self.path.len() - 2);
    }

    fn name(&mut self, keys: &[&str], name: &str) {
        if !is_name(name) {
            self.refuse(keys, format!("{name:?} is not a valid name")).help =
                Some(format!("use up to {MAX_NAME_BYTES} letters, digits, `_`, `-` and `.`"));
        }
    }

    fn at_least_one(&mut self, key: &str, value: Option<u32>) {
        if value == Some(0) {
            self.refuse(&[key], format!("`{key}` must be at least 1"));
        }
    }

    fn connection(&mut self, name: &str, connection: &Connection) {
        let is_webhook =
            self.file.jobs.values().flat_map(|job| &job.notify).any(|notify| notify.connection == name);
        let looks_like_one =
            ["://hooks.", "/webhooks/", ".webhook."].iter().any(|part| connection.url.contains(part));
        if (is_webhook || looks_like_one) && location::has_literal_path(&connection.url) {
            self.refuse_secret(&["url"], &format!("the URL of the webhook `{name}` is a secret"));
        }
        let location = Location::foresee(&connection.url).transpose();
        self.require(&["url"], location::check_placeholders(&connection.url).and(location));
        if location::has_literal_password(&connection.url) {
            self.refuse_secret(&["url"], "this URL holds a password");
        }
        self.at_least_one("max_concurrency", connection.max_concurrency);
        self.access(connection);
        for name in connection.views.iter().filter(|(_, sql)| sql.contains("{{")).map(|(name, _)| name) {
            self.refuse(&["views", name], "a view is not a template; put the value in the step's `where`");
        }
    }

    /// Checks a reference to a connection, and gives its location where that can be told.
    fn uses(&mut self, keys: &[&str], name: &str, writes: bool) -> Option<Location> {
        let Some(connection) = self.file.connections.get(name) else {
            let help = suggest::nearest(name, self.file.connections.keys());
            self.refuse(keys, format!("there is no connection `{name}`")).help = Some(help);
            return None;
        };
        if writes && connection.read_only {
            self.refuse(keys, format!("the connection `{name}` is `read_only`"));
        }
        // The rules for a bucket are those for a folder.
        Location::foresee(&connection.url)?
            .ok()
            .map(|at| if let Location::Bucket(url) = at { Location::Folder(url.into()) } else { at })
    }

    fn job(&mut self, job: &Job) {
        if let Some(schedule) = &job.schedule {
            self.require(&["schedule", "cron"], schedule.calendar());
            self.require(&["schedule", "timezone"], schedule.timezone.as_deref().map(timezone).transpose());
            for name in self.file.params_used(job).iter().filter(|name| !job.params.contains_key(*name)) {
                self.refuse(&["schedule"], format!("a scheduled run has no value for `params.{name}`"))
                    .help = Some("give it a default under `params`".to_owned());
            }
        }
        if let Some(id) = &job.concurrency_id {
            self.template(&["concurrency_id"], id, false, Some(&BTreeSet::new()));
        }
        self.at_least_one("concurrency_limit", job.concurrency_limit);
        if job.concurrency_id.as_deref() == Some("") && job.concurrency_limit.is_some() {
            self.refuse(
                &["concurrency_limit"],
                "an empty `concurrency_id` takes no lock, so it has no limit",
            );
        }
        if job.retries() > MAX_RETRIES {
            self.refuse(&["retries"], format!("`retries` may be at most {MAX_RETRIES}"));
        }
        if job.timeout.is_some_and(|timeout| timeout.is_zero()) {
            self.refuse(&["timeout"], "`timeout` must be more than zero; leave it out for none");
        }
        self.name(&["pool"], job.pool());
        if !job.connections.is_empty() {
            for name in
                self.file.excerpt("", job).connections.keys().filter(|name| !job.connections.contains(name))
            {
                self.refuse(
                    &["connections"],
                    format!("this job uses the connection `{name}`, and is limited to others"),
                );
            }
        }
        for (n, notify) in job.notify.iter().enumerate() {
            let keys = ["notify", &n.to_string(), "connection"];
            if self.uses(&keys, &notify.connection, false).is_some_and(|at| !matches!(at, Location::Http(_)))
            {
                self.refuse(&keys, format!("`{}` is not an http:// or https:// URL", notify.connection));
            }
        }
        if !(1..=MAX_STEPS).contains(&job.steps.len()) {
            self.refuse(&["steps"], format!("a job has from 1 to {MAX_STEPS} `steps`"));
            return;
        }
        for (name, step) in &job.steps {
            self.within("steps", name, |check| check.step(job, name, step));
        }
    }

    fn step(&mut self, job: &Job, name: &str, step: &Step) {
        for (key, names) in [("after", &step.after), ("after_failure", &step.after_failure)] {
            for unknown in names.iter().filter(|name| !job.steps.contains_key(*name)) {
                self.refuse(&[key], format!("this job has no step `{unknown}`")).help =
                    Some(suggest::nearest(unknown, job.steps.keys()));
            }
        }
        if let Some(both) = step.after.iter().find(|name| step.after_failure.contains(name)) {
            self.refuse(&["after_failure"], format!("`{both}` cannot both succeed and fail"));
        }
        let succeeded = earlier_steps(job, step.after.iter().collect(), |step| step.after.iter().collect());
        let needs_failure = |step: &Step| {
            !step.after_failure.is_empty()
                && step.after_failure.iter().all(|name| succeeded.contains(name.as_str()))
        };
        if let Some(handler) = succeeded.iter().find(|name| job.steps.get(**name).is_some_and(needs_failure))
        {
            self.refuse(&["after"], format!("this step can never run: it needs `{handler}`, and also the success of what `{handler}` handles"));
        }
        let earlier = earlier_steps(job, step.predecessors().collect(), |step| step.predecessors().collect());
        if earlier.contains(name) {
            let key = if step.after.is_empty() { "after_failure" } else { "after" };
            self.refuse(&[key], format!("the step `{name}` waits for itself, in a cycle"));
        }
        match &step.uses {
            Some(import) if !self.file.imports.contains_key(import) => {
                self.refuse(&["use"], format!("there is no import `{import}`")).help =
                    Some(suggest::nearest(import, self.file.imports.keys()));
            }
            Some(_)
                if step.connections().next().is_some()
                    || step.sql.is_some()
                    || step.sleep.is_some()
                    || step.shapes_columns() =>
            {
                self.refuse(
                    &["use"],
                    "a step with `use` takes only `description`, `after` and `after_failure`",
                );
            }
            Some(_) => {}
            None => self.action(step, job.ad_hoc),
        }
        for template in self.file.resolve(step).templates() {
            self.template(template.keys, template.text, template.is_sql, Some(&earlier));
        }
    }

    fn standalone(&mut self, import: &Step) {
        let is_import = matches!(import.action(), Some(Action::Import { .. }));
        if !is_import || import.uses.is_some() || import.predecessors().next().is_some() {
            self.refuse(&[], "an import has `from` and `to`; its order is set by the step that uses it");
            return;
        }
        self.action(import, false);
        for template in import.templates() {
            self.template(template.keys, template.text, template.is_sql, None);
        }
    }

    fn action(&mut self, step: &Step, ad_hoc: bool) {
        match step.action() {
            Some(Action::Import { from, to }) => {
                self.import(step, from, to, ad_hoc);
            }
            Some(Action::Sql { connection, sql, .. }) => {
                if self.uses(&["connection"], connection, true).is_some_and(|at| !at.is_database()) {
                    self.refuse(&["connection"], format!("`{connection}` is not a database"));
                }
                if sql.trim().is_empty() {
                    self.refuse(&["sql"], "`sql` is empty");
                }
            }
            Some(Action::Sleep(_)) => {}
            None => {
                self.refuse(
                    &[],
                    "a step has `from` and `to`, or `connection` and `sql`, or `sleep`, or `use`",
                );
            }
        }
        if step.from.is_none() && (step.shapes_columns() || !step.overrides.is_empty()) {
            self.refuse(&[], "only an import takes the keys that are about rows and columns");
        }
        if step.transaction.is_some() && step.sql.is_none() {
            self.refuse(&["transaction"], "only a `sql` step takes `transaction`");
        }
    }

    /// `earlier` holds the steps whose results the template may read, where that is known.
    fn template(&mut self, keys: &[&str], text: &str, is_sql: bool, earlier: Option<&BTreeSet<&str>>) {
        let mut roots = vec!["params", "query_date", "run", "steps"];
        roots.extend(match keys {
            ["to", "sql" | "concurrency_id"] => &["record", "records", "this", "lookup"][..],
            ["record_url"] => &["record"],
            ["from"] => &["watermark"],
            ["to", "table"] => &["table", "schema", "lookup"],
            ["to", _] | ["overrides"] => &["table", "schema"],
            _ => &[],
        });
        const RUN: [&str; 3] = ["id", "job", "scheduled_at"];
        self.require(keys, if is_sql { template::check_sql(text) } else { template::check(text) });
        for path in template::references(text) {
            let mut parts = path.split('.');
            let help = match (parts.next().unwrap_or_default(), parts.next()) {
                // Inside `{{#each records}}` a bare name is a column.
                (_, None) if text.contains("#each") => continue,
                (root, _) if !roots.contains(&root) => suggest::nearest(root, &roots),
                ("run", Some(field)) if !RUN.contains(&field) => suggest::nearest(field, RUN),
                ("run", Some("id")) if keys == ["concurrency_id"] => "write \"\" for no lock".to_owned(),
                ("steps", Some(step)) if earlier.is_some_and(|earlier| !earlier.contains(step)) => {
                    format!("a step sees those that it comes `after`, and `{step}` is not one")
                }
                _ => continue,
            };
            self.refuse(keys, format!("this template cannot see `{path}`")).help = Some(help);
        }
    }
}

/// The steps in `open`, and all that `next` leads to from them.
fn earlier_steps<'a>(
    job: &'a Job,
    mut open: Vec<&'a String>,
    next: fn(&Step) -> Vec<&String>,
) -> BTreeSet<&'a str> {
    let mut found = BTreeSet::new();

    while let Some(name) = open.pop() {
        if found.insert(name.as_str()) {
            open.extend(job.steps.get(name).into_iter().flat_map(next));
        }
    }
    found
}
