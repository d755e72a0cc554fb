//! The statements that take rows from staging (`s`) to the target (`t`). A row that has not changed
//! is not written, and one that survives a `replace` stays in place.

use tideload_common::definition::Mode;

use super::state::number;
use super::{Database, Dialect, Session, Staging, quote, quoted_list};
use crate::column::{Column, Kind};
use crate::error::{Error, Result};
use crate::plan::{PLACE, POSITION, Plan};

pub(super) struct Merge<'a> {
    pub session: &'a dyn Session,
    pub dialect: &'static dyn Dialect,
    pub plan: &'a Plan,
    pub staging: &'a str,
    becomes_target: bool,
    target: String,
}

impl<'a> Merge<'a> {
    pub fn new(database: &'a Database, plan: &'a Plan, staging: &'a Staging) -> Self {
        let session = &*database.session;
        Self {
            session,
            dialect: session.dialect(),
            plan,
            staging: &staging.sql,
            becomes_target: staging.becomes_target,
            target: plan.target.sql(),
        }
    }

    /// A column of `s` or `t`, in the target's type.
    pub fn value(&self, alias: &str, column: &Column) -> String {
        self.dialect.cast(&format!("{alias}.{}", quote(&column.name)), column)
    }

    fn key(&self) -> impl Iterator<Item = &Column> {
        self.plan.key.iter().map(|&column| &self.plan.columns[column])
    }

    fn key_names(&self) -> String {
        quoted_list(self.key().map(|column| &column.name))
    }

    fn key_matches(&self) -> String {
        let equal = |column: &Column| format!("t.{} = {}", quote(&column.name), self.value("s", column));
        self.key().map(equal).collect::<Vec<_>>().join(" and ")
    }

