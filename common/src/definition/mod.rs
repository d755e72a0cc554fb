//! The job file. These types are its schema: a key that is not here is an error.

mod destination;
mod forms;
mod http;
mod parse;
mod problem;
mod rows;
mod schema;
mod source;
mod step;
mod structure;
mod tables;
mod validate;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono_tz::Tz;
pub use destination::{Compression, Destination, Format, Method, Mode, SchemaChanges};
pub use http::{Auth, HttpMethod, OAuth, Paginate};
use indexmap::IndexMap;
pub use parse::{MAX_FILE_BYTES, Passwords, parse_value, to_yaml};
pub use problem::{Invalid, Problem};
pub use rows::{Check, Lookup, MaxRejects, Mock, OnBadRow};
pub use schema::schema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use source::{Incremental, LookBack, Source};
pub use step::{Action, Step};
pub use structure::{ColumnSpec, PortableType};
pub use tables::{Override, TablePair, selects};
pub use validate::is_name;

use self::forms::{Short, is_default};
use self::schema::{OneOrMany, OrShort};
use crate::calendar::Calendar;
use crate::location::Location;
use crate::template;

pub const DEFAULT_POOL: &str = "default";

/// Starts the name of the job that runs a standalone import on records that are sent.
pub const INVOKED: &str = "import:";

pub type Params = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobFile {
    #[serde(default, deserialize_with = "forms::map_of_short", skip_serializing_if = "IndexMap::is_empty")]
    #[schemars(with = "IndexMap<String, OrShort<Connection>>")]
    pub connections: IndexMap<String, Connection>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub imports: IndexMap<String, Step>,
    #[serde(default)]
    pub jobs: IndexMap<String, Job>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connection {
    pub url: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub active: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub work_schema: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_concurrency: Option<u32>,
    /// Named queries, usable wherever a source's table is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub views: IndexMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub auth: Option<Auth>,
    /// Requests a second.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rate_limit: Option<f64>,
    /// For each request.
    #[serde(default, with = "forms::duration", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub timeout: Option<Duration>,
    /// Of a store that is not the cloud's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub endpoint: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub credentials: Credentials,
    /// Where relative paths start. The folder of the job file, unless given.
    #[serde(default, skip_serializing_if = "is_default")]
    pub relative_to: Option<PathBuf>,
}

/// Where a bucket's come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Credentials {
    #[default]
    Environment,
    /// The cloud's metadata service may be asked.
    Instance,
}

impl Short for Connection {
    const EXPECTED: &str = "a URL, a path, or a mapping with `url`";

    fn short(url: &str) -> Self {
        Self { url: url.to_owned(), ..Self::default() }
    }
}

impl Connection {
    pub fn is_active(&self) -> bool {
        self.active != Some(false)
    }

    pub fn base(&self) -> &Path {
        self.relative_to.as_deref().unwrap_or(Path::new(""))
    }

