//! The truth about one `to.file`, in `_tideload/HASH/`:
//!
//! - `NUMBER.json`: the manifests. Creating the next one is the commit, and the highest counts.
//! - `TAG.part`: the file that an attempt is writing.
//! - `marks/TASK.json`: the outcome of a task that has committed.
//!
//! Whoever reads the last manifest first finishes its commit, so a crash can only delay a file.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::ledger::Ledger;
use crate::attempt::Attempt;
use crate::column::Kind;
use crate::connectors::shelf::Shelf;
use crate::database::{check_age, oldest_task};
use crate::destination::Load;
use crate::error::{Error, ErrorKind, Result};
use crate::incremental::{Advance, Watermark};
use crate::outcome::Outcome;

const FORMAT: u32 = 1;

/// A listing that races with a commit must still find a recent manifest.
const KEPT: u64 = 3;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    format: u32,
    /// For people.
    file: String,
    /// The number of the last appended file.
    pub files: u64,
    /// The numbers that were passed over, since someone else had a file there.
    pub foreign: BTreeSet<u64>,
    /// For each task that was tried again, the lowest attempt that may commit.
    pub fences: BTreeMap<Uuid, u32>,
    pub feeds: BTreeMap<String, Feed>,
    /// The kinds that columns got by a guess, which later files keep.
    pub kinds: BTreeMap<String, Kind>,
    /// Those of the last appended file.
    pub columns: Vec<String>,
    pub memos: BTreeMap<String, String>,
    pub commit: Option<Commit>,
}

/// An incremental load's progress.
#[derive(Serialize, Deserialize)]
pub struct Feed {
    /// The name under which it last wrote.
    pub file: String,
    pub version: i64,
    pub watermark: Watermark,
    pub ledger: Ledger,
}

#[derive(Serialize, Deserialize)]
pub struct Commit {
    pub task: Uuid,
    /// Of the attempt.
    pub tag: String,
    /// The name that its rows get, unless there are none.
    pub file: Option<String>,
    pub removes: Vec<String>,
    pub outcome: Outcome,
}

pub struct Log {
    pub shelf: Shelf,
    pub folder: String,
    file: String,
}

impl Log {
    /// `home` is empty, or a folder's name with its slash.
    pub fn new(shelf: Shelf, home: &str, file: &str) -> Self {
        Self {
            shelf,
            folder: format!("{home}_tideload/{:016x}", xxh3_64(file.as_bytes())),
            file: file.to_owned(),
        }
    }

    pub fn staged(&self, tag: &str) -> String {
        format!("{}/{tag}.part", self.folder)
    }

    fn manifest(&self, number: u64) -> String {
        format!("{}/{number:06}.json", self.folder)
    }

    fn numbers(&self) -> Result<Vec<u64>> {
        Ok(self
            .shelf
            .list(&self.folder, false)?
            .iter()
            .filter_map(|name| name.rsplit('/').next()?.strip_suffix(".json")?.parse().ok())
            .collect())
    }

    fn mark_of(&self, task: Uuid) -> String {
        format!("{}/marks/{}.json", self.folder, task.simple())
    }

    pub fn mark(&self, task: Uuid) -> Result<Option<Outcome>> {
        self.decoded(&self.mark_of(task))
    }

