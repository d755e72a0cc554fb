//! An import: for each table plan and pass the source's parts into staging, then commit once.

mod children;
mod table;

use std::sync::Arc;

pub use table::{Prepared, Table};
use tideload_common::definition::{self, Params, Step};
use tideload_common::location::Location;
use tideload_common::position::Position;
use tideload_common::task::{ProgressSpec, TaskSpec};
use tideload_common::template;
use tracing::Instrument;

use crate::attempt::Attempt;
use crate::checks::Checks;
use crate::column::{self, Column, Kind};
use crate::connectors::files::RECORD;
use crate::connectors::{Choice, Connectors, Endpoint};
use crate::database;
use crate::destination::{Destination, Load, Target};
use crate::error::{Error, Result};
use crate::incremental;
use crate::only_new::NewFiles;
use crate::outcome::{Counts, Outcome, count_of};
use crate::rejects::Replayed;
use crate::source::{Places, Shape, Source};
use crate::transform::{Kept, Stage, Transform, Transformed};

/// The most connections that one task reads or writes over.
pub const MAX_LANES: usize = 4;

/// For a source that has `parts` worth reading side by side.
pub fn lanes_for(parts: usize) -> usize {
    parts.clamp(1, std::thread::available_parallelism().map_or(1, usize::from).clamp(2, MAX_LANES))
}

/// One of the steps that commit together.
pub struct Import {
    pub spec: TaskSpec,
    pub step: Step,
    pub progress: ProgressSpec,
    /// In place of its `from`.
    pub source: Option<Box<dyn Source>>,
    /// What those rows are, if they are rejects.
    pub replay: Option<(Stage, Replayed)>,
    /// Its source is a dataset's child table.
    pub is_child: bool,
}

/// What has been staged, each with its source's name and places.
#[derive(Default)]
struct Staged {
    loads: Vec<Load>,
    locators: Vec<(String, Places)>,
    /// Of imports that had nothing to stage.
    notes: Vec<String>,
    has_one_import: bool,
}

pub async fn run(connectors: &Connectors, imports: Vec<Import>, attempt: &Arc<Attempt>) -> Result<Outcome> {
    let mut imports = imports
        .into_iter()
        .map(Import::with_children)
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect::<Vec<_>>();
    let (first, others) = (&imports[0], imports.len() as u64 - 1);
    let open_source = async {
        match first.source.is_some() || first.step.only_new() || first.request()?.is_some() {
            true => Ok(None),
            false => first.open(connectors, Choice::All, attempt).await.map(Some),
        }
    };
    let open_destination = async {
        let destination = connectors.destination(&first.spec, &first.step, attempt).await?;
        destination.prepare().await.map(|()| destination)
    };
    let to = first.step.to.as_ref().and_then(|to| Endpoint::of(&first.spec, &to.connection).ok());
    let (mut source, mut destination) =
        if to.is_some_and(|to| matches!(to.location, Location::Postgres(_) | Location::MySql(_))) {
            let (source, destination) = tokio::join!(open_source, open_destination);
            (source?, destination?)
        } else {
            // The source comes first, so that a mistake in it leaves no new database file behind.
            (open_source.await?, open_destination.await?)
        };
    let work = async {
        if let Some(outcome) = destination.resume().await? {
            return Ok(outcome);
        }
        let mut staged = Staged { has_one_import: others == 0, ..Staged::default() };
        for import in &mut imports {
            import
                .stage(connectors, source.take(), &mut *destination, &mut staged, attempt)
                .instrument(tracing::info_span!("stage"))
                .await?;
        }
        let Staged { loads, locators, notes, .. } = staged;
        if loads.is_empty() {
            return Ok(Outcome { notes, target: "nothing".to_owned(), ..Outcome::default() });
        }
        fail::fail_point!("staged");
        attempt.start_committing();
        attempt.say(format!(
            "committing {}",
            count_of(loads.iter().map(|load| load.outcome.counts.kept()).sum(), "row")
        ));
        let targets: Vec<String> = loads.iter().map(|load| load.plan.target.name.clone()).collect();
        destination.commit(loads).instrument(tracing::info_span!("commit")).await.map_err(|error| {
            let slot = targets.iter().position(|target| error.target.as_ref() == Some(target)).unwrap_or(0);
            error.located(&locators[slot].0, &*locators[slot].1).writing(&targets[slot])
        })
    };
    let mut result = work.await;
    attempt.large_rows.end_turn();
    destination.discard().await;
    if let Err(error) = &mut result {
        error.target = error.target.take().filter(|target| !target.is_empty()).map(|target| match others {
            0 => target,
            others => format!("{target}, nor to the {} linked to it", count_of(others, "table")),
        });
    }
    result
}

impl Import {
    pub async fn open(
        &self,
        connectors: &Connectors,
        choice: Choice<'_>,
        attempt: &Arc<Attempt>,
    ) -> Result<Box<dyn Source>> {
        let from = self.step.from.clone().ok_or_else(|| Error::internal("an import has no `from`"))?;
        let keeps_records =
            self.step.to.as_ref().is_some_and(|to| to.dataset.is_some()) && !self.step.changes_records();
        connectors
            .source(&self.spec, &definition::Source { keeps_records, ..from }, choice, attempt)
            .await
            .map_err(database::to_read)
    }

