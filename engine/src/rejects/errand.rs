//! `rejects list`, `retry` and `resolve`. A retry is a load whose source is the rejects' records.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::value::{RawValue, to_raw_value};
use tempfile::NamedTempFile;
use tideload_common::definition::{self, Format, Mode, Step};
use tideload_common::task::{Errand, ProgressSpec, TaskSpec};

use super::{Circumstances, OPEN, RESOLVED, Reject, Replayed};
use crate::attempt::Attempt;
use crate::batch::split_place;
use crate::column::folded;
use crate::connectors::files::{self, Found, Gathered, Style, refused_line};
use crate::connectors::{Connectors, Endpoint};
use crate::destination::Destination;
use crate::error::{Error, Result};
use crate::import::{self, Import};
use crate::outcome::{Counts, Outcome, count_of};
use crate::source::{Shape, Source};

/// What one list gives, and one retry takes.
const MOST_LISTED_BYTES: usize = 1 << 20;
const MOST_RETRIED_BYTES: usize = 64 << 20;

pub(super) type Fields = IndexMap<String, Box<RawValue>>;

pub async fn run(
    connectors: &Connectors,
    spec: &TaskSpec,
    names: [&String; 2],
    step: &Step,
    errand: &Errand,
    attempt: &Arc<Attempt>,
) -> Result<Outcome> {
    let to = step.to.as_ref().ok_or_else(|| Error::internal("an import has no `to`"))?;
    let database = connectors.database(&Endpoint::of(spec, &to.connection)?, attempt).await?;
    database.prepare().await?;
    match errand {
        Errand::List { state, after, limit } => {
            let (rejects, has_more) = database
                .list_rejects(names, state.as_deref(), &[], after.as_deref(), [*limit, MOST_LISTED_BYTES])
                .await?;
            Ok(Outcome { rejects, has_more, ..Outcome::default() })
        }
        Errand::Resolve { ids } => {
            let read = database.resolve_rejects(names, ids).await?;
            Ok(Outcome {
                notes: vec![format!("{RESOLVED} {}", count_of(read, "reject"))],
                counts: Counts { read, ..Counts::default() },
                ..Outcome::default()
            })
        }
        Errand::Retry { ids, record, set, overwrite } => {
            let (mut rejects, mut has_more) =
                database.list_rejects(names, Some(OPEN), ids, None, [usize::MAX, MOST_RETRIED_BYTES]).await?;
            drop(database);
            rejects.iter_mut().try_for_each(|reject| edit(reject, record.as_deref(), set))?;
            let mut groups: IndexMap<String, Vec<Reject>> = IndexMap::new();
            rejects
                .into_iter()
                .for_each(|reject| groups.entry(reject.circumstances.clone()).or_default().push(reject));
            let most = if to.sql.is_some() { 1 } else { 200 };
            has_more |= groups.len() > most;
            let mut imports = Vec::new();
            for (circumstances, rejects) in groups.into_iter().take(most) {
                let circumstances: Circumstances =
                    serde_json::from_str(&circumstances).map_err(Error::internal)?;
                let replayed =
                    Replayed { rejects: rejects.into(), overwrites: *overwrite, ..Replayed::default() };
                let step = for_retry(
                    circumstances.table.as_ref().map_or_else(|| step.clone(), |pair| step.for_table(pair)),
                );
                let source = replay(&replayed, &circumstances, &step, attempt).await?;
                let mut spec = spec.clone();
                overlay(&mut spec.context, circumstances.context);
                let progress = ProgressSpec {
                    table: circumstances.table,
                    names: names.map(String::clone),
                    ..ProgressSpec::default()
                };
                imports.push(Import {
                    spec,
                    step,
                    progress,
                    source: Some(source),
                    replay: Some((circumstances.stage, replayed)),
                    is_child: false,
                });
            }
            if imports.is_empty() {
                return Ok(Outcome { notes: vec!["no reject is open".to_owned()], ..Outcome::default() });
            }
            let mut outcome = import::run(connectors, imports, attempt).await?;
            outcome.notes.extend(
                has_more.then(|| "more rejects are open than one retry takes; run it again".to_owned()),
            );
            Ok(outcome)
        }
    }
}

fn overlay(base: &mut serde_json::Value, top: serde_json::Value) {
    match top {
        serde_json::Value::Object(fields) if base.is_object() => {
            fields.into_iter().for_each(|(name, value)| overlay(&mut base[name], value))
        }
        other => *base = other,
    }
}

