//! PostgreSQL's types and SQL.

use super::{SYSTEM, catalog};
use crate::batch::Encoding;
use crate::column::{self, Column, Kind, MICROSECONDS, Native};
use crate::database::{Dialect, JoinedUpdate, Narrowing, OwnTypes, quote, quoted_list};
use crate::destination::Planned;
use crate::error::Result;
use crate::plan::Plan;

pub struct Postgres {
    /// Greenplum 6 speaks the SQL of PostgreSQL 9.4.
    pub is_greenplum: bool,
}

/// The type in which a column's values cross the wire. Rows can pass undecoded between columns
/// that have the same.
pub fn wire_type(column: &Column, encoding: Encoding) -> String {
    match (column.kind, column.native_in(SYSTEM)) {
        (Kind::Text(_), _) => "text".to_owned(),
        (Kind::Other, Some(native)) if encoding == Encoding::Postgres && native.built_in => {
            native.base.clone()
        }
        (kind, _) => type_for(kind).base,
    }
}

/// The type in which they are written. A UUID needs no cast, and so no table of text on its way.
pub fn staged_type(column: &Column, encoding: Encoding) -> String {
    if is_uuid(column) { "uuid".to_owned() } else { wire_type(column, encoding) }
}

pub fn is_uuid(column: &Column) -> bool {
    column.kind == Kind::Other && column.native_in(SYSTEM).is_some_and(|native| native.base == "uuid")
}

/// The type that holds every value of `kind`.
fn type_for(kind: Kind) -> Native {
    let digits = |digits: u8| if digits == MICROSECONDS { String::new() } else { format!("({digits})") };
    let (name, size, zone) = match kind {
        Kind::Boolean => ("boolean", String::new(), ""),
        Kind::Integer(16) => ("smallint", String::new(), ""),
        Kind::Integer(32) => ("integer", String::new(), ""),
        Kind::Integer(_) => ("bigint", String::new(), ""),
        Kind::Real => ("real", String::new(), ""),
        Kind::Double => ("double precision", String::new(), ""),
        Kind::Decimal(limit) => (
            "numeric",
            limit.map(|(precision, scale)| format!("({precision},{scale})")).unwrap_or_default(),
            "",
        ),
        Kind::Text(Some(length)) => ("character varying", format!("({length})"), ""),
        Kind::Text(None) | Kind::Other | Kind::Any => ("text", String::new(), ""),
        Kind::Bytes => ("bytea", String::new(), ""),
        Kind::Date => ("date", String::new(), ""),
        Kind::Time(kept) => ("time", digits(kept), " without time zone"),
        Kind::Timestamp(kept) => ("timestamp", digits(kept), " without time zone"),
        Kind::Instant(kept) => ("timestamp", digits(kept), " with time zone"),
    };
    Native {
        system: SYSTEM,
        declared: format!("{name}{size}{zone}"),
        base: format!("{name}{zone}"),
        built_in: true,
        ..Native::default()
    }
}

impl Dialect for Postgres {
    fn column_for(&self, source: &Column, existing: Option<&Column>, _indexed: usize) -> Result<Planned> {
        if let Some(existing) = existing {
            return Ok(Planned { column: existing.clone(), guessed: false });
        }
        catalog::check_length(&source.name)?;
        let named =
            |name: &str| Native { declared: name.to_owned(), base: name.to_owned(), ..type_for(Kind::TEXT) };
        let foreign = source.native.as_ref().map(|native| native.base.to_lowercase());
        let (kind, native) = match (source.kind, source.native_in(SYSTEM), foreign.as_deref()) {
            (kind, Some(native @ Native { custom: Some((name, _)), .. }), _) => {
                let base = if native.built_in { &native.base } else { name };
                (
                    kind,
                    Native { declared: name.clone(), base: base.clone(), collation: None, ..native.clone() },
                )
            }
            (kind, Some(native), _) if native.built_in => {
                (kind, Native { collation: None, ..native.clone() })
            }
            (Kind::Other, _, Some(name @ ("json" | "jsonb" | "uuid"))) => (Kind::Other, named(name)),
            (Kind::Other, _, Some("time")) => (Kind::Other, named("interval")),
            (Kind::Other | Kind::Any, ..) => (Kind::TEXT, type_for(Kind::TEXT)),
            (kind, ..) => (kind, type_for(kind)),
        };
        Ok(Planned {
            column: Column { native: Some(native), ..Column::new(&source.name, kind) },
            guessed: true,
        })
    }