    /// What it asks of an API, if that depends on a watermark.
    fn request(&self) -> Result<Option<Shape>> {
        let Some(from) = self.step.from.as_ref().filter(|from| from.incremental.is_some() && !from.input)
        else {
            return Ok(None);
        };
        Endpoint::of(&self.spec, &from.connection)?.request(from, &self.spec.context)
    }

    /// Gives an API's templates the `watermark`.
    async fn ask_from(&mut self, destination: &dyn Destination) -> Result<Option<Position>> {
        let Some((shape, incremental)) = self.request()?.zip(self.step.incremental()) else {
            return Ok(None);
        };
        let target = destination.target(&self.target_name()?).await?;
        let bound = incremental::foresee(incremental, &self.progress, &shape, &target, destination).await?;
        self.spec.context["watermark"] = bound.map(|bound| incremental::spelt(bound, incremental)).into();
        Ok(bound.filter(|_| self.step.references().any(|path| path == "watermark")))
    }

    /// `to.table` or `to.file`: rendered, unless it is another for each row.
    pub fn target_name(&self) -> Result<String> {
        let named = self.step.to.as_ref().map_or("", definition::Destination::name);
        if self.step.routes().is_empty() {
            template::render(named, &self.spec.context).map_err(Error::definition)
        } else {
            Ok(named.to_owned())
        }
    }

    pub async fn new_files(&self, destination: &dyn Destination) -> Result<NewFiles> {
        let (name, from) = (self.target_name()?, self.step.from.clone().unwrap_or_default());
        let target = if self.step.routes().is_empty() {
            destination.target(&name).await?
        } else {
            Target { key: name, exists: true, ..Target::default() }
        };
        let owner = self.progress.owner.clone().map_or_else(
            || {
                Endpoint::of(&self.spec, &from.connection)
                    .and_then(|at| at.shelf())
                    .map(|shelf| shelf.origin())
            },
            Ok,
        )?;
        let params: Params = serde_json::from_value(self.spec.context["params"].clone()).unwrap_or_default();
        NewFiles::recall(
            destination,
            &self.step,
            &owner,
            &params,
            &target.key,
            !target.exists || self.progress.refresh.is_some(),
        )
        .await
    }

    async fn stage(
        &mut self,
        connectors: &Connectors,
        source: Option<Box<dyn Source>>,
        destination: &mut dyn Destination,
        staged: &mut Staged,
        attempt: &Arc<Attempt>,
    ) -> Result<()> {
        let mut new_files =
            if self.step.only_new() { Some(self.new_files(destination).await?) } else { None };
        let asked_from = self.ask_from(destination).await?;
        let source = match self.source.take().or(source) {
            Some(source) => source,
            None => {
                self.open(connectors, new_files.as_mut().map_or(Choice::All, Choice::New), attempt).await?
            }
        };
        let ((stage, replayed), Self { spec, step, .. }) = (self.replay.take().unzip(), &*self);
        let transform = Transform { connectors, spec, step, attempt, is_preview: false };
        let Transformed { targets, stage, mut notes } =
            transform.apply(source, stage).await.map_err(database::to_read)?;
        notes.extend(new_files.iter().flat_map(|files| files.notes.clone()));
        let before = staged.loads.len();
        for (name, mut source) in targets {
            let (target, mut stand_in) = (destination.target(&name).await?, None);
            if self.is_child && target.exists && column::find(&target.columns, "_position").is_none() {
                return Err(Error::definition(format!(
                    "{} exists, and is no child table of this dataset",
                    target.name
                ))
                .help("rename it, or list the array in `exclude`"));
            }
            if source.shape().columns.is_empty() {
                let is_dataset = step.to.as_ref().is_some_and(|to| to.dataset.is_some());
                if !(target.has_columns() || is_dataset) || step.only_new() {
                    continue;
                }
                let columns = if is_dataset {
                    vec![Column::new(RECORD, Kind::TEXT).hidden(RECORD)]
                } else {
                    target.columns.clone()
                };
                // With no rows to show their columns, the target's own stand in.
                source = Kept::nothing(Shape { columns, ..source.shape().clone() });
                let Step { from, to, on_bad_row, checks, .. } = step.clone();
                let bare = Step {
                    from: from.map(|from| definition::Source { incremental: None, ..from }),
                    to,
                    on_bad_row,
                    checks,
                    ..Step::default()
                };
                stand_in = Some(Self {
                    spec: spec.clone(),
                    step: bare,
                    progress: self.progress.clone(),
                    source: None,
                    replay: None,
                    is_child: false,
                });
            }
            let mut table = Table {
                import: stand_in.as_ref().unwrap_or(self),
                source,
                target,
                slot: staged.loads.len(),
                is_alone: staged.has_one_import && step.routes().is_empty(),
                stage,
                replayed: replayed.clone(),
                asked_from,
                attempt,
            };
            let (load, name, places) =
                (table.stage(destination).await, table.source.shape().name.clone(), table.source.places());
            let mut load =
                load.map_err(|error| error.located(&name, &*places).writing(&table.target.name))?;
            load.outcome.notes.append(&mut notes);
            load.swap = new_files.take().map(|files| files.swap()).transpose()?;
            staged.loads.push(load);
            staged.locators.push((name, places));
        }
        if staged.loads.len() == before {
            Checks::new(step, &[], "", true, &spec.context)?.count(&Counts::default())?;
            staged.notes.extend(
                notes.into_iter().chain((!step.only_new()).then(|| "the source has no rows".to_owned())),
            );
        }
        Ok(())
    }
}
