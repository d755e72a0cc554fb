//! A dataset's child tables, as imports that commit with that of its main table.

use tideload_common::definition::{self, Mode, Step};

use super::Import;
use crate::column::folded;
use crate::connectors::Endpoint;
use crate::database::{TableName, quote};
use crate::error::{Error, Result};

impl Import {
    /// With an import for each child table, if it loads a dataset into a database.
    pub fn with_children(mut self) -> Result<Vec<Self>> {
        let (from, to) =
            (self.step.from.clone().unwrap_or_default(), self.step.to.clone().unwrap_or_default());
        if from.dataset.is_none()
            || to.table.is_none()
            || self.source.is_some()
            || !self.step.routes().is_empty()
        {
            return Ok(vec![self]);
        }
        let (mut tables, main) = (
            Endpoint::of(&self.spec, &from.connection)?.dataset(&from, &self.spec.context)?.into_iter(),
            TableName::parse(&self.target_name()?)?,
        );
        self.source = tables.next().map(|(_, source)| source);
        let (mut arrays, exclude): (Vec<_>, _) = (tables.collect(), &mut self.step.exclude);
        arrays.retain(|(array, _)| exclude.extract_if(.., |name| folded(name) == folded(array)).count() == 0);
        // Where rows are chosen or made, it is not known whose children to load.
        if from.filter.is_some()
            || from.query.is_some()
            || self.step.one_to_many.is_some()
            || matches!(to.mode, Some(Mode::Update | Mode::Delete))
        {
            arrays.clear();
        }
        let suffix = |array: &str| folded(&array.replace('.', "_"));
        for (nth, (array, _)) in arrays.iter().enumerate() {
            if let Some((twin, _)) = arrays[..nth].iter().find(|(other, _)| suffix(other) == suffix(array)) {
                return Err(Error::definition(format!(
                    "the arrays {twin:?} and {array:?} would go to one table"
                ))
                .help("list one in `exclude`"));
            }
            if !matches!(to.mode, Some(Mode::Append | Mode::Replace)) && !to.delete_missing {
                return Err(Error::definition(format!("the child table of {array:?} cannot be upserted")).help("use `mode: replace`, which writes only what has changed, or list the array in `exclude`"));
            }
        }
        let child = |(array, source): (String, _)| {
            let name = format!("{}_{}", main.table, array.replace('.', "_"));
            let table = main
                .schema
                .iter()
                .chain([&name])
                .map(|part| if part.contains(['.', '"']) { quote(part) } else { part.clone() })
                .collect::<Vec<_>>()
                .join(".");
            // The dataset has all of each parent's elements.
            let mode = if to.mode == Some(Mode::Append) { to.mode } else { Some(Mode::Replace) };
            let to = definition::Destination {
                connection: to.connection.clone(),
                table: Some(table.replace("{{", "\\{{")),
                mode,
                allow_empty: true,
                schema_changes: to.schema_changes,
                ..Default::default()
            };
            let step = Step { from: Some(definition::Source::default()), to: Some(to), ..Step::default() };
            Self {
                spec: self.spec.clone(),
                step,
                progress: self.progress.clone(),
                source: Some(source),
                replay: None,
                is_child: true,
            }
        };
        let children: Vec<Self> = arrays.into_iter().map(child).collect();
        Ok([self].into_iter().chain(children).collect())
    }
}
