//! A job file as text: checked, previewed and saved.

use askama::Template;
use serde::Deserialize;
use tideload_common::definition::to_yaml;
use tideload_proto::{ApplyRequest, Change, ChangeAction, PreviewRequest};
use tonic::Status;

use super::jobs::Defined;
use super::session::{Posted, Visitor};
use super::{Page, errand, go_to, page};

const BLANK: &str = "# This file may use the connections and imports that are stored.
jobs:
  orders:
    schedule: \"0 2 * * *\"
    steps:
      orders:
        from: { connection: erp, table: orders }
        to: { connection: warehouse, table: orders, mode: upsert }
";

#[derive(Deserialize)]
pub struct Preview {
    pub target: String,
    /// Each with its type.
    pub columns: Vec<(String, String)>,
    pub rows: Vec<Vec<Option<String>>>,
    pub bad: Vec<String>,
    pub statements: Vec<Statement>,
    pub notes: Vec<String>,
}

#[derive(Deserialize)]
pub struct Statement {
    pub sql: String,
}

pub async fn preview(me: &Visitor, text: &str) -> Result<Vec<Preview>, Status> {
    let run =
        errand::result(me.api(), me.api().preview(PreviewRequest { text: text.to_owned() }).await?).await?;
    let each = run.tasks.iter().map(|task| errand::answer::<Vec<Preview>>(Some(task), "previews"));
    Ok(each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
}

pub async fn apply(me: &Visitor, text: &str, dry_run: bool) -> Result<Vec<Change>, Status> {
    let request = ApplyRequest {
        text: text.to_owned(),
        file_name: "job.yaml".to_owned(),
        dry_run,
        ..Default::default()
    };
    Ok(me.api().apply(request).await?.into_inner().changes)
}

#[derive(Template)]
#[template(path = "editor.html")]
pub struct Editor {
    me: Visitor,
    text: String,
    /// The job that the text was taken from.
    job: String,
    /// The versions that a save may replace.
    seen: Vec<String>,
    problem: String,
    changes: Option<Vec<Change>>,
    previews: Vec<Preview>,
}

fn seen(job: &str, version: i64) -> String {
    format!("version {version} of `{job}`")
}

impl Editor {
    pub fn new(me: Visitor, text: String) -> Self {
        Self {
            me,
            text,
            job: String::new(),
            seen: Vec::new(),
            problem: String::new(),
            changes: None,
            previews: Vec::new(),
        }
    }

    /// Where to go on, if the text has been stored.
    async fn carry_out(&mut self, action: &str) -> Result<Option<String>, Status> {
        match action {
            "preview" => self.previews = preview(&self.me, &self.text).await?,
            "save" => {
                self.guard_others_work().await?;
                let job =
                    apply(&self.me, &self.text, false).await?.into_iter().find(|change| change.kind == "job");
                return Ok(Some(
                    job.map_or_else(|| "/connections".to_owned(), |job| format!("/jobs/{}", job.name)),
                ));
            }
            _ => {
                let changes = apply(&self.me, &self.text, true).await?;
                self.changes = Some(
                    changes.into_iter().filter(|change| change.action() != ChangeAction::Unchanged).collect(),
                );
            }
        }
        Ok(None)
    }

    /// Asks once before a save replaces a version that the visitor has not seen.
    async fn guard_others_work(&mut self) -> Result<(), Status> {
        let changes = apply(&self.me, &self.text, true).await?;
        let replaced =
            changes.iter().filter(|change| change.kind == "job" && change.action() == ChangeAction::Updated);
        let unseen: Vec<_> = replaced
            .map(|change| seen(&change.name, change.version - 1))
            .filter(|version| !self.seen.contains(version))
            .collect();
        if unseen.is_empty() {
            return Ok(());
        }
        let message = format!(
            "This text was not taken from {}. Save again to replace that, as shown below.",
            unseen.join(" or ")
        );
        self.seen.extend(unseen);
        self.changes = Some(changes);
        Err(Status::failed_precondition(message))
    }
}

pub async fn show(me: Visitor) -> Page {
    if me.query.get("job").is_empty() {
        return page(Editor::new(me, BLANK.to_owned()));
    }
    let Defined { job, mut file, .. } = Defined::get(&me, me.query.get("job"), 0).await?;
    file.connections.clear();
    page(Editor {
        seen: vec![seen(&job.name, job.version)],
        job: job.name,
        ..Editor::new(me, to_yaml(&file))
    })
}

pub async fn act(Posted(me, form): Posted) -> Page {
    let (job, seen) = (form.get("job").to_owned(), form.all("seen").map(str::to_owned).collect());
    let mut editor = Editor { job, seen, ..Editor::new(me, form.text("text")) };
    match editor.carry_out(form.get("do")).await {
        Ok(Some(next)) => return go_to(next),
        Ok(None) => {}
        Err(status) => editor.problem = status.message().to_owned(),
    }
    page(editor)
}
