//! The rules for a step with `from` and `to`.

use super::Check;
use crate::definition::{Destination, Method, Mode, Source, Step, selects};
use crate::location::Location;
use crate::position::Position;

const ONE_SOURCE: &str =
    "`from` takes one of `table`, `tables`, `query` and `files`, or `files` with a `query`";
const MAX_BATCH_SIZE: u32 = 10_000;
const MAX_PARALLEL: u32 = 64;
const MAX_PARTS: u32 = 64;

impl Check<'_> {
    pub(super) fn import(&mut self, step: &Step, from: &Source, to: &Destination, ad_hoc: bool) {
        self.source(from);
        self.destination(to, step.has_tables());
        self.mode(to, from, ad_hoc);
        self.rows(step, from, to);
        self.parts(step, from, to);
        if to.dataset.is_some() {
            self.dataset(from, to);
        }
        if !step.columns.is_empty() && step.exclude.len() + step.rename.len() > 0 {
            self.refuse(
                &["columns"],
                "`columns` lists every column, so it takes no `exclude` or `rename` beside it",
            );
        }
        if let Some(key) =
            step.exclude.iter().find(|name| to.key.iter().any(|key| key.eq_ignore_ascii_case(name)))
        {
            self.refuse(&["exclude"], format!("`{key}` is part of the key, and cannot be excluded"));
        }
        if !step.has_tables() && !step.overrides.is_empty() {
            self.refuse(&["overrides"], "`overrides` is for `from.tables`");
        }
        for (pattern, changes) in &step.overrides {
            self.require(&["overrides", pattern], selects(std::slice::from_ref(pattern), "", ""));
            let (mut from, mut to) = (from.clone(), to.clone());
            changes.apply(&mut Step::default(), &mut from, &mut to);
            self.path.extend(["overrides".to_owned(), pattern.clone()]);
            self.mode(&to, &from, ad_hoc);
            self.path.truncate(self.path.len() - 2);
        }
    }

    fn source(&mut self, from: &Source) {
        let location =
            (!from.input).then(|| self.uses(&["from", "connection"], &from.connection, false)).flatten();
        let name = &from.connection;
        let table = from.table.as_ref().or(from.tables.first());
        match (&from.files, table, &from.query, location) {
            (None, None, ..) if from.input && name.is_empty() && !from.only_new => {}
            _ if from.input => {
                self.refuse(&["from"], "`input` takes no `connection`, `table`, `files` or `only_new`");
            }
            _ if from.table.is_some() && !from.tables.is_empty() => {
                self.refuse(&["from"], ONE_SOURCE);
            }
            (None, None, _, Some(Location::Http(_))) if from.dataset.is_none() => self.request(from),
            (None, None, _, None) if from.is_request() => self.request(from),
            (.., Some(Location::Http(_))) => {
                self.refuse(&["from"], format!("`{name}` is an API: give `path`"));
            }
            _ if from.is_request() => {
                self.refuse(
                    &["from"],
                    "`path`, `params`, `headers`, `body`, `records` and `paginate` are for an API",
                );
            }
            (None, None, _, None | Some(Location::Folder(_)))
                if from.dataset.is_some() && from.incremental.is_none() => {}
            _ if from.dataset.is_some() => {
                self.refuse(&["from", "dataset"], "a dataset is read whole, from a folder or a bucket");
            }
            (Some(_), None, _, Some(location)) if location.is_database() => {
                self.refuse(&["from", "files"], format!("`{name}` is a database: give `table` or `query`"));
            }
            (None, .., Some(Location::Folder(_))) => {
                self.refuse(&["from"], format!("`{name}` is a folder: give `files`")).help =
                    Some("a SQLite file ends in .db or .sqlite, or is written sqlite://PATH".to_owned());
            }
            (Some(_), None, ..) => {}
            (None, Some(_), None, _) | (None, None, Some(_), _) => {
                for key in from.file_options() {
                    self.refuse(&["from", key], format!("`{key}` is for `files`"));
                }
            }
            _ => {
                self.refuse(&["from"], ONE_SOURCE);
            }
        }
        self.marks("from", from.delimiter, from.quote);
        self.require(&["from", "tables"], selects(&from.tables, "", ""));
        if from.decimal.is_some_and(|mark| !".,".contains(mark)) {
            self.refuse(&["from", "decimal"], "`decimal` is \".\" or \",\"");
        }
        if from.thousands.is_some_and(|mark| mark.is_ascii_digit() || Some(mark) == from.decimal) {
            self.refuse(
                &["from", "thousands"],
                "`thousands` may be neither a digit nor the same as `decimal`",
            );
        }
        if let Some(format) = &from.date_format {
            let parsed =
                chrono::format::StrftimeItems::new(format).parse().ok().filter(|_| format.contains('%'));
            let wrong = format!("{format:?} is not a date format such as \"%d/%m/%Y\"");
            self.require(&["from", "date_format"], parsed.ok_or(wrong));
        }
        let start = from.incremental.as_ref().and_then(|incremental| incremental.start.as_deref());
        self.require(&["from", "incremental", "start"], start.map(Position::parse).transpose());
    }

    fn parts(&mut self, step: &Step, from: &Source, to: &Destination) {
        if from.parts.is_some_and(|parts| !(1..=MAX_PARTS).contains(&parts)) {
            self.refuse(&["from", "parts"], format!("`parts` is from 1 to {MAX_PARTS}"));
        }
        let obstacles = [
            (step.has_tables(), "is for one table; give the large one a step of its own"),
            (
                from.table.is_none() && from.files.is_none(),
                "divides a `table` by its primary key, or a set of `files`",
            ),
            (
                from.query.is_some(),
                "cannot divide a `query`, which may need all the files at once; use `where` and `columns`",
            ),
            (to.table.is_none(), "needs a `table` as its target: the workers share one staging table"),
            (!step.routes().is_empty(), "needs one target, not one that each row chooses"),
            (
                step.one_to_many.is_some(),
                "cannot go with `one_to_many`, whose columns show only in all the rows",
            ),
            (step.rejects(), "cannot keep rejects: only the worker that read a row has its original record"),
        ];
        if let Some((_, why)) = obstacles.iter().find(|(holds, _)| *holds && step.has_parts()) {
            self.refuse(&["from", "parts"], format!("`parts` {why}"));
        }
    }

    fn marks(&mut self, side: &str, delimiter: Option<char>, quote: Option<char>) {
        for (key, mark) in [("delimiter", delimiter), ("quote", quote)] {
            if mark.is_some_and(|mark| !mark.is_ascii() || "\r\n\0".contains(mark))
                || mark.is_some() && delimiter == quote
            {
                self.refuse(&[side, key], "`delimiter` and `quote` are two different ASCII characters");
            }
        }
    }

    fn destination(&mut self, to: &Destination, has_tables: bool) {
        let (location, name) = (self.uses(&["to", "connection"], &to.connection, true), &to.connection);
        let goals = [&to.table, &to.file, &to.dataset, &to.sql].into_iter().flatten();
        match location {
            _ if goals.clone().count() > 1 || goals.clone().any(|goal| goal.trim().is_empty()) => {
                self.refuse(&["to"], "`to` takes exactly one of `table`, `file`, `dataset` and `sql`");
            }
            Some(Location::Http(_)) => {
                self.refuse(&["to", "connection"], "a destination is a database or a folder");
            }
            Some(Location::Folder(_)) if !to.is_in_folder() => {
                self.refuse(&["to"], format!("`{name}` is a folder: give `file`")).help =
                    Some("a SQLite file ends in .db or .sqlite, or is written sqlite://PATH".to_owned());
            }
            Some(location) if location.is_database() && to.is_in_folder() => {
                self.refuse(&["to", "file"], format!("`{name}` is a database: give `table`"));
            }
            _ if has_tables && (to.sql.is_some() || goals.clone().any(|goal| !goal.contains("{{"))) => {
                self.refuse(&["to"], "each of `from.tables` needs a target of its own").help =
                    Some("leave `table` out, or use {{table}} in it, as in \"erp.{{table}}\"".to_owned());
            }
            _ if !has_tables && goals.count() == 0 => {
                self.refuse(&["to"], "`to` needs a `table`, a `file` or `sql`");
            }
            _ => {}
        }
        for (key, needs) in to.misplaced_keys() {
            self.refuse(&["to", key], format!("`{key}` is for {needs}"));
        }
        self.marks("to", to.delimiter, to.quote);
        if to.sql.is_none() && matches!(to.method(), Method::PerRecord | Method::PerPage) {
            self.refuse(&["to", "method"], "this method needs `sql`, the statement to run");
        }
        if to.sql.is_some() && matches!(to.method(), Method::Bulk | Method::Batch) {
            self.refuse(&["to", "method"], "with `sql` the method is `per_record` or `per_page`");
        }
        for (key, value, most) in
            [("batch_size", to.batch_size, MAX_BATCH_SIZE), ("parallel", to.parallel, MAX_PARALLEL)]
        {
            if value.is_some_and(|value| !(1..=most).contains(&value)) {
                self.refuse(&["to", key], format!("`{key}` is from 1 to {most}"));
            }
        }
    }

    fn mode(&mut self, to: &Destination, from: &Source, ad_hoc: bool) {
        match to.mode {
            None if !ad_hoc && to.sql.is_none() => {
                self.refuse(&["to"], "`to` needs a `mode`").help =
                    Some("choose from `append`, `upsert`, `update`, `delete`, `replace`".to_owned());
            }
            Some(Mode::Replace) if from.incremental.is_some() => {
                self.refuse(
                    &["to", "mode"],
                    "`replace` with `incremental` would keep only the newest rows",
                )
                .help = Some(
                    "use `upsert` or `append`; --full-refresh replaces an incremental target".to_owned(),
                );
            }
            _ if from.only_new && (to.mode == Some(Mode::Replace) || to.delete_missing) => {
                self.refuse(
                    &["from", "only_new"],
                    "with `only_new` this would remove the rows of the earlier files",
                )
                .help = Some("use `append`, or `upsert` without `delete_missing`".to_owned());
            }
            _ if from.only_new && from.incremental.is_some() => {
                self.refuse(&["from", "only_new"], "take either `only_new` or `incremental`");
            }
            Some(mode @ (Mode::Upsert | Mode::Update | Mode::Delete)) if to.file.is_some() => {
                self.refuse(&["to", "mode"], format!("a file takes `replace` or `append`, not `{mode}`"));
            }
            _ => {}
        }
        let varies = |path: &&str| {
            *path == "query_date"
                || path.starts_with("steps.")
                || (path.starts_with("run.") && *path != "run.job")
        };
        let varying = [&from.query, &from.filter]
            .into_iter()
            .flatten()
            .map(String::as_str)
            .chain(from.request_texts())
            .flat_map(crate::template::references)
            .find(varies);
        if let Some(path) = varying
            .filter(|_| from.incremental.is_some() && (to.mode == Some(Mode::Append) || to.sql.is_some()))
        {
            self.refuse(&["from"], format!("with `{path}` each run selects other rows, so no watermark can say which have been appended")).help =
                Some("leave out either that or `incremental`".to_owned());
        }
        if to.delete_missing && to.mode.is_some_and(|mode| mode != Mode::Upsert) {
            self.refuse(&["to", "delete_missing"], "`delete_missing` is for `upsert`");
        }
        if to.delete_missing && from.incremental.is_some() {
            self.refuse(
                &["to", "delete_missing"],
                "`delete_missing` with `incremental` would delete every row that is not new",
            );
        }
    }
}
