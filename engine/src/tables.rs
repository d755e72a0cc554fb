//! The first task of a step with `from.tables`: finds the tables, names their targets, and groups
//! those that must commit together.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use tideload_common::definition::{self, Step, TablePair, selects};
use tideload_common::task::TaskSpec;
use tideload_common::{suggest, template};

use crate::attempt::Attempt;
use crate::column::{Column, folded};
use crate::connectors::{Choice, Connectors, Endpoint};
use crate::database::{Listed, TableName, quote};
use crate::error::{Error, Result};
use crate::order::{self, Edge};
use crate::outcome::{Outcome, count_of};

const MAX_TABLES: usize = 5000;

pub async fn find(
    connectors: &Connectors,
    spec: &TaskSpec,
    step: &Step,
    attempt: &Arc<Attempt>,
) -> Result<Outcome> {
    let (from, to) = (step.from.clone().unwrap_or_default(), step.to.clone().unwrap_or_default());
    let origin = Endpoint::of(spec, &from.connection)?;
    let session = connectors.session(&origin, false, attempt).await?;
    let views = origin.connection.views.keys().map(|name| Listed {
        table: name.clone(),
        is_view: true,
        is_at_home: true,
        ..Listed::default()
    });
    let tables = select(session.tables().await?.into_iter().chain(views).collect(), &from.tables)?;

    let columns_of = |table: &Listed| {
        let pair =
            TablePair { schema: table.schema.clone(), table: table.table.clone(), target: String::new() };
        let (is_view, session) = (origin.connection.views.contains_key(&table.table), &session);
        async move {
            match is_view {
                true => Ok(connectors
                    .source(spec, &step.for_table(&pair).from.unwrap_or_default(), Choice::All, attempt)
                    .await?
                    .shape()
                    .columns
                    .clone()),
                false => Ok(session.target(&pair.exact_name()).await?.columns),
            }
        }
    };
    check_names(step, &tables, columns_of).await?;

    let destination = connectors.destination(spec, step, attempt).await?;
    let pattern = to.table.as_ref().or(to.file.as_ref()).map_or("{{table}}", String::as_str);
    let key = format!("names of {} as {pattern}", session.origin());
    let remembered = destination.recall(&key).await?.and_then(|stored| serde_json::from_str(&stored).ok());
    let mut names = Names {
        given: remembered.unwrap_or_default(),
        is_file: to.file.is_some(),
        longest: destination.longest_name(),
    };
    let (count, mut pairs, mut notes) = (names.given.len(), Vec::new(), Vec::new());
    let chosen = |table: &Listed| {
        step.overrides_for(&table.schema, &table.table).filter_map(|changes| changes.to.as_deref()).last()
    };
    let mut taken: HashSet<String> = names.given.values().map(|name| folded(name)).collect();
    taken.extend(tables.iter().filter_map(|table| Some(folded(&names.fill(chosen(table)?, table, 1)))));
    for table in &tables {
        let mut pair =
            TablePair { schema: table.schema.clone(), table: table.table.clone(), target: String::new() };
        pair.target = match chosen(table) {
            Some(chosen) => names.fill(chosen, table, 1),
            None => names.give(pattern, table, &pair, &mut taken),
        };
        if pair.target != names.fill(chosen(table).unwrap_or(pattern), table, 1) {
            notes.push(format!(
                "{} goes to {}, since another table has its name there",
                pair.name(),
                pair.target
            ));
        }
        pairs.push(pair);
    }
    if names.given.len() > count {
        destination.remember(&key, &serde_json::to_string(&names.given).map_err(Error::internal)?).await?;
    }

    let targets = pairs.iter().map(|pair| {
        Ok(TableName::parse(&template::render(&pair.target, &spec.context).map_err(Error::definition)?).ok())
    });
    let targets: Vec<Option<TableName>> = targets.collect::<Result<_>>()?;
    let matching = |(schema, table): &(String, String)| {
        let is_it = |name: &TableName| {
            folded(&name.table) == folded(table)
                && name.schema.as_ref().is_none_or(|own| folded(own) == folded(schema))
        };
        (0..targets.len()).filter(|&index| targets[index].as_ref().is_some_and(is_it)).collect::<Vec<_>>()
    };
    let mut edges = Vec::new();
    for key in destination.foreign_keys().await? {
        let parents = matching(&key.parent);
        edges.extend(
            matching(&key.child)
                .into_iter()
                .flat_map(|child| parents.iter().map(move |&parent| Edge { child, parent, can_wait: false })),
        );
    }
    notes.insert(0, format!("found {}", count_of(pairs.len() as u64, "table")));
    let groups = order::groups(pairs.len(), &edges)
        .into_iter()
        .map(|group| group.into_iter().map(|index| pairs[index].clone()).collect());
    Ok(Outcome { notes, groups: groups.collect(), ..Outcome::default() })
}

/// The target of a table whose name no other has.
pub fn usual_target(step: &Step, to: &definition::Destination, table: &Listed) -> String {
    let chosen =
        step.overrides_for(&table.schema, &table.table).filter_map(|changes| changes.to.as_ref()).last();
    let names = Names { given: BTreeMap::new(), is_file: to.file.is_some(), longest: usize::MAX };
    names.fill(
        chosen.or(to.table.as_ref()).or(to.file.as_ref()).map_or("{{table}}", String::as_str),
        table,
        1,
    )
}

