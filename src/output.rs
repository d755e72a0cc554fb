//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};

use comfy_table::{Table, presets};
use serde::Serialize;
use tideload_proto::{Timestamp, time};

/// Rows and names reach us from anywhere, and must not be able to drive a terminal.
fn tame(text: impl Display) -> String {
    let tamed = |c: char| {
        if c.is_control() && c != '\n' && c != '\t' { c.escape_debug().to_string() } else { c.to_string() }
    };
    text.to_string().chars().map(tamed).collect()
}

/// A reader that has gone, as `head` does, is no fault of the command's.
pub fn print(text: impl Display) {
    let _ = writeln!(stdout(), "{}", tame(text));
}

pub fn tell(text: impl Display) {
    let _ = writeln!(stderr(), "{}", tame(text));
}

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `message` as JSON, or else what `for_people` makes of it.
    pub fn show<T: Serialize>(self, message: &T, for_people: impl FnOnce(&T) -> String) {
        if self.json {
            let _ = serde_json::to_writer(stdout(), message).map(|()| writeln!(stdout()));
        } else {
            print(for_people(message));
        }
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

pub fn when(timestamp: Option<Timestamp>) -> String {
    time(timestamp).map(|time| time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)).unwrap_or_default()
}

/// Empty unless both ends are known.
pub fn span(start: Option<Timestamp>, end: Option<Timestamp>) -> String {
    let Some(span) = time(start).zip(time(end)).and_then(|(start, end)| (end - start).to_std().ok()) else {
        return String::new();
    };
    match span.as_secs() {
        ..60 => format!("{:.2}s", span.as_secs_f64()),
        seconds => humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string(),
    }
}
