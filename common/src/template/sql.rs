//! Templates in SQL. A value never becomes part of the statement's text: it is rendered as a
//! marker, and the marker becomes a parameter, also where the user wrote quotes around it.

use std::sync::LazyLock;

use handlebars::{
    Context, Handlebars, Helper, HelperResult, JsonRender, Output, RenderContext, RenderErrorReason,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{check, explain};

/// Encloses a value, as JSON, in rendered text. JSON escapes this character, so no value holds it.
const MARK: char = '\0';
const FORMED: &str = "\0";

static SQL: LazyLock<Handlebars<'static>> = LazyLock::new(|| {
    let mut registry = Handlebars::new();
    registry.set_strict_mode(true);
    registry.register_escape_fn(|text| marker(Form::Plain, Some(text)));
    registry.register_helper("bind", Box::new(bind));
    registry
});

/// A statement with holes: `text[0]`, a hole for `values[0]`, `text[1]`, and so on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BoundSql {
    text: Vec<String>,
    pub values: Vec<Option<String>>,
    pub forms: Vec<Form>,
}

/// What is known of a value besides its text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    #[default]
    Plain,
    /// The user wrote quotes around it.
    Quoted,
    Boolean,
    /// Its text is `\x` and hexadecimal digits.
    Bytes,
    /// A time in UTC, whose text ends with `+00:00`.
    Instant,
}

impl Form {
    /// What stands for `text` in a template's context, so that SQL binds it in this form.
    pub fn holding(self, text: String) -> Value {
        json!({ FORMED: (self, text) })
    }
}

impl From<&str> for BoundSql {
    fn from(sql: &str) -> Self {
        Self { text: vec![sql.to_owned()], ..Self::default() }
    }
}

impl BoundSql {
    /// One value, and nothing else.
    pub fn value(form: Form, text: &str) -> Self {
        let mut sql = Self::default();
        sql.push_value((form, Some(text.to_owned())));
        sql
    }

    pub fn followed_by(mut self, more: &Self) -> Self {
        for (n, text) in more.text.iter().enumerate() {
            if n > 0 {
                self.push_value((more.forms[n - 1], more.values[n - 1].clone()));
            }
            self.push_text(text);
        }
        self
    }

    /// Each value with its form.
    pub fn bound(&self) -> impl Iterator<Item = (Option<&str>, Form)> {
        self.values.iter().map(Option::as_deref).zip(self.forms.iter().copied())
    }

    /// The statement, with `hole(n)` in place of the nth value, counted from 1.
    pub fn with(&self, hole: impl Fn(usize) -> String) -> String {
        let mut sql = String::new();
        for (n, text) in self.text.iter().enumerate() {
            if n > 0 {
                sql.push_str(&hole(n));
            }
            sql.push_str(text);
        }
        sql.trim_end_matches(|c: char| c == ';' || c.is_whitespace()).to_owned()
    }

    /// The statement as a part of a longer one.
    pub fn within(&self, before: &str, after: &str) -> Self {
        let mut whole = self.clone();
        whole.push_text("");
        whole.text[0].insert_str(0, before);
        whole.push_text(after);
        whole
    }

    fn push_text(&mut self, text: &str) {
        match self.text.last_mut() {
            Some(last) => last.push_str(text),
            None => self.text.push(text.to_owned()),
        }
    }

    fn push_value(&mut self, (form, value): (Form, Option<String>)) {
        self.push_text("");
        self.values.push(value);
        self.forms.push(form);
        self.text.push(String::new());
    }
}

/// A SQL template that is read once, to be rendered many times.
pub struct SqlTemplate(Handlebars<'static>);

impl SqlTemplate {
    pub fn new(template: &str) -> Result<Self, String> {
        check_sql(template)?;
        let mut registry = SQL.clone();
        registry.register_template_string("", through_bind(template)).map_err(|error| error.to_string())?;
        Ok(Self(registry))
    }

    pub fn render(&self, context: &Value) -> Result<BoundSql, String> {
        separate(&self.0.render("", context).map_err(explain)?)
    }
}

pub fn render_sql(template: &str, context: &Value) -> Result<BoundSql, String> {
    if template.contains("{{") { SqlTemplate::new(template)?.render(context) } else { Ok(template.into()) }
}

/// Checks a SQL template's syntax, and that it pastes nothing.
pub fn check_sql(template: &str) -> Result<(), String> {
    check(template)?;
    let pastes = |rest: &str| rest.trim_start_matches([' ', '~']).starts_with(['{', '&']);
    if template.contains(MARK) || template.split("{{").skip(1).any(pastes) {
        return Err("values in SQL are bound, never pasted: write {{name}} with two braces".to_owned());
    }
    Ok(())
}

fn marker(form: Form, value: Option<&str>) -> String {
    format!("{MARK}{}{MARK}", json!((form, value)))
}

fn bind(
    helper: &Helper,
    _: &Handlebars,
    _: &Context,
    _: &mut RenderContext,
    out: &mut dyn Output,
) -> HelperResult {
    let Some(value) = helper.param(0).filter(|value| !value.is_value_missing()) else {
        let path = helper.param(0).and_then(|value| value.relative_path().cloned());
        return Err(RenderErrorReason::MissingVariable(path).into());
    };
    let (form, text) = match value.value() {
        formed if let Ok(pair) = Deserialize::deserialize(&formed[FORMED]) => pair,
        Value::Null => (Form::Plain, None),
        Value::Bool(value) => (Form::Boolean, Some(value.to_string())),
        nested @ (Value::Array(_) | Value::Object(_)) => {
            (Form::Plain, Some(without_forms(nested).to_string()))
        }
        scalar => (Form::Plain, Some(scalar.render())),
    };
    Ok(out.write(&marker(form, text.as_deref()))?)
}

fn without_forms(value: &Value) -> Value {
    match value {
        Value::Object(fields) if let Some(pair) = fields.get(FORMED) => pair[1].clone(),
        Value::Object(fields) => fields.iter().map(|(name, value)| (name, without_forms(value))).collect(),
        Value::Array(items) => items.iter().map(without_forms).collect(),
        scalar => scalar.clone(),
    }
}

/// Turns `{{path}}` into `{{bind path}}`: a helper can tell NULL from empty text, an escape cannot.
fn through_bind(template: &str) -> String {
    let mut pieces = template.split("{{");
    let mut rewritten = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let plain = piece.split_once("}}").is_some_and(|(tag, _)| is_value(tag.trim()));
        let escaped = rewritten.ends_with('\\');
        rewritten.push_str(if plain && !escaped { "{{bind " } else { "{{" });
        rewritten.push_str(piece);
    }
    rewritten
}