    fn longest_name(&self) -> usize {
        catalog::MAX_NAME_BYTES
    }

    fn folds_names(&self) -> bool {
        false
    }

    fn own_types(&self) -> OwnTypes {
        OwnTypes { name: "text collate \"C\"", text: "text", number: "bigint", hash: "bytea" }
    }

    fn has_transactional_ddl(&self) -> bool {
        true
    }

    /// There a row's key says on which segment it lies.
    fn updates_keys(&self) -> bool {
        !self.is_greenplum
    }

    fn defer_constraints(&self) -> Option<&'static str> {
        Some("set constraints all deferred")
    }

    fn text(&self, value: &str, _kind: Kind) -> String {
        format!("cast({value} as text)")
    }

    fn release(&self) -> Option<&'static str> {
        Some("release savepoint tideload")
    }

    fn longest_list(&self) -> usize {
        100_000
    }

    fn constraints(&self) -> Option<&'static str> {
        (!self.is_greenplum).then_some(
            "select case contype when 'c' then format('not (%s)', pg_get_expr(conbin, conrelid))
                      else format('%s and not exists (select from %s p where %s)', own.present, confrelid::regclass, own.same) end,
                    case contype when 'c' then format('it breaks the constraint %I: %s', conname, pg_get_constraintdef(k.oid))
                      else format('%s has no row for its %s (the constraint %I)', confrelid::regclass, replace(own.names, chr(10), ', '), conname) end,
                    own.names
             from pg_constraint k, lateral (
                    select string_agg(a.attname, chr(10)) as names, string_agg(format('s.%I is not null', a.attname), ' and ') as present,
                           string_agg(format('p.%I = s.%I', coalesce(f.attname, '-'), a.attname), ' and ') as same
                    from unnest(conkey, confkey) as pair(own, theirs) join pg_attribute a on a.attrelid = conrelid and a.attnum = pair.own
                         left join pg_attribute f on f.attrelid = confrelid and f.attnum = pair.theirs) own
             where conrelid = $1::text::regclass and conparentid = 0 and own.names is not null
               and (contype = 'c' or contype = 'f' and confrelid <> conrelid and not condeferrable and has_table_privilege(confrelid, 'select') and not row_security_active(confrelid))
             union all select '', '', '' from pg_trigger where tgrelid = $1::text::regclass and not tgisinternal and tgtype & 2 = 2",
        )
    }

    fn rehearsal(&self, statement: &str) -> Option<String> {
        Some(format!("explain {statement}"))
    }

    fn renumber(&self, plan: &Plan, table: &str) -> Vec<(String, String)> {
        let statement = |(column, sequence): (&Column, &String)| {
            let highest = format!("(select max({}) as highest from {table}) as t", quote(&column.name));
            let sql = match self.is_greenplum {
                true => format!("select setval($1::text::regclass, highest) from {sequence}, {highest} where highest >= last_value"),
                false => format!(
                    "select setval(seqrelid, highest) from pg_sequence, {highest}
                     where seqrelid = $1::text::regclass and seqincrement > 0 and highest between seqmin and seqmax
                       and case when has_sequence_privilege(seqrelid, 'update') and has_sequence_privilege(seqrelid, 'select, usage')
                           then highest > coalesce(pg_sequence_last_value(seqrelid), seqstart - 1) end"
                ),
            };
            (sql, sequence.clone())
        };
        plan.numbered().map(statement).collect()
    }

    fn insert_if_absent(&self, table: &str, columns: &str, values: &str) -> String {
        match self.is_greenplum {
            true => format!(
                "insert into {table} ({columns}) select {} where not exists (select 1 from {table} where name = $1)",
                values.replace("$1", "$1::text")
            ),
            false => format!("insert into {table} ({columns}) values ({values}) on conflict do nothing"),
        }
    }

    fn insert(&self, plan: &Plan, columns: &str, rows: &str) -> String {
        let overriding = if self.is_greenplum { "" } else { " overriding system value" };
        format!("insert into {} ({columns}){overriding} {rows}", plan.target.sql())
    }

    fn update(&self, update: &JoinedUpdate) -> String {
        let JoinedUpdate { target, staging, on, filter, .. } = update;
        format!("update {target} t set {} from {staging} s where {on} and {filter}", update.assignments(""))
    }

    fn table_options(&self, plan: &Plan) -> Result<String> {
        let given = plan
            .to
            .distributed_by
            .iter()
            .map(|name| column::require(plan.written(), name, &plan.target.name))
            .collect::<Result<Vec<_>>>()?;
        let columns = if given.is_empty() { &plan.key } else { &given };
        Ok(match columns[..] {
            _ if !self.is_greenplum => String::new(),
            [] if plan.assigned_id.is_some() => String::new(),
            [] => " distributed randomly".to_owned(),
            _ => format!(
                " distributed by ({})",
                quoted_list(columns.iter().map(|&column| &plan.columns[column].name))
            ),
        })
    }

    fn cast(&self, value: &str, column: &Column) -> String {
        match column.native_in(SYSTEM) {
            Some(Native { declared, collation: Some(collation), .. }) => {
                format!("({value}::{declared} collate {collation})")
            }
            Some(Native { declared, .. }) => format!("{value}::{declared}"),
            None => value.to_owned(),
        }
    }

    fn cast_alters(&self, value: &str, column: &Column) -> Option<String> {
        let Native { declared, base, .. } =
            column.native_in(SYSTEM).filter(|_| column.kind == Kind::Other)?;
        // By value, so that padding a scale is no change; by text for types that have no equality.
        let as_text =
            if declared.starts_with("numeric") || declared.starts_with("character(") { "" } else { "::text" };
        let sized =
            (declared != base).then(|| format!("{value}::{base}{as_text} <> {value}::{declared}{as_text}"));
        // These types round what they read, whatever their size.
        let read = match base.as_str() {
            "money" => Some(format!(
                "abs({value}::money::numeric) <> substring(replace({value}::text, ',', '') from '[0-9]*[.]?[0-9]+')::numeric"
            )),
            "\"char\"" => Some(format!("length({value}::text) > 1")),
            "real[]" | "double precision[]" => {
                Some(format!("{value}::{base}::text::numeric[] <> {value}::text::numeric[]"))
            }
            _ if ["time", "interval", "ts"].iter().any(|start| base.starts_with(start))
                && !base.starts_with("tsv")
                && !base.starts_with("tsq") =>
            {
                Some(format!("{value}::text ~ '[.][0-9]{{6}}0*[1-9]'"))
            }
            _ => None,
        };
        sized.into_iter().chain(read).reduce(|one, other| format!("{one} or {other}"))
    }

    fn differ(&self, pairs: &[(String, String, &Column)]) -> String {
        let (left, right): (Vec<&str>, Vec<&str>) =
            pairs.iter().map(|(left, right, _)| (left.as_str(), right.as_str())).unzip();
        // Compares the stored bytes, so it needs no equality operator and knows no collation.
        format!("row({})::record *<> row({})::record", left.join(", "), right.join(", "))
    }

    fn unique_index(&self, staging: &str, key: &[&Column]) -> Option<String> {
        // Staging has neither the target's collations nor its own types.
        let compares_alike = |column: &&Column| {
            (column.kind != Kind::Other || is_uuid(column))
                && column.native.as_ref().is_some_and(|native| {
                    native.collation.is_none() && !["character", "bpchar"].contains(&native.base.as_str())
                })
        };
        (!self.is_greenplum && key.iter().all(compares_alike)).then(|| {
            format!(
                "create unique index on {staging} ({})",
                quoted_list(key.iter().map(|column| &column.name))
            )
        })
    }

    /// The planner reads a whole table to find a tenth of it, which takes twice as long. A trigger's
    /// queries are left to it.
    fn probing(&self, rows: u64) -> Option<[String; 2]> {
        let start = format!(
            "select set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true) from pg_class c
             where oid = $1::text::regclass and reltuples > 5 * {rows} and not exists (select from pg_trigger where tgrelid = c.oid and not tgisinternal)"
        );
        let end = "select set_config(name, reset_val, true) from pg_settings where name in ('enable_hashjoin', 'enable_mergejoin')";
        (!self.is_greenplum).then(|| [start, end.to_owned()])
    }

    fn narrowing(&self, slot: usize, percent: f64) -> Option<Narrowing> {
        let table = format!("_tideload_changed_{slot}");
        (!self.is_greenplum).then(|| Narrowing {
            sample: format!("tablesample system ({percent})"),
            create: format!("create temporary table {table} on commit drop as"),
            table: format!("pg_temp.{table}"),
        })
    }

    fn index_staging(&self, staging: &str, columns: &str) -> String {
        format!("create index on {staging} ({columns})")
    }

    fn prepare_join(&self, staging: &str, key: &str) -> String {
        format!("analyze {staging} ({key})")
    }
}
