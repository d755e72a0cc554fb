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
    /// The job that the text was taken from, and its version then.
    job: String,
    version: i64,
    problem: String,
    changes: Option<Vec<Change>>,
    previews: Vec<Preview>,
}

impl Editor {
    pub fn new(me: Visitor, text: String) -> Self {
        Self {
            me,
            text,
            job: String::new(),
            version: 0,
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
        let replaces = |change: &&Change| {
            change.kind == "job"
                && change.action() == ChangeAction::Updated
                && (self.job.is_empty() || change.name == self.job)
        };
        let Some(change) = changes.iter().find(replaces).filter(|change| change.version != self.version + 1)
        else {
            return Ok(());
        };
        (self.job, self.version) = (change.name.clone(), change.version - 1);
        let message = format!(
            "`{}` has a version {} that this text was not taken from. Save again to replace it as shown below.",
            self.job, self.version
        );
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
    page(Editor { job: job.name, version: job.version, ..Editor::new(me, to_yaml(&file)) })
}

pub async fn act(Posted(me, form): Posted) -> Page {
    let (job, version) = (form.get("job").to_owned(), form.get("version").parse().unwrap_or(0));
    let mut editor = Editor { job, version, ..Editor::new(me, form.text("text")) };
    match editor.carry_out(form.get("do")).await {
        Ok(Some(next)) => return go_to(next),
        Ok(None) => {}
        Err(status) => editor.problem = status.message().to_owned(),
    }
    page(editor)
}
