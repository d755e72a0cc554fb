//! The DDL of a load. It only creates, adds and widens.

use super::merge::Merge;
use super::quote;
use crate::column::Column;
use crate::error::{Error, Result};

impl Merge<'_> {
    /// Makes the target ready for the rows, unless staging is to become it.
    pub async fn define(&self) -> Result<()> {
        let (plan, target, dialect) = (self.plan, &self.target, self.dialect);
        if !plan.target.exists && self.database.session.target(target).await?.exists {
            return Err(Error::unavailable(format!(
                "{} was created by someone else meanwhile",
                plan.target.name
            ))
            .help("run it again"));
        }
        let mut statements: Vec<String> = plan
            .added
            .iter()
            .map(|column| format!("alter table {target} add {}", column.definition()))
            .collect();
        statements.extend(plan.widened.iter().filter_map(|column| dialect.widen_column(target, column)));
        if !plan.target.exists && !self.becomes_target {
            let in_key = |column: &Column| {
                plan.assigned_id.as_ref() == Some(column) || self.key().any(|key| key == column)
            };
            let define = |column: &Column| {
                format!("{}{}", column.definition(), if in_key(column) { " not null" } else { "" })
            };
            let mut parts: Vec<String> = plan.assigned_id.iter().chain(plan.written()).map(define).collect();
            let keys = plan
                .assigned_id
                .iter()
                .map(|id| quote(&id.name))
                .chain((!plan.key.is_empty()).then(|| self.key_names()));
            parts.extend(
                ["primary key", "unique"]
                    .iter()
                    .zip(keys)
                    .map(|(kind, columns)| format!("{kind} ({columns})")),
            );
            statements.push(format!(
                "create table {target} ({}){}",
                parts.join(", "),
                dialect.table_options(plan)?
            ));
        }
        self.execute_all(statements).await
    }

    /// Puts staging in the new target's place, and only then builds its primary key.
    pub async fn rename_into_place(&self) -> Result<()> {
        let (plan, staging) = (self.plan, self.staging);
        let ours: Vec<String> = plan.staged()[plan.written..]
            .iter()
            .map(|column| format!("drop column {}", quote(&column.name)))
            .collect();
        let statements = [
            (!ours.is_empty()).then(|| format!("alter table {staging} {}", ours.join(", "))),
            Some(format!("alter table {staging} rename to {}", quote(&plan.target.table))),
            (!plan.key.is_empty())
                .then(|| format!("alter table {} add primary key ({})", self.target, self.key_names())),
        ];
        self.execute_all(statements.into_iter().flatten().collect()).await
    }

    pub async fn index(&self) -> Result<()> {
        for columns in &self.plan.indexes {
            self.database.index(&self.dialect.create_index(&self.plan.target, columns)).await?;
        }
        Ok(())
    }

    pub async fn renumber(&self, table: &str) -> Result<()> {
        for (sql, param) in self.dialect.renumber(self.plan, table) {
            self.database.session.execute(&sql, &[&param]).await?;
        }
        Ok(())
    }

    async fn execute_all(&self, statements: Vec<String>) -> Result<()> {
        for statement in statements {
            self.database.execute(&statement).await?;
        }
        Ok(())
    }
}
