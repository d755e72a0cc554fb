//! The ways that only a large load takes, and large rows.

use crate::support::{Db, Folder};

const ROWS: usize = 30_000;

/// A folder with `t.csv`, of more than 4 MB.
fn folder(last: &str) -> Folder {
    let (folder, filler) = (Folder::new(), "x".repeat(120));
    let rows: String = (1..ROWS).map(|n| format!("{n},{n:032x},{filler}\n")).collect();
    folder.write("t.csv", format!("id,token,note\n{rows}{last}\n"));
    folder
}

const GOOD: &str = "0,{A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11},last";

#[test]
fn a_large_append_is_all_or_nothing_and_names_a_refused_row() {
    let db = Db::postgres();
    db.run("create table t (serial serial, id int check (id >= 0), token uuid, note text); insert into t (id) values (7)");
    folder("-1,,bad").load("t.csv", &db.url, "--mode append").fails(&["t.csv, line 30001", "t_id_check"]);
    folder("0,none,bad")
        .load("t.csv", &db.url, "--mode append")
        .fails(&["t.csv, line 30001", "\"none\" is not a UUID"]);
    assert_eq!(
        folder(GOOD).with("CRASH_AT", "before_commit").load("t.csv", &db.url, "--mode append").status,
        None
    );
    assert_eq!(db.line("select count(*) from t"), "1");
    folder(GOOD).load("t.csv", &db.url, "--mode append").says(&["30,000 read: 30,000 written"]);
    assert_eq!(
        db.line("select token from t order by serial desc limit 1"),
        "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    );
}

#[test]
fn a_large_replace_keeps_all_that_the_table_has_and_shows_no_reader_an_empty_one() {
    let (folder, db) = (folder(GOOD), Db::postgres());
    let replace = || folder.load("t.csv", &db.url, "--mode replace").says(&["30,000 written; 2 removed"]);
    let make = |more: &str| {
        db.run(&format!("drop table if exists t cascade; create table t (id int, token uuid, note text); insert into t (id) values (1), (2); {more}"));
        db.line("select 't'::regclass::oid")
    };
    let (plain, early) = (make("analyze t"), Db::at(&db.url));
    replace();
    assert_ne!(db.line("select 't'::regclass::oid"), plain);
    assert_eq!(db.line("select count(*) from pg_stats where tablename = 't'"), "3");

    for look in ["repeatable read; select 1", "read committed; select from t"] {
        let read = make("");
        early.run(&format!("begin isolation level {look}"));
        replace();
        assert_eq!(
            early.line("select count(*) from t"),
            if look.starts_with("repeatable") { "2" } else { "30000" }
        );
        assert_eq!(db.line("select 't'::regclass::oid"), read);
        early.run("commit");
    }

    for more in [
        "create view v as table t",
        "grant select on t to public",
        "comment on table t is 'ours'",
        "create index on t (id)",
        "alter table t alter id set not null",
        "alter table t set (fillfactor = 80)",
        "create function f(t) returns int language sql as 'select 1'",
    ] {
        let before = make(more);
        replace();
        assert_eq!(
            db.line("select 't'::regclass::oid, count(*) from t"),
            format!("{before}|30000"),
            "{more}"
        );
    }
    for more in ["", "create index on t (id)"] {
        make(more);
        folder.load("t.csv", &db.url, "--mode replace --where id<0").fails(&["would delete all the rows"]);
        assert_eq!(db.line("select count(*) from t"), "2");
    }
    assert_eq!(db.tables(), ["_tideload_state", "_tideload_window", "t"]);
}

#[test]
fn tasks_with_large_rows_take_turns_and_all_end() {
    let (db, other, folder) = (Db::postgres(), Db::mariadb(), Folder::new());
    let big = |n: usize| format!("{n},{}\n", "y".repeat(5 << 20));
    folder.write("t.csv", format!("id,body\n{}2,small\n{}", big(1), big(3)));
    folder.load("t.csv", &db.url, "").ok();
    let steps: Vec<String> = [("in, files: t.csv", "db"), ("db, table: t", "db"), ("db, table: t", "other"), ("in, files: t.csv", "other")]
        .iter()
        .enumerate()
        .map(|(n, (from, to))| format!("s{n}: {{ from: {{ connection: {from} }}, to: {{ connection: {to}, table: t{n}, mode: append }} }}"))
        .collect();
    let jobs = format!(
        "connections: {{ in: ., db: '{}', other: '{}' }}\njobs: {{ j: {{ steps: {{ {} }} }} }}",
        db.url,
        other.url,
        steps.join(", ")
    );
    folder.run(&jobs, "").says(&["12 read: 12 written"]);
    for (db, table) in [(&db, "t0"), (&db, "t1"), (&other, "t2"), (&other, "t3")] {
        assert_eq!(db.line(&format!("select length(body) from {table} order by id")), "5242880 5 5242880");
    }
}

#[test]
fn statements_that_are_sent_together_keep_their_order_and_blame_the_right_record() {
    let db = Db::postgres();
    db.run("create table seen (turn serial, id int check (id <> 2500))");
    let folder = Folder::new().with_step(&db, "from: { connection: in, files: t.csv }, to: { connection: out, sql: 'insert into seen (id) values ({{record.id}})' }");
    folder.write("t.csv", format!("id\n{}", (1..=3000).map(|n| format!("{n}\n")).collect::<String>()));
    folder.call("run jobs.yaml").fails(&["t.csv, line 2501", "seen_id_check"]);
    db.run("alter table seen drop constraint seen_id_check; truncate seen restart identity");
    folder.call("run jobs.yaml").ok();
    assert_eq!(db.line("select count(*) from seen where turn = id"), "3000");
}
