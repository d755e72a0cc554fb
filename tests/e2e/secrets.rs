//! A secret is read by the worker that needs it, and goes nowhere else.

use crate::support::{Cluster, Db, Folder, Response, Server, Store, free_port, until};
use crate::telemetry::Collector;

const SECRET: &str = "pl4nted";

#[test]
fn a_secret_in_each_kind_of_connection_is_in_no_output_and_no_stored_byte() {
    let (collector, closed) = (Collector::start(), free_port());
    let mut cluster = collector.cluster();
    // It says back all that it was sent.
    let echo = Server::start(|request| Response::new(400, request.whole()));
    let (api, my) = (&echo.url, Db::mariadb());
    let with_user = |url: &str| {
        format!("{}://nobody:${{S}}@{}", url.split_once("://").unwrap().0, url.rsplit_once('@').unwrap().1)
    };
    let (table, files, records) = ("table: t", "files: a.csv", "path: /a");
    let kinds = [
        (format!("'{}'", with_user(&cluster.db.url)), table),
        (format!("'{}'", with_user(&my.url)), table),
        (format!("'postgres://u:${{file:secret.txt}}@127.0.0.1:{closed}/d'"), table),
        ("'${WHOLE}'".to_owned(), table),
        ("'${BROKEN}'".to_owned(), table),
        ("'odbc:Driver=none;UID=u;PWD=${S}'".to_owned(), table),
        (format!("'odbc:Driver=PostgreSQL Unicode;Server=127.0.0.1;Port={closed};UID=u;PWD=${{S}}'"), table),
        (format!("{{ url: 's3://bucket', endpoint: '{api}' }}"), files),
        (format!("{{ url: '{api}', auth: {{ bearer: '${{S}}' }} }}"), records),
        (format!("{{ url: '{api}', auth: {{ basic: {{ user: u, password: '${{S}}' }} }} }}"), records),
        (format!("{{ url: '{api}', auth: {{ api_key: {{ param: key, value: '${{S}}' }} }} }}"), records),
        (
            format!(
                "{{ url: '{api}', auth: {{ oauth2: {{ token_url: '{api}/token', client_id: c, client_secret: '${{S}}' }} }} }}"
            ),
            records,
        ),
    ];
    let connections: String =
        kinds.iter().enumerate().map(|(n, (url, _))| format!("  c{n}: {url}\n")).collect();
    let step = |(n, (_, from)): (usize, &(String, &str))| {
        format!(
            "      s{n}: {{ from: {{ connection: c{n}, {from} }}, to: {{ connection: db, table: t, mode: append }} }}\n"
        )
    };
    let steps: String = kinds.iter().enumerate().map(step).collect();
    cluster.set("RUST_LOG", "trace");
    cluster.start_schedulers();
    cluster.write("secret.txt", SECRET).write("a.csv", "");
    let mut said = cluster.apply(&format!(
        "connections:\n  db: '${{DB}}'\n  hook: '${{HOOK}}'\n{connections}jobs:\n  j:\n    retries: 0\n    notify: [{{ when: failed, connection: hook }}]\n    steps:\n{steps}"
    ));
    let worker = cluster.worker_with(&[
        ("S", SECRET),
        ("WHOLE", &format!("mysql://u:{SECRET}@127.0.0.1:{closed}/d")),
        ("BROKEN", &format!("postgres://u:{SECRET}@127.0.0.1:port/d?sslmode=maybe")),
        ("HOOK", &format!("{api}/hooks/{SECRET}")),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
    ]);
    let run = cluster.submit("j");
    cluster.ends(run, "failed");
    let failed = || {
        cluster.show(run)["tasks"].as_array().unwrap().iter().filter(|task| task["error"].is_object()).count()
    };
    until("each step and the notification have failed", || failed() == kinds.len() + 1);
    assert!(echo.requests().iter().filter(|request| request.whole().contains(SECRET)).count() >= 3);
    let tests = (0..kinds.len()).map(|n| format!("connections test c{n}"));
    for words in [
        &format!("runs show {run} --json"),
        &format!("runs logs {run}"),
        "jobs show j",
        "connections list",
        "audit",
    ]
    .map(str::to_owned)
    .into_iter()
    .chain(tests)
    {
        let ran = cluster.call(&words);
        said += &(ran.stdout + &ran.stderr);
    }
    until("the tasks' spans have come", || {
        collector.spans().iter().filter(|span| span.name == "task").count() > kinds.len()
    });
    let exported: String = collector.exports().iter().map(|request| request.whole()).collect();
    let scraped = cluster.http("GET", "/metrics").bearer_auth("test-token").send().unwrap().text().unwrap();
    let scheduler = cluster.schedulers[0].as_ref().unwrap().log();
    for (place, text) in [
        ("replies", said),
        ("worker", worker.log()),
        ("scheduler", scheduler),
        ("store", cluster.stored()),
        ("traces", exported),
        ("metrics", scraped),
    ] {
        // The second and third are `u:` and `c:` with the secret, in Base64.
        let leak = text
            .lines()
            .find(|line| [SECRET, "dTpwbDRudGVk", "YzpwbDRudGVk"].iter().any(|form| line.contains(form)));
        assert_eq!((leak, text.is_empty()), (None, false), "{place}");
    }
}