/// The step as it takes a few rows of an earlier load: it removes none, and has no watermark.
fn for_retry(mut step: Step) -> Step {
    let (from, to) = (step.from.get_or_insert_default(), step.to.get_or_insert_default());
    let watermark = from.incremental.take().map(|incremental| incremental.column);
    to.latest_by =
        to.latest_by.take().or(watermark.filter(|_| to.table.is_some() && to.mode != Some(Mode::Append)));
    (from.only_new, to.delete_missing, step.max_rejects) = (false, false, None);
    to.mode = to.mode.filter(|&mode| mode != Mode::Replace);
    step.checks.iter_mut().for_each(|check| (check.min_rows, check.max_rows) = (None, None));
    Step { on_bad_row: definition::OnBadRow::Reject, ..step }
}

/// What the file meant by a field holds only for as long as the field is as it was.
fn edit(reject: &mut Reject, record: Option<&str>, set: &BTreeMap<String, String>) -> Result<()> {
    if record.is_none() && set.is_empty() {
        return Ok(());
    }
    let old: Option<Fields> = serde_json::from_str(&reject.record).ok();
    let new = record.map(|record| {
        serde_json::from_str(record)
            .map_err(|error| Error::definition(format!("the record is not a JSON object: {error}")))
    });
    let no_fields = || {
        Error::definition(format!("the reject {} has no fields to set", reject.id))
            .help("give the whole of it with --record")
    };
    let mut new: Fields = new.transpose()?.or(old.clone()).ok_or_else(no_fields)?;
    for (name, text) in set {
        let Some(field) = new.keys().position(|known| folded(known) == folded(name)) else {
            return Err(Error::definition(format!("the reject {} has no field {name:?}", reject.id))
                .help(tideload_common::suggest::nearest(name, new.keys())));
        };
        let is_number = crate::value::number::is_canonical(text) && !new[field].get().starts_with('"');
        let value = if is_number {
            RawValue::from_string(text.clone())
        } else {
            to_raw_value(&Some(text).filter(|text| !text.is_empty()))
        };
        new[field] = value.map_err(Error::internal)?;
    }
    let mut meaning: Fields =
        reject.meaning.as_ref().and_then(|meaning| serde_json::from_str(meaning).ok()).unwrap_or_default();
    meaning.retain(|name, _| {
        old.as_ref().and_then(|old| old.get(name)).map(|value| value.get())
            == new.get(name).map(|value| value.get())
    });
    let [record, meaning] =
        [new, meaning].map(|fields| serde_json::to_string(&fields).map_err(Error::internal));
    (reject.record, reject.meaning) = (record?.replace(['\n', '\r'], " "), Some(meaning?));
    Ok(())
}

async fn replay(
    replayed: &Replayed,
    circumstances: &Circumstances,
    step: &Step,
    attempt: &Arc<Attempt>,
) -> Result<Box<dyn Source>> {
    let mut lines = BufWriter::new(NamedTempFile::new().map_err(Error::no_room)?);
    for reject in &*replayed.rejects {
        let line = match serde_json::from_str::<Fields>(&reject.record) {
            Ok(mut fields) => {
                fields.extend(
                    reject
                        .meaning
                        .iter()
                        .flat_map(|meaning| serde_json::from_str::<Fields>(meaning))
                        .flatten(),
                );
                serde_json::to_string(&fields).map_err(Error::internal)?
            }
            Err(_) => refused_line(&Error::bad_row(&reject.reason), &reject.record),
        };
        writeln!(lines, "{line}").map_err(Error::no_room)?;
    }
    let (rejects, name) = (replayed.rejects.clone(), "the rejects");
    let places = Arc::new(move |place| {
        rejects
            .get((split_place(place).1 as usize).wrapping_sub(1))
            .map(|reject| format!("the reject {}", reject.id))
            .unwrap_or_default()
    });
    let gathered = Gathered {
        style: if circumstances.is_spelt { Style::Cells } else { Style::Json },
        is_json: circumstances.is_json,
        places,
        fetched: None,
    };
    let file = Found::temporary(lines.into_inner().map_err(Error::no_room)?, name, Format::Jsonl)?;
    let from = definition::Source { encoding: None, ..step.from.clone().unwrap_or_default() };
    let opened = files::open(
        Shape { name: name.to_owned(), ..Shape::default() },
        vec![file],
        &from,
        Some(gathered),
        attempt,
    )
    .await?;
    let no_fields = || {
        Error::definition("these records could not be told into fields")
            .help("give each anew with --id and --record, or resolve it")
    };
    opened.filter(|source| source.shape().visible().count() > 0).ok_or_else(no_fields)
}
