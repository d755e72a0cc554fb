//! `parallel`: the one write that is not all or nothing. A first transaction moves the records
//! into `_tideload_records`, with the watermark. Each lane then runs its records in order, and
//! deletes each page in the transaction that runs it, so that no page runs twice.

use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use super::Records;
use crate::database::state::{encode, oldest_task};
use crate::database::{Database, OwnTypes, PLACE, Wait, texts};
use crate::destination::{Destination, Load};
use crate::error::{Error, Result};
use crate::outcome::{Outcome, count_of};

impl Records {
    fn table(&self) -> String {
        self.database.session.own_table("_tideload_records")
    }

    /// The memo that says that this task's records are stored: their owner, and the outcome.
    fn receipt(&self) -> String {
        format!("records of {}", self.database.attempt.task)
    }

    pub(super) async fn commit_in_lanes(&self, load: &Load, staging: &str) -> Result<Outcome> {
        let (database, table) = (&self.database, self.table());
        let OwnTypes { name, text, number, .. } = database.dialect().own_types();
        let columns = format!(
            "owner {name} not null, lane {number} not null, place {number} not null, content {text}, primary key (owner, lane, place)"
        );
        database.create_own(&[(table.clone(), columns)]).await?;
        // Records that are behind a watermark belong to it, so that the next run finishes what a failed one left.
        let owner = load
            .advance
            .as_ref()
            .map_or_else(|| database.task_row(), |advance| format!("watermark:{}", advance.key));
        let left_over = self.drain(&owner).await?;
        let store = async {
            database.pass_fence().await?;
            let mut outcome = self.sift(load, staging).await?;
            outcome.notes.extend((left_over > 0).then(|| {
                format!("first ran {} that an earlier run had left", count_of(left_over, "record"))
            }));
            let sql = format!(
                "insert into {table} (owner, lane, place, content) select $1, \"lane\", {PLACE}, \"record\" from {staging}"
            );
            database.session.execute(&sql, &[&owner]).await?;
            database
                .execute(&format!(
                    "delete from {table} where owner > 'task:' and owner < 'task:{}'",
                    oldest_task()
                ))
                .await?;
            database.write_memo(&self.receipt(), &encode(&(&owner, &outcome))?).await?;
            Ok(outcome)
        };
        let outcome = database.transaction(Wait::AsConfigured, store).await?;
        self.finish(&owner, outcome).await
    }

    pub(super) async fn resume_lanes(&self) -> Result<Option<Outcome>> {
        let is_possible = self.lane_count() > 1 && self.database.attempt.number > 1;
        let Some(receipt) = (if is_possible { self.database.recall(&self.receipt()).await? } else { None })
        else {
            return Ok(None);
        };
        let (owner, outcome): (String, Outcome) = self.database.decode(&receipt)?;
        self.finish(&owner, outcome)
            .await
            .map(Some)
            .map_err(|error| error.located("the source", &|place| format!("record {place}")))
    }

    async fn finish(&self, owner: &str, outcome: Outcome) -> Result<Outcome> {
        self.drain(owner).await?;
        self.database
            .commit_with_mark(async { self.database.forget_memo(&self.receipt()).await.map(|()| outcome) })
            .await
    }

    /// Runs all the stored records of `owner`, and gives their number.
    async fn drain(&self, owner: &str) -> Result<u64> {
        let sql = format!("select distinct lane from {} where owner = $1", self.table());
        let lanes: Vec<String> =
            self.database.session.query(&sql, &[owner]).await?.into_iter().flatten().flatten().collect();
        let mut others = Vec::new();
        for number in 1..lanes.len() {
            let session = self.database.session.another(number).await.ok().flatten();
            others.extend(session.map(|session| {
                Database::new(session, self.database.attempt.clone(), self.database.spent_marks.clone())
            }));
        }
        let (stop, step) = (CancellationToken::new(), others.len() + 1);
        let work = async |(first, database): (usize, &Database)| {
            let mut count = 0;
            for lane in lanes.iter().skip(first).step_by(step) {
                count += self.run_lane(database, owner, lane, &stop).await.inspect_err(|_| stop.cancel())?;
            }
            Ok(count)
        };
        let ended = join_all([&self.database].into_iter().chain(&others).enumerate().map(work)).await;
        ended.into_iter().sum::<Result<u64>>().map_err(|mut error| {
            error.help = error.help.take().or(Some(
                "the pages before this one have been committed; `runs retry` goes on from here".to_owned(),
            ));
            error.writing("")
        })
    }

    async fn run_lane(
        &self,
        database: &Database,
        owner: &str,
        lane: &str,
        stop: &CancellationToken,
    ) -> Result<u64> {
        let (table, session, mut count, mut after) = (self.table(), &*database.session, 0, "-1".to_owned());
        while !stop.is_cancelled() {
            let rows = format!("{table} where owner = $1 and lane = {lane} and place > {after}");
            let page = session
                .query(
                    &database.dialect().first(
                        &format!("select place, content from {rows} order by 1"),
                        self.to.batch_size(),
                    ),
                    &[owner],
                )
                .await?;
            let Some(last) = page.last() else { break };
            after = texts::<1>(last)[0].to_owned();
            let commit = async {
                let fence = format!(
                    "select 1 from {} where name = $1 and version > {}",
                    database.state(),
                    database.attempt.number
                );
                if !session.query(&fence, &[&database.task_row()]).await?.is_empty() {
                    return Err(database.attempt.overtaken());
                }
                if session.execute(&format!("delete from {rows} and place <= {after}"), &[owner]).await?
                    != page.len() as u64
                {
                    return Err(Error::unavailable("another run is working through the same records"));
                }
                self.run_page(session, &page).await
            };
            database.transaction(Wait::AsConfigured, commit).await?;
            fail::fail_point!("page");
            count += page.len() as u64;
        }
        Ok(count)
    }
}