/// Whether a tag is one path, such as `record.[Order Date]` or `../params.region`.
fn is_value(tag: &str) -> bool {
    let outside_brackets = || tag.split(['[', ']']).step_by(2);
    tag.starts_with(|c: char| c.is_alphabetic() || "[._".contains(c))
        && tag != "else"
        && outside_brackets().all(|part| !part.contains([' ', '~']))
}

/// Splits rendered text into statement and values, reading just enough SQL to know where a marker stands.
fn separate(rendered: &str) -> Result<BoundSql, String> {
    let mut sql = BoundSql::default();
    let mut rest = rendered;
    while let Some(first) = rest.chars().next() {
        let (token, after) = rest.split_at(token_length(rest));
        rest = after;
        if !token.contains(MARK) {
            sql.push_text(token);
        } else if first == MARK {
            sql.push_value(unmark(token.trim_matches(MARK))?);
        } else if first == '\'' {
            sql.push_value(fill_literal(token)?);
        } else if "-/".contains(first) {
            sql.push_text(" ");
        } else {
            return Err(
                "a template value can stand only where SQL takes a value, not in a quoted name or a $$ body"
                    .to_owned(),
            );
        }
    }
    Ok(sql)
}

fn unmark(json: &str) -> Result<(Form, Option<String>), String> {
    serde_json::from_str(json).map_err(|error| error.to_string())
}

/// The value of a string literal with markers in it, such as `'%{{name}}%'`. It is bound as a whole.
fn fill_literal(literal: &str) -> Result<(Form, Option<String>), String> {
    let inner = literal[1..].strip_suffix('\'').ok_or("a quote in this SQL is never closed")?;
    let pieces: Vec<&str> = inner.split(MARK).collect();
    if let ["", alone, ""] = pieces[..] {
        return unmark(alone)
            .map(|(form, value)| (if form == Form::Plain { Form::Quoted } else { form }, value));
    }
    let mut value = String::new();
    for (n, piece) in pieces.into_iter().enumerate() {
        let piece = if n % 2 == 0 { Some(piece.replace("''", "'")) } else { unmark(piece)?.1 };
        let Some(piece) = piece else { return Ok((Form::Quoted, None)) };
        value.push_str(&piece);
    }
    Ok((Form::Quoted, Some(value)))
}

/// The length of the literal, quoted name, comment, marker or single character that starts `sql`.
fn token_length(sql: &str) -> usize {
    let first = sql.chars().next().map_or(0, char::len_utf8);
    let dollar_tag = sql.strip_prefix('$').and_then(|rest| {
        let tag = rest.find(|c: char| !c.is_alphabetic() && c != '_')?;
        rest[tag..].starts_with('$').then(|| &sql[..tag + 2])
    });
    let (open, close) = match (&sql[..first], dollar_tag) {
        ("\0", _) => return sql[1..].find(MARK).map_or(sql.len(), |end| end + 2),
        (quote @ ("'" | "\""), _) => (1, quote),
        (_, Some(tag)) => (tag.len(), tag),
        _ if sql.starts_with("--") => (2, "\n"),
        _ if sql.starts_with("/*") => (2, "*/"),
        _ => return first,
    };
    let mut at = open;
    while let Some(next) = sql[at..].chars().next() {
        if next == MARK {
            at += token_length(&sql[at..]);
        } else if close == "'" && sql[at..].starts_with("''") {
            at += 2;
        } else if sql[at..].starts_with(close) {
            return at + close.len();
        } else {
            at += next.len_utf8();
        }
    }
    at
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(template: &str, sql: &str, values: &[Option<&str>]) {
        let context = json!({"a": "x'; drop table t; --\0", "b": "é", "none": null});
        let bound = render_sql(template, &context).unwrap();
        assert_eq!(bound.with(|n| format!("${n}")), sql);
        assert_eq!(bound.values.iter().map(Option::as_deref).collect::<Vec<_>>(), values);
    }

    #[test]
    fn values_are_bound_wherever_they_stand() {
        let hostile = Some("x'; drop table t; --\0");
        check("select {{a}}, '{{a}}';", "select $1, $2", &[hostile, hostile]);
        check(
            "where n like '%{{b}}''s' and m = {{ none }}",
            "where n like $1 and m = $2",
            &[Some("%é's"), None],
        );
        check("select 1 -- it's {{a}}\n, {{~b}}", "select 1  ,$1", &[Some("é")]);
        check("select $$it's$${{#if b}}, {{b}}{{/if}}", "select $$it's$$, $1", &[Some("é")]);
    }

    #[test]
    fn pasting_is_refused() {
        for template in
            ["select {{{b}}}", "select {{&b}}", "select \"{{b}}\"", "do $$ {{b}} $$", "select {{missing}}"]
        {
            assert!(render_sql(template, &json!({"b": "x"})).is_err(), "{template}");
        }
    }
}