#[test]
fn apply_refuses_a_secret_that_is_spelled_out() {
    let cluster = Cluster::start(Store::Sqlite);
    for connection in [
        "'postgres://u:pl4nted@db/d'",
        "'mysql://u@db/d?password=pl4nted'",
        "'odbc:DSN=x;PWD=pl4nted'",
        "'https://pl4nted@api.example'",
        "'https://api.example?private_token=pl4nted'",
        "'https://hooks.example/pl4nted'",
        "{ url: 'https://api.example', auth: { oauth2: { token_url: 'https://u:pl4nted@id.example', client_id: c, client_secret: '${S}' } } }",
        "{ url: 'https://api.example', auth: { bearer: pl4nted } }",
        "'https://api.example?api_key=pl4nted'",
        "'https://hooks.example/pl4nted'\njobs: { j: { notify: [{ when: failed, connection: c }], steps: { s: { sleep: 0s } } } }",
    ] {
        cluster.write("jobs.yaml", format!("connections:\n  c: {connection}"));
        assert!(!cluster.call("apply jobs.yaml").refuses(&["${"]).contains(SECRET), "{connection}");
    }
}

#[test]
fn a_job_reads_neither_our_settings_nor_outside_its_folder() {
    let folder = Folder::new().with("TIDELOAD_TOKEN", SECRET);
    folder.write("in/a.csv", "n\n1\n").write("private.csv", "n\n2\n").write(".tideload/token", SECRET);
    let run = |url: &str, files: &str, file: &str| {
        let step = "{ from: { connection: c, files: '{{params.a}}' }, to: { connection: c, file: '{{params.b}}', mode: replace } }";
        let jobs = format!(
            "connections: {{ c: '{url}' }}\njobs: {{ j: {{ params: {{ a: '{files}', b: '{file}' }}, steps: {{ s: {step} }} }} }}"
        );
        let ran = folder.run(&jobs, "");
        assert!(!format!("{ran:?}").contains(SECRET), "{ran:?}");
        ran
    };
    run("in", "a.csv", "b.csv").ok();
    let private = folder.path("private.csv").display().to_string();
    for (files, file) in [
        ("../private.csv", "c.csv"),
        (".*/private.csv", "c.csv"),
        (&private, "c.csv"),
        ("a.csv", "../c.csv"),
        ("a.csv", &private),
    ] {
        assert_ne!(run("in", files, file).status, Some(0), "{files} {file}");
    }
    assert!(!folder.path("c.csv").exists() && !folder.path("in/c.csv").exists());
    rusqlite::Connection::open(folder.path("a.db")).unwrap().execute_batch("create table t (n)").unwrap();
    let sql = |sql: &str| {
        folder.run(&format!("connections: {{ c: a.db }}\njobs: {{ j: {{ steps: {{ s: {{ connection: c, transaction: false, sql: {sql:?} }} }} }} }}"), "")
    };
    sql("vacuum").ok();
    for outside in ["vacuum into 'b.db'", "attach 'b' || '.db' as b"] {
        sql(outside).fails(&["authoriz"]);
    }
    for url in ["${TIDELOAD_TOKEN}", "${file:/proc/self/environ}", "${file:in/../.tideload/token}"] {
        assert_ne!(run(url, "a.csv", "b.csv").status, Some(0), "{url}");
    }
}
