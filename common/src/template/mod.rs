//! Handlebars templates. A missing value is an error, never an empty string.

mod sql;

use std::sync::LazyLock;

use handlebars::{Handlebars, RenderError, RenderErrorReason, Template};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
pub use sql::{BoundSql, Form, SqlTemplate, check_sql, render_sql};

static TEXT: LazyLock<Handlebars<'static>> = LazyLock::new(|| {
    let mut registry = Handlebars::new();
    registry.set_strict_mode(true);
    registry.register_escape_fn(handlebars::no_escape);
    registry
});

/// Renders a template as plain text.
pub fn render(template: &str, context: &Value) -> Result<String, String> {
    if !template.contains("{{") {
        return Ok(template.to_owned());
    }
    TEXT.render_template(template, context).map_err(explain)
}

/// Renders a URL, in which a value stays one part of it.
pub fn render_url(template: &str, context: &Value) -> Result<String, String> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    static URL: LazyLock<Handlebars<'static>> = LazyLock::new(|| {
        let mut registry = TEXT.clone();
        registry.register_escape_fn(|text| utf8_percent_encode(text, RESERVED).to_string());
        registry
    });
    URL.render_template(template, context).map_err(explain)
}

/// Checks a template's syntax.
pub fn check(template: &str) -> Result<(), String> {
    if template.contains("{{") {
        Template::compile(template)
            .map_err(|error| format!("this template is not valid: {}", error.reason()))?;
    }
    Ok(())
}

fn explain(error: RenderError) -> String {
    match error.reason() {
        RenderErrorReason::MissingVariable(Some(path)) => {
            format!("a template uses {{{{{path}}}}}, which has no value")
        }
        reason => format!("a template cannot be rendered: {reason}"),
    }
}

/// The dotted paths that a template reads, such as `params.region`.
pub fn references(template: &str) -> Vec<&str> {
    let mut paths = Vec::new();
    let is_escaped = |before: &str| before.ends_with('\\') && !before.ends_with("\\\\");
    let pieces =
        template.split("{{").zip(template.split("{{").skip(1)).filter(|(before, _)| !is_escaped(before));
    for (tag, _) in pieces.filter_map(|(_, rest)| rest.split_once("}}")) {
        let tag = tag.trim_matches(|c: char| c.is_whitespace() || "{~&".contains(c));
        if is_path(tag) {
            paths.push(tag);
        } else if !tag.starts_with('!') {
            let words = tag.split(|c: char| c.is_whitespace() || "()".contains(c));
            paths.extend(words.filter(|word| is_path(word) && word.contains('.')));
        }
    }
    paths
}

fn is_path(tag: &str) -> bool {
    tag.starts_with(char::is_alphabetic)
        && tag != "else"
        && tag.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_is_not_escaped_and_nothing_may_be_missing() {
        let context = json!({"params": {"a": "x&y"}});
        assert_eq!(render("{{params.a}}!", &context).unwrap(), "x&y!");
        assert!(render("{{params.b}}", &context).unwrap_err().contains("params.b"));
    }

    #[test]
    fn references_are_found_in_blocks_too() {
        let template = "{{#if (eq params.a \"x\")}}{{ query_date }}{{else}}{{steps.s.row.n}}{{/if}}";
        assert_eq!(references(template), ["params.a", "query_date", "steps.s.row.n"]);
    }
}
