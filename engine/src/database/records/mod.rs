//! `per_record` and `per_page`: a user's statement in place of a table. The records are staged as
//! JSON, like any rows, and the statement runs for them inside the commit.

mod lanes;
mod writer;

use async_trait::async_trait;
use serde_json::Value;
use tideload_common::definition::{self, Method};
use tideload_common::template::SqlTemplate;

use self::writer::RecordWriter;
pub use self::writer::{bindable, record};
use super::state::number;
use super::{Database, PLACE, Session, texts};
use crate::batch::BATCH_BYTES;
use crate::column::{Column, Kind};
use crate::destination::{Destination, Load, Planned, Target, Writer};
use crate::error::{Error, ErrorKind, Result};
use crate::incremental::{Advance, Watermark};
use crate::outcome::Outcome;
use crate::plan::Plan;
use crate::rejects::{Findings, Refused};

/// Stands where a table's name would.
const NAME: &str = "the statement";

pub struct Records {
    database: Database,
    to: definition::Destination,
    statement: SqlTemplate,
    context: Value,
}

impl Records {
    pub fn new(database: Database, to: definition::Destination, context: Value) -> Result<Self> {
        let statement = SqlTemplate::new(to.sql.as_deref().unwrap_or_default()).map_err(Error::definition)?;
        Ok(Self { database, to, statement, context })
    }

    fn lane_count(&self) -> usize {
        self.to.parallel.unwrap_or(1) as usize
    }

    /// Runs the statement for rows, each a place and a record.
    async fn run_page(&self, session: &dyn Session, page: &[Vec<Option<String>>]) -> Result<()> {
        let mut context = self.context.clone();
        let is_per_page = self.to.method() == Method::PerPage;
        let (size, mut statements) = (if is_per_page { self.to.batch_size() } else { 1 }, Vec::new());
        for rows in page.chunks(size) {
            let records = rows.iter().map(|row| self.database.decode(texts::<2>(row)[1]));
            match records.collect::<Result<Vec<Value>>>()? {
                records if is_per_page => context["records"] = records.into(),
                mut records => {
                    context["record"] = records.pop().unwrap_or_default();
                    context["lookup"] = context["record"]["lookup"].clone();
                }
            }
            statements.push(self.statement.render(&context).map_err(Error::definition)?);
        }
        session.run_all(&statements).await.map_err(|(index, mut error)| {
            let rows = page.chunks(size).nth(index).unwrap_or_default();
            let Some(place) = number(rows.first()).filter(|_| error.kind == ErrorKind::BadRow) else {
                return error;
            };
            if rows.len() > 1 {
                error.message =
                    format!("in the page of {} records that starts here: {}", rows.len(), error.message);
            }
            error.at(place)
        })
    }

    /// If the page fails, runs its records one by one, and adds the places of those that do to `refused`.
    async fn run_what_it_takes(
        &self,
        page: &[Vec<Option<String>>],
        findings: &Findings,
        refused: &mut Vec<i64>,
    ) -> Result<()> {
        let database = &self.database;
        if database.tried(self.run_page(&*database.session, page)).await?.is_ok() {
            return Ok(());
        }
        for row in page {
            if let (Err(error), Some(place)) = (
                database.tried(self.run_page(&*database.session, std::slice::from_ref(row))).await?,
                number(Some(row)),
            ) {
                findings.note(*refused.push_mut(place), &error)?;
            }
        }
        Ok(())
    }

    /// Moves the watermark, and leaves in staging the records that are new.
    async fn sift(&self, load: &Load, staging: &str) -> Result<Outcome> {
        let mut outcome = load.outcome.clone();
        if let Some(advance) = &load.advance {
            self.database.swap_watermark(advance, &load.plan.target.key).await?;
            outcome.counts.unchanged = self.database.keep_surplus(advance, staging).await?;
        }
        self.database.swap(load.swap.as_ref()).await?;
        outcome.counts.written = outcome.counts.kept() - outcome.counts.unchanged;
        Ok(outcome)
    }

