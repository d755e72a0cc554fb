//! An HTTP API: how to sign in, and how to get from one page to the next.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::is_default;

/// Exactly one of these. Their values may hold placeholders.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Auth {
    #[serde(skip_serializing_if = "is_default")]
    pub basic: Option<Basic>,
    #[serde(skip_serializing_if = "is_default")]
    pub bearer: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub api_key: Option<ApiKey>,
    #[serde(skip_serializing_if = "is_default")]
    pub oauth2: Option<OAuth>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Basic {
    pub user: String,
    #[serde(default)]
    pub password: String,
}

/// Sent in a `header`, or as a `param` of the query.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApiKey {
    #[serde(default, skip_serializing_if = "is_default")]
    pub header: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub param: Option<String>,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    pub token_url: String,
    pub client_id: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub client_secret: Option<String>,
    /// The first one. Without it, the grant is client credentials.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refresh_token: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Option<String>,
    /// The folder or the bucket that keeps the tokens.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token_store: Option<String>,
}

impl Auth {
    /// As they are written.
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        let oauth =
            self.oauth2.iter().flat_map(|oauth| oauth.client_secret.iter().chain(&oauth.refresh_token));
        let keys = self
            .basic
            .iter()
            .map(|basic| &basic.password)
            .chain(&self.bearer)
            .chain(self.api_key.iter().map(|key| &key.value));
        keys.chain(oauth).filter(|secret| !secret.is_empty())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HttpMethod {
    #[default]
    #[serde(alias = "GET")]
    Get,
    #[serde(alias = "POST")]
    Post,
}

/// Exactly one of `cursor`, `link`, `next_url`, `offset` and `page`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Paginate {
    /// Where a reply has the token that `param` takes.
    #[serde(skip_serializing_if = "is_default")]
    pub cursor: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub param: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub link: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub next_url: Option<String>,
    /// The parameter that counts records.
    #[serde(skip_serializing_if = "is_default")]
    pub offset: Option<String>,
    /// The parameter that counts pages.
    #[serde(skip_serializing_if = "is_default")]
    pub page: Option<String>,
    /// By default the offset 0, or the page 1.
    #[serde(skip_serializing_if = "is_default")]
    pub first: Option<u64>,
    /// The parameter is a field of the body. Dots lead into it.
    #[serde(skip_serializing_if = "is_default")]
    pub in_body: bool,
}

impl super::forms::Short for Paginate {
    const EXPECTED: &str = "`link`, or a mapping with `cursor`, `next_url`, `offset` or `page`";

    fn short(word: &str) -> Self {
        Self { link: word == "link", ..Self::default() }
    }
}

/// The texts in a body.
pub fn texts(body: &serde_json::Value) -> Vec<&str> {
    match body {
        serde_json::Value::String(text) => vec![text],
        serde_json::Value::Array(items) => items.iter().flat_map(texts).collect(),
        serde_json::Value::Object(fields) => fields.values().flat_map(texts).collect(),
        _ => Vec::new(),
    }
}
