//! `from.parts`. The step's task divides the source and makes one staging table. A task for each part
//! fills that in one transaction, behind its own fence. The step's task then commits it all, like any
//! load. What they must agree on is kept in the destination, and checked by each.

mod keys;

use std::sync::Arc;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tideload_common::task::Division;
use tideload_common::template::BoundSql;

use crate::attempt::Attempt;
use crate::batch::place;
use crate::connectors::files::{Listing, Survey};
use crate::connectors::{Choice, Connectors, Endpoint};
use crate::database::{self, Database, Staging};
use crate::destination::{Destination, Swap};
use crate::error::{Error, ErrorKind, Result};
use crate::import::{self, Import, MAX_LANES, Prepared, Table, lanes_for};
use crate::incremental::{Increment, Seen};
use crate::lanes::Lane;
use crate::outcome::{Counts, Outcome, count_of};
use crate::plan::Plan;
use crate::source::Read;
use crate::transform::Transform;

#[derive(Serialize, Deserialize)]
struct Agreement {
    shares: Vec<Share>,
    /// Of the plan, which each task makes for itself.
    fingerprint: u64,
    survey: Option<Survey>,
    increment: Option<Increment>,
    swap: Option<Swap>,
    notes: Vec<String>,
    staging: Staging,
}

/// What one part reads.
#[derive(Serialize, Deserialize)]
enum Share {
    Keys(BoundSql),
    Files(Vec<Listing>),
}

/// What a part has staged.
#[derive(Serialize, Deserialize)]
struct Receipt {
    counts: Counts,
    seen: Seen,
    notes: Vec<String>,
}

/// Why one worker must read it all.
type Reason = String;

impl Agreement {
    /// The places of each part's rows start here.
    fn first_places(&self) -> Vec<i64> {
        let mut before = 0;
        let first = |share: &Share| {
            let count = if let Share::Files(files) = share { files.len() } else { MAX_LANES };
            before += count;
            place(before - count, 0)
        };
        self.shares.iter().map(first).collect()
    }

    /// A part's rows, or with no `number` just the columns.
    fn choice(&self, number: Option<usize>) -> Choice<'_> {
        match (number.map(|number| &self.shares[number]), &self.survey) {
            (Some(Share::Keys(range)), _) => Choice::Keys(range),
            (Some(Share::Files(files)), Some(survey)) => Choice::Files(files, survey),
            (_, Some(survey)) => Choice::Files(&[], survey),
            (_, None) => Choice::All,
        }
    }
}

fn fingerprint(plan: &Plan) -> u64 {
    let Plan { sources, mode, key, target, added, widened, encoding, .. } = plan;
    let facts = (plan.staged(), sources, mode, key, target.exists, &target.columns, added, widened, encoding);
    xxhash_rust::xxh3::xxh3_64(format!("{facts:?}").as_bytes())
}

struct Parts<'a> {
    connectors: &'a Connectors,
    import: &'a Import,
    attempt: &'a Arc<Attempt>,
}

pub async fn run(connectors: &Connectors, import: Import, attempt: &Arc<Attempt>) -> Result<Outcome> {
    let to = import.step.to.as_ref().map_or("", |to| &to.connection);
    let mut database = connectors.database(&Endpoint::of(&import.spec, to)?, attempt).await?;
    database.prepare().await?;
    let (parts, division) =
        (Parts { connectors, import: &import, attempt }, import.progress.division.as_ref());
    let agreed = match division {
        Some(Division { name, part }) => {
            database.agreement(name).await?.map(|agreement| (name, *part, agreement))
        }
        None => None,
    };
    let (name, done) = match agreed {
        Some((name, Some(number), agreement)) => {
            return parts.stage(&database, name, number, &agreement).await;
        }
        // The step's task will find it gone too, and divide anew.
        None if division.is_some_and(|division| division.part.is_some()) => return Ok(Outcome::default()),
        Some((name, None, agreement)) => (name.clone(), parts.commit(&mut database, name, agreement).await),
        None => (attempt.tag(), parts.divide(&mut database).await),
    };
    // A later attempt may be using what is staged, or may need it to learn the outcome.
    let is_needed = match &done {
        Ok(done) => done.as_ref().is_ok_and(|outcome| outcome.parts > 0),
        Err(error) => attempt.in_doubt() || error.kind == ErrorKind::Stopped,
    };
    if !is_needed {
        database.end_division(&name).await;
    }
    drop(database);
    match done? {
        Ok(outcome) => Ok(outcome),
        Err(reason) => {
            let mut outcome = import::run(connectors, vec![import], attempt).await?;
            outcome.notes.push(format!("one worker read it all, since {reason}"));
            Ok(outcome)
        }
    }
}