    async fn commit_at_once(&self, load: &Load, staging: &str) -> Result<Outcome> {
        let (database, dialect) = (&self.database, self.database.dialect());
        database.execute(&dialect.index_staging(staging, PLACE)).await?;
        database
            .commit_with_mark(async {
                let (mut outcome, mut after) = (self.sift(load, staging).await?, "-1".to_owned());
                let early = database
                    .session
                    .query(&format!("select -{PLACE} from {staging} where {PLACE} < 0"), &[])
                    .await?;
                let mut places: Vec<i64> = early.iter().filter_map(|row| number(Some(row))).collect();
                let mut pages = 1;
                loop {
                    let sql = format!(
                        "select {PLACE}, \"record\" from {staging} where {PLACE} > {after} order by 1"
                    );
                    let page = database
                        .session
                        .query(&dialect.first(&sql, pages * self.to.batch_size()), &[])
                        .await?;
                    let Some(last) = page.last() else { break };
                    after = texts::<1>(last)[0].to_owned();
                    // The more are fetched at once, the more statements can be on their way together.
                    let bytes: usize = page.iter().flatten().flatten().map(String::len).sum();
                    pages = (pages * 2 * BATCH_BYTES / bytes.max(1)).clamp(1, 2 * pages);
                    match &load.rejects {
                        Some(rejects) => {
                            for page in page.chunks(self.to.batch_size()) {
                                self.run_what_it_takes(page, &rejects.findings, &mut places).await?;
                            }
                        }
                        None => self.run_page(&*database.session, &page).await?,
                    }
                }
                places.sort_unstable();
                (outcome.counts.rejected, outcome.counts.written) =
                    (places.len() as u64, outcome.counts.written - places.len() as u64);
                database.close_rejects(load, &[]).await?;
                database
                    .account(
                        load,
                        places.into_iter().map(|place| Refused { place, ..Refused::default() }).collect(),
                        &{ outcome.counts },
                        &mut outcome,
                    )
                    .await
                    .map(|()| outcome)
            })
            .await
    }
}

#[async_trait]
impl Destination for Records {
    async fn fence(&mut self, fence: u32) -> Result<Option<Outcome>> {
        self.database.fence(fence).await
    }

    async fn resume(&mut self) -> Result<Option<Outcome>> {
        self.resume_lanes().await
    }

    async fn target(&self, _name: &str) -> Result<Target> {
        self.database.prepare_state().await?;
        Ok(Target { exists: true, ..Target::named(None, String::new(), NAME.to_owned()) })
    }

    /// What the statement has done cannot be seen from here.
    async fn is_empty(&self, _target: &Target) -> Result<bool> {
        Ok(false)
    }

    async fn watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>> {
        self.database.watermark(key).await
    }

    async fn recall(&self, key: &str) -> Result<Option<String>> {
        self.database.recall(key).await
    }

    async fn remember(&self, key: &str, body: &str) -> Result<()> {
        self.database.remember(key, body).await
    }

    fn longest_name(&self) -> usize {
        usize::MAX
    }

    fn folds_names(&self) -> bool {
        false
    }

    fn column_for(&self, source: &Column, _existing: Option<&Column>, _indexed: usize) -> Result<Planned> {
        Ok(Planned { column: source.clone(), guessed: true })
    }

    async fn stage(
        &mut self,
        plan: &Plan,
        advance: Option<&Advance>,
        writers: usize,
    ) -> Result<Vec<Box<dyn Writer>>> {
        let column = |name, kind| Ok(self.database.column_for(&Column::new(name, kind), None, 0)?.column);
        let mut staged = plan.clone();
        staged.columns = [column("record", Kind::TEXT), column("lane", Kind::INTEGER)]
            .into_iter()
            .collect::<Result<_>>()?;
        let inner = self.database.stage(&staged, advance, writers).await?;
        Ok(inner
            .into_iter()
            .map(|inner| {
                Box::new(RecordWriter::new(inner, plan, self.lane_count(), self.context.clone())) as _
            })
            .collect())
    }

    async fn commit(&mut self, loads: Vec<Load>) -> Result<Outcome> {
        let (Some(load), Some(staging)) = (loads.first(), self.database.staged.values().next()) else {
            return Err(Error::internal("nothing was staged"));
        };
        if self.lane_count() > 1 {
            load.checks.count(&load.outcome.counts)?;
            self.commit_in_lanes(load, &staging.sql).await
        } else {
            self.commit_at_once(load, &staging.sql).await
        }
    }

    async fn discard(&mut self) {
        self.database.discard().await;
    }
}
