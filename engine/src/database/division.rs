//! What a load in parts keeps in the destination until its commit: one staging table, and these memos.
//! A division's name is the tag of the attempt that made it.
//!
//! - `division NAME`: where its table is, and who may still come for it. Written first and removed last.
//! - `parts NAME`: what its tasks agree on.
//! - `parts NAME NUMBER`: a part's receipt, committed with its rows.

use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::state::{encode, number};
use super::{Database, PLACE, Staging, Wait, rights, texts};
use crate::destination::{Target, Writer};
use crate::error::{Error, Result};
use crate::outcome::{Outcome, count_of};
use crate::plan::Plan;

/// Selects them in the table of state.
pub(super) const DIVISIONS: &str = "name > 'memo:division ' and name < 'memo:division!'";
/// A division this old is taken for abandoned. If it is not, its task divides anew.
const LIFE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Serialize, Deserialize)]
struct Claim {
    /// The places in which its table may be.
    tables: Vec<String>,
    made_at: SystemTime,
    /// If its scheduler ends with its process: the machine and the process's id.
    process: Option<(String, u32)>,
}

pub fn shared_staging(division: &str) -> String {
    format!("_tideload_parts_{division}")
}

/// Tells apart the places within which a process's id means the same.
fn machine() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

impl Claim {
    fn is_abandoned(&self) -> bool {
        let has_ended = |(place, id): &(String, u32)| {
            Some(place) == machine().as_ref()
                && std::fs::exists(format!("/proc/{id}")).is_ok_and(|exists| !exists)
        };
        self.made_at.elapsed().is_ok_and(|age| age > LIFE) || self.process.as_ref().is_some_and(has_ended)
    }
}

impl Database {
    async fn write_fenced(&self, key: &str, body: &impl Serialize) -> Result<()> {
        let body = encode(body)?;
        self.transaction(Wait::Briefly, async {
            self.pass_fence().await?;
            self.write_memo(key, &body).await
        })
        .await
    }

    async fn read_decoded<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.read_memo(key).await?.map(|body| self.decode(&body)).transpose()
    }

    /// Makes the table, if this database has any that other workers can write to.
    pub async fn begin_division(
        &mut self,
        name: &str,
        plan: &mut Plan,
        is_transient: bool,
    ) -> Result<Option<Staging>> {
        let table = plan.shared_staging.insert(shared_staging(name)).clone();
        let tables = vec![self.session.own_table(&table), Target { table, ..plan.target.clone() }.sql()];
        let process = machine().filter(|_| is_transient).map(|machine| (machine, std::process::id()));
        self.check_rights(plan).await?;
        self.write_fenced(
            &format!("division {name}"),
            &Claim { tables, made_at: SystemTime::now(), process },
        )
        .await?;
        let staging = self.session.create_staging(plan, 2).await.map_err(rights::to_stage)?;
        if !staging.is_shared {
            self.session.drop_staging(&staging).await;
        }
        Ok(Some(staging).filter(|staging| staging.is_shared))
    }

    pub async fn agree(&self, name: &str, agreement: &impl Serialize) -> Result<()> {
        self.write_fenced(&format!("parts {name}"), agreement).await
    }

    pub async fn agreement<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.read_decoded(&format!("parts {name}")).await
    }

    pub async fn receipt<T: DeserializeOwned>(&self, name: &str, part: usize) -> Result<Option<T>> {
        self.read_decoded(&format!("parts {name} {part}")).await
    }

    /// Has `fill` write a part, and commits the rows with the receipt and the task's mark. It gives their number.
    pub async fn stage_part<T: Serialize, F: Future<Output = Result<(u64, T)>>>(
        &self,
        name: &str,
        part: usize,
        plan: &Plan,
        staging: &Staging,
        fill: impl FnOnce(Vec<Box<dyn Writer>>) -> F,
    ) -> Result<Outcome> {
        // The fence comes last, so that a worker that freezes meanwhile keeps nobody from raising it.
        self.begin(Wait::Idly).await?;
        let (rows, receipt) = match async { fill(self.session.writers(plan, staging, 1).await?).await }.await
        {
            Ok(filled) => filled,
            Err(error) => {
                self.abandon().await;
                return Err(error);
            }
        };
        self.commit_with_mark(async {
            self.write_memo(&format!("parts {name} {part}"), &encode(&receipt)?).await?;
            Ok(Outcome { staged: Some(rows), ..Outcome::default() })
        })
        .await
    }

    /// Takes the table as its own staging, if it has as many rows from each of `firsts` on as were `staged`.
    pub async fn take_parts(
        &mut self,
        plan: &Plan,
        staging: &Staging,
        firsts: &[i64],
        staged: &[u64],
    ) -> Result<()> {
        let cases: String = firsts
            .iter()
            .enumerate()
            .rev()
            .map(|(part, first)| format!(" when {PLACE} >= {first} then {part}"))
            .collect();
        let sql = format!(
            "select part, count(*) from (select case{cases} end as part from {}) s group by part",
            staging.sql
        );
        let rows = self.session.query(&sql, &[]).await?;
        for (part, &staged) in staged.iter().enumerate() {
            let own = rows.iter().find(|row| number(Some(row)) == Some(part as i64));
            let found = own.and_then(|row| texts::<2>(row)[1].parse().ok()).unwrap_or(0);
            if found != staged {
                return Err(Error::unavailable(format!(
                    "part {} staged {}, and {found} are there",
                    part + 1,
                    count_of(staged, "row")
                ))
                .help("PostgreSQL empties staging when it crashes; run it again"));
            }
        }
        // A writer gives the connection the settings that the commit needs.
        for writer in self.session.writers(plan, staging, 1).await? {
            writer.finish().await?;
        }
        self.staged.insert(plan.slot, staging.clone());
        Ok(())
    }

    /// Removes what is abandoned, and the divisions for whose names `is_over` holds.
    pub async fn end_divisions(&self, is_over: impl Fn(&str) -> bool) -> Result<()> {
        const KEY: &str = "memo:division ";
        let state = self.state();
        for row in
            self.session.query(&format!("select name, body from {state} where {DIVISIONS}"), &[]).await?
        {
            let [key, body] = texts(&row);
            let (name, claim) = (&key[KEY.len()..], self.decode::<Claim>(body)?);
            if !is_over(name) && !claim.is_abandoned() {
                continue;
            }
            let parts = format!("delete from {state} where name >= $1 and name < $2");
            self.session
                .execute(&parts, &[&format!("memo:parts {name}"), &format!("memo:parts {name}!")])
                .await?;
            let mut is_gone = true;
            for sql in claim.tables {
                self.session.drop_staging(&Staging { sql: sql.clone(), ..Staging::default() }).await;
                is_gone &= !self.session.target(&sql).await?.exists;
            }
            if is_gone {
                self.forget_memo(&format!("division {name}")).await?;
            }
        }
        Ok(())
    }

    /// What it cannot remove, a later task does.
    pub async fn end_division(&self, name: &str) {
        let _ = self.end_divisions(|other| other == name).await;
    }
}
