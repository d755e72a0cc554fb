//! The statements that take rows from staging (`s`) to the target (`t`). A row that has not changed
//! is not written, and one that survives a `replace` stays in place.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use tideload_common::definition::Mode;

use super::{Database, Dialect, JoinedUpdate, PLACE, POSITION, quote, quoted_list};
use crate::column::{self, Column, Kind};
use crate::destination::Load;
use crate::error::{Error, Result};
use crate::outcome::Counts;
use crate::plan::{self, Plan};

pub(super) struct Merge<'a> {
    pub database: &'a Database,
    pub dialect: &'static dyn Dialect,
    pub load: &'a Load,
    pub plan: &'a Plan,
    pub staging: &'a str,
    pub becomes_target: bool,
    pub target: String,
    /// What finds a staged row in the target. An append has it only where the primary key is loaded.
    key: Vec<usize>,
    /// A table of this commit has a foreign key to this one.
    pub is_referred_to: bool,
    /// The columns that refer to rows that are written later, and so are filled last.
    pub waiting: Vec<usize>,
    /// No key is staged twice, although the source might have had one.
    is_distinct: bool,
    /// The rows that have been set aside.
    pub rejected: AtomicU64,
    pub is_screened: AtomicBool,
    pub has_place_index: AtomicBool,
}

impl<'a> Merge<'a> {
    pub fn new(database: &'a Database, load: &'a Load) -> Result<Self> {
        let plan = &load.plan;
        let staging = database.staged.get(&plan.slot).ok_or_else(|| Error::internal("nothing was staged"))?;
        let key = if plan.key.is_empty() {
            plan.staged_as(&plan.target.primary_key).unwrap_or_default()
        } else {
            plan.key.clone()
        };
        let (dialect, target, becomes_target) =
            (database.dialect(), plan.target.sql(), staging.becomes_target);
        Ok(Self {
            database,
            dialect,
            load,
            plan,
            staging: &staging.sql,
            becomes_target,
            target,
            key,
            is_referred_to: false,
            waiting: Vec::new(),
            is_distinct: false,
            rejected: 0.into(),
            is_screened: false.into(),
            has_place_index: false.into(),
        })
    }

