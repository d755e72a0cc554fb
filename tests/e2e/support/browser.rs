//! Headless Chromium, through WebDriver. Elements are found by XPath, and waited for.

use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use super::{eventually, free_port, http_client};

pub struct Browser {
    driver: Child,
    session: String,
    client: reqwest::blocking::Client,
}

impl Browser {
    pub fn start() -> Self {
        let port = free_port();
        let driver = Command::new("chromedriver").arg(format!("--port={port}")).stdout(Stdio::null()).spawn();
        let driver = driver.expect("scripts/install-tools installs chromedriver");
        let mut browser =
            Self { driver, session: format!("http://127.0.0.1:{port}/session"), client: http_client() };
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--disable-background-networking",
            "--window-size=1300,1000",
        ];
        let wanted = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } });
        let opened = eventually("the browser has started", || browser.post("", &wanted));
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    fn post(&self, path: &str, body: &Value) -> Option<Value> {
        let reply = self.client.post(format!("{}{path}", self.session)).body(body.to_string()).send().ok()?;
        Some(
            serde_json::from_str::<Value>(&reply.error_for_status().ok()?.text().ok()?).ok()?["value"].take(),
        )
    }

    fn find(&self, xpath: &str) -> Option<String> {
        let found = self.post("/element", &json!({ "using": "xpath", "value": xpath }))?;
        Some(found.as_object()?.values().next()?.as_str()?.to_owned())
    }

    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: Value) {
        let idle = || self.find("//*[@aria-busy]").is_none().then_some(());
        eventually(xpath, || {
            idle().and_then(|()| self.post(&format!("/element/{}/{action}", self.find(xpath)?), &body))
        });
    }

    pub fn open(&self, url: &str) {
        self.post("/url", &json!({ "url": url })).unwrap();
    }

    #[track_caller]
    pub fn sees(&self, xpath: &str) {
        eventually(xpath, || self.find(xpath));
    }

    #[track_caller]
    pub fn click(&self, xpath: &str) {
        self.act(xpath, "click", json!({}));
    }

    /// With the keyboard, on a button or a link.
    #[track_caller]
    pub fn press(&self, label: &str) {
        self.act(
            &format!("(//button | //a)[normalize-space() = '{label}']"),
            "value",
            json!({ "text": "\u{e007}" }),
        );
    }

    #[track_caller]
    pub fn fill(&self, xpath: &str, text: &str) {
        self.act(xpath, "clear", json!({}));
        self.act(xpath, "value", json!({ "text": text }));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", &json!({ "script": format!("return {expression}"), "args": [] })).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{:?}",
                self.post(
                    "/execute/sync",
                    &json!({ "script": "return document.body.innerText", "args": [] })
                )
            );
        }
        let _ = self.client.delete(&self.session).send();
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
