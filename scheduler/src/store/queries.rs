//! The reads that turns and the API share.

use std::collections::{BTreeMap, HashMap};

use tideload_common::definition::JobFile;

use super::{Db, Param, Result, Row};
use crate::job::{Definition, JobState};
use crate::run::{Gate, Run, RunId, Seat};
use crate::summary::Summary;
use crate::time::Time;

impl Db {
    /// Runs with their tasks, as of one moment.
    pub async fn runs(&mut self, ids: Vec<RunId>) -> Result<BTreeMap<RunId, Run>> {
        let sql = "select id, cast(-1 as bigint), body from runs where id in list($1)
                   union all select run, number, body from tasks where run in list($1) order by 1, 2";
        let mut runs = BTreeMap::<RunId, Run>::new();
        for row in self.query(sql, [ids.into()]).await? {
            if row.int(1)? < 0 {
                runs.insert(row.int(0)?, row.body(2)?);
            } else if let Some(run) = runs.get_mut(&row.int(0)?) {
                run.tasks.push(row.body(2)?);
            }
        }
        Ok(runs)
    }

    /// Deleted jobs too.
    pub async fn jobs(&mut self, names: Vec<String>) -> Result<Vec<JobState>> {
        self.jobs_where("name in list($1)", [names.into()]).await
    }

    pub async fn jobs_where(
        &mut self,
        condition: &str,
        params: impl Into<Vec<Param>>,
    ) -> Result<Vec<JobState>> {
        let sql = format!(
            "select body, unfinished, input_bytes, last_failed, last_succeeded, succeeded_at from jobs left join summaries on job = name where {condition}"
        );
        let job = |row: &Row| {
            let [unfinished, input_bytes, last_failed, last_succeeded, at] =
                [1, 2, 3, 4, 5].map(|column| row.int(column).unwrap_or(0));
            Ok(JobState {
                summary: Summary {
                    unfinished,
                    input_bytes,
                    last_failed,
                    last_succeeded,
                    succeeded_at: Time(at),
                },
                ..row.body(0)?
            })
        };
        self.query(&sql, params).await?.iter().map(job).collect()
    }

    /// Every connection and import.
    pub async fn shared_definitions(&mut self) -> Result<JobFile> {
        let mut file = JobFile::default();
        for row in self.query("select name, body from definitions order by name", []).await? {
            match row.text(0)?.split_once(' ').unwrap_or_default() {
                ("connection", name) => drop(file.connections.insert(name.to_owned(), row.body(1)?)),
                (_, name) => drop(file.imports.insert(name.to_owned(), row.body(1)?)),
            }
        }
        Ok(file)
    }

    pub async fn definitions(&mut self, versions: &[(String, i64)]) -> Result<Vec<Definition>> {
        let mut by_version = BTreeMap::<i64, Vec<String>>::new();
        for (job, version) in versions {
            by_version.entry(*version).or_default().push(job.clone());
        }
        let mut definitions = Vec::new();
        for (version, jobs) in by_version {
            let files = self
                .bodies(
                    "select body from job_versions where job in list($1) and version = $2",
                    [jobs.into(), version.into()],
                )
                .await?;
            definitions.extend(files.into_iter().filter_map(|file| Definition::new(file, version)));
        }
        Ok(definitions)
    }

    /// The first `depth` seats at each stored gate, in order.
    pub async fn seats(&mut self, gates: Vec<String>, depth: usize) -> Result<HashMap<String, Vec<Seat>>> {
        let mut seats = HashMap::<String, Vec<Seat>>::new();
        for row in self.query(self.first_seats(), [gates.into(), (depth as i64).into()]).await? {
            let seat = Seat {
                waits: row.int(1)? != 0,
                since: Time(row.int(2)?),
                run: row.int(3)?,
                number: row.int(4)? as u32,
                room: row.int(5)? as u32,
            };
            match seats.get_mut(row.text(0)?) {
                Some(line) => line.push(seat),
                None => drop(seats.insert(row.text(0)?.to_owned(), vec![seat])),
            }
        }
        seats.values_mut().for_each(|line| line.sort_unstable());
        Ok(seats)
    }

    /// The runs that hold `gate`, and how many wait in front of `seat`.
    pub async fn ahead_of(&mut self, gate: &Gate, seat: &Seat) -> Result<(Vec<RunId>, i64)> {
        let holders = self
            .query(
                "select run from seats where gate = $1 and waits = 0 order by since, run limit 10",
                [gate.to_string().into()],
            )
            .await?;
        let sql = "select count(*) from seats where gate = $1 and waits = 1 and (since, run, number) < ($2, $3, $4)";
        let ahead = self
            .query(sql, [gate.to_string().into(), seat.since.into(), seat.run.into(), seat.number.into()])
            .await?;
        Ok((holders.iter().map(|row| row.int(0)).collect::<Result<_>>()?, ahead[0].int(0)?))
    }
}
