//! A job's rejects. They are in its destination, so a worker fetches them for each page.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use askama::Template;
use axum::extract::Path;
use indexmap::IndexMap;
use serde_json::value::RawValue;
use tideload_common::spreadsheet;
use tideload_proto::rejects_request::Action;
use tideload_proto::{
    ListRejects, Outcome, Reject, RejectsRequest, ResolveRejects, RetryRejects, Run, RunId,
};
use tonic::Status;

use super::jobs::Defined;
use super::session::{Posted, Visitor};
use super::words::RunWords;
use super::{Page, attachment, errand, go_to, page};

const SHOWN: usize = 25;
const STATES: [&str; 5] = ["open", "loaded", "resolved", "superseded", "all"];
const MOST_DOWNLOADED_BYTES: usize = 256 << 20;
/// After this the visitor is shown the run, to follow it.
const PATIENCE: Duration = Duration::from_secs(5);

struct Shown {
    reject: Reject,
    /// Empty if the record is not an object.
    fields: Vec<(String, String)>,
    link: Option<String>,
}

struct Group {
    step: String,
    rejects: Vec<Shown>,
    /// The query of its next page.
    more: Option<String>,
}

#[derive(Template)]
#[template(path = "rejects.html")]
struct View {
    me: Visitor,
    job: String,
    steps: Vec<String>,
    groups: Vec<Group>,
    /// The retry or the resolving that has led here.
    done: Option<Run>,
}

fn state(me: &Visitor) -> &str {
    STATES.into_iter().find(|state| *state == me.query.get("state")).unwrap_or("open")
}

/// The query of the page as it is filtered.
fn filter(me: &Visitor, step: &str) -> String {
    url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("state", state(me)), ("step", step), ("q", me.query.get("q"))])
        .finish()
}

/// For each step, those of a page that have the words searched for, and the token of the next page.
async fn fetch(
    me: &Visitor,
    job: &str,
    step: &str,
    page_size: usize,
    page_token: String,
) -> Result<Vec<(String, Vec<Reject>, Option<String>)>, Status> {
    let list = ListRejects { state: state(me).replace("all", ""), page_size: page_size as u32, page_token };
    let request =
        RejectsRequest { job: job.to_owned(), step: step.to_owned(), action: Some(Action::List(list)) };
    let run = errand::result(me.api(), me.api().see_to_rejects(request).await?).await?;
    let wanted = me.query.get("q").trim().to_lowercase();
    let found = |task: tideload_proto::Task| {
        let Outcome { mut rejects, has_more_rejects, .. } = task.outcome.unwrap_or_default();
        let next = rejects.last().filter(|_| has_more_rejects).map(|last| last.turn.clone());
        rejects.retain(|each| {
            [&each.id, &each.place, &each.column, &each.reason, &each.record]
                .iter()
                .any(|text| text.to_lowercase().contains(&wanted))
        });
        (task.step, rejects, next)
    };
    Ok(run.tasks.into_iter().map(found).collect())
}