/// Refuses an override that is for no table, and a column's name that is in none of its tables.
async fn check_names<F: Future<Output = Result<Vec<Column>>>>(
    step: &Step,
    tables: &[Listed],
    columns_of: impl Fn(&Listed) -> F,
) -> Result<()> {
    let overrides =
        step.overrides.iter().map(|(pattern, changes)| (pattern.as_str(), &changes.exclude, &changes.rename));
    for (pattern, excluded, renamed) in
        [("*", &step.exclude, &step.rename)].into_iter().chain(overrides).collect::<Vec<_>>()
    {
        let mut own = tables
            .iter()
            .filter(|table| selects(&[pattern.to_owned()], &table.schema, &table.table) == Ok(true))
            .collect::<Vec<_>>()
            .into_iter();
        if own.len() == 0 {
            return Err(Error::definition(format!(
                "the override {pattern:?} matches none of the step's tables"
            ))
            .help(suggest::nearest(pattern, tables.iter().map(|table| &table.table))));
        }
        let (mut missing, mut known) =
            (Vec::from_iter(excluded.iter().chain(renamed.keys())), BTreeSet::new());
        while let Some(&name) = missing.first() {
            let Some(table) = own.next() else {
                return Err(Error::definition(format!("none of the tables has a column {name:?}"))
                    .help(suggest::nearest(name, known)));
            };
            // A table that cannot be read fails in its own task.
            known.extend(columns_of(table).await.into_iter().flatten().map(|column| folded(&column.name)));
            missing.retain(|name| !known.contains(&folded(name)));
        }
    }
    Ok(())
}

/// The tables that `patterns` select, in order. A pattern with no dot looks only in the current
/// schema, and a view is selected only by its exact name.
pub fn select(mut listed: Vec<Listed>, patterns: &[String]) -> Result<Vec<Listed>> {
    listed.retain(|table| !table.table.starts_with("_tideload_"));
    listed.sort_by(|one, other| {
        (!one.is_at_home, &one.schema, &one.table).cmp(&(!other.is_at_home, &other.schema, &other.table))
    });
    let (exclusions, inclusions): (Vec<String>, Vec<String>) =
        patterns.iter().cloned().partition(|pattern| pattern.starts_with('!'));
    let finds = |pattern: &String, table: &Listed| {
        let applies = (table.is_at_home || pattern.contains('.'))
            && !(table.is_view && pattern.contains(['*', '?', '[']));
        applies && selects(std::slice::from_ref(pattern), &table.schema, &table.table) == Ok(true)
    };
    if let Some(idle) = inclusions.iter().find(|pattern| !listed.iter().any(|table| finds(pattern, table))) {
        let names = listed.iter().map(|table| {
            if table.is_at_home { table.table.clone() } else { format!("{}.{}", table.schema, table.table) }
        });
        return Err(
            Error::definition(format!("no table matches {idle:?}")).help(suggest::nearest(idle, names))
        );
    }
    let all_but: Vec<String> = exclusions.into_iter().chain(["*".to_owned()]).collect();
    listed.retain(|table| {
        inclusions.iter().any(|pattern| finds(pattern, table))
            && selects(&all_but, &table.schema, &table.table) == Ok(true)
    });
    match listed.len() {
        1..=MAX_TABLES => Ok(listed),
        0 => Err(Error::definition("the patterns leave no table")),
        count => Err(Error::definition(format!(
            "{count} tables are more than the limit of {MAX_TABLES} in a step"
        ))
        .help("split the step by pattern")),
    }
}

/// The targets that tables have been given. They are kept in the destination, so that a table that
/// appears later cannot take another's.
struct Names {
    given: BTreeMap<String, String>,
    is_file: bool,
    longest: usize,
}

impl Names {
    fn give(
        &mut self,
        pattern: &str,
        table: &Listed,
        pair: &TablePair,
        taken: &mut HashSet<String>,
    ) -> String {
        let source = pair.exact_name();
        if !self.given.contains_key(&source) {
            let free =
                (1..).map(|number| self.fill(pattern, table, number)).find(|name| taken.insert(folded(name)));
            self.given.insert(source.clone(), free.unwrap_or_default());
        }
        self.given[&source].clone()
    }

    /// `pattern` with the table filled in and cut to fit, and from 2 on with `number` appended.
    fn fill(&self, pattern: &str, table: &Listed, number: u32) -> String {
        let pattern = pattern.replace("{{ table }}", "{{table}}").replace("{{ schema }}", "{{schema}}");
        let suffix = if number > 1 { format!("_{number}") } else { String::new() };
        let plain = |name: &str| {
            if self.is_file { name.replace(['/', '\0'], "_") } else { name.to_owned() }.replace("{{", "\\{{")
        };
        let fill = |part: &str, name: &str| {
            part.replace("{{schema}}", &plain(&table.schema)).replace("{{table}}", &plain(name))
        };
        if self.is_file {
            return fill(&pattern, &format!("{}{suffix}", table.table));
        }
        // The dots of `{{params.x}}` are not the one after a schema.
        let is_outside =
            |at: &usize| pattern[..*at].matches("{{").count() == pattern[..*at].matches("}}").count();
        let (schema, name) = pattern
            .split_at(pattern.match_indices('.').map(|(at, _)| at).find(is_outside).map_or(0, |at| at + 1));
        let mut name = fill(name, &table.table);
        if !name.contains("{{") {
            name.truncate(name.floor_char_boundary(self.longest - suffix.len()));
        }
        name.push_str(&suffix);
        format!(
            "{}{}",
            fill(schema, &table.table),
            if table.table.contains(['.', '"']) { quote(&name) } else { name }
        )
    }
}
