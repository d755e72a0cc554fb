//! Bad rows that are kept. They go to staging like any row, with NULL for what is wrong and their
//! place negated, so that the window and the key see them. The commit sets them aside, and writes
//! each with its original record.

mod errand;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use errand::run;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tideload_common::definition::{MaxRejects, Step, TablePair};
use tideload_common::template;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::column::folded;
use crate::error::{Error, Result};
use crate::outcome::{Counts, count_of};
use crate::source::{Originals, Places};
use crate::transform::Stage;
use crate::value::{self, number, time};

const MAX_REJECTS: usize = 1_000_000;

pub const OPEN: &str = "open";
pub const LOADED: &str = "loaded";
pub const RESOLVED: &str = "resolved";
pub const SUPERSEDED: &str = "superseded";

/// A row of `_tideload_rejects`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reject {
    pub id: String,
    pub job: String,
    pub step: String,
    pub target: String,
    pub state: String,
    pub rejected_at: String,
    pub place: String,
    pub column: Option<String>,
    pub reason: String,
    pub record: String,
    pub record_url: Option<String>,
    /// Orders the rejects as they came.
    pub turn: String,
    /// As in `Original`.
    pub meaning: Option<String>,
    /// `Circumstances`, as JSON.
    pub circumstances: String,
    /// A hash of its key, where it has one.
    pub row_key: Option<String>,
    /// Of the target's row with that key as the load left it, unless that may be newer than this one.
    pub fingerprint: Option<String>,
    /// Its value in the column that says which row is newer.
    pub latest: Option<String>,
}

/// What a retry needs to know of the run that rejected a record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Circumstances {
    pub context: Value,
    pub table: Option<TablePair>,
    pub stage: Stage,
    pub is_spelt: bool,
    pub is_json: bool,
}

/// A row that the commit has set aside.
#[derive(Default)]
pub struct Refused {
    pub place: i64,
    pub row_key: Option<String>,
    pub fingerprint: Option<String>,
    pub latest: Option<String>,
}

/// The rejects that a load's rows are, one for each place from 1 on.
#[derive(Clone, Default)]
pub struct Replayed {
    pub rejects: Arc<[Reject]>,
    pub overwrites: bool,
    /// A load of this commit has closed them.
    pub is_closed: Arc<AtomicBool>,
}

pub fn hash_of<'a>(texts: impl IntoIterator<Item = Option<&'a str>>) -> String {
    let mut hash = Xxh3::new();
    for text in texts {
        hash.update(&text.map_or(u64::MAX, |text| text.len() as u64).to_le_bytes());
        hash.update(text.unwrap_or_default().as_bytes());
    }
    format!("{:016x}", hash.digest())
}

/// By `row_key`: the `id` and the `latest` of each open reject.
pub type OpenKeys = HashMap<String, Vec<(String, Option<String>)>>;

/// With its column.
type Reason = (Option<Box<str>>, Box<str>);

/// What the lanes and the commit find out about bad rows.
#[derive(Default)]
pub struct Findings {
    /// By place.
    reasons: Mutex<BTreeMap<i64, Reason>>,
    pub open_keys: OpenKeys,
    /// The ids of those for which a good row has come that is no older.
    overtaken: Mutex<HashSet<String>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// No where it cannot be told.
fn is_no_older(ours: &str, theirs: &str) -> bool {
    let rank = |text| number::whole_number(text).or_else(|| Some(time::parse_moment(text)?.utc()));
    ours == theirs || rank(ours).zip(rank(theirs)).is_some_and(|(ours, theirs)| ours >= theirs)
}

impl Findings {
    pub fn new(open_keys: OpenKeys) -> Self {
        Self { open_keys, ..Self::default() }
    }

