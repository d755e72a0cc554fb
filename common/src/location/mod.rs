//! Where a connection's URL points, and the secrets in it. `${NAME}` and `${file:PATH}` are read
//! only by `expand`, in the worker; whatever is shown to people goes through `redact`.

pub mod odbc;
mod own;

use std::path::{Path, PathBuf};

pub use own::protect;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Postgres(String),
    MySql(String),
    Sqlite(PathBuf),
    /// A connection string.
    Odbc(String),
    /// A file that is read through ODBC.
    Access(PathBuf),
    Folder(PathBuf),
    Bucket(String),
    Http(String),
}

impl Location {
    /// Classifies an expanded URL. A relative path starts at `base`.
    pub fn parse(url: &str, base: &Path) -> Result<Self, String> {
        let path = |path: &str| base.join(path).components().collect();
        if let Some(settings) = odbc::strip_scheme(url) {
            let key = if settings.contains('=') { "" } else { "DSN=" };
            return Ok(Self::Odbc(format!("{key}{settings}")));
        }
        let Some((scheme, rest)) = url.split_once("://") else {
            let extension = Path::new(url).extension().unwrap_or_default().to_ascii_lowercase();
            return match extension.to_str() {
                _ if url.trim().is_empty() => Err("the URL is empty".to_owned()),
                _ if odbc::is_connection_string(url) => {
                    Err("write `odbc:` in front of a connection string".to_owned())
                }
                Some("accdb" | "mdb") => Ok(Self::Access(path(url))),
                Some("db" | "sqlite" | "sqlite3") => Ok(Self::Sqlite(path(url))),
                _ => Ok(Self::Folder(path(url))),
            };
        };
        match scheme.to_lowercase().as_str() {
            "postgres" | "postgresql" => Ok(Self::Postgres(format!("postgres://{rest}"))),
            "mysql" | "mariadb" => Ok(Self::MySql(format!("mysql://{rest}"))),
            "sqlite" => Ok(Self::Sqlite(path(rest))),
            scheme @ ("s3" | "az" | "gs") => Ok(Self::Bucket(format!("{scheme}://{rest}"))),
            "http" | "https" => Ok(Self::Http(url.to_owned())),
            _ => Err(unknown(&format!("{scheme}://"))),
        }
    }

    /// Classifies a URL before expansion. `None` where a placeholder hides its kind.
    pub fn foresee(url: &str) -> Option<Result<Self, String>> {
        let before_placeholder = url.split_once("${").map(|(before, _)| before);
        let hidden = before_placeholder
            .is_some_and(|before| !before.contains("://") && odbc::strip_scheme(before).is_none());
        (!hidden).then(|| Self::parse(url, Path::new("")))
    }

    pub fn is_database(&self) -> bool {
        !matches!(self, Self::Folder(_) | Self::Bucket(_) | Self::Http(_))
    }
}

fn unknown(what: &str) -> String {
    format!(
        "there is no connector for {what}; use postgres://, mysql://, sqlite://, odbc:, s3://, az://, gs://, https:// or a path"
    )
}

/// Replaces each placeholder with what `read` gives for it. In the user and password of a URL the
/// value is percent-encoded, so that any password works as it is.
fn substitute(url: &str, mut read: impl FnMut(&str) -> Result<String, String>) -> Result<String, String> {
    let mut expanded = String::new();
    let mut rest = url;
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').ok_or("a `${` has no closing `}`")?;
        let is_variable = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !is_variable && !name.starts_with("file:") {
            return Err("a placeholder is `${NAME}` or `${file:PATH}`".to_owned());
        }
        if own::is_setting(name) {
            return Err(format!("${{{name}}} is one of Tideload's own settings, which a job may not read"));
        }
        expanded.push_str(before);
        let value = read(name)?;
        if odbc::strip_scheme(&expanded).is_some() {
            expanded.push_str(&odbc::escaped(&value, &expanded));
        } else if (expanded.contains("://") && after.contains('@')) || expanded.ends_with("password=") {
            expanded.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            expanded.push_str(&value);
        }
        rest = after;
    }
    Ok(expanded + rest)
}

/// Checks the form of the placeholders without reading them.
pub fn check_placeholders(url: &str) -> Result<(), String> {
    substitute(url, |_| Ok(String::new())).map(drop)
}

/// Reads the placeholders from this process's environment and files.
pub fn expand(url: &str, base: &Path) -> Result<String, String> {
    substitute(url, |name| match name.strip_prefix("file:") {
        Some(path) => {
            own::read_secret(&base.join(path)).map_err(|error| format!("cannot read ${{{name}}}: {error}"))
        }
        None => std::env::var(name).map_err(|_| format!("the environment variable {name} is not set")),
    })
}

