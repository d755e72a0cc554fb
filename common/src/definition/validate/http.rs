//! The rules for APIs and datasets.

use serde_json_path::JsonPath;

use super::Check;
use crate::definition::{Connection, Destination, HttpMethod, Mode, Source};
use crate::location::{self, Location};

impl Check<'_> {
    pub(super) fn access(&mut self, connection: &Connection) {
        if connection.rate_limit.is_some_and(|rate| !(0.001..=1e6).contains(&rate)) {
            self.refuse(&["rate_limit"], "`rate_limit` is a number of requests a second, from 0.001 on");
        }
        let Some(auth) = &connection.auth else { return };
        if [auth.basic.is_some(), auth.bearer.is_some(), auth.api_key.is_some(), auth.oauth2.is_some()]
            .iter()
            .filter(|is_set| **is_set)
            .count()
            != 1
        {
            self.refuse(&["auth"], "`auth` takes exactly one of `basic`, `bearer`, `api_key` and `oauth2`");
        }
        if auth.api_key.as_ref().is_some_and(|key| key.header.is_some() == key.param.is_some()) {
            self.refuse(&["auth", "api_key"], "an API key goes in either a `header` or a `param`");
        }
        for secret in auth.secrets() {
            self.require(&["auth"], location::check_placeholders(secret));
            if !secret.contains("${") {
                self.refuse_secret(&["auth"], "this holds a secret");
            }
        }
        if auth.oauth2.as_ref().is_some_and(|oauth| location::has_literal_password(&oauth.token_url)) {
            self.refuse_secret(&["auth", "oauth2", "token_url"], "this URL holds a password");
        }
        let keys = ["auth", "oauth2", "token_store"];
        match auth.oauth2.as_ref().map(|oauth| (&oauth.token_store, &oauth.refresh_token)) {
            Some((None, Some(_))) => {
                _ = self
                    .refuse(&keys, "a `refresh_token` needs a `token_store`, to keep the ones that follow it")
            }
            Some((Some(store), _))
                if self.uses(&keys, store, true).is_some_and(|at| !matches!(at, Location::Folder(_))) =>
            {
                self.refuse(&keys, format!("`{store}` is neither a folder nor a bucket"));
            }
            _ => {}
        }
    }

    pub(super) fn request(&mut self, from: &Source) {
        let named = from.headers.iter().chain(&from.params);
        if let Some((name, _)) =
            named.into_iter().find(|(name, value)| location::names_secret(name) && !value.contains("{{"))
        {
            self.refuse_secret(
                &["from"],
                &format!("`{name}` belongs in the connection's `auth`: it holds a secret"),
            );
        }
        let paginate = from.paginate.clone().unwrap_or_default();
        for (key, path) in
            [("records", &from.records), ("paginate", &paginate.cursor), ("paginate", &paginate.next_url)]
        {
            let wrong = |error| format!("this is not a JSONPath such as $.items: {error}");
            self.require(&["from", key], path.as_deref().map(JsonPath::parse).transpose().map_err(wrong));
        }
        let ways = [
            paginate.cursor.is_some(),
            paginate.link,
            paginate.next_url.is_some(),
            paginate.offset.is_some(),
            paginate.page.is_some(),
        ];
        if from.paginate.is_some()
            && (ways.iter().filter(|is_set| **is_set).count() != 1
                || paginate.cursor.is_some() != paginate.param.is_some())
        {
            self.refuse(
                &["from", "paginate"],
                "`paginate` takes one of `cursor` with `param`, `link`, `next_url`, `offset` and `page`",
            );
        }
        if (paginate.offset.is_some() || paginate.page.is_some())
            && from.records.as_ref().is_some_and(|path| path.contains('?'))
        {
            self.refuse(
                &["from", "records"],
                "`offset` and `page` go by the number of records, so filter them with `where`",
            );
        }
        if from.request_texts().any(|text| text.contains("${") && !text.contains("${{")) {
            self.refuse(&["from"], "`${…}` is read only in a connection; put a secret in its `auth`");
        }
        if (from.body.is_some() || paginate.in_body) && from.method != HttpMethod::Post {
            self.refuse(&["from", "body"], "a body needs `method: post`");
        }
        if from.incremental.is_none()
            && from.request_texts().flat_map(crate::template::references).any(|path| path == "watermark")
        {
            self.refuse(&["from"], "{{watermark}} needs `incremental`");
        }
        let format = from.incremental.as_ref().and_then(|incremental| incremental.format.as_deref());
        let parsed = format.map(|format| chrono::format::StrftimeItems::new(format).parse()).transpose();
        self.require(
            &["from", "incremental", "format"],
            parsed.map_err(|_| "this is not a format such as \"%Y-%m-%d\"".to_owned()),
        );
    }

    pub(super) fn dataset(&mut self, from: &Source, to: &Destination) {
        let problem = match to.mode {
            _ if !from.tables.is_empty() => "a dataset takes one source, not `from.tables`",
            Some(Mode::Update | Mode::Delete) => "a dataset takes `upsert`, `replace` or `append`",
            Some(Mode::Upsert) if to.key.is_empty() => "`upsert` into a dataset needs a `key`",
            Some(Mode::Append) if !to.key.is_empty() => {
                "`append` keeps every record; with a `key`, use `upsert`"
            }
            _ if from.incremental.is_some() && to.key.is_empty() => {
                "an incremental dataset needs `upsert` and a `key`"
            }
            _ => return,
        };
        self.refuse(&["to"], problem);
    }
}
