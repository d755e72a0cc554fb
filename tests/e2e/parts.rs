//! `from.parts`: one source read by several workers, and committed once.

use crate::support::{
    Cluster, Db, Folder, Lake, Store, on_both_stores, on_every_database, on_every_store, until,
};

const ALL: &str = "select count(*), count(distinct id), sum(id) from";

/// Ids from 1 to 990, and ten far beyond.
fn skewed(db: &Db) {
    db.run(
        "create table src (id bigint primary key, name varchar(20), stamp bigint);
         insert into src with recursive s (n) as (select 1 union all select n + 1 from s where n < 1000)
         select case when n > 990 then n * 1000000 else n end, 'n' || n, n from s",
    );
}

fn is_tidy(db: &Db) -> bool {
    let tables = db.tables();
    !tables.iter().any(|table| table.starts_with("_tideload_parts") || table.starts_with("_tideload_stage"))
        && db.line("select count(*) from _tideload_state where name like 'memo:parts %' or name like 'memo:division %'") == "0"
}

fn a_table_is_read_in_equal_parts_however_its_keys_are_spread(source: Db) {
    skewed(&source);
    let (target, folder) = (Db::postgres(), Folder::new());
    let parts = [
        "part 1 of 4: 250 staged",
        "part 2 of 4: 250 staged",
        "part 3 of 4: 250 staged",
        "part 4 of 4: 250 staged",
    ];
    folder
        .load(&source.url, &target.url, "--table src --set from.parts=4")
        .says(&[&parts[..], &["1,000 read: 1,000 written"]].concat());
    assert_eq!(target.rows("select * from src order by id"), source.rows("select * from src order by id"));

    source.run("update src set name = 'new' where id = 600; delete from src where id = 2");
    let again = folder.load(
        &source.url,
        &target.url,
        "--table src --mode replace --where stamp>0 --set from.parts=3",
    );
    again.says(&["part 3 of 3: 333 staged", "999 read: 1 written, 998 unchanged; 1 removed"]);
    assert_eq!(target.rows("select * from src order by id"), source.rows("select * from src order by id"));
    assert!(is_tidy(&target));
}

fn a_key_of_several_columns_is_divided_within_its_first(source: Db) {
    source.run(
        "create table src (tenant varchar(9), day date, id int, primary key (tenant, day, id));
         insert into src with recursive s (n) as (select 1 union all select n + 1 from s where n < 900)
         select case when n > 890 then 'o''b' when n < 9 then '10' else 'big' end, '2026-01-31', n from s"
            .replace("'2026-01-31'", if source.is_postgres() { "date '2026-01-31'" } else { "'2026-01-31'" })
            .as_str(),
    );
    let target = Db::postgres();
    Folder::new()
        .load(&source.url, &target.url, "--table src --set from.parts=3")
        .says(&["2 of 3: 300 staged", "3 of 3: 300 staged"]);
    assert_eq!(target.line(&format!("{ALL} src")), "900|900|405450");
}

fn parts_share_one_watermark(target: Db) {
    let (source, folder) = (Db::postgres(), Folder::new());
    skewed(&source);
    let load = || {
        folder.load(
            &source.url,
            &target.url,
            "--table src --mode append --incremental stamp --set from.parts=2",
        )
    };
    let is_file = !target.is_postgres() && !target.is_mariadb();
    load().says(&[
        "1,000 written",
        "stamp = 1000",
        if is_file { "one worker read it all" } else { "part 2 of 2: 500 staged" },
    ]);
    source.run("insert into src select n, 'late', 1000 + n % 2 from generate_series(2001, 2009) n");
    load().says(&[
        "10 read: 9 written, 1 unchanged",
        if is_file { "one worker" } else { "part 1 of 2: 5 staged" },
    ]);
    assert_eq!(target.line(&format!("{ALL} src")), source.line(&format!("{ALL} src")));
    assert!(is_tidy(&target));
}

on_every_database!(
    a_table_is_read_in_equal_parts_however_its_keys_are_spread,
    a_key_of_several_columns_is_divided_within_its_first,
    parts_share_one_watermark,
);