fn shown(reject: Reject) -> Shown {
    // A number is shown as it is written.
    let field = |(name, value): (String, &RawValue)| match serde_json::from_str::<Option<String>>(value.get())
    {
        Ok(text) => (name, text.unwrap_or_default()),
        Err(_) => (name, value.to_string()),
    };
    Shown {
        fields: serde_json::from_str::<IndexMap<_, _>>(&reject.record)
            .unwrap_or_default()
            .into_iter()
            .map(field)
            .collect(),
        link: url::Url::parse(&reject.record_url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .map(String::from),
        reject,
    }
}

pub async fn list(me: Visitor, Path(job): Path<String>) -> Page {
    let defined = Defined::get(&me, &job, 0).await?;
    let steps = defined.steps().filter(|(_, step)| step.rejects()).map(|(name, _)| name.clone()).collect();
    // A search goes on until it has filled the page, or has taken long.
    let page_size = if me.query.get("q").is_empty() { SHOWN } else { 0 };
    let group = |(step, mut rejects, next): (String, Vec<Reject>, Option<String>)| {
        let next = rejects.get(SHOWN).map(|_| rejects[SHOWN - 1].turn.clone()).or(next);
        rejects.truncate(SHOWN);
        let more = next.map(|next| {
            url::form_urlencoded::Serializer::for_suffix(filter(&me, &step), 0)
                .append_pair("after", &next)
                .finish()
        });
        Group { step, rejects: rejects.into_iter().map(shown).collect(), more }
    };
    let mut found =
        fetch(&me, &job, me.query.get("step"), page_size, me.query.get("after").to_owned()).await?;
    let start = Instant::now();
    for (step, rejects, next) in &mut found {
        while let Some(token) = next.take_if(|_| rejects.len() < SHOWN && start.elapsed() < PATIENCE) {
            let (_, more, last) = fetch(&me, &job, step, page_size, token).await?.pop().unwrap_or_default();
            rejects.extend(more);
            *next = last;
        }
    }
    let groups = found.into_iter().map(group).collect();
    let done = match me.query.get("run").parse() {
        Ok(id) => Some(me.api().get_run(RunId { id }).await?.into_inner()),
        Err(_) => None,
    };
    page(View { me, job, steps, groups, done })
}

pub async fn act(Path(job): Path<String>, Posted(me, form): Posted) -> Page {
    let ids = form.all("id").map(str::to_owned).collect();
    let action = match form.get("do") {
        "resolve" => Action::Resolve(ResolveRejects { ids }),
        _ => {
            let before: HashMap<_, _> = form.under("was.").collect();
            let changed = form.under("field.").filter(|(name, value)| before.get(name) != Some(value));
            Action::Retry(RetryRejects {
                ids,
                record: Some(form.text("record")).filter(|record| *record != form.text("record_was")),
                set: changed.map(|(name, value)| (name.to_owned(), value.replace("\r\n", "\n"))).collect(),
                overwrite: !form.get("overwrite").is_empty(),
            })
        }
    };
    let did = if matches!(action, Action::Resolve(_)) { "resolve" } else { "retry" };
    let request =
        RejectsRequest { job: job.clone(), step: form.get("step").to_owned(), action: Some(action) };
    let id = me.api().see_to_rejects(request).await?.get_ref().id;
    if errand::follow(&mut me.api(), id, PATIENCE).await?.state().has_ended() {
        go_to(format!("/jobs/{job}/rejects?{}&run={id}&did={did}", filter(&me, me.query.get("step"))))
    } else {
        go_to(format!("/runs/{id}"))
    }
}

pub async fn download(me: Visitor, Path(job): Path<String>) -> Page {
    let mut file = csv::Writer::from_writer(Vec::from("\u{feff}"));
    let failed = |error: csv::Error| Status::internal(error.to_string());
    file.write_record(Reject::COLUMNS).map_err(failed)?;
    let mut pages =
        std::collections::VecDeque::from(fetch(&me, &job, me.query.get("step"), 0, String::new()).await?);
    while let Some((step, rejects, next)) = pages.pop_front() {
        for cells in rejects.into_iter().map(Reject::into_cells) {
            file.write_record(cells.iter().map(|cell| spreadsheet::as_text(cell))).map_err(failed)?;
        }
        if file.get_ref().len() > MOST_DOWNLOADED_BYTES {
            return Err(Status::out_of_range(
                "these are too many to download; use `tideload rejects list --export FILE`",
            )
            .into());
        }
        if let Some(next) = next {
            fetch(&me, &job, &step, 0, next).await?.into_iter().for_each(|page| pages.push_front(page));
        }
    }
    let bytes = file.into_inner().map_err(|error| Status::internal(error.to_string()))?;
    attachment(format!("{job}-rejects.csv"), "text/csv; charset=utf-8", bytes)
}