    /// Names the target in an error, so that it is told from the commit's other tables.
    pub async fn named<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        work.await.map_err(|error| error.writing(&self.plan.target.name))
    }

    pub fn is(&self, (schema, table): &(String, String)) -> bool {
        let target = &self.plan.target;
        let same = |one: &str, other: &str| {
            one == other || (self.dialect.folds_names() && one.eq_ignore_ascii_case(other))
        };
        same(table, &target.table)
            && (schema.is_empty() || target.schema.as_ref().is_none_or(|own| same(own, schema)))
    }

    /// The staged columns of a foreign key, if a row can be written with NULL in them and be found again.
    pub fn can_wait(&self, names: &[String]) -> Option<Vec<usize>> {
        let columns = names.iter().filter_map(|name| column::find(self.plan.written(), name));
        let columns: Vec<usize> =
            columns.filter(|index| self.plan.columns[*index].nullable && !self.key.contains(index)).collect();
        (!self.key.is_empty() && !columns.is_empty()).then_some(columns)
    }

    pub fn only_adds(&self) -> bool {
        let plan = self.plan;
        let alters = !plan.added.is_empty() || !plan.indexes.is_empty() || !plan.widened.is_empty();
        plan.mode == Mode::Append
            && plan.target.exists
            && self.load.advance.is_none()
            && self.load.checks.unique.is_empty()
            && plan.assigned_id.is_none()
            && !alters
    }

    pub fn rejected(&self) -> u64 {
        self.rejected.load(Relaxed)
    }

    pub fn is_by_key(&self) -> bool {
        self.plan.target.exists
            && self.plan.mode != Mode::Append
            && (self.plan.mode != Mode::Replace || self.plan.key_is_indexed)
    }

    pub fn removes_missing(&self) -> bool {
        self.plan.target.exists && (self.plan.mode == Mode::Replace || self.plan.to.delete_missing)
    }

    pub fn deletes_first(&self) -> bool {
        !self.is_referred_to || !self.is_by_key()
    }

    /// A column of `s` or `t`, in the target's type.
    pub fn value(&self, alias: &str, column: &Column) -> String {
        self.dialect.cast(&format!("{alias}.{}", quote(&column.name)), column)
    }

    pub fn key(&self) -> impl Iterator<Item = &Column> {
        self.key.iter().map(|&column| &self.plan.columns[column])
    }

    pub fn key_names(&self) -> String {
        quoted_list(self.key().map(|column| &column.name))
    }

    /// `target` is `t`, or the table's own name in a statement that can have no alias.
    pub fn key_matches(&self, target: &str) -> String {
        let equal =
            |column: &Column| format!("{target}.{} = {}", quote(&column.name), self.value("s", column));
        self.key().map(equal).collect::<Vec<_>>().join(" and ")
    }

    /// Outside the transaction, since it may be DDL.
    pub async fn prepare_join(&mut self) -> Result<()> {
        self.is_distinct = self.proves_distinct().await;
        if self.is_by_key() && self.load.outcome.counts.read > 0 {
            self.database.index(&self.dialect.prepare_join(self.staging, &self.key_names())).await?;
        }
        Ok(())
    }

    /// Refuses a NULL in the key, and text that the database cannot read or would round.
    pub async fn check_values(&self) -> Result<()> {
        for (index, column) in self.plan.columns.iter().enumerate().filter(|_| !self.plan.is_direct) {
            let (staged, value) = (format!("s.{}", quote(&column.name)), self.value("s", column));
            if self.plan.key.contains(&index) && self.plan.sources[index].1.nullable {
                let error = Error::bad_row("a key cannot be NULL")
                    .help("without a key, this row could not be found again");
                self.refuse_where(&format!("{staged} is null and s.{PLACE} > 0"), column, error).await?;
            }
            let is_text_key = self.plan.key.contains(&index) && matches!(column.kind, Kind::Text(_));
            if let Some(length) = self.dialect.padded_length().filter(|_| is_text_key) {
                let (staging, name) = (self.staging, quote(&column.name));
                let twin = format!(
                    "exists (select 1 from {staging} o where {} and {length}(o.{name}) < {length}({staged}))",
                    self.key_matches("o")
                );
                let error = Error::bad_row(
                    "differs from another key only in trailing spaces, which this database ignores",
                );
                self.refuse_where(&twin, column, error).await?;
            }
            if self.is_by_key() && self.keeps_number(column) && !self.key.contains(&index) {
                let differs = format!(
                    "exists (select 1 from {} t where {} and t.{} <> {staged})",
                    self.target,
                    self.key_matches("t"),
                    quote(&column.name)
                );
                let error = Error::bad_row(
                    "is not the number that the target gave this row, which cannot be changed",
                );
                self.refuse_where(&differs, column, error).await?;
            }
            if self.plan.casts(index) && value != staged {
                let parse =
                    |rows: &str, _| format!("select count({value}) from {} s where {rows}", self.staging);
                self.blaming(parse, Some(column)).await.map_err(|error| error.in_column(&column.name))?;
            }
            if let Some(altered) = self
                .dialect
                .cast_alters(&staged, column)
                .filter(|_| !self.plan.sources[index].1.has_type_of(column))
            {
                self.refuse_where(
                    &altered,
                    column,
                    Error::bad_row(format!("does not fit {}", column.declared())),
                )
                .await?;
            }
        }
        Ok(())
    }

    /// Leaves the latest row of each key, and gives the number of others.
    pub async fn deduplicate(&self) -> Result<u64> {
        let plan = self.plan;
        if !plan.deduplicates() || self.is_distinct {
            return Ok(0);
        }
        let key = self.key().map(|column| self.value("s", column)).collect::<Vec<_>>().join(", ");
        let by_watermark =
            plan.extras.iter().any(|extra| extra.name == plan::POSITION).then(|| POSITION.to_owned());
        let latest = plan
            .latest_by
            .map(|column| self.value("s", &plan.columns[column]))
            .into_iter()
            .chain(by_watermark);
        let order: String = latest
            .map(|value| format!("case when {value} is null then 1 else 0 end, {value} desc, "))
            .collect();
        let ranked = format!(
            "select {PLACE}, row_number() over (partition by {key} order by {order}{PLACE} desc) as nth from {} s",
            self.staging
        );
        self.database
            .execute(&self.dialect.delete_chosen(
                self.staging,
                PLACE,
                &format!("select {PLACE} from ({ranked}) ranked where nth > 1"),
            ))
            .await
    }

    /// A first `append` has no ledger to tell it what the target holds, so it looks.
    pub async fn refuse_overlap(&self) -> Result<()> {
        let rows = |from: &str| {
            let texts = self.plan.written().iter().enumerate().map(|(n, column)| {
                format!("{} as c{n}", self.dialect.text(&self.value("r", column), column.kind))
            });
            format!("select {} from {from} r", texts.collect::<Vec<_>>().join(", "))
        };
        if !self
            .database
            .has_rows(&format!("({} intersect {}) alike", rows(self.staging), rows(&self.target)))
            .await?
        {
            return Ok(());
        }
        Err(Error::definition(format!("{} already holds some of these rows, and this load has no watermark there to say which", self.plan.target.name))
            .help("run it once with --full-refresh, which replaces the table, or set `incremental.start` past the rows that it has"))
    }

    /// The condition on the target's rows that are to go, if any are.
    fn doomed(&self) -> Option<String> {
        let is_in =
            |table| format!("exists (select 1 from {table} s where {})", self.key_matches(&self.target));
        // The row whose new version has been rejected stays.
        let spared = self.aside().map(|aside| format!(" and not {}", is_in(aside))).unwrap_or_default();
        match self.plan.mode {
            Mode::Delete => Some(is_in(self.staging)),
            _ if !self.removes_missing() => None,
            _ if self.is_by_key() => Some(format!("not {}{spared}", is_in(self.staging))),
            _ => Some("1 = 1".to_owned()),
        }
    }

    pub async fn delete(&self, counts: &mut Counts) -> Result<()> {
        let Some(doomed) = self.doomed() else { return Ok(()) };
        if self.plan.is_direct {
            counts.removed = self
                .database
                .session
                .replace_directly(self.plan, &self.database.staged[&self.plan.slot])
                .await?;
            return Ok(());
        }
        if self.plan.mode == Mode::Delete {
            counts.written = self.count_matched(self.staging, "1 = 1").await?;
            counts.unmatched = counts.kept() - counts.superseded - counts.written;
        }
        counts.removed =
            self.database.execute(&format!("delete from {} where {doomed}", self.target)).await?;
        Ok(())
    }

    /// Updates and inserts, by the mode, and accounts for the rows that `sift` has left.
    pub async fn put(&self, counts: &mut Counts) -> Result<()> {
        let (mode, mut staged) = (self.plan.mode, counts.kept() - counts.superseded - counts.unchanged);
        if self.plan.is_direct {
            counts.written = staged;
            return self.renumber(&self.target).await;
        }
        if self.becomes_target {
            counts.written = staged;
            return self.rename_into_place().await;
        }
        if staged == 0 || mode == Mode::Delete {
            return Ok(());
        }
        if !self.is_by_key() {
            self.insert(self.staging, false).await?;
            counts.written = staged - (self.rejected() - counts.rejected);
        } else {
            // The update's own count is of the target's rows, and leaves out the columns that wait.
            let changing = self.changing(|_| true);
            let needs_counting =
                !changing.is_empty() && (!self.plan.key_is_indexed || !self.waiting.is_empty());
            let count_changing = async |table: Option<&str>| match table.filter(|_| needs_counting) {
                Some(table) => self.count_matched(table, &self.differ(&changing)).await,
                None => Ok(0),
            };
            let counted = count_changing(Some(self.staging)).await? + count_changing(self.aside()).await?;
            let narrowed = self.narrow(staged).await?;
            let (rows, count) =
                narrowed.as_ref().map_or((self.staging, staged), |(table, count)| (table, *count));
            let write = async {
                let updated =
                    self.update(rows, &self.changing(|column| !self.waiting.contains(&column))).await?;
                let inserted = if mode == Mode::Update { 0 } else { self.insert(rows, true).await? };
                Ok(if needs_counting {
                    counted.saturating_sub(count_changing(self.aside()).await?)
                } else {
                    updated
                } + inserted)
            };
            counts.written = self.probing(count, write).await?;
            staged -= self.rejected() - counts.rejected;
            if mode == Mode::Update {
                counts.unmatched = staged - self.count_matched(self.staging, "1 = 1").await?;
            }
            counts.unchanged += staged.saturating_sub(counts.written + counts.unmatched);
        }
        counts.rejected = self.rejected();
        if self.dialect.has_transactional_ddl() && !self.plan.is_rehearsal {
            self.renumber(&self.target).await
        } else {
            Ok(())
        }
    }

    /// Fills the columns that have waited, and empties them in the rows that are about to go.
    pub async fn link(&self) -> Result<()> {
        let waiting = self.changing(|column| self.waiting.contains(&column));
        if self.plan.mode != Mode::Delete {
            self.update(self.staging, &waiting).await?;
        }
        if let Some(doomed) = self.doomed().filter(|_| !self.deletes_first()) {
            let emptied = waiting
                .iter()
                .map(|column| format!("{} = null", quote(&column.name)))
                .collect::<Vec<_>>()
                .join(", ");
            self.database.execute(&format!("update {} set {emptied} where {doomed}", self.target)).await?;
        }
        Ok(())
    }

    /// Of the written columns that `among` picks, those that an update can change. A key of another
    /// kind than these can be equal and yet be spelt differently: `a` and `A`, 1.0 and 1.00.
    pub fn changing(&self, among: impl Fn(usize) -> bool) -> Vec<&Column> {
        let is_fixed = |index: usize, column: &Column| {
            self.keeps_number(column)
                || self.key.contains(&index)
                    && (matches!(column.kind, Kind::Integer(_) | Kind::Date) || !self.dialect.updates_keys())
        };
        self.plan
            .written()
            .iter()
            .enumerate()
            .filter(|&(index, column)| among(index) && !is_fixed(index, column))
            .map(|(_, column)| column)
            .collect()
    }

    fn keeps_number(&self, column: &Column) -> bool {
        !self.dialect.updates_numbered() && self.plan.numbered().any(|(numbered, _)| numbered == column)
    }

    pub fn differ(&self, columns: &[&Column]) -> String {
        self.dialect.differ(
            &columns
                .iter()
                .map(|&column| (self.value("t", column), self.value("s", column), column))
                .collect::<Vec<_>>(),
        )
    }

    /// The number of staged rows that have a row in the target for which `condition` holds.
    async fn count_matched(&self, rows: &str, condition: &str) -> Result<u64> {
        let sql = format!(
            "select count(distinct s.{PLACE}) from {rows} s join {} t on {} where {condition}",
            self.target,
            self.key_matches("t")
        );
        Ok(self.database.number(&sql).await?.unwrap_or(0) as u64)
    }

    async fn update(&self, staging: &str, columns: &[&Column]) -> Result<u64> {
        if columns.is_empty() {
            return Ok(0);
        }
        let set: Vec<_> =
            columns.iter().map(|column| (quote(&column.name), self.value("s", column))).collect();
        let (on, differ) = (self.key_matches("t"), self.differ(columns));
        let update = |rows: &str, _| {
            self.dialect.update(&JoinedUpdate {
                target: &self.target,
                staging,
                on: &on,
                filter: &format!("{differ} and {rows}"),
                set: &set,
            })
        };
        self.blaming(update, None).await
    }

    /// Inserts all staged rows, or only those whose key is new.
    async fn insert(&self, staging: &str, only_new: bool) -> Result<u64> {
        let plan = self.plan;
        let written = plan.written().iter().enumerate();
        let mut pairs: Vec<_> = written
            .map(|(index, column)| {
                (
                    &column.name,
                    if self.waiting.contains(&index) { "null".to_owned() } else { self.value("s", column) },
                )
            })
            .collect();
        let mut highest = 0;
        if let Some(id) = &plan.assigned_id {
            highest = self
                .database
                .number(&format!("select max({}) from {}", quote(&id.name), self.target))
                .await?
                .unwrap_or(0);
            pairs.push((&id.name, String::new()));
        }
        let from = match self.key().next().filter(|_| only_new) {
            Some(key) => format!(
                "left join {} t on {} where t.{} is null and",
                self.target,
                self.key_matches("t"),
                quote(&key.name)
            ),
            None => "where".to_owned(),
        };
        // Where the target numbers the rows, it does so in the source's order.
        let is_numbered = plan.target.numbered.iter().any(|(column, _)| plan.staged_as(&[*column]).is_none());
        let order = if is_numbered { format!(" order by s.{PLACE}") } else { String::new() };
        let (columns, values) = (
            quoted_list(pairs.iter().map(|(name, _)| *name)),
            pairs.iter().map(|(_, value)| value.as_str()).collect::<Vec<_>>().join(", "),
        );
        let insert = |rows: &str, before: u64| {
            let id = plan
                .assigned_id
                .as_ref()
                .map(|_| format!("{} + row_number() over (order by s.{PLACE})", highest + before as i64))
                .unwrap_or_default();
            self.dialect.insert(
                plan,
                &columns,
                &format!("select {values}{id} from {staging} s {from} {rows}{order}"),
            )
        };
        self.blaming(insert, None).await
    }
}