#[test]
fn what_cannot_be_divided_is_read_by_one_worker_or_refused_with_the_reason() {
    let (source, target, folder) = (Db::sqlite(), Db::postgres(), Folder::new());
    source.run(
        "create table bare (id int); insert into bare values (1), (1);
         create table loose (id text primary key); insert into loose values (null), ('a'), (null), ('b'), ('c'), ('d')",
    );
    let load = |flags: &str| folder.load(&source.url, &target.url, &format!("--set from.parts=2 {flags}"));
    load("--table bare").says(&["one worker read it all, since bare has no primary key", "2 written"]);
    load("--table loose --mode append").says(&["part 1 of 2: 4 staged", "6 written"]);
    load("--table bare --set on_bad_row=reject").refuses(&["`parts` cannot keep rejects"]);
    load("--table *").refuses(&["`parts` is for one table"]);
    load("--table bare --set from.parts=65").refuses(&["from 1 to 64"]);
}

fn files_are_divided_and_keep_their_order(lake: Lake) {
    let (target, folder) = (Db::postgres(), lake.client());
    for n in 1..=6 {
        folder
            .write("t.csv", format!("id,price\n{n},1.5\n0,{n}.25\n"))
            .load("t.csv", &format!("{}in/{n}.csv", lake.url), "")
            .ok();
    }
    let step = "from: { connection: lake, files: 'in/*.csv', parts: 3, only_new: true }, to: { connection: out, table: t, mode: upsert, key: id }";
    let jobs = format!(
        "connections: {{ lake: '{}', out: '{}' }}\njobs: {{ j: {{ steps: {{ s: {{ {step} }} }} }} }}",
        lake.url, target.url
    );
    folder.run(&jobs, "").says(&["part 3 of 3: 4 staged", "12 read: 7 written, 5 superseded"]);
    assert_eq!(target.line("select price from t where id in (0, 1) order by id"), "6.25 1.5");
    folder.run(&jobs, "").says(&["0 new files of 6"]);
    assert!(is_tidy(&target));
}

on_every_store!(files_are_divided_and_keep_their_order);

#[test]
fn a_late_surprise_in_one_part_gives_the_types_that_one_worker_would_find() {
    let (target, folder) = (Db::postgres(), Folder::new());
    let rows = |last: &str| format!("id,code\n{}0,{last}\n", "1,2\n".repeat(100_000));
    folder.write("a.csv", rows("3")).write("b.csv", rows("x3"));
    folder
        .load("*.csv", &target.url, "--to-table t --set from.parts=2")
        .says(&["part 2 had other columns, types", "200,002 written"]);
    assert_eq!(target.types("t"), ["bigint", "text"]);
    assert!(is_tidy(&target));
}

#[test]
fn parquet_files_are_divided_and_a_refused_row_is_named_by_its_file() {
    let (target, folder) = (Db::postgres(), Folder::new());
    for (name, rows) in [("a", "1\n2"), ("b", "3\n-4")] {
        folder.write("in.csv", format!("id\n{rows}\n")).load("in.csv", &format!("{name}.parquet"), "").ok();
    }
    let load = || folder.load("*.parquet", &target.url, "--to-table t --mode append --set from.parts=2");
    target.run("create table t (id int check (id > 0))");
    load().fails(&["b.parquet, row 2", "Nothing was written"]);
    target.run("alter table t drop constraint t_id_check");
    load().says(&["part 2 of 2: 2 staged", "4 written"]);
    assert!(is_tidy(&target));
}

/// The rows from 800 on, which are the last part's, wait for `release(1)`.
fn cluster(store: Store) -> Cluster {
    let cluster = Cluster::start(store);
    skewed(&cluster.db);
    cluster.hold(1);
    cluster.db.run(
        "create function passes(id bigint) returns boolean language plpgsql cost 1000 as $$ begin
           if id >= 800 and current_setting('application_name') like 'tideload read%' then perform hold(1); end if;
           return true;
         end $$",
    );
    cluster.apply(
        "jobs: { j: { steps: { s: { from: { connection: db, table: src, where: passes(id), parts: 4 }, to: { connection: db, table: t, mode: append } } } } }",
    );
    cluster
}

fn await_three_parts(cluster: &Cluster, run: i64) {
    cluster.await_held(1);
    until("three parts are staged", || {
        cluster.call(&format!("runs show {run}")).ok().matches("of 4: 250 staged").count() == 3
    });
}

