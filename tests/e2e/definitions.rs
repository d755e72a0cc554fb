//! The job file, its errors, and the examples.

use crate::support::{Db, Folder};

const VALID: &str = "\
connections:
  files: ./in
  db: out.db
jobs:
  nightly:
    schedule: \"0 2 * * *\"
    steps:
      copy:
        from: { connection: files, files: t.csv }
        to: { connection: db, table: t, mode: append }
      tidy:
        after: [copy]
        connection: db
        sql: delete from t where id = {{steps.copy.written}}
";

#[test]
fn a_mistake_is_shown_with_its_line_and_column() {
    let cases = [
        ("schedule:", "schedul:", "line 6, column 5: unknown key `schedul`", "did you mean `schedule`?"),
        (
            "mode: append",
            "mode: apend",
            "line 10, column 47: unknown value `apend`",
            "did you mean `append`?",
        ),
        (", mode: append", "", "line 10, column 9: `to` needs a `mode`", "`upsert`"),
        (
            "connection: files",
            "connection: file",
            "line 9, column 17: there is no connection `file`",
            "did you mean `files`?",
        ),
        ("0 2 * * *", "0 0 30 2 *", "line 6, column 5", "never fires"),
        (
            "\"0 2 * * *\"",
            "{ cron: '@daily', timezone: Europe/Roma }",
            "line 6, column 33",
            "did you mean `Europe/Rome`?",
        ),
        ("\"0 2 * * *\"", "*/5 * * * *", "line 6", "in quotes"),
        ("after: [copy]", "after: [tidy, copy]", "line 12, column 9", "waits for itself"),
        ("        after: [copy]\n", "", "line 13, column 9", "cannot see `steps.copy.written`"),
        ("{{steps.copy.written}}", "{{{query_date}}}", "line 14, column 9", "never pasted"),
        ("{{steps.copy.written}}", "{{params.id}}", "line 6, column 5", "no value for `params.id`"),
        ("files: t.csv", "table: t", "line 9, column 9", "is a folder"),
        (
            "files: t.csv }\n        to: { connection: db, table: t, mode: append",
            "files: t.csv, incremental: id }\n        to: { connection: db, table: t, mode: replace",
            "line 10, column 41",
            "`replace` with `incremental`",
        ),
        ("db: out.db", "db: { url: out.db, read_only: true }", "line 10, column 15", "`read_only`"),
        (
            "db: out.db",
            "db: { url: out.db, readonly: true }",
            "line 3, column 22",
            "did you mean `read_only`?",
        ),
        ("out.db", "'postgres://u:${TIDELOAD_TOKEN}@h/d'", "line 3, column 3", "own settings"),
        ("      tidy:", "      copy:", "line 11", "copy"),
    ];
    let folder = Folder::new();
    folder
        .write("jobs.yaml", VALID)
        .tideload(&["check", "jobs.yaml"])
        .says(&["1 job, 2 steps, 2 connections"]);
    for (from, to, place, words) in cases {
        assert!(VALID.contains(from));
        folder
            .write("jobs.yaml", VALID.replace(from, to))
            .tideload(&["check", "jobs.yaml"])
            .refuses(&[&format!("error: jobs.yaml, {place}"), words]);
    }
}

#[test]
fn an_invalid_file_runs_nothing_and_echoes_no_password() {
    let folder = Folder::new();
    folder.write("in/t.csv", "id\n1\n");
    let said = folder
        .run(&VALID.replace("  db: out.db", "  db: out.db\n  other: redis://me:hunter2@host/db"), "")
        .refuses(&["line 4", "no connector for redis://"]);
    assert!(!said.contains("hunter2") && !folder.path("out.db").exists());
}

