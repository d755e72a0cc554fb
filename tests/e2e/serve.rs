//! One machine: `tideload serve`.

use std::os::unix::fs::PermissionsExt;

use crate::support::{Cluster, Folder, Process, free_port, until};

#[test]
fn serve_fires_its_file_finds_its_token_and_keeps_its_runs_over_a_crash() {
    let port = free_port();
    let address = format!("127.0.0.1:{port}");
    let folder = Folder::new()
        .with("TIDELOAD_LISTEN", &address)
        .with("TIDELOAD_SERVER", &format!("http://{address}"))
        .with("TIDELOAD_LEASE", "3s");
    folder.write("t.csv", "id\n1\n2\n").write(
        "jobs.yaml",
        "connections: { here: ., db: out.db }
jobs:
  copy: { steps: { s: { from: { connection: here, files: t.csv }, to: { connection: db, table: t, mode: append } } } }
  tick: { schedule: '* * * * * *', pool: other, steps: { s: { sleep: 0s } } }",
    );
    let start = |environment| {
        let serve = Process::start(&folder, &["serve", "jobs.yaml"], environment);
        serve.await_log("job tick: ");
        serve
    };
    let mut serve = start(&[("CRASH_AT", "after_commit")]);
    assert_eq!(folder.path(".tideload/token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    until("cron has fired", || folder.tideload(&["runs", "list"]).ok().contains("succeeded"));
    // It may crash before it has answered.
    let _ = folder.tideload(&["submit", "copy", "--idempotency-key", "k"]);
    serve.await_exit();

    let mut serve = start(&[]);
    folder.tideload(&["submit", "copy", "--idempotency-key", "k", "--wait"]).says(&["2 read: 2 written"]);
    let out = rusqlite::Connection::open(folder.path("out.db")).unwrap();
    assert_eq!(out.query_one("select count(*) from t", [], |row| row.get(0)), Ok(2));
    assert!(Cluster::get(port, "/readyz").starts_with("HTTP/1.1 200"));
    serve.signal("TERM");
    assert!(serve.await_exit().success());
    folder.tideload(&["jobs", "list"]).fails(&[&format!("cannot reach a scheduler at http://{address}")]);
}

#[test]
fn the_token_does_not_cross_a_network_unencrypted_by_default() {
    Folder::new().tideload(&["serve", "--listen", "0.0.0.0:0"]).refuses(&["TIDELOAD_PLAINTEXT"]);
}
