//! Which of the source's columns are loaded, and under which names: `columns`, `exclude`, `rename`
//! and `types`.

use std::collections::HashMap;

use tideload_common::definition::PortableType;

use super::Brief;
use crate::column::{self, Column, Kind, MICROSECONDS, folded};
use crate::connectors::files::RECORD;
use crate::error::{Error, Result};

pub struct Mapped {
    /// Of the source's column.
    pub index: usize,
    /// In the target, as that spells it.
    pub name: String,
    /// The type that the step asks for.
    pub kind: Option<Kind>,
    /// Of the target's column.
    pub existing: Option<usize>,
}

/// `folds_names` says that the destination takes names that differ only in letter case for one.
pub fn map(brief: &Brief, folds_names: bool) -> Result<Vec<Mapped>> {
    let Brief { step, shape, target, .. } = brief;
    let source = |name: &str| column::require(&shape.columns, name, &shape.name);
    // A name that the step gives for all its tables need not be in each.
    let perhaps = |found: Result<usize>| if brief.is_one_of_many { Ok(found.ok()) } else { found.map(Some) };
    // Nor need a field that records may lack be in each input.
    let optional = |found: Result<usize>| if step.takes_input() { Ok(found.ok()) } else { perhaps(found) };
    let blank = |index, name: &String, kind: Option<PortableType>| Mapped {
        index,
        name: name.clone(),
        kind: kind.map(kind_of),
        existing: None,
    };

    let (mut mapped, is_for_sql) = (Vec::new(), step.to.as_ref().is_some_and(|to| to.sql.is_some()));
    for (name, spec) in &step.columns {
        mapped.push(blank(source(spec.from.as_ref().unwrap_or(name))?, name, spec.kind));
    }
    mapped.extend(column::find(&shape.columns, RECORD).map(|index| blank(index, &RECORD.to_owned(), None)));
    if mapped.is_empty() {
        mapped.extend(shape.visible().map(|(index, column)| blank(index, &column.name, None)));
        for name in step.lookups.keys().filter(|name| !is_for_sql && !step.routes().contains(&name.as_str()))
        {
            mapped.retain(|column| folded(&column.name) != folded(name));
            mapped.extend(
                column::find(&shape.columns, &format!("lookup.{name}")).map(|index| blank(index, name, None)),
            );
        }
    }
    // A statement has the hidden columns that it names.
    let statement = step
        .to
        .iter()
        .flat_map(|to| to.sql.iter().chain(&to.concurrency_id))
        .map(String::as_str)
        .collect::<String>();
    let is_named = |column: &Column| {
        let name = column.name.split('.').next().unwrap_or_default();
        column.is_hidden && ["parent", "lookup", "_file", "_line"].contains(&name) && statement.contains(name)
    };
    mapped.extend(
        shape
            .columns
            .iter()
            .enumerate()
            .filter(|(_, column)| is_named(column))
            .map(|(index, column)| blank(index, &column.name, None)),
    );
    for name in &step.exclude {
        let is_excluded = |index: usize| folded(&shape.columns[index].name) == folded(name);
        if !(0..shape.columns.len()).any(is_excluded) {
            perhaps(source(name))?;
        }
        let key_is_given = step.to.as_ref().is_some_and(|to| !to.key.is_empty());
        let in_target_key =
            target.primary_key.iter().any(|&column| folded(&target.columns[column].name) == folded(name));
        if !key_is_given
            && (shape.key.iter().copied().any(is_excluded) || in_target_key && source(name).is_ok())
        {
            return Err(Error::definition(format!(
                "{name:?} is part of the primary key of {}, and cannot be excluded",
                shape.name
            ))
            .help("if other columns identify a row, name them with `to.key`"));
        }
        mapped.retain(|column| !is_excluded(column.index));
    }
    for (old, new) in &step.rename {
        let index = optional(source(old))?;
        mapped
            .iter_mut()
            .filter(|column| Some(column.index) == index)
            .for_each(|column| column.name.clone_from(new));
    }
    let named: Vec<Column> = mapped.iter().map(|column| Column::new(&column.name, Kind::Any)).collect();
    for (name, kind) in &step.types {
        if let Some(index) = optional(column::require(&named, name, &target.name))? {
            mapped[index].kind = Some(kind_of(*kind));
        }
    }

    let mut taken = HashMap::new();
    for column in &mut mapped {
        column.existing = column::find(&target.columns, &column.name);
        column.existing.iter().for_each(|&existing| column.name.clone_from(&target.columns[existing].name));
        if let Some(twin) =
            taken.insert(if folds_names { folded(&column.name) } else { column.name.clone() }, column.index)
        {
            let [one, other] = [twin, column.index].map(|index| &shape.columns[index].name);
            return Err(Error::definition(format!(
                "{one:?} and {other:?} of {} would be one column in {}",
                shape.name, target.name
            ))
            .help("give one another name with `rename`, or leave it out with `exclude`"));
        }
    }
    Ok(mapped)
}

fn kind_of(portable: PortableType) -> Kind {
    match portable {
        PortableType::Text(length) => Kind::Text(length),
        PortableType::Integer => Kind::INTEGER,
        PortableType::Decimal(size) => {
            Kind::Decimal(size.map(|(precision, scale)| (precision, scale as i16)))
        }
        PortableType::Float => Kind::Double,
        PortableType::Boolean => Kind::Boolean,
        PortableType::Date => Kind::Date,
        PortableType::Time => Kind::Time(MICROSECONDS),
        PortableType::Timestamp => Kind::Timestamp(MICROSECONDS),
        PortableType::Timestamptz => Kind::Instant(MICROSECONDS),
        PortableType::Binary => Kind::Bytes,
    }
}