impl<'a> Parts<'a> {
    async fn table(&self, database: &Database, choice: Choice<'_>) -> Result<Table<'a>> {
        let Self { connectors, import, attempt } = *self;
        let source = import.open(connectors, choice, attempt).await?;
        let transform =
            Transform { connectors, spec: &import.spec, step: &import.step, attempt, is_preview: false };
        let mut transformed = transform.apply(source, None).await.map_err(database::to_read)?;
        let (name, source) =
            transformed.targets.pop().ok_or_else(|| Error::internal("an import has no target"))?;
        let (target, stage) = (database.target(&name).await?, transformed.stage);
        Ok(Table {
            import,
            source,
            target,
            slot: 0,
            is_alone: true,
            stage,
            replayed: None,
            asked_from: None,
            attempt,
        })
    }

    async fn divide(&self, database: &mut Database) -> Result<Result<Outcome, Reason>> {
        let (Import { spec, step, .. }, name) = (self.import, self.attempt.tag());
        let from = step.from.clone().unwrap_or_default();
        let (at, count) = (Endpoint::of(spec, &from.connection)?, from.parts.unwrap_or(1) as usize);
        let mut new_files = if step.only_new() { Some(self.import.new_files(database).await?) } else { None };
        let (mut shares, mut survey) = (Vec::new(), None);
        if from.files.is_some() {
            let Some((lists, found)) =
                at.divide_files(&from, &spec.context, new_files.as_mut(), count, self.attempt)?
            else {
                return Ok(Err("there are not several files".to_owned()));
            };
            (shares, survey) = (lists.into_iter().map(Share::Files).collect(), Some(found));
        }
        let table = self
            .table(database, survey.as_ref().map_or(Choice::All, |survey| Choice::Files(&[], survey)))
            .await?;
        let located = |error: Error| {
            error.located(&table.source.shape().name, &*table.source.places()).writing(&table.target.name)
        };
        let Prepared { mut plan, mut increment, .. } =
            table.prepare(database, None).await.map_err(located)?;
        if survey.is_none() {
            let session = self.connectors.session(&at, false, self.attempt).await?;
            let selection = at.selection(&from, &spec.context)?;
            match keys::ranges(&*session, &*table.source, selection, increment.as_mut(), count).await? {
                Ok(ranges) => shares = ranges.into_iter().map(Share::Keys).collect(),
                Err(reason) => return Ok(Err(reason)),
            }
        }
        let Some(staging) = database
            .begin_division(&name, &mut plan, self.import.progress.is_transient)
            .await
            .map_err(located)?
        else {
            return Ok(Err("the destination has no staging that workers can share".to_owned()));
        };
        let notes =
            [plan.notes.clone(), new_files.iter().flat_map(|files| files.notes.clone()).collect()].concat();
        let (parts, swap) = (shares.len() as u32, new_files.map(|files| files.swap()).transpose()?);
        let agreement =
            Agreement { shares, fingerprint: fingerprint(&plan), survey, increment, swap, notes, staging };
        database.agree(&name, &agreement).await?;
        fail::fail_point!("divided");
        Ok(Ok(Outcome { parts, ..Outcome::default() }))
    }

    /// `None` if it is not the plan that was agreed on.
    async fn prepare(
        &self,
        database: &Database,
        table: &Table<'_>,
        name: &str,
        agreement: &Agreement,
    ) -> Result<Option<Prepared>> {
        let mut prepared = table.prepare(database, agreement.increment.clone()).await?;
        prepared.plan.shared_staging = Some(database::shared_staging(name));
        Ok(Some(prepared).filter(|prepared| fingerprint(&prepared.plan) == agreement.fingerprint))
    }

    /// A part that finds other columns or types than were agreed on ends with no receipt.
    async fn stage(
        &self,
        database: &Database,
        name: &str,
        number: usize,
        agreement: &Agreement,
    ) -> Result<Outcome> {
        let mut table = match self.table(database, agreement.choice(Some(number))).await {
            Err(error) if error.is_misfit => return Ok(Outcome::default()),
            table => table?,
        };
        let mut staged = self.pass(database, &mut table, name, number, agreement).await;
        if staged.as_ref().is_err_and(|error| error.is_misfit) {
            if agreement.survey.is_some() {
                return Ok(Outcome::default());
            } else if table.source.reconsider().await? {
                staged = self.pass(database, &mut table, name, number, agreement).await;
            }
        }
        staged.map_err(|error| {
            error.located(&table.source.shape().name, &*table.source.places()).writing(&table.target.name)
        })
    }

    async fn pass(
        &self,
        database: &Database,
        table: &mut Table<'_>,
        name: &str,
        number: usize,
        agreement: &Agreement,
    ) -> Result<Outcome> {
        let Some(Prepared { mut plan, increment, checks, .. }) =
            self.prepare(database, table, name, agreement).await?
        else {
            return Ok(Outcome::default());
        };
        plan.first_place = agreement.first_places()[number];
        let since = increment.as_ref().and_then(|increment| increment.since);
        let lane = Lane::new(
            &plan,
            increment.map(|increment| increment.window),
            checks,
            None,
            self.attempt.large_rows.clone(),
        );
        // Rows of files keep their order, for a target that numbers them.
        let lanes = if since.is_some() || agreement.survey.is_some() {
            1
        } else {
            lanes_for(table.source.shape().parts / agreement.shares.len())
        };
        let read = Read { since, ..plan.read(lanes) };
        let fill = |writers| async move {
            let part = futures::stream::select_all(table.source.read(read).await?).boxed();
            let (counts, seen) = lane.run_all(vec![part], writers).await.map_err(database::to_read)?;
            fail::fail_point!("part");
            Ok((counts.kept(), Receipt { counts, seen, notes: table.source.notes() }))
        };
        database.stage_part(name, number, &plan, &agreement.staging, fill).await
    }

    async fn commit(
        &self,
        database: &mut Database,
        name: &str,
        mut agreement: Agreement,
    ) -> Result<Result<Outcome, Reason>> {
        let (mut counts, mut seen, mut notes, mut staged) =
            (Counts::default(), Seen::default(), Vec::new(), Vec::new());
        for number in 0..agreement.shares.len() {
            let Some(receipt) = database.receipt::<Receipt>(name, number).await? else {
                return Ok(Err(format!(
                    "part {} had other columns, types or files than were expected",
                    number + 1
                )));
            };
            (counts.read, counts.filtered) =
                (counts.read + receipt.counts.read, counts.filtered + receipt.counts.filtered);
            seen.merge(receipt.seen);
            notes.extend(receipt.notes.iter().map(|note| format!("part {}: {note}", number + 1)));
            staged.push(receipt.counts.kept());
        }
        let table = self.table(database, agreement.choice(None)).await?;
        let Some(mut prepared) = self.prepare(database, &table, name, &agreement).await? else {
            return Ok(Err("the source or the target changed while the parts were read".to_owned()));
        };
        let firsts = agreement.first_places();
        database
            .take_parts(&prepared.plan, &agreement.staging, &firsts, &staged)
            .await
            .map_err(|error| error.writing(&table.target.name))?;
        prepared.plan.notes = std::mem::take(&mut agreement.notes);
        let mut load = prepared.into_load(counts, seen, notes)?;
        load.swap = agreement.swap.take();
        fail::fail_point!("staged");
        self.attempt.start_committing();
        self.attempt.say(format!("committing {} of {} parts", count_of(counts.kept(), "row"), staged.len()));
        let mut error = match database.commit(vec![load]).await {
            Ok(outcome) => return Ok(Ok(outcome)),
            Err(error) => error,
        };
        // Only the source of the row's own part knows its file.
        let mut places = table.source.places();
        if let Some(place) = error.place.filter(|_| error.key.is_none()) {
            let number = firsts.partition_point(|&first| first <= place) - 1;
            places = self
                .import
                .open(self.connectors, agreement.choice(Some(number)), self.attempt)
                .await?
                .places();
            error.place = Some(place - firsts[number]);
        }
        Err(error.located(&table.source.shape().name, &*places).writing(&table.target.name))
    }
}
