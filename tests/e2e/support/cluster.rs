//! Schedulers and workers as processes of their own, with a database for their jobs to use.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use serde_json::Value;

use super::servers::unique;
use super::{Broker, Db, Folder, eventually, free_port, until};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Postgres,
    Sqlite,
}

/// Killed on drop. Its log is shown if the test fails.
#[must_use]
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(folder: &Folder, args: &[&str], environment: &[(&str, &str)]) -> Self {
        let log = folder.path(&format!("{}.log", unique(args[0])));
        let file = File::create(&log).unwrap();
        Self {
            child: folder
                .command(args)
                .envs(environment.iter().copied())
                .stdout(file.try_clone().unwrap())
                .stderr(file)
                .spawn()
                .unwrap(),
            log,
        }
    }

    /// `STOP`, `CONT`, `TERM` and so on.
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("kill")
                .args([&format!("-{name}"), &self.child.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn await_freeze(&self) {
        let state = || {
            Command::new("ps")
                .args(["-o", "state=", "-p", &self.child.id().to_string()])
                .output()
                .unwrap()
                .stdout
        };
        until("the process has frozen", || state().starts_with(b"T"));
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        eventually("the process has ended", || self.child.try_wait().unwrap())
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn await_log(&self, words: &str) {
        until(&format!("the log says {words:?}"), || self.log().contains(words));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                &log[log.ceil_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
    }
}

pub struct Cluster {
    /// The one at each port, if it runs.
    pub schedulers: Vec<Option<Process>>,
    pub ports: Vec<u16>,
    /// `${DB}` in job files, and there the connection `db`.
    pub db: Db,
    folder: Folder,
}

impl Deref for Cluster {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.folder
    }
}

impl Cluster {
    /// One scheduler, and no worker yet.
    pub fn start(store: Store) -> Self {
        let mut cluster = Self::stopped(store, &Broker::shared_url(), 1);
        cluster.start_schedulers();
        cluster
    }

    pub fn stopped(store: Store, broker: &str, schedulers: usize) -> Self {
        let (db, ports): (_, Vec<u16>) = (Db::postgres(), (0..schedulers).map(|_| free_port()).collect());
        let servers =
            ports.iter().map(|port| format!("http://127.0.0.1:{port}")).collect::<Vec<_>>().join(",");
        let store =
            if store == Store::Postgres { Db::postgres().url } else { "sqlite://store.db".to_owned() };
        let folder = Folder::new()
            .with("TIDELOAD_DATABASE_URL", &store)
            .with("TIDELOAD_AMQP_URL", broker)
            .with("TIDELOAD_SERVER", &servers)
            .with("TIDELOAD_TOKEN", "test-token")
            .with("TIDELOAD_LEASE", "3s")
            .with("DB", &db.url);
        Self { schedulers: ports.iter().map(|_| None).collect(), ports, db, folder }
    }

    /// For the processes that start from now on.
    pub fn set(&mut self, name: &str, value: &str) {
        self.folder.environment.push((name.to_owned(), value.to_owned()));
    }

    pub fn setting(&self, name: &str) -> &str {
        &self.folder.environment.iter().rfind(|(key, _)| key == name).unwrap().1
    }

    /// Changes the scheduler's store behind its back.
    pub fn tamper(&self, sql: &str) {
        match self.setting("TIDELOAD_DATABASE_URL") {
            url if url.starts_with("postgres") => {
                Db::at(url).run(&format!("set search_path = tideload_scheduler; {sql}"))
            }
            _ => rusqlite::Connection::open(self.path("store.db")).unwrap().execute_batch(sql).unwrap(),
        }
    }

    /// All that is in the store, as text.
    pub fn stored(&self) -> String {
        let url = self.setting("TIDELOAD_DATABASE_URL");
        if url.starts_with("postgres") {
            return Db::at(url).rows("select schema_to_xml('tideload_scheduler', true, false, '')").concat();
        }
        String::from_utf8_lossy(
            &["store.db", "store.db-wal"].map(|name| std::fs::read(self.path(name)).unwrap()).concat(),
        )
        .into_owned()
    }

    /// Starts those that do not run, all at once, and does not wait for them.
    pub fn spawn_schedulers(&mut self) {
        for (scheduler, port) in self.schedulers.iter_mut().zip(&self.ports) {
            scheduler.get_or_insert_with(|| {
                Process::start(&self.folder, &["scheduler", "--listen", &format!("127.0.0.1:{port}")], &[])
            });
        }
    }

    pub fn start_schedulers(&mut self) {
        self.spawn_schedulers();
        until("the schedulers are ready", || {
            self.ports.iter().all(|&port| Self::get(port, "/readyz").starts_with("HTTP/1.1 200"))
        });
    }

    /// The whole response, or nothing if the port is closed.
    pub fn get(port: u16, path: &str) -> String {
        let mut response = String::new();
        let _ = TcpStream::connect(("127.0.0.1", port)).and_then(|mut stream| {
            write!(stream, "GET {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n")?;
            stream.read_to_string(&mut response)
        });
        response
    }

    /// A request to the first scheduler, with no token, that follows no redirect.
    pub fn http(&self, method: &str, path: &str) -> reqwest::blocking::RequestBuilder {
        super::http_client()
            .request(method.parse().unwrap(), format!("http://127.0.0.1:{}{path}", self.ports[0]))
    }

    /// The secret of a new token.
    #[track_caller]
    pub fn token(&self, words: &str) -> String {
        self.call(&format!("tokens create {words}")).ok().trim().to_owned()
    }

    pub fn worker(&self) -> Process {
        self.worker_with(&[])
    }

    pub fn worker_with(&self, environment: &[(&str, &str)]) -> Process {
        Process::start(self, &["worker"], environment)
    }

    /// `words` has spaces between them.
    pub fn call(&self, words: &str) -> super::Ran {
        self.tideload(&words.split_whitespace().collect::<Vec<_>>())
    }

    /// Applies `jobs`, which gets the connection `db` unless it has its own `connections`.
    #[track_caller]
    pub fn apply(&self, jobs: &str) -> String {
        let connections = if jobs.contains("connections:") { "" } else { "connections: { db: '${DB}' }\n" };
        self.write("jobs.yaml", format!("{connections}{jobs}"));
        self.call("apply jobs.yaml").ok()
    }

    #[track_caller]
    pub fn submit(&self, words: &str) -> i64 {
        self.call(&format!("submit {words}")).ok().trim().parse().unwrap()
    }

    #[track_caller]
    pub fn show(&self, run: i64) -> Value {
        self.call(&format!("runs show {run} --json")).json()
    }

    /// Such as `succeeded` or `timed_out`.
    pub fn state(record: &Value) -> String {
        record["state"].as_str().unwrap().split_once("_STATE_").unwrap().1.to_lowercase()
    }

    /// Waits for the run's end, which must be `expected`.
    #[track_caller]
    pub fn ends(&self, run: i64, expected: &str) -> Value {
        let shown = eventually("the run has ended", || {
            Some(self.show(run)).filter(|shown| shown["finishedAt"].is_string())
        });
        assert_eq!(Self::state(&shown), expected, "{shown:#}");
        shown
    }

    /// The newest thousand that `flags` select, oldest first.
    #[track_caller]
    pub fn runs(&self, flags: &str) -> Vec<Value> {
        let reply = self.call(&format!("runs list --json --limit 1000 {flags}")).json();
        reply["runs"].as_array().into_iter().flatten().rev().cloned().collect()
    }

    /// Makes `hold(n)` in `db` wait until `release(n)` is called here.
    pub fn hold(&self, lock: i32) {
        self.db.run(&format!(
            "create or replace function hold(n int) returns void language sql as 'select pg_advisory_xact_lock_shared(n)'; select pg_advisory_lock({lock})"
        ));
    }

    pub fn release(&self, lock: i32) {
        self.db.run(&format!("select pg_advisory_unlock({lock})"));
    }

    /// Waits until exactly `count` statements are in `hold`.
    #[track_caller]
    pub fn await_held(&self, count: usize) {
        let held =
            "select 1 from pg_stat_activity where datname = current_database() and wait_event = 'advisory'";
        until(&format!("{count} statements are held"), || self.db.rows(held).len() == count);
    }
}