fn attempts(run: &serde_json::Value) -> Vec<usize> {
    run["tasks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|task| task["attempts"].as_array().map_or(0, Vec::len))
        .collect()
}

fn when_a_worker_dies_only_its_part_is_repeated(store: Store) {
    let cluster = cluster(store);
    let (worker, run) = (cluster.worker(), cluster.submit("j"));
    await_three_parts(&cluster, run);
    assert!(!cluster.db.has("t"));
    drop(worker);
    cluster.release(1);
    cluster.worker_with(&[("CRASH_AT", "staged")]).await_exit();
    let _worker = cluster.worker();
    assert_eq!(attempts(&cluster.ends(run, "succeeded")), [3, 1, 1, 1, 2]);
    assert_eq!(cluster.db.line(&format!("{ALL} t")), cluster.db.line(&format!("{ALL} src")));
    assert!(is_tidy(&cluster.db));
}

fn a_cancelled_or_failed_run_leaves_no_staging_and_can_be_retried(store: Store) {
    let cluster = cluster(store);
    let (_worker, run) = (cluster.worker(), cluster.submit("j"));
    await_three_parts(&cluster, run);
    cluster.call(&format!("runs cancel {run}")).ok();
    cluster.ends(run, "cancelled");
    assert!(is_tidy(&cluster.db) && !cluster.db.has("t"));

    cluster.release(1);
    cluster
        .db
        .run("create table t (id int, name text, stamp int); insert into src values (5000000000, 'wide', 1)");
    cluster.call(&format!("runs retry {run} --wait")).fails(&["id = 5000000000", "Nothing was written"]);
    assert!(is_tidy(&cluster.db));
    cluster.db.run("alter table t alter id type bigint");
    cluster.call(&format!("runs retry {run} --wait")).says(&["1,001 read: 1,001 written"]);
}

mod on_store {
    use super::*;

    on_both_stores!(
        when_a_worker_dies_only_its_part_is_repeated,
        a_cancelled_or_failed_run_leaves_no_staging_and_can_be_retried
    );
}

#[test]
fn the_commit_finds_rows_that_staging_has_lost() {
    let cluster = cluster(Store::Sqlite);
    let (_worker, run) = (cluster.worker(), cluster.submit("j"));
    await_three_parts(&cluster, run);
    let staging = cluster
        .db
        .line("select relname from pg_class where relname like '\\_tideload\\_parts%' and relkind = 'r'");
    cluster.db.run(&format!("delete from {staging} where id = 300"));
    cluster.release(1);
    cluster.ends(run, "succeeded");
    cluster.call(&format!("runs show {run}")).says(&["part 2 staged 250 rows, and 249 are there"]);
    assert_eq!(cluster.db.line(&format!("{ALL} t")), cluster.db.line(&format!("{ALL} src")));
}

#[test]
fn a_number_that_a_late_part_sees_does_not_carry_the_bound_past_an_early_part() {
    let (source, cluster) = (Db::mariadb(), Cluster::start(Store::Sqlite));
    skewed(&source);
    let step = "from: { connection: src, table: src, parts: 2, incremental: { column: stamp, look_back: 5 } }, to: { connection: db, table: t, mode: upsert }";
    cluster.apply(&format!(
        "connections: {{ db: '${{DB}}', src: '{}' }}\njobs: {{ j: {{ steps: {{ s: {{ {step} }} }} }} }}",
        source.url
    ));
    let (worker, run) =
        (cluster.worker_with(&[("FREEZE_AT", "part"), ("TIDELOAD_SLOTS", "1")]), cluster.submit("j"));
    worker.await_freeze();
    source.run("update src set stamp = 2000 where id = 1; update src set stamp = 3000 where id = 900");
    worker.signal("CONT");
    cluster.ends(run, "succeeded");
    cluster.call("submit j --wait").ok();
    assert_eq!(cluster.db.line("select stamp from t where id in (1, 900) order by id"), "2000 3000");
}

#[test]
fn the_next_load_removes_what_a_killed_command_has_staged() {
    let db = Db::postgres();
    skewed(&db);
    let flags = "--table src --to-table t --set from.parts=2";
    assert_eq!(Folder::new().with("CRASH_AT", "staged").load(&db.url, &db.url, flags).status, None);
    assert!(!is_tidy(&db));
    Folder::new().load(&db.url, &db.url, "--table src --to-table other").ok();
    assert!(is_tidy(&db));
}