/// The URL without its user, password and parameters. Works on malformed URLs too, which are the
/// ones that end up in errors.
pub fn redact(url: &str) -> String {
    if let Some(settings) = odbc::strip_scheme(url) {
        return odbc::redact(settings);
    }
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.to_owned();
    };
    // A webhook's path is its secret.
    let rest = if scheme.starts_with("http") {
        rest.rsplit('@').next().and_then(|rest| rest.split('/').next()).unwrap_or_default()
    } else {
        rest
    };
    let rest = rest.split_once("password=").map_or(rest, |(before, _)| before);
    let rest = rest.rsplit_once('@').map_or(rest, |(_, host)| host);
    format!("{scheme}://{}", rest.split('?').next().unwrap_or_default())
}

/// Whether the URL spells out a password instead of using a placeholder.
pub fn has_literal_password(url: &str) -> bool {
    let Ok(bare) = substitute(url, |_| Ok(String::new())) else {
        return false;
    };
    if let Some(settings) = odbc::strip_scheme(&bare) {
        return odbc::secrets(settings).next().is_some();
    }
    let Some((_, rest)) = bare.split_once("://") else {
        return false;
    };
    // Where an API has a user with no password, that is a token.
    let alone =
        |user| Some(("", user)).filter(|_| bare.starts_with("http") && !str::contains(user, ['/', '?']));
    let in_user = rest.rsplit_once('@').and_then(|(user, _)| user.split_once(':').or(alone(user)));
    let in_query = rest
        .split(['?', '&'])
        .skip(1)
        .filter_map(|pair| pair.split_once('='))
        .filter(|(name, _)| names_secret(name));
    in_user.into_iter().chain(in_query).any(|(_, secret)| !secret.is_empty())
}

/// Whether a parameter or a header with this name carries one.
pub fn names_secret(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_'], "");
    let ends = |words: &[&str], last: &str| {
        name.strip_suffix(last).is_some_and(|rest| words.iter().any(|word| rest.ends_with(word)))
    };
    let is_bookmark = ends(&["page", "next", "sync", "continuation", "cursor", "delta", "skip"], "token");
    ["key", "sig"].contains(&name.as_str())
        || ends(&["password", "passwd", "pwd", "secret", "token", "authorization"], "") && !is_bookmark
        || ends(&["api", "auth", "access", "secret", "private", "subscription"], "key")
}

/// Whether a URL spells out what follows its host. One on this machine is no secret from anybody.
pub fn has_literal_path(url: &str) -> bool {
    let Some((host, path)) = url.split_once("://").and_then(|(_, rest)| rest.split_once(['/', '?'])) else {
        return false;
    };
    !path.is_empty() && !path.contains("${") && !is_loopback(host)
}

/// `authority` is a host, perhaps with a port.
pub fn is_loopback(authority: &str) -> bool {
    let host = authority
        .rsplit_once(':')
        .filter(|(_, port)| !port.ends_with(']'))
        .map_or(authority, |(host, _)| host);
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_with_url_characters_is_encoded() {
        let read = |name: &str| Ok(if name == "P" { "p@ss/w#rd" } else { "db:5433" }.to_owned());
        assert_eq!(
            substitute("postgres://u:${P}@${H}/x", read).unwrap(),
            "postgres://u:p%40ss%2Fw%23rd@db:5433/x"
        );
    }

    #[test]
    fn redaction_leaves_no_secret() {
        for url in [
            "postgres://u:se/c?r@et@db/x",
            "postgres://db/x?password=s@cret",
            "postgres://u@db/x?sslmode=require",
        ] {
            assert_eq!(redact(url), "postgres://db/x");
        }
    }

    #[test]
    fn a_value_adds_no_setting_to_a_connection_string() {
        for url in ["odbc:DSN=erp;PWD=${P};Database=x", "odbc:DSN=erp;PWD={${P}};Database=x"] {
            let expanded = substitute(url, |_| Ok("a};Server=b".to_owned())).unwrap();
            assert_eq!(expanded, "odbc:DSN=erp;PWD={a}};Server=b};Database=x");
            assert_eq!(redact(&expanded), "odbc:DSN=erp;Database=x");
        }
    }

    #[test]
    fn literal_passwords_are_told_from_placeholders() {
        assert!(has_literal_password("postgres://u:secret@db/x"));
        assert!(has_literal_password("postgres://db/x?password=secret"));
        assert!(has_literal_password("odbc:DSN=erp;PWD={a;b}"));
        assert!(has_literal_password("odbc:DSN=erp;pqopt={sslmode=require password=x}"));
        assert!(has_literal_password("odbc:Driver=Oracle;DBQ=scott/tiger@db"));
        assert_eq!(redact("odbc:Driver=Oracle;DBQ=scott/tiger@db"), "odbc:Driver=Oracle;DBQ=db");
        assert!(!has_literal_password("odbc:DSN=erp;PWD=${P}"));
        assert!(!has_literal_password("postgres://u:${P}@db:5432/x"));
        assert!(!has_literal_password("postgres://u@db:5432/x?password=${file:p}&a=b"));
    }
}