#[test]
fn a_file_saved_on_windows_or_as_json_is_read() {
    let folder = Folder::new();
    let utf16: Vec<u8> = format!("\u{feff}{}", VALID.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for content in [
        utf16,
        format!("\u{feff}{VALID}").into(),
        br#"{"jobs": {"a": {"steps": {"b": {"sleep": "1s"}}}}}"#.into(),
    ] {
        folder.write("jobs.yaml", content).tideload(&["check", "jobs.yaml"]).says(&["is valid"]);
    }
}

#[test]
fn a_file_past_the_limits_is_refused() {
    let folder = Folder::new();
    folder
        .write("jobs.yaml", format!("{VALID}#{}", "x".repeat(3 << 20)))
        .tideload(&["check", "jobs.yaml"])
        .refuses(&["at most 2 MiB"]);
    folder.write("jobs.yaml", "[".repeat(100_000)).tideload(&["check", "jobs.yaml"]).refuses(&["line 1"]);
}

#[test]
fn placeholders_are_read_and_paths_start_at_the_file() {
    let (folder, target) = (Folder::new(), Db::postgres());
    let (server, name) = target.url.rsplit_once('/').unwrap();
    let jobs = VALID.replace(
        "out.db",
        &format!(
            "{}:${{PASSWORD}}@127{}/${{file:name.txt}}",
            "postgres://postgres",
            server.split_once("@127").unwrap().1
        ),
    );
    folder
        .write("etl/jobs.yaml", jobs)
        .write("etl/name.txt", format!("{name}\n"))
        .write("etl/in/t.csv", "id\n1\n2\n");
    folder
        .tideload(&["run", "etl/jobs.yaml"])
        .fails(&["connection `db`: the environment variable PASSWORD is not set"]);
    folder.with("PASSWORD", "p@ss/#?").tideload(&["run", "etl/jobs.yaml"]).says(&["2 written"]);
    assert_eq!(target.line("select id from t"), "1");
}

#[test]
fn a_parameter_cannot_lead_out_of_the_folder_or_into_the_sql() {
    for db in [Db::postgres(), Db::sqlite()] {
        db.run("create table t (v text); insert into t values ('a'), ('b''; drop table t; --')");
        let folder = Folder::new().with("DB", &db.url);
        folder.write("jobs.yaml", r#"
connections: { db: "${DB}", files: ./in }
jobs:
  bound:
    steps:
      read: { from: { connection: db, query: "select v from t where v = '{{params.v}}'", where: "v like '%{{params.v}}'" }, to: { connection: db, table: u, mode: append } }
      write: { after: read, connection: db, sql: "insert into u values ({{params.v}})" }
  files:
    steps:
      read: { from: { connection: files, files: "{{params.v}}" }, to: { connection: db, table: u, mode: append } }
"#);
        folder.tideload(&["run", "jobs.yaml", "bound", "--param", "v=b'; drop table t; --"]).ok();
        assert_eq!(db.rows("select u.v from u join t on t.v = u.v"), ["b'; drop table t; --"; 2]);
        folder
            .tideload(&["run", "jobs.yaml", "files", "--param", "v=../jobs.yaml"])
            .fails(&["leads outside"]);
        folder.tideload(&["run", "jobs.yaml", "files", "--param", "w=1"]).refuses(&["no parameter `w`"]);
    }
}

#[test]
fn the_quickstart_runs_and_then_appends_only_a_new_order() {
    let folder = Folder::new();
    let example = |name: &str| {
        std::fs::read_to_string(format!("{}/examples/quickstart/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    for name in ["data/plants.csv", "data/orders.csv"] {
        folder.write(name, example(name));
    }
    folder.run(&example("jobs.yaml"), "").says(&["orders: 8 read: 8 written", "run 1 of nursery: succeeded"]);
    folder.write("data/orders.csv", example("data/orders.csv") + "1009,2026-03-12 08:45:00,0103,2,\n");
    folder.run(&example("jobs.yaml"), "").says(&["orders: 3 read: 1 written, 2 unchanged"]);
    let shop = rusqlite::Connection::open(folder.path("shop.db")).unwrap();
    assert_eq!(
        shop.query_one("select takings from takings where name = 'Lemon tree'", [], |row| row
            .get::<_, f64>(0)),
        Ok(96.0)
    );
}

#[test]
fn a_terminal_gets_a_progress_bar_and_a_pipe_does_not() {
    let (folder, source) = (Folder::new(), Db::postgres());
    let query = "select repeat('x', 1000) as a, pg_sleep(0.001)::text as b from generate_series(1, 1000)";
    let command = format!(
        "{} load {} out.db --to-table t --mode append --query \"{query}\"",
        env!("CARGO_BIN_EXE_tideload"),
        source.url
    );
    let on_terminal = std::process::Command::new("script")
        .args(["-qec", &command, "/dev/null"])
        .env("TERM", "xterm")
        .current_dir(folder.path(""))
        .output()
        .unwrap();
    let drawn = String::from_utf8_lossy(&on_terminal.stdout);
    assert!(
        drawn.contains("reading ") && drawn.contains("\x1b[") && drawn.contains("1,000 read: 1,000 written"),
        "{drawn}"
    );
    let piped = folder.tideload(&[
        "load",
        &source.url,
        "out.db",
        "--to-table",
        "t",
        "--mode",
        "append",
        "--query",
        query,
    ]);
    assert_eq!((piped.stderr.as_str(), piped.stdout.lines().count()), ("", 1));
}

#[test]
fn the_schema_takes_the_examples_and_not_a_misspelt_key() {
    let folder = Folder::new();
    folder.write("schema.json", folder.call("schema").ok()).write("wrong.yaml", "jobs: { j: { step: {} } }");
    let script = "import glob, json, jsonschema, sys, yaml
is_valid = lambda path: jsonschema.Draft202012Validator(json.load(open(sys.argv[1] + '/schema.json'))).is_valid(yaml.safe_load(open(path)))
examples = glob.glob('examples/*/*.yaml')
print(len(examples) > 2, [path for path in examples if not is_valid(path)], is_valid(sys.argv[1] + '/wrong.yaml'))";
    let mut python = std::process::Command::new("target/python/bin/python");
    let ran = python
        .args(["-c", script])
        .arg(folder.path(""))
        .output()
        .expect("scripts/install-tools makes target/python");
    assert_eq!(crate::support::Ran::from(ran).ok(), "True [] False\n");
}
