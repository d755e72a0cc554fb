//! The form that makes a job of tables. It keeps no state: each time it is sent, the page is made anew
//! from its fields and from what a worker finds in the source.

mod table;

use std::collections::HashSet;

use askama::Template;
use futures::future::try_join_all;
use serde::de::DeserializeOwned;
use serde_json::{Map, json};
use tideload_common::definition::{DEFAULT_POOL, to_yaml};
use tideload_common::location::Location;
use tideload_proto::{ChangeAction, DiscoverRequest, ListConnectionsRequest};
use tonic::Status;

use self::table::Table;
use super::editor::{self, Editor, Preview};
use super::session::{Fields, Posted, Visitor};
use super::{Page, errand, fleet, go_to, page};

const MOST_TABLES: usize = 50;
const MODES: [&str; 3] = ["upsert", "append", "replace"];
const METHODS: [&str; 2] = ["bulk", "batch"];
const TYPES: [&str; 11] = [
    "text",
    "text(100)",
    "integer",
    "decimal(18,2)",
    "decimal",
    "float",
    "boolean",
    "date",
    "time",
    "timestamp",
    "timestamptz",
];

#[derive(Template)]
#[template(path = "new_load.html")]
struct NewLoad {
    me: Visitor,
    form: Fields,
    sources: Vec<String>,
    /// Each with whether it takes datasets, and not tables.
    destinations: Vec<(String, bool)>,
    pools: Vec<String>,
    /// The source's tables, each with whether it is ticked.
    names: Vec<(String, bool)>,
    tables: Vec<Table>,
    problem: String,
    /// The job file, once it has been previewed.
    text: String,
    previews: Vec<Preview>,
}

/// The nearest that a job or a step can be called.
fn as_name(text: &str) -> String {
    let name: String =
        text.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).take(100).collect();
    Some(name.trim_matches('_')).filter(|name| !name.is_empty()).unwrap_or("table").to_owned()
}

impl NewLoad {
    async fn new(me: Visitor, form: Fields) -> Page<Self> {
        if !me.caller.operates() {
            return Err(me.caller.denied("make jobs").into());
        }
        let all = me
            .api()
            .list_connections(ListConnectionsRequest { page_size: 1000, ..Default::default() })
            .await?;
        let (mut sources, mut destinations) = (Vec::new(), Vec::new());
        for connection in all.into_inner().connections.into_iter().filter(|connection| connection.active) {
            let takes_datasets = match Location::foresee(&connection.url) {
                Some(Ok(Location::Http(_))) => continue,
                location => matches!(location, Some(Ok(Location::Folder(_) | Location::Bucket(_)))),
            };
            sources.extend((!takes_datasets).then(|| connection.name.clone()));
            destinations.extend((!connection.read_only).then_some((connection.name, takes_datasets)));
        }
        let (pools, (names, tables, problem, text, previews)) =
            (fleet::pools(&me).await?, Default::default());
        Ok(Self { me, form, sources, destinations, pools, names, tables, problem, text, previews })
    }

    async fn discover<T: DeserializeOwned>(&self, table: &str, answer: &str) -> Result<T, Status> {
        let (connection, pool) = (self.form.get("source").to_owned(), self.form.get("pool").to_owned());
        let started =
            self.me.api().discover(DiscoverRequest { connection, table: table.to_owned(), pool }).await?;
        errand::answer(errand::result(self.me.api(), started).await?.tasks.first(), answer)
    }

    async fn look(&mut self) -> Result<(), Status> {
        if self.form.get("source").is_empty() {
            return Ok(());
        }
        let (names, ticked): (Vec<String>, HashSet<_>) =
            (self.discover("", "tables").await?, self.form.all("table").collect());
        self.names = names.into_iter().map(|name| (name.clone(), ticked.contains(name.as_str()))).collect();
        let ticked: Vec<_> =
            self.names.iter().filter(|(_, is_ticked)| *is_ticked).map(|(name, _)| name).collect();
        if ticked.len() > MOST_TABLES {
            return Err(Status::out_of_range(format!(
                "the form takes {MOST_TABLES} tables; for more, write `from.tables` in the YAML editor"
            )));
        }
        let found = try_join_all(ticked.iter().map(|name| self.discover(name, "table"))).await?;
        self.tables =
            ticked.into_iter().zip(found).map(|(name, found)| Table::new(name, found, &self.form)).collect();
        table::tell_apart(&mut self.tables);
        Ok(())
    }

