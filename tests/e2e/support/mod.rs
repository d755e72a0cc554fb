//! What the tests share: servers, databases, a folder to run the binary in, and a cluster.

mod browser;
mod buckets;
mod cluster;
mod database;
mod folder;
mod greenplum;
mod http;
mod servers;
mod webhook;

use std::time::{Duration, Instant};

pub use browser::Browser;
pub use buckets::Lake;
pub use cluster::{Cluster, Process, Store};
pub use database::Db;
pub use folder::{Folder, Ran};
pub use greenplum::Greenplum;
pub use http::{Request, Response, Server, form};
pub use servers::{Broker, MariaDb, Postgres, free_port};
pub use webhook::Webhook;

pub fn http_client() -> reqwest::blocking::Client {
    let client =
        reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(120));
    client.redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

/// Waits for `probe` to give something. The limit is there to end a test that hangs, not to time it.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// Makes a module of tests for each case, from functions that take the case's values.
macro_rules! for_each {
    ({ $($case:ident: $values:tt),+ $(,)? } $tests:tt) => {
        $(crate::support::for_each!(@case $case $values $tests);)+
    };
    (@case $case:ident $values:tt { $($test:ident),+ $(,)? }) => {
        mod $case {
            use super::*;
            $(#[test] fn $test() { super::$test $values })+
        }
    };
}

/// The same tests on the scheduler's two stores.
macro_rules! on_both_stores {
    ($($test:ident),+ $(,)?) => {
        crate::support::for_each!({ postgres: (Store::Postgres), sqlite: (Store::Sqlite) } { $($test),+ });
    };
}

/// The same tests on each database, natively and through its ODBC driver.
macro_rules! on_every_database {
    ($($test:ident),+ $(,)?) => {
        crate::support::for_each!({
            mariadb: (Db::mariadb()),
            postgres: (Db::postgres()),
            sqlite: (Db::sqlite()),
            mariadb_by_odbc: (Db::mariadb().by_odbc()),
            postgres_by_odbc: (Db::postgres().by_odbc()),
            sqlite_by_odbc: (Db::sqlite().by_odbc()),
        } { $($test),+ });
    };
}

/// The same tests on a folder and on each kind of bucket.
macro_rules! on_every_store {
    ($($test:ident),+ $(,)?) => {
        crate::support::for_each!({ folder: (Lake::folder()), s3: (Lake::s3()), azure: (Lake::azure()), gcs: (Lake::gcs()) } { $($test),+ });
    };
}

pub(crate) use {for_each, on_both_stores, on_every_database, on_every_store};
