//! One import: plan, pass the source's parts into staging side by side, and commit once.

use tideload_common::definition::{self, Incremental, Mode};
use tideload_common::task::ProgressSpec;

use crate::attempt::Attempt;
use crate::destination::{Commit, Destination, Target};
use crate::error::Result;
use crate::incremental::Increment;
use crate::lanes;
use crate::outcome::{Counts, Outcome, count_of};
use crate::plan::Plan;
use crate::source::{Read, Source};

/// The most connections that one task reads or writes over.
const MAX_LANES: usize = 4;

pub struct Import<'a> {
    pub source: Box<dyn Source>,
    pub destination: Box<dyn Destination>,
    pub table: String,
    pub to: &'a definition::Destination,
    pub incremental: Option<&'a Incremental>,
    pub progress: &'a ProgressSpec,
    pub attempt: &'a Attempt,
}

impl Import<'_> {
    pub async fn run(mut self) -> Result<Outcome> {
        let target = self.destination.target(&self.table).await?;
        let mut result = self.load(&target).await;
        if result.as_ref().is_err_and(|error| error.is_misfit) {
            result = match self.source.reconsider().await {
                Ok(true) => {
                    self.attempt.say("the first rows did not show the types; reading again".to_owned());
                    self.load(&target).await
                }
                Ok(false) => result,
                Err(error) => Err(error),
            };
        }
        result.map_err(|error| {
            let mut error = error.located(&self.source.shape().name, |place| self.source.describe(place));
            error.target = Some(target.name);
            error
        })
    }

    async fn load(&mut self, target: &Target) -> Result<Outcome> {
        let result = self.stage_and_commit(target).await;
        self.destination.discard().await;
        result
    }

    async fn stage_and_commit(&mut self, target: &Target) -> Result<Outcome> {
        let (mut plan, increment) = self.plan(target).await?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let since = increment.as_ref().and_then(|increment| increment.since);
        // A window is usually small, and found through an index.
        let lanes =
            if since.is_some() { 1 } else { self.source.shape().parts.clamp(1, cores.clamp(2, MAX_LANES)) };
        let writers = self.destination.stage(&plan, lanes).await?;
        let parts = self.source.read(Read { since, ..plan.read(writers.len()) }).await?;
        self.attempt.say(format!(
            "reading {} over {}",
            self.source.shape().name,
            count_of(parts.len() as u64, "lane")
        ));

        let window = increment.as_ref().map(|increment| increment.window.clone());
        let (read, seen) = lanes::run(parts, writers, &plan, window).await?;
        fail::fail_point!("staged");

        self.attempt.start_committing();
        self.attempt.say(format!("committing {} to {}", count_of(read, "row"), target.name));
        let mut notes = std::mem::take(&mut plan.notes);
        notes.extend(self.source.notes());
        let mut outcome = Outcome {
            counts: Counts { read, ..Counts::default() },
            target: target.name.clone(),
            notes,
            ..Outcome::default()
        };
        let advance = increment.map(|increment| increment.finish(seen, &mut outcome)).transpose()?;
        self.destination.commit(&plan, Commit { outcome, advance }).await
    }

    async fn plan(&self, target: &Target) -> Result<(Plan, Option<Increment>)> {
        let (source, destination) = (&*self.source, &*self.destination);
        let may_append =
            self.to.mode.is_some() || self.incremental.is_some() || destination.is_empty(target).await?;
        let mut plan = Plan::new(source.shape(), target.clone(), self.to, may_append, destination)?;
        let Some(incremental) = self.incremental else {
            if let Some(encoding) = source.shape().encoding {
                plan.try_encoding(encoding, destination);
            }
            return Ok((plan, None));
        };
        let increment = Increment::begin(incremental, self.progress, &mut plan, source, destination).await?;
        if self.progress.full_refresh && target.exists {
            plan.mode = Mode::Replace;
        }
        Ok((plan, Some(increment)))
    }
}