    fn job_name(&self) -> String {
        match self.form.get("name").trim() {
            "" => self.tables.first().map(|table| as_name(&table.target)).unwrap_or_default(),
            name => name.to_owned(),
        }
    }

    fn definition(&self) -> Result<String, Status> {
        let given = |name| Some(self.form.get(name).trim()).filter(|value| !value.is_empty());
        let destination = self.destinations.iter().find(|(name, _)| name == self.form.get("destination"));
        let (Some(destination), Some(source), false) = (destination, given("source"), self.tables.is_empty())
        else {
            return Err(Status::invalid_argument("choose a source, a table and a destination"));
        };
        if destination.1 && given("keep_rejects").is_some() {
            return Err(Status::invalid_argument(
                "rejects are kept in a database, and this destination is a folder or a bucket",
            ));
        }
        let (mut job, mut steps, mut targets) = (Map::new(), Map::new(), HashSet::new());
        for table in &self.tables {
            let is_source =
                |other: &Table| destination.0 == source && other.name.eq_ignore_ascii_case(&table.target);
            if !targets.insert(table.target.to_lowercase()) || self.tables.iter().any(is_source) {
                return Err(Status::invalid_argument(format!(
                    "{}: the load uses `{}` already; choose another target",
                    table.name, table.target
                )));
            }
            let mut step = table.step(source, destination)?;
            if given("keep_rejects").is_some() {
                step["on_bad_row"] = "reject".into();
            }
            let name = as_name(&table.target);
            steps.insert(if steps.contains_key(&name) { format!("{name}_{}", table.id) } else { name }, step);
        }
        if let Some(cron) = given("cron") {
            job.insert(
                "schedule".to_owned(),
                json!({ "cron": cron, "timezone": given("timezone").unwrap_or("UTC") }),
            );
        }
        job.extend(
            given("pool").filter(|pool| *pool != DEFAULT_POOL).map(|pool| ("pool".to_owned(), pool.into())),
        );
        job.insert("steps".to_owned(), steps.into());
        Ok(to_yaml(&json!({ "jobs": { self.job_name(): job } })))
    }

    /// What to show in place of the form, if anything.
    async fn carry_out(&mut self) -> Result<Option<Page>, Status> {
        self.look().await?;
        match self.form.get("do") {
            "preview" => {
                self.text = self.definition()?;
                self.previews = editor::preview(&self.me, &self.text).await?;
                Ok(None)
            }
            "edit" => Ok(Some(page(Editor::new(self.me.clone(), self.definition()?)))),
            "save" => {
                let (text, name) = (self.definition()?, self.job_name());
                let changes = editor::apply(&self.me, &text, true).await?;
                if changes
                    .iter()
                    .any(|change| change.kind == "job" && change.action() == ChangeAction::Updated)
                {
                    return Err(Status::already_exists(format!(
                        "there is a job `{name}` already; choose another name"
                    )));
                }
                // What cannot be previewed could not run.
                editor::preview(&self.me, &text).await?;
                editor::apply(&self.me, &text, false).await?;
                Ok(Some(go_to(format!("/jobs/{name}"))))
            }
            _ => Ok(None),
        }
    }
}

pub async fn show(me: Visitor) -> Page {
    let form = me.query.clone();
    let mut load = NewLoad::new(me, form).await?;
    load.problem = load.look().await.err().map(|status| status.message().to_owned()).unwrap_or_default();
    page(load)
}

pub async fn act(Posted(me, form): Posted) -> Page {
    let mut load = NewLoad::new(me, form).await?;
    match load.carry_out().await {
        Ok(Some(other)) => return other,
        Ok(None) => {}
        Err(status) => load.problem = status.message().to_owned(),
    }
    page(load)
}
