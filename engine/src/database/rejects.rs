//! `_tideload_rejects`.

use tideload_common::definition::Mode;
use tokio::task::block_in_place;

use super::{Database, MISSING_TABLE, OwnTypes, Texts, Wait};
use crate::destination::Load;
use crate::error::{Error, Result};
use crate::outcome::Outcome;
use crate::rejects::{LOADED, OPEN, OpenKeys, RESOLVED, Refused, Reject, Rejects, SUPERSEDED};

/// Those that compare come first.
const COLUMNS: [&str; 17] = [
    "id",
    "job",
    "step",
    "target",
    "state",
    "rejected_at",
    "turn",
    "row_key",
    "fingerprint",
    "place",
    "column_name",
    "reason",
    "record",
    "record_url",
    "meaning",
    "circumstances",
    "latest",
];
const COMPARED: usize = 9;
const OWN: &str = "job = $1 and step = $2 and target = $3";
const PAGE: usize = 1000;
const REPORTED_BYTES: usize = 1 << 20;
const STATEMENT_BYTES: usize = 1 << 20;

fn values(reject: &Reject) -> [Option<&str>; COLUMNS.len()] {
    [
        Some(&reject.id),
        Some(&reject.job),
        Some(&reject.step),
        Some(&reject.target),
        Some(&reject.state),
        Some(&reject.rejected_at),
        Some(&reject.turn),
        reject.row_key.as_deref(),
        reject.fingerprint.as_deref(),
        Some(&reject.place),
        reject.column.as_deref(),
        Some(&reject.reason),
        Some(&reject.record),
        reject.record_url.as_deref(),
        reject.meaning.as_deref(),
        Some(&reject.circumstances),
        reject.latest.as_deref(),
    ]
}

fn reject(mut row: Vec<Option<String>>) -> Reject {
    let [row_key, fingerprint, column, record_url, meaning, latest] =
        [7, 8, 10, 13, 14, 16].map(|index| row[index].take());
    let [id, job, step, target, state, rejected_at, turn, place, reason, record, circumstances] =
        [0, 1, 2, 3, 4, 5, 6, 9, 11, 12, 15].map(|index| row[index].take().unwrap_or_default());
    Reject {
        id,
        job,
        step,
        target,
        state,
        rejected_at,
        turn,
        row_key,
        fingerprint,
        place,
        column,
        reason,
        record,
        record_url,
        meaning,
        circumstances,
        latest,
    }
}

/// Ids, which are hexadecimal, as a SQL list.
fn list<'a>(hashes: impl IntoIterator<Item = &'a String>) -> Result<String> {
    let quoted = |hash: &String| match hash.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        true => Ok(format!("'{hash}'")),
        false => Err(Error::definition(format!("{hash:?} is not the id of a reject"))),
    };
    Ok(format!("({})", hashes.into_iter().map(quoted).collect::<Result<Vec<_>>>()?.join(", ")))
}

impl Reject {
    /// The parameters of `OWN`.
    fn own(&self) -> [&str; 3] {
        [&self.job, &self.step, &self.target]
    }
}

impl Database {
    fn rejects(&self) -> String {
        self.session.own_table("_tideload_rejects")
    }

    pub(super) async fn create_rejects(&self) -> Result<()> {
        let OwnTypes { name, text, .. } = self.dialect().own_types();
        let define = |(index, column)| {
            format!(
                "{column} {}{}",
                if index < COMPARED { name } else { text },
                if index == 0 { " not null primary key" } else { "" }
            )
        };
        self.create_own(&[(
            self.rejects(),
            COLUMNS.iter().enumerate().map(define).collect::<Vec<_>>().join(", "),
        )])
        .await
    }

    /// Outside a transaction. Where there is no table, there are no rejects.
    async fn find_rejects(&self, sql: &str, params: &[&str]) -> Result<Texts> {
        self.session.query(sql, params).await.or_else(|error| {
            if error.code.as_deref() == Some(MISSING_TABLE) { Ok(Vec::new()) } else { Err(error) }
        })
    }

    pub(super) async fn open_keys(&self, like: &Reject) -> Result<OpenKeys> {
        let sql =
            format!("select row_key, id, latest from {} where {OWN} and state = '{OPEN}'", self.rejects());
        let mut open = OpenKeys::new();
        for mut row in self.find_rejects(&sql, &like.own()).await? {
            if let [Some(key), Some(id), latest] = [0, 1, 2].map(|index| row[index].take()) {
                open.entry(key).or_default().push((id, latest));
            }
        }
        Ok(open)
    }

    /// A job's step's rejects as they came, up to about a number of them and of bytes, and whether more follow.
    pub async fn list_rejects(
        &self,
        [job, step]: [&String; 2],
        state: Option<&str>,
        ids: &[String],
        after: Option<&str>,
        [most, most_bytes]: [usize; 2],
    ) -> Result<(Vec<Reject>, bool)> {
        let picked = if ids.is_empty() { String::new() } else { format!(" and id in {}", list(ids)?) };
        let sql = format!(
            "select {} from {} where job = $1 and step = $2 and turn > $3 and state like $4{picked} order by turn",
            COLUMNS.join(", "),
            self.rejects()
        );
        let (mut rejects, mut bytes) = (Vec::<Reject>::new(), 0);
        loop {
            let after = rejects.last().map(|last| last.turn.as_str()).or(after).unwrap_or("0");
            let page = self
                .find_rejects(&self.dialect().first(&sql, PAGE), &[job, step, after, state.unwrap_or("%")])
                .await?;
            let is_last = page.len() < PAGE;
            for row in page {
                if rejects.len() >= most || bytes > most_bytes {
                    return Ok((rejects, true));
                }
                bytes += row.iter().flatten().map(String::len).sum::<usize>();
                rejects.push(reject(row));
            }
            if is_last {
                return Ok((rejects, false));
            }
        }
    }

