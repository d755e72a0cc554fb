//! What earlier releases have stored, as in tests/fixtures; and a store that is restored from a backup.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Broker, Cluster, Folder, Store, on_both_stores};

on_both_stores!(a_store_of_each_format_opens_whole);

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn text(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

fn a_store_of_each_format_opens_whole(store: Store) {
    let first = text("store-2.sql") + "drop table inputs; delete from format where version = 2;";
    for (format, script) in [(1, first), (2, text("store-2.sql")), (3, text("store-3.sql"))] {
        let mut cluster = Cluster::stopped(store, &Broker::shared_url(), 1);
        cluster.set("TIDELOAD_RETENTION", "99years");
        cluster.tamper(&format!(
            "{}{script}",
            if store == Store::Postgres { "create schema tideload_scheduler;" } else { "" }
        ));
        cluster.start_schedulers();
        cluster.call("jobs list").says(&["copy", "later", "paused"]);
        cluster.call("jobs show copy --version 1").says(&["incremental"]);
        cluster.call("watermarks list").says(&["copy", "20"]);
        assert_eq!(cluster.show(1)["counts"]["written"], "2");
        assert_eq!(cluster.submit("copy --idempotency-key first"), 1);
        let _worker = cluster.worker_with(&[("TIDELOAD_POOL", "other")]);
        cluster.ends(2, "succeeded");
        cluster.ends(3, "succeeded");
        assert_eq!(cluster.submit("later"), 4);
        assert_eq!(cluster.call("tokens list").ok().contains("viewer"), format >= 3);
    }
}

/// The fixtures have loaded the first two rows, by the same job. A watermark knows its source by its address,
/// and this one is the same in any folder.
fn with_a_third_row() -> Folder {
    let folder = Folder::new()
        .with("FROM", "odbc:Driver=SQLite3;Database=source.db")
        .with("TO", "target.db")
        .with("LAKE", "lake");
    let rows = "create table a (id integer, at integer); insert into a values (1, 10), (2, 20), (3, 30)";
    rusqlite::Connection::open(folder.path("source.db")).unwrap().execute_batch(rows).unwrap();
    folder.write("jobs.yaml", text("jobs.yaml"));
    folder
}

#[test]
fn a_destination_goes_on_from_its_state() {
    let folder = with_a_third_row();
    let target = rusqlite::Connection::open(folder.path("target.db")).unwrap();
    target.execute_batch(&text("destination-1.sql")).unwrap();
    folder.call("run jobs.yaml copy").says(&["1 written"]);
    assert_eq!(
        target.query_one("select group_concat(id) from b", [], |row| row.get(0)),
        Ok("1,2,3".to_owned())
    );
}

#[test]
fn a_dataset_goes_on_from_its_manifest_and_a_later_one_is_left_alone() {
    let folder = with_a_third_row();
    let shell = |script: &str| {
        crate::support::Ran::from(
            Command::new("sh").args(["-c", script]).current_dir(folder.path("")).output().unwrap(),
        )
        .ok()
    };
    shell(&format!("cp -R '{}' lake", fixture("dataset-1").display()));
    folder.call("run jobs.yaml land").says(&["1 written"]);
    folder.call("run jobs.yaml publish").says(&["3 written"]);

    shell(
        r#"for manifest in lake/b/_tideload/*/0*.json; do echo '{"format": 2, "parts": 0}' > $manifest; done"#,
    );
    let all = || shell("find lake -type f | sort | xargs cksum");
    let before = all();
    folder.call("run jobs.yaml land").fails(&["has format 2", "upgrade Tideload"]);
    assert_eq!(all(), before);
}

#[test]
fn an_old_backup_of_the_store_doubles_no_row() {
    let mut cluster = Cluster::start(Store::Sqlite);
    let _worker = cluster.worker();
    cluster.db.run("create table a (id int, at int); insert into a values (1, 10)");
    cluster.apply("jobs: { j: { steps: { s: { from: { connection: db, table: a, incremental: at }, to: { connection: db, table: b, mode: append } } } } }");
    cluster.call("submit j --wait").ok();
    // The backup has a run that is under way, and that goes on to commit.
    cluster.db.run("insert into a values (2, 20); begin; lock table a");
    let under_way = cluster.submit("j");
    cluster.tamper(&format!("vacuum into '{}'", cluster.path("backup.db").display()));
    cluster.db.run("commit");
    cluster.ends(under_way, "succeeded");
    cluster.db.run("insert into a values (3, 30)");
    cluster.call("submit j --wait").ok();

    cluster.schedulers[0] = None;
    cluster.set("TIDELOAD_DATABASE_URL", "sqlite://backup.db");
    cluster.start_schedulers();
    cluster.db.run("insert into a values (4, 40)");
    assert_eq!(cluster.submit("j"), under_way + 1);
    cluster.ends(under_way + 1, "succeeded");
    assert_eq!(cluster.db.rows("select id from b order by id"), ["1", "2", "3", "4"]);
}