    /// Notes `folder` where the URL may need it. Elsewhere it is left out, so that one file
    /// applied from two checkouts is one definition.
    fn anchor(&mut self, folder: &Path) {
        let needs_it = match Location::foresee(&self.url) {
            Some(Ok(Location::Sqlite(path) | Location::Access(path) | Location::Folder(path))) => {
                path.is_relative()
            }
            Some(_) => self.url.contains("${file:") || self.auth.is_some(),
            None => true,
        };
        if needs_it {
            self.relative_to = Some(folder.join(self.base()).components().collect());
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Job {
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(deserialize_with = "forms::optional_short", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<OrShort<Schedule>>")]
    pub schedule: Option<Schedule>,
    #[serde(skip_serializing_if = "is_default")]
    pub params: Params,
    #[serde(skip_serializing_if = "is_default")]
    pub concurrency_id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub concurrency_limit: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub retries: Option<u32>,
    #[serde(with = "forms::duration", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub timeout: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub notify: Vec<Notify>,
    /// If there are any, the only ones that it may use.
    #[serde(skip_serializing_if = "is_default")]
    pub connections: Vec<String>,
    /// Made by `tideload load`, or for an import: it may leave `mode` open, and its watermark is not tied to its name.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub ad_hoc: bool,
    pub steps: IndexMap<String, Step>,
}

impl Job {
    pub fn retries(&self) -> u32 {
        self.retries.unwrap_or(3)
    }

    pub fn pool(&self) -> &str {
        self.pool.as_deref().unwrap_or(DEFAULT_POOL)
    }

    pub fn timezone(&self) -> Tz {
        self.schedule.as_ref().map_or(Tz::UTC, Schedule::timezone)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    pub cron: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timezone: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub overlap: Overlap,
    #[serde(default, skip_serializing_if = "is_default")]
    pub catch_up: CatchUp,
}

impl Short for Schedule {
    const EXPECTED: &str = "a cron expression, or a mapping with `cron`";

    fn short(cron: &str) -> Self {
        Self { cron: cron.to_owned(), ..Self::default() }
    }
}

impl Schedule {
    pub fn timezone(&self) -> Tz {
        self.timezone.as_deref().and_then(|name| timezone(name).ok()).unwrap_or(Tz::UTC)
    }

    pub fn calendar(&self) -> Result<Calendar, String> {
        Calendar::new(&self.cron, self.timezone())
    }
}

/// Finds a time zone by its IANA name, in any letter case.
pub fn timezone(name: &str) -> Result<Tz, String> {
    Tz::from_str_insensitive(name).map_err(|_| {
        let help = crate::suggest::nearest(name, chrono_tz::TZ_VARIANTS.map(Tz::name));
        format!("{name:?} is not a time zone; {help}")
    })
}

/// What a cron time does while the run of an earlier one has not ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    #[default]
    Queue,
    Skip,
    Cancel,
}

/// Which of the cron times that passed while no scheduler ran still fire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CatchUp {
    #[default]
    Latest,
    All,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Notify {
    #[serde(deserialize_with = "forms::one_or_many")]
    #[schemars(with = "OneOrMany<Event>")]
    pub when: Vec<Event>,
    pub connection: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Succeeded,
    Failed,
    /// Succeeded after a run that failed.
    Recovered,
    Cancelled,
}

impl JobFile {
    /// A job's step, with the import that it uses filled in.
    pub fn resolve(&self, step: &Step) -> Step {
        match step.uses.as_ref().and_then(|name| self.imports.get(name)) {
            Some(import) => Step {
                description: step.description.clone(),
                after: step.after.clone(),
                after_failure: step.after_failure.clone(),
                mock: step.mock.clone().or(import.mock.clone()),
                from: if step.takes_input() {
                    import.from.as_ref().map(Source::as_input)
                } else {
                    import.from.clone()
                },
                ..import.clone()
            },
            None => step.clone(),
        }
    }

    /// For each import of one table, a job whose input stands in for the import's `from`.
    pub fn invoked_jobs(&self) -> Vec<(String, Job)> {
        let job = |name: &String| {
            let step =
                Step { uses: Some(name.clone()), from: Some(Source::short("input")), ..Step::default() };
            (
                format!("{INVOKED}{name}"),
                Job { ad_hoc: true, steps: [(name.clone(), step)].into(), ..Job::default() },
            )
        };
        self.imports.iter().filter(|(_, import)| !import.has_tables()).map(|(name, _)| job(name)).collect()
    }

    /// As it may be shown: a webhook's path is its secret.
    pub fn without_secrets(mut self) -> Self {
        for notify in self.jobs.values().flat_map(|job| &job.notify) {
            if let Some(webhook) =
                self.connections.get_mut(&notify.connection).filter(|webhook| !webhook.url.contains("${"))
            {
                webhook.url = format!("{}/...", crate::location::redact(&webhook.url));
            }
        }
        self
    }

    /// Adds the imports and connections of `stored` that it names and lacks.
    fn borrow(&mut self, stored: &Self) {
        for name in
            self.jobs.values().flat_map(|job| job.steps.values()).filter_map(|step| step.uses.as_ref())
        {
            if let Some(import) = stored.imports.get(name).filter(|_| !self.imports.contains_key(name)) {
                self.imports.insert(name.clone(), import.clone());
            }
        }
        let steps = self.jobs.values().flat_map(|job| job.steps.values()).chain(self.imports.values());
        let others = self
            .jobs
            .values()
            .flat_map(|job| job.notify.iter().map(|notify| &notify.connection).chain(&job.connections));
        let names = steps.flat_map(Step::connections).chain(others.map(String::as_str));
        for (name, connection) in stored.connections_for::<Vec<_>>(names) {
            self.connections.entry(name).or_insert(connection);
        }
    }

    /// A file with `job` alone, and just the imports and connections that it needs.
    pub fn excerpt(&self, name: &str, job: &Job) -> Self {
        let mut excerpt = Self::default();
        let mut connections: Vec<String> =
            job.notify.iter().map(|notify| notify.connection.clone()).collect();
        for step in job.steps.values() {
            let import = step.uses.as_ref().and_then(|name| self.imports.get_key_value(name));
            excerpt.imports.extend(import.map(|(name, import)| (name.clone(), import.clone())));
            connections.extend(self.resolve(step).connections().map(str::to_owned));
        }
        excerpt.connections = self.connections_for(connections.iter().map(String::as_str));
        excerpt.jobs.insert(name.to_owned(), job.clone());
        excerpt
    }

    /// Those with these names, and those that keep their tokens.
    pub fn connections_for<'a, T: FromIterator<(String, Connection)>>(
        &'a self,
        names: impl IntoIterator<Item = &'a str>,
    ) -> T {
        let store =
            |name: &str| self.connections.get(name)?.auth.as_ref()?.oauth2.as_ref()?.token_store.as_deref();
        let names = names.into_iter().flat_map(|name| [name].into_iter().chain(store(name)));
        names.filter_map(|name| Some((name.to_owned(), self.connections.get(name)?.clone()))).collect()
    }

    /// The parameters that a job's templates read.
    pub fn params_used(&self, job: &Job) -> BTreeSet<String> {
        let mut used = params_in(job.concurrency_id.as_deref());
        used.extend(job.steps.values().flat_map(|step| self.resolve(step).params_used()));
        used
    }
}

fn params_in<'a>(templates: impl IntoIterator<Item = &'a str>) -> BTreeSet<String> {
    let paths = templates.into_iter().flat_map(template::references);
    paths.filter_map(|path| path.strip_prefix("params.")).map(str::to_owned).collect()
}