    /// A row's first reason stands.
    pub fn note(&self, place: i64, error: &Error) -> Result<()> {
        let mut reasons = locked(&self.reasons);
        let reason =
            || error.help.iter().fold(error.message.clone(), |message, help| format!("{message}; {help}"));
        reasons
            .entry(place.abs())
            .or_insert_with(|| (error.column.as_deref().map(Into::into), reason().replace('\0', "").into()));
        match reasons.len() {
            ..=MAX_REJECTS => Ok(()),
            _ => Err(Error::bad_row(format!(
                "{error}; with this, more than the limit of {MAX_REJECTS} rows in a load are bad"
            ))
            .at(place.abs())),
        }
    }

    pub fn has_any(&self) -> bool {
        !locked(&self.reasons).is_empty()
    }

    /// A good row has come. `latest` is its value in the column that says which row is newer, if there is one.
    pub fn meet(&self, key: &str, latest: Option<value::Value>) {
        for (id, theirs) in self.open_keys.get(key).into_iter().flatten() {
            if latest.is_none_or(|ours| {
                ours.to_text().zip(theirs.as_ref()).is_some_and(|(ours, theirs)| is_no_older(&ours, theirs))
            }) {
                locked(&self.overtaken).insert(id.clone());
            }
        }
    }

    pub fn overtaken(&self) -> Vec<String> {
        locked(&self.overtaken).iter().cloned().collect()
    }

    pub fn reason(&self, place: i64) -> (Option<String>, String) {
        locked(&self.reasons)
            .get(&place)
            .map(|(column, reason)| (column.as_deref().map(Into::into), reason.to_string()))
            .unwrap_or_default()
    }
}

/// All that a commit needs to write a load's rejects.
pub struct Rejects {
    /// What they have in common.
    pub blank: Reject,
    pub findings: Arc<Findings>,
    pub replayed: Option<Replayed>,
    /// Whoever sent the records is told of them.
    pub are_reported: bool,
    limit: Option<MaxRejects>,
    record_url: Option<String>,
    /// The folded names of the columns that must not reach the destination.
    secret: Vec<String>,
    circumstances: Circumstances,
    places: Places,
    /// With the number of times that each record has been met.
    originals: Mutex<(Box<dyn Originals>, HashMap<u64, u32>)>,
}

/// The parts of `context` that the step's templates read.
pub fn context_for(step: &Step, context: &Value) -> Value {
    let (mut used, is_for_source) =
        (json!({}), |path: &&str| !path.starts_with("record") && !path.starts_with("lookup"));
    let later = Step {
        from: step.from.clone().map(|from| tideload_common::definition::Source {
            query: from.query,
            filter: from.filter,
            ..Default::default()
        }),
        ..step.clone()
    };
    for path in later.references().filter(is_for_source) {
        let value = path.split('.').fold(context, |value, part| &value[part]);
        *path.split('.').fold(&mut used, |place, part| {
            if place.is_object() || place.is_null() { &mut place[part] } else { place }
        }) = value.clone();
    }
    used
}

/// What the step excludes, unless it is needed to make the rest of a row.
fn unused_exclusions(step: &Step) -> Vec<String> {
    let rest = serde_json::to_string(&Step { exclude: Vec::new(), ..step.clone() })
        .unwrap_or_default()
        .to_lowercase();
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    let is_named = |name: &String| {
        rest.match_indices(name)
            .any(|(at, _)| !rest[..at].ends_with(is_word) && !rest[at + name.len()..].starts_with(is_word))
    };
    step.exclude.iter().map(|name| folded(name)).filter(|name| !is_named(name)).collect()
}

fn empty_fields(record: &mut String, names: &[String]) {
    let fields = (!names.is_empty()).then(|| serde_json::from_str::<errand::Fields>(record).ok());
    let Some(mut fields) = fields.flatten() else { return };
    for (_, value) in
        fields.iter_mut().filter(|(name, _)| names.contains(&folded(name.trim_start_matches("parent."))))
    {
        *value = serde_json::value::RawValue::NULL.to_owned();
    }
    *record = serde_json::to_string(&fields).unwrap_or_default();
}

impl Rejects {
    pub fn new(
        blank: Reject,
        step: &Step,
        circumstances: Circumstances,
        findings: Arc<Findings>,
        source: &dyn crate::source::Source,
        replayed: Option<Replayed>,
    ) -> Result<Self> {
        let originals =
            source.originals().ok_or_else(|| Error::internal("a source cannot find its records again"))?;
        let blank = Reject {
            state: OPEN.to_owned(),
            rejected_at: chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Micros, true),
            ..blank
        };
        let (limit, record_url, places) = (step.max_rejects, step.record_url.clone(), source.places());
        Ok(Self {
            blank,
            findings,
            are_reported: step.takes_input() && replayed.is_none(),
            replayed,
            limit,
            record_url,
            secret: unused_exclusions(step),
            circumstances,
            places,
            originals: (originals, HashMap::new()).into(),
        })
    }

