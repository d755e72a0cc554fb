//! The console: in a browser, and as requests that no page of ours would send.

use crate::support::{Browser, Cluster, Db, Folder, Process, Store, free_port};

const MARKUP: &str = "<img src=x onerror=window.hacked=1>";

#[test]
fn a_load_is_made_in_the_form_run_and_its_reject_corrected() {
    let (source, target, port) = (Db::postgres(), Db::postgres(), free_port());
    let table = format!("orders {MARKUP}");
    source.run(&format!(
        r#"create table other (id int); create table "{table}" (id int primary key, "<b>qty" text, note text, hidden text);
        insert into "{table}" values (1, '5', '{MARKUP}', 'x'), (2, 'five', '</textarea>{MARKUP}', 'x'), (3, '7', 'draft', 'x')"#
    ));
    let folder = Folder::new().with("FROM", &source.url).with("TO", &target.url);
    folder.write("jobs.yaml", "connections: { erp: '${FROM}', warehouse: '${TO}' }");
    let serve =
        Process::start(&folder, &["serve", "jobs.yaml", "--listen", &format!("127.0.0.1:{port}")], &[]);
    serve.await_log("works once");
    let (log, browser) = (serve.log(), Browser::start());
    let link = log.split_whitespace().find(|word| word.contains("/signin?code=")).unwrap();
    let shows_only_text = || {
        let made = "[window.hacked, document.querySelector('main img'), document.body.innerHTML.includes('&lt;img src=x')]";
        assert_eq!(browser.evaluate(made).to_string(), "[null,null,true]");
    };
    browser.open(link);
    browser.press("Sign out");
    browser.sees("//input[@name='token']");
    browser.open(link);
    browser.sees("//p[contains(., 'This link has been used')]");
    browser.fill("//input[@name='token']", &std::fs::read_to_string(folder.path(".tideload/token")).unwrap());

    browser.press("New load");
    browser.click("//select[@name='source']/option[.='erp']");
    browser.fill("//input[@name='search']", "ORD");
    browser.sees("//label[@hidden][.='other']");
    browser.click("//label[not(@hidden)]/input[@name='table']");
    browser.fill("//label[contains(., 'Target table')]/input", "orders");
    browser.fill("//label[contains(., 'Criteria')]/input", "note <> 'draft'");
    browser.fill("//input[@aria-label='Name of <b>qty']", "quantity");
    browser.fill("//input[@aria-label='Type of <b>qty']", "integer");
    browser.click("//input[@aria-label='Index <b>qty']");
    browser.click("//label[.='hidden']/input");
    browser.click("//select[@name='destination']/option[.='warehouse']");
    browser.fill("//input[@name='cron']", "0 2 29 2 *");
    browser.click("//input[@name='keep_rejects']");
    browser.press("Preview");
    browser.sees("//section[contains(h2, 'Preview')]//td[.='5']");
    shows_only_text();
    assert!(!target.has("orders"));
    browser.press("Save");
    browser.sees("//b[.='At 02:00, on day 29 of the month, in February']");
    shows_only_text();

    source.run(&format!(r#"begin; lock table "{table}""#));
    browser.press("Run…");
    browser.press("Run now");
    browser.sees("//h1/span[.='running']");
    browser.evaluate("window.stayed = true");
    source.run("commit");
    browser.sees("//h1/span[.='succeeded']");
    assert_eq!(browser.evaluate("window.stayed"), true);
    assert_eq!(target.rows("select * from orders"), [format!("1|5|{MARKUP}")]);

    browser.press("See the rejects →");
    browser.fill("//textarea[@name='field.<b>qty']", "55");
    shows_only_text();
    browser.press("Retry");
    browser.sees("//p[contains(., '1 read: 1 written')]");
    assert_eq!(target.line("select * from orders where id = 2"), format!("2|55|</textarea>{MARKUP}"));
    assert_eq!(target.rows("select 1 from pg_indexes where tablename = 'orders'").len(), 2);

    browser.press("orders");
    browser.press("Edit");
    browser.fill("//textarea", "jobs: { orders: { step: 1 } }");
    browser.press("Check");
    browser.sees("//*[@role='alert'][contains(., 'line 1, column 19') and contains(., 'steps')]");
}

/// A signed-in visitor's requests.
struct Visit<'a>(&'a Cluster, String);

impl<'a> Visit<'a> {
    fn new(cluster: &'a Cluster, token: &str) -> Self {
        let reply = Self(cluster, String::new())
            .request("/signin")
            .body(format!("token={token}&next=//elsewhere.example"))
            .send()
            .unwrap();
        let cookie = reply.headers()["set-cookie"].to_str().unwrap();
        assert!(cookie.contains("HttpOnly; SameSite=Lax") && !cookie.contains(token));
        assert_eq!(reply.headers()["location"], "/");
        Self(cluster, cookie.split(';').next().unwrap().to_owned())
    }

    fn request(&self, path: &str) -> reqwest::blocking::RequestBuilder {
        self.0
            .http("POST", path)
            .header("cookie", &self.1)
            .header("content-type", "application/x-www-form-urlencoded")
    }

    fn get(&self, path: &str) -> (u16, String) {
        let reply = self.0.http("GET", path).header("cookie", &self.1).send().unwrap();
        (reply.status().as_u16(), reply.text().unwrap())
    }

    fn form(&self, fields: &str) -> String {
        format!(
            "form_key={}&{fields}",
            &self.get("/").1.split_once("name=\"form_key\" value=\"").unwrap().1[..64]
        )
    }

    fn post(&self, path: &str, fields: &str) -> u16 {
        self.request(path).body(self.form(fields)).send().unwrap().status().as_u16()
    }
}

#[test]
fn pages_need_a_session_and_forms_its_key_and_its_role() {
    let cluster = Cluster::start(Store::Postgres);
    let _worker = cluster.worker();
    cluster.db.run("create table a (id int primary key, at int); insert into a values (1, 10)");
    cluster.apply(
        "jobs:
  j: { schedule: '0 0 1 1 *', params: { p: 'x, y' }, steps: { s: { from: { connection: db, table: a, where: \"{{params.p}} <> ''\", incremental: at }, to: { connection: db, table: b, mode: upsert } } } }
  r: { steps: { s: { from: input, on_bad_row: reject, max_rejects: 5, types: { n: integer, '=1+1': date }, record_url: '{{record.url}}://erp.example/1', to: { connection: db, table: c, mode: append } } } }",
    );
    cluster.write("in.json", r#"[{"n": 1, "url": ""}, {"n": "x", "url": "javascript"}, {"n": "y", "url": "https"}, {"n": 4, "url": "x", "=1+1": 2}]"#);
    cluster.call("submit r --input in.json --wait").ok();
    cluster.call("submit j --wait").ok();
    let [viewer, operator] = ["viewer", "operator"]
        .map(|role| Visit::new(&cluster, &cluster.token(&format!("{role} --role {role}"))));
    let stranger = Visit(&cluster, "tideload_session=guess".to_owned());
    for page in [
        "/",
        "/?span=week",
        "/jobs",
        "/jobs/j?version=1",
        "/jobs/j/definition",
        "/jobs/r/rejects",
        "/jobs/r/rejects.csv",
        "/runs",
        "/runs/1",
        "/workers",
        "/connections",
        "/imports",
        "/editor?job=j",
    ] {
        assert_eq!((stranger.get(page).0, viewer.get(page).0), (303, 200), "{page}");
    }
    assert_eq!(
        [viewer.get("/new").0, operator.get("/audit").0, operator.get("/runs/999").0],
        [403, 403, 404]
    );
    let rejects = viewer.get("/jobs/r/rejects").1;
    assert!(rejects.contains("href=\"https://erp.example/1\"") && !rejects.contains("href=\"javascript"));
    assert!(viewer.get("/jobs/r/rejects.csv").1.contains(",'=1+1"));

    let status = |request: reqwest::blocking::RequestBuilder| request.send().unwrap().status().as_u16();
    assert_eq!(status(operator.request("/jobs/j").body("do=pause")), 403);
    assert_eq!(status(operator.request("/jobs/j").body(viewer.form("do=pause"))), 403);
    assert_eq!(
        status(
            operator.request("/jobs/j").body(operator.form("do=pause")).header("sec-fetch-site", "same-site")
        ),
        403
    );
    assert_eq!(status(operator.request("/v1/jobs/j/invoke")), 401);
    assert_eq!(
        [viewer.post("/jobs/j", "do=pause"), viewer.post("/jobs/r/rejects", "do=resolve")],
        [403, 403]
    );
    assert!(!cluster.call("jobs list").ok().contains("paused"));

    for fields in ["do=pause", "do=set&step=s&scope=p%3D%22x,+y%22&value=4"] {
        assert_eq!(operator.post("/jobs/j", fields), 303);
    }
    cluster.call("jobs list").says(&["paused"]);
    assert_eq!(cluster.call("watermarks list").says(&["set to 4"]).lines().count(), 2);
    cluster.call("tokens revoke operator").ok();
    assert_eq!(operator.get("/").0, 303);
}

#[test]
fn neither_the_form_nor_the_editor_overwrites_what_was_not_meant() {
    let cluster = Cluster::start(Store::Sqlite);
    let _worker = cluster.worker();
    cluster.db.run(r#"create schema a; create schema b; create table a."t{{x}}" (id int primary key, v text); create table b."t{{x}}" (like a."t{{x}}" including all);
        insert into a."t{{x}}" values (1, 'a'); insert into b."t{{x}}" values (1, 'b')"#);
    cluster.apply("jobs: { one: { steps: { s: { sleep: 0s } } }, two: { steps: { s: { sleep: 0s } } } }");
    let admin = Visit::new(&cluster, "test-token");
    let form = r"do=save&source=db&destination=db&table=a.t\{{x}}&table=b.t\{{x}}&name=";
    assert_eq!(["one", "both"].map(|name| admin.post("/new", &format!("{form}{name}"))), [200, 303]);
    cluster.call("submit both --wait").ok();
    assert_eq!(cluster.db.line("select (select v from t__x__), (select v from t__x___2)"), "a|b");

    let text = "do=save&job=one&seen=version 1 of `one`&text=jobs: { two: { steps: { s: { sleep: 1s } } } }";
    assert_eq!(admin.post("/editor", text), 200);
    cluster.call("jobs show two").says(&["0s"]);
    assert_eq!(admin.post("/editor", &format!("{text}&seen=version 1 of `two`")), 303);
}