    fn differ<'c>(&self, columns: impl Iterator<Item = &'c Column>) -> String {
        self.dialect.differ(
            &columns.map(|column| (self.value("t", column), self.value("s", column))).collect::<Vec<_>>(),
        )
    }

    /// Refuses a NULL in the key, and text that the database cannot read or would round.
    pub async fn check_values(&self) -> Result<()> {
        for (index, column) in self.plan.columns.iter().enumerate() {
            let staged = format!("s.{}", quote(&column.name));
            if self.plan.key.contains(&index) && self.plan.sources[index].1.nullable {
                let error = Error::bad_row("a key cannot be NULL")
                    .help("without a key, this row could not be found again");
                self.refuse_where(&format!("{staged} is null"), column, error).await?;
            }
            if self.plan.casts(index) {
                let value = self.value("s", column);
                let parse =
                    |rows: &str| format!("select count({value}) from {} as s where {rows}", self.staging);
                self.blaming(parse).await.map_err(|error| error.in_column(&column.name))?;
            }
            if let Some(altered) = self.dialect.cast_alters(&staged, column) {
                let declared = column.native.as_ref().map_or("", |native| &native.declared);
                self.refuse_where(&altered, column, Error::bad_row(format!("does not fit {declared}")))
                    .await?;
            }
        }
        Ok(())
    }

    /// Leaves the latest row of each key, and gives the number of others.
    pub async fn deduplicate(&self) -> Result<u64> {
        if !self.plan.deduplicates() {
            return Ok(0);
        }
        let key = self.key().map(|column| self.value("s", column)).collect::<Vec<_>>().join(", ");
        let by_watermark = self.plan.extras.iter().any(|extra| extra.name == POSITION);
        let order = if by_watermark {
            format!("{POSITION} desc nulls last, {PLACE} desc")
        } else {
            format!("{PLACE} desc")
        };
        let staging = self.staging;
        let sql = format!(
            "delete from {staging} where {PLACE} in (
               select {PLACE} from (select {PLACE}, row_number() over (partition by {key} order by {order}) as nth from {staging} as s) as ranked
               where nth > 1)"
        );
        self.session.execute(&sql, &[]).await
    }

    /// A first `append` has no ledger to tell it what the target holds, so it looks.
    pub async fn refuse_overlap(&self) -> Result<()> {
        let texts = |alias| {
            self.plan
                .columns
                .iter()
                .map(|column| format!("cast({} as text)", self.value(alias, column)))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let sql = format!(
            "select 1 from (select {} from {} as s intersect select {} from {} as t) as shared limit 1",
            texts("s"),
            self.staging,
            texts("t"),
            self.target
        );
        if self.session.query(&sql, &[]).await?.is_empty() {
            return Ok(());
        }
        Err(Error::definition(format!("{} already holds some of these rows, and this load has no watermark there to say which", self.plan.target.name))
            .help("run it once with --full-refresh, which replaces the table, or set `incremental.start` past the rows that it has"))
    }

    /// Writes the `staged` rows by the plan's mode. Gives how many were written, and how many removed.
    pub async fn write(&self, staged: u64) -> Result<(u64, u64)> {
        let plan = self.plan;
        if !plan.target.exists {
            return self.create().await.map(|()| (staged, 0));
        }
        let (target, staging) = (&self.target, self.staging);
        let by_key = plan.mode == Mode::Upsert || (plan.mode == Mode::Replace && plan.key_is_indexed);
        let has_work = staged > 0 || plan.mode == Mode::Replace;
        if by_key && has_work {
            self.session.execute(&self.dialect.prepare_join(staging, &self.key_names()), &[]).await?;
        }
        let removed = match (plan.mode, by_key) {
            (Mode::Replace, true) => {
                let sql = format!(
                    "delete from {target} as t where not exists (select 1 from {staging} as s where {})",
                    self.key_matches()
                );
                self.session.execute(&sql, &[]).await?
            }
            (Mode::Replace, false) => self.session.execute(&format!("delete from {target}"), &[]).await?,
            _ => 0,
        };
        if staged == 0 {
            return Ok((0, removed));
        }
        let written = if by_key {
            self.update().await? + self.insert(true).await?
        } else {
            self.insert(false).await.map(|_| staged)?
        };
        self.session.renumber(plan).await?;
        Ok((written, removed))
    }

    async fn create(&self) -> Result<()> {
        let (plan, target, staging) = (self.plan, &self.target, self.staging);
        let primary_key = (!plan.key.is_empty()).then(|| format!("primary key ({})", self.key_names()));
        if !self.becomes_target {
            let definition = |column: &Column| {
                format!(
                    "{} {}",
                    quote(&column.name),
                    column.native.as_ref().map_or("", |native| &native.declared)
                )
            };
            let definitions: Vec<_> = plan.columns.iter().map(definition).chain(primary_key).collect();
            self.session.execute(&format!("create table {target} ({})", definitions.join(", ")), &[]).await?;
            return self.insert(false).await.map(drop);
        }
        let statements = [
            plan.stages_places().then(|| format!("alter table {staging} drop column {PLACE}")),
            Some(format!("alter table {staging} rename to {}", quote(&plan.target.table))),
            primary_key.map(|primary_key| format!("alter table {target} add {primary_key}")),
        ];
        for statement in statements.into_iter().flatten() {
            self.session.execute(&statement, &[]).await?;
        }
        Ok(())
    }

    /// Inserts all staged rows, or only those whose key is new.
    async fn insert(&self, only_new: bool) -> Result<u64> {
        let plan = self.plan;
        let into = self
            .dialect
            .insert_into(&self.target, &quoted_list(plan.columns.iter().map(|column| &column.name)));
        let values = plan.columns.iter().map(|column| self.value("s", column)).collect::<Vec<_>>().join(", ");
        let from = match self.key().next().filter(|_| only_new) {
            Some(key) => format!(
                "left join {} as t on {} where t.{} is null and",
                self.target,
                self.key_matches(),
                quote(&key.name)
            ),
            None => "where".to_owned(),
        };
        let is_written = |numbered: usize| {
            plan.columns.iter().any(|column| column.name == plan.target.columns[numbered].name)
        };
        // Where the target numbers the rows, it does so in the source's order.
        let order = if plan.target.numbered.iter().all(|(column, _)| is_written(*column)) {
            String::new()
        } else {
            format!("order by s.{PLACE}")
        };
        self.blaming(|rows| {
            format!("{into} select {values} from {} as s {from} {rows} {order}", self.staging)
        })
        .await
    }

    /// Updates the rows that differ, and gives the number of staged rows that changed one.
    async fn update(&self) -> Result<u64> {
        let (plan, target, staging) = (self.plan, &self.target, self.staging);
        // Keys of other kinds can be equal and yet be spelt differently: `a` and `A`, 1.0 and 1.00.
        let may_change = |(index, column): &(usize, &Column)| {
            !plan.key.contains(index) || !matches!(column.kind, Kind::Integer(_) | Kind::Date)
        };
        let columns: Vec<&Column> =
            plan.columns.iter().enumerate().filter(may_change).map(|(_, column)| column).collect();
        if columns.is_empty() {
            return Ok(0);
        }
        let changed = format!("{} and {}", self.key_matches(), self.differ(columns.iter().copied()));
        let assignments = columns
            .iter()
            .map(|column| format!("{} = {}", quote(&column.name), self.value("s", column)))
            .collect::<Vec<_>>()
            .join(", ");
        let mut staged_rows = None;
        if !plan.key_is_indexed {
            let sql = format!(
                "select count(distinct s.{PLACE}) from {staging} as s, {target} as t where {changed}"
            );
            staged_rows = number(self.session.query(&sql, &[]).await?.first());
        }
        let update = self.dialect.update();
        let updated = self
            .blaming(|rows| {
                format!(
                    "{update} {target} as t set {assignments} from {staging} as s where {changed} and {rows}"
                )
            })
            .await?;
        Ok(staged_rows.map_or(updated, |rows| rows as u64))
    }
}