    /// `first` is the place of one of them.
    pub fn check_limit(&self, counts: &Counts, first: i64) -> Result<()> {
        let Some(limit) = self.limit.filter(|limit| !limit.allows(counts.rejected, counts.read)) else {
            return Ok(());
        };
        let (column, reason) = self.findings.reason(first);
        let mut error = Error::bad_row(reason).at(first);
        error.column = column;
        Err(error.help(format!(
            "this is the first of {} in {}, and `max_rejects` is {}",
            count_of(counts.rejected, "bad row"),
            counts.read,
            String::from(limit)
        )))
    }

    /// Is called for rising places. A record keeps its id from load to load, unless `salt` sets the loads apart.
    pub fn describe(&self, refused: Refused, salt: &str) -> Result<Reject> {
        let Refused { place, row_key, fingerprint, latest } = refused;
        let ((column, reason), (originals, copies)) =
            (self.findings.reason(place), &mut *locked(&self.originals));
        if let Some(replayed) = &self.replayed {
            let earlier = replayed
                .rejects
                .get(place as usize - 1)
                .ok_or_else(|| Error::internal("a replayed row is no reject"))?;
            return Ok(Reject { column, reason, row_key, ..earlier.clone() });
        }
        let (mut original, blank) = (originals.at(place)?, &self.blank);
        original
            .meaning
            .iter_mut()
            .chain([&mut original.record])
            .for_each(|record| empty_fields(record, &self.secret));
        let circumstances = Circumstances {
            is_spelt: original.is_spelt,
            is_json: original.is_json,
            ..self.circumstances.clone()
        };
        let nth = copies
            .entry(xxh3_64(original.record.as_bytes()))
            .and_modify(|copies| *copies += 1)
            .or_default()
            .to_string();
        let id = hash_of([&blank.job, &blank.step, &blank.target, &original.record, &nth, salt].map(Some));
        let record_url = self.record_url.as_ref().and_then(|url| {
            let mut context = circumstances.context.clone();
            context["record"] = nested(serde_json::from_str(&original.record).ok()?);
            template::render_url(url, &context).ok()
        });
        Ok(Reject {
            turn: format!("{} {place:016x} {id}", blank.rejected_at),
            id,
            place: (self.places)(place),
            circumstances: serde_json::to_string(&circumstances).map_err(Error::internal)?,
            record: original.record,
            meaning: original.meaning,
            column,
            reason,
            record_url,
            row_key,
            fingerprint,
            latest,
            ..blank.clone()
        })
    }
}

/// A record as templates see it: `parent.id` is the `id` of its `parent`, and so for `lookup`.
pub fn nested(fields: serde_json::Map<String, Value>) -> Value {
    let mut record = json!({});
    for (name, value) in fields {
        match name.split_once('.').filter(|(outer, _)| ["parent", "lookup"].contains(outer)) {
            Some((outer, inner)) if record[outer].is_null() || record[outer].is_object() => {
                record[outer][inner] = value
            }
            _ => record[name] = value,
        }
    }
    record
}