    fn decoded<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let damaged = |error| {
            Error::new(ErrorKind::Refused, format!("{}/{name} is damaged: {error}", self.shelf.origin()))
        };
        self.shelf.read(name)?.map(|bytes| serde_json::from_slice(&bytes).map_err(damaged)).transpose()
    }

    fn create(&self, name: &str, body: &impl Serialize) -> Result<()> {
        self.shelf.create(name, &serde_json::to_vec(body).map_err(Error::internal)?).map(drop)
    }

    /// Makes sure that no attempt numbered below `fence` will commit.
    pub fn raise_fence(&self, attempt: &Attempt, fence: u32) -> Result<()> {
        check_age(attempt)?;
        self.advance(|mut current| {
            Ok((current.fences.insert(attempt.task, fence) < Some(fence)).then_some(current))
        })
    }

    pub fn watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>> {
        Ok(self.read()?.feeds.remove(key).map(|feed| (feed.watermark, feed.version)))
    }

    pub fn remember(&self, key: &str, body: &str) -> Result<()> {
        self.advance(|mut current| {
            Ok((current.memos.insert(key.to_owned(), body.to_owned()).as_deref() != Some(body))
                .then_some(current))
        })
    }

    /// Commits `load`, of which `change` is told the manifest. Gives the outcome that it puts there.
    pub fn commit(
        &self,
        attempt: &Attempt,
        load: &Load,
        change: impl Fn(Manifest) -> Result<Manifest>,
    ) -> Result<Outcome> {
        check_age(attempt)?;
        self.advance(|mut current| {
            if self.mark(attempt.task)?.is_some() {
                return Ok(None);
            }
            attempt.set_in_doubt(false);
            if current.fences.get(&attempt.task) > Some(&attempt.number)
                || !self.shelf.has(&self.staged(&attempt.tag()))?
            {
                return Err(attempt.overtaken());
            }
            let has_moved = |advance: &Advance| {
                current.feeds.get(&advance.key).map(|feed| feed.version) != advance.version
            };
            let is_refreshed = |run: &String| {
                current.memos.insert(load.plan.target.refresh_memo(), run.clone()).as_ref() == Some(run)
            };
            if load.advance.as_ref().is_some_and(has_moved) || load.refresh.as_ref().is_some_and(is_refreshed)
            {
                return Err(Advance::lost_race());
            }
            if let Some(swap) = &load.swap {
                swap.check(current.memos.get(&swap.key))?;
                current.memos.extend(swap.memos.clone());
            }
            let next = change(current)?;
            fail::fail_point!("before_commit");
            attempt.set_in_doubt(true);
            Ok(Some(next))
        })?;
        attempt.set_in_doubt(false);
        self.prune()?;
        self.mark(attempt.task)?.ok_or_else(|| Error::internal("a commit left no mark"))
    }

    pub fn read(&self) -> Result<Manifest> {
        Ok(self.last()?.1)
    }

    fn last(&self) -> Result<(u64, Manifest)> {
        loop {
            let Some(number) = self.numbers()?.into_iter().max() else { return Ok((0, Manifest::default())) };
            // The format comes first, since nothing else of a later one may be as it is here.
            #[derive(Deserialize)]
            struct Start {
                format: u32,
            }
            let decoded = self.decoded::<Manifest>(&self.manifest(number));
            let format = match &decoded {
                Ok(manifest) => manifest.as_ref().map(|manifest| manifest.format),
                Err(_) => self.decoded::<Start>(&self.manifest(number))?.map(|start| start.format),
            };
            if let Some(format) = format.filter(|&format| format != FORMAT) {
                let message =
                    format!("{} has format {format}, and this release reads format {FORMAT}", self.folder);
                return Err(Error::new(ErrorKind::Refused, message).help("upgrade Tideload"));
            }
            let Some(mut manifest) = decoded? else { continue };
            manifest.commit.take().iter().try_for_each(|commit| self.finish(commit))?;
            return Ok((number, manifest));
        }
    }

    fn finish(&self, commit: &Commit) -> Result<()> {
        let staged = self.staged(&commit.tag);
        if self.shelf.has(&staged)? {
            // In this order a reader may briefly miss rows, but never has them twice.
            commit.removes.iter().try_for_each(|file| self.shelf.remove(file))?;
            match &commit.file {
                Some(file) => self.shelf.rename(&staged, file).map(drop)?,
                None => self.shelf.remove(&staged)?,
            }
        }
        let mark = self.mark_of(commit.task);
        if self.shelf.has(&mark)? { Ok(()) } else { self.create(&mark, &commit.outcome) }
    }

    /// Writes the manifest that `change` makes of the last one, until it has nothing left to change.
    /// Success in creating a manifest proves nothing, since its number may have been used and pruned.
    pub fn advance(&self, mut change: impl FnMut(Manifest) -> Result<Option<Manifest>>) -> Result<()> {
        loop {
            let (number, last) = self.last()?;
            let Some(mut next) = change(last)? else { return Ok(()) };
            next.fences = next.fences.split_off(&oldest_task());
            let next = Manifest { format: FORMAT, file: self.file.clone(), ..next };
            self.create(&self.manifest(number + 1), &next)?;
            if next.commit.is_some() {
                fail::fail_point!("after_commit");
            }
        }
    }

    fn prune(&self) -> Result<()> {
        let numbers = self.numbers()?;
        let last = numbers.iter().copied().max().unwrap_or(0);
        numbers
            .iter()
            .filter(|&number| number + KEPT <= last)
            .try_for_each(|&number| self.shelf.remove(&self.manifest(number)))?;
        if last % 64 == 0 {
            sweep(&self.shelf, &format!("{}/marks", self.folder), "")?;
        }
        sweep(&self.shelf, &self.folder, "")
    }
}

/// Removes the files that are named `prefix` and then the id of a task that can no longer commit.
pub fn sweep(shelf: &Shelf, folder: &str, prefix: &str) -> Result<()> {
    let oldest = oldest_task();
    let task = |name: &str| {
        Uuid::try_parse(name.rsplit('/').next()?.strip_prefix(prefix)?.trim_start_matches('.').get(..32)?)
            .ok()
    };
    shelf
        .list(folder, false)?
        .iter()
        .filter(|name| task(name).is_some_and(|task| task < oldest))
        .try_for_each(|name| shelf.remove(name))
}
