//! The one transaction in which a task's rows, its watermark and its mark become real.

use tideload_common::definition::Mode;

use super::merge::Merge;
use super::{Database, Staging, Wait};
use crate::destination::Commit;
use crate::error::{Error, ErrorKind, Result};
use crate::outcome::Outcome;
use crate::plan::Plan;

impl Database {
    /// Does `work` behind the task's fence, and commits it with its outcome as the mark.
    pub(super) async fn commit_with_mark(
        &self,
        work: impl Future<Output = Result<Outcome>>,
    ) -> Result<Outcome> {
        let mut was_sent = false;
        let result = self.transaction(Wait::AsConfigured, async {
            self.pass_fence().await?;
            let outcome = work.await?;
            self.write_mark(&outcome).await?;
            fail::fail_point!("before_commit");
            self.attempt.set_in_doubt(true);
            was_sent = true;
            Ok(outcome)
        });
        let result = result.await;
        if was_sent {
            fail::fail_point!("after_commit");
            // Only a lost connection leaves it open; any other error is the database's own no.
            self.attempt
                .set_in_doubt(result.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable));
        }
        result
    }

    pub(super) async fn write_import(
        &self,
        plan: &Plan,
        staging: &Staging,
        commit: Commit,
    ) -> Result<Outcome> {
        let Commit { mut outcome, advance } = commit;
        let target = &plan.target;
        let only_adds = plan.mode == Mode::Append && target.exists && advance.is_none();
        self.session.lock(&target.name, only_adds).await?;
        if !target.exists && self.session.target(&target.sql()).await?.exists {
            return Err(Error::unavailable(format!("{} was created by someone else meanwhile", target.name))
                .help("run it again"));
        }
        let merge = Merge::new(self, plan, staging);
        let counts = &mut outcome.counts;
        let has_rows = target.exists
            && (plan.mode == Mode::Replace || advance.is_some())
            && self.has_rows(&target.sql()).await?;
        if plan.mode == Mode::Replace && counts.read == 0 && has_rows && !plan.allow_empty {
            return Err(Error::definition(format!(
                "the source is empty, so replacing {} would delete all its rows",
                target.name
            ))
            .help("if that is meant, set `to.allow_empty: true`"));
        }
        let starts_anew = !target.exists
            || plan.mode == Mode::Replace
            || (advance.is_some() && !has_rows && counts.read > 0);
        if starts_anew {
            self.forget_watermarks(&target.name, advance.as_ref().map(|advance| advance.key.as_str()))
                .await?;
        }

        merge.check_values().await?;
        counts.superseded = merge.deduplicate().await?;
        let mut staged = counts.read - counts.superseded;
        if let Some(advance) = &advance {
            self.swap_watermark(advance, &target.name).await?;
            if advance.is_first && plan.mode == Mode::Append && has_rows {
                merge.refuse_overlap().await?;
            }
            staged -= self.keep_surplus(advance, staging).await?;
        }
        (counts.written, counts.removed) = merge.write(staged).await?;
        counts.unchanged = counts.read - counts.superseded - counts.written;
        if !target.exists {
            outcome.notes.insert(0, format!("created {}", target.name));
        }
        Ok(outcome)
    }
}
