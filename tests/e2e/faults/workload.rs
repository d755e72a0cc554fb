//! The work that goes on during the faults. Every job leaves its trace in the destination.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Cluster, Db, Folder, eventually};

/// The rows that each run of `load` or `split` appends.
pub const LOAD_ROWS: usize = 500;

const TABLES: &str = "
    create table events (n int, at timestamptz default now());
    create table loaded (run int, n int);
    create table numbers (n int primary key); insert into numbers select generate_series(1, 500);
    create table ticks (at timestamptz);
    create table passages (lock text, run int, enters boolean, at timestamptz default clock_timestamp())";

const JOBS: &str = r#"
jobs:
  load:
    concurrency_id: ""
    retries: 20
    steps:
      rows:
        from: { connection: db, query: "select {{run.id}}::int as run, n from generate_series(1, 500) n, pg_sleep(0.3)" }
        to: { connection: db, table: loaded, mode: append }
  split:
    concurrency_id: ""
    retries: 20
    steps:
      rows:
        from: { connection: db, table: numbers, where: "(select true from pg_sleep(0.05))", parts: 3 }
        columns: { run: "cast({{run.id}} as int)", n: n }
        to: { connection: db, table: loaded, mode: append }
  single: &locked
    concurrency_id: "{{run.job}}-{{params.lane}}"
    retries: 20
    steps:
      enter: { connection: db, sql: "insert into passages select '{{run.job}}-{{params.lane}}', {{run.id}}, true from pg_sleep(0.1)" }
      leave: { after: enter, connection: db, sql: "insert into passages select '{{run.job}}-{{params.lane}}', {{run.id}}, false from pg_sleep(0.1)" }
  double:
    <<: *locked
    concurrency_limit: 2
  follow:
    schedule: "* * * * * *"
    retries: 20
    steps:
      rows:
        from: { connection: db, table: events, incremental: at }
        to: { connection: db, table: followed, mode: append }
  tick:
    schedule: { cron: "* * * * * *", catch_up: all }
    concurrency_id: ""
    retries: 20
    steps:
      note: { connection: db, sql: "insert into ticks values ({{run.scheduled_at}})" }
"#;

pub struct Workload {
    client: Folder,
    source: Db,
    /// Commits its rows a round after it has stamped them.
    slow_writer: Db,
    random: StdRng,
    round: u32,
}

impl Workload {
    pub fn new(cluster: &Cluster, seed: u64) -> Self {
        cluster.db.run(TABLES);
        cluster.apply(JOBS);
        let mut client = Folder::new();
        client.environment.clone_from(&cluster.environment);
        Self {
            client,
            source: Db::at(&cluster.db.url),
            slow_writer: Db::at(&cluster.db.url),
            random: StdRng::seed_from_u64(seed),
            round: 0,
        }
    }

    /// Adds events, and has one run accepted, which it may then cancel. Gives the run's id.
    pub fn submit(&mut self) -> i64 {
        self.round += 1;
        let round = self.round;
        self.slow_writer.run(&format!("begin; insert into events (n) values (-{round})"));
        self.source.run(&format!("insert into events (n) values ({round}), ({round})"));
        let job = match self.random.random_range(0..5) {
            0 | 1 => "load".to_owned(),
            4 => "split".to_owned(),
            2 => format!("single --param lane={}", self.random.random_range(0..2)),
            _ => "double --param lane=0".to_owned(),
        };
        let call = |words: &str| self.client.tideload(&words.split(' ').collect::<Vec<_>>());
        let run = eventually("a run is accepted", || {
            call(&format!("submit {job} --idempotency-key {round}")).stdout.trim().parse().ok()
        });
        std::thread::sleep(Duration::from_millis(self.random.random_range(0..400)));
        if self.random.random_ratio(1, 8) {
            // It may have ended, or no scheduler may answer.
            let _ = call(&format!("runs cancel {run}"));
        }
        self.slow_writer.run("commit");
        run
    }
}
