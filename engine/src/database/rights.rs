//! Finds a missing privilege before any row moves, and says what to ask for.

use futures::future::join_all;
use tideload_common::definition::Mode;

use super::{Database, NO_PRIVILEGE, Wait, quote};
use crate::error::{Error, Result};
use crate::plan::Plan;

fn with_remedy(error: Error, remedy: &str) -> Error {
    if error.code.as_deref() == Some(NO_PRIVILEGE) && error.help.is_none() {
        error.help(remedy)
    } else {
        error
    }
}

pub fn to_read(error: Error) -> Error {
    with_remedy(error, "have an administrator grant this account `select` on what the step reads")
}

pub(super) fn to_stage(error: Error) -> Error {
    with_remedy(
        error,
        "have an administrator let this account create tables there, or set the connection's `work_schema`",
    )
}

impl Database {
    /// Tries each kind of statement that the commit may run on the target.
    pub(super) async fn check_rights(&self, plan: &Plan) -> Result<()> {
        // A direct append finds out with its first row.
        if !plan.target.has_columns() || (plan.is_direct && plan.appends) {
            return Ok(());
        }
        let is_plain = |name: &&String| plan.numbered().all(|(numbered, _)| numbered.name != **name);
        let mut names =
            plan.written().iter().filter(|column| !plan.added.contains(column)).map(|column| &column.name);
        let Some(column) = names.rfind(is_plain).map(|name| quote(name)) else {
            return Ok(());
        };
        let (target, mode) = (plan.target.sql(), plan.mode);
        let updates =
            matches!(mode, Mode::Upsert | Mode::Update) || (mode == Mode::Replace && plan.key_is_indexed);
        let needs = [
            (
                "insert",
                !matches!(mode, Mode::Update | Mode::Delete),
                format!("insert into {target} ({column}) select {column} from {target}"),
            ),
            ("update", updates, format!("update {target} set {column} = {column}")),
            (
                "delete",
                matches!(mode, Mode::Delete | Mode::Replace) || plan.to.delete_missing,
                format!("delete from {target}"),
            ),
        ];
        let needs: Vec<_> = needs.into_iter().filter(|(_, is_needed, _)| *is_needed).collect();
        let statements = || needs.iter().map(|(_, _, statement)| format!("{statement} where 1 = 0"));
        let rehearse = async |rehearsal: String| self.session.query(&rehearsal, &[]).await.map(drop);
        let mut results =
            join_all(statements().filter_map(|sql| self.dialect().rehearsal(&sql)).map(rehearse)).await;
        for statement in statements().skip(results.len()) {
            self.session.begin(Wait::AsConfigured).await?;
            let tried = self.execute(&statement).await;
            results.push(self.session.end("rollback").await.and(tried.map(drop)));
        }
        for ((right, ..), tried) in needs.iter().zip(results) {
            // Any other objection may be to this statement alone, and is left for the commit's.
            if let Some(error) = tried.err().filter(|error| error.code.as_deref() == Some(NO_PRIVILEGE)) {
                return Err(error.help(format!(
                    "have an administrator grant this account `select` and `{right}` on {}",
                    plan.target.name
                )));
            }
        }
        Ok(())
    }
}