    /// With no `ids`, all that are open.
    pub async fn resolve_rejects(&self, [job, step]: [&String; 2], ids: &[String]) -> Result<u64> {
        let picked = if ids.is_empty() { String::new() } else { format!(" and id in {}", list(ids)?) };
        let sql = format!(
            "update {} set state = '{RESOLVED}' where job = $1 and step = $2 and state = '{OPEN}'{picked}",
            self.rejects()
        );
        match self.transaction(Wait::AsConfigured, self.session.execute(&sql, &[job, step])).await {
            Err(error) if error.code.as_deref() == Some(MISSING_TABLE) => Ok(0),
            resolved => resolved,
        }
    }

    async fn close(&self, state: &str, ids: &[String], like: &Reject) -> Result<u64> {
        let mut count = 0;
        for page in ids.chunks(PAGE) {
            let sql = format!(
                "update {} set state = '{state}' where job = $1 and step = $2 and state = '{OPEN}' and id in {}",
                self.rejects(),
                list(page)?
            );
            count += self.session.execute(&sql, &like.own()[..2]).await?;
        }
        Ok(count)
    }

    /// Closes the earlier rejects that this load has made moot. In a retry, `older` are the places
    /// of those that a newer row has overtaken.
    pub(super) async fn close_rejects(&self, load: &Load, older: &[i64]) -> Result<()> {
        let (plan, Some(Rejects { blank, findings, replayed, .. })) = (&load.plan, &load.rejects) else {
            return Ok(());
        };
        if let Some(replayed) = replayed {
            let ids = |is_older: bool| -> Vec<String> {
                (1..)
                    .zip(&*replayed.rejects)
                    .filter(|(place, _)| older.binary_search(place).is_ok() == is_older)
                    .map(|(_, reject)| reject.id.clone())
                    .collect()
            };
            // The loads of a retry that routes its rows have the same rejects.
            let is_first = !replayed.is_closed.swap(true, std::sync::atomic::Ordering::Relaxed);
            if is_first
                && self.close(LOADED, &ids(false), blank).await?
                    + self.close(SUPERSEDED, &ids(true), blank).await?
                    != replayed.rejects.len() as u64
            {
                return Err(Error::unavailable("some of these rejects have been closed meanwhile")
                    .help("run it again"));
            }
        } else if plan.mode == Mode::Replace || plan.to.delete_missing {
            self.session
                .execute(
                    &format!("delete from {} where {OWN} and state <> '{RESOLVED}'", self.rejects()),
                    &blank.own(),
                )
                .await?;
        } else if plan.to.table.is_some() && !plan.target.exists && !plan.is_routed {
            // The target has been dropped, and its rows come again.
            let sql = format!(
                "update {} set state = '{SUPERSEDED}' where {OWN} and state = '{OPEN}'",
                self.rejects()
            );
            self.session.execute(&sql, &blank.own()).await?;
        } else {
            self.close(SUPERSEDED, &findings.overtaken(), blank).await?;
        }
        Ok(())
    }

    /// Writes the load's rejects. A record that is rejected load after load is kept once, unless each load appends it.
    pub(super) async fn keep_rejects(
        &self,
        load: &Load,
        refused: Vec<Refused>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let Some(rejects) = &load.rejects else { return Ok(()) };
        let mut reported = 0;
        let is_new = load.plan.appends && rejects.replayed.is_none();
        let salt = if is_new { format!("{} {}", self.attempt.task, load.plan.slot) } else { String::new() };
        let (table, mut refused) = (self.rejects(), refused.into_iter().peekable());
        while refused.peek().is_some() {
            let (mut page, mut bytes) = (Vec::new(), 0);
            block_in_place(|| {
                while let Some(next) = refused
                    .next_if(|_| page.len() < self.dialect().most_rows_inserted() && bytes < STATEMENT_BYTES)
                {
                    bytes += page.push_mut(rejects.describe(next, &salt)?).record.len();
                }
                Ok::<_, Error>(())
            })?;
            for reject in page.iter().filter(|_| rejects.are_reported) {
                reported += reject.record.len() + reject.reason.len() + 200;
                outcome.has_more |= reported > REPORTED_BYTES;
                outcome.rejects.extend((!outcome.has_more).then(|| Reject {
                    meaning: None,
                    circumstances: String::new(),
                    ..reject.clone()
                }));
            }
            if !is_new {
                let ids = list(page.iter().map(|reject| &reject.id))?;
                let spared = if rejects.replayed.is_some() {
                    String::new()
                } else {
                    format!(" and state <> '{RESOLVED}'")
                };
                self.execute(&format!("delete from {table} where id in {ids}{spared}")).await?;
                let closed = self
                    .session
                    .query(&format!("select id from {table} where id in {ids}"), &[])
                    .await?
                    .concat();
                page.retain(|reject| !closed.iter().flatten().any(|id| *id == reject.id));
            }
            self.insert_rejects(&page).await?;
        }
        Ok(())
    }

    async fn insert_rejects(&self, page: &[Reject]) -> Result<()> {
        let mut params = Vec::new();
        let mut hole = |value| {
            params.extend(value);
            if Option::is_some(&value) { format!("${}", params.len()) } else { "null".to_owned() }
        };
        let rows: Vec<String> =
            page.iter().map(|reject| format!("({})", values(reject).map(&mut hole).join(", "))).collect();
        let sql =
            format!("insert into {} ({}) values {}", self.rejects(), COLUMNS.join(", "), rows.join(", "));
        if page.is_empty() { Ok(()) } else { self.session.execute(&sql, &params).await.map(drop) }
    }
}
