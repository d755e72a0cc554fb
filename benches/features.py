"""Times each source, destination, mode, method and transform: features.py [WORD OF A TITLE]...

Each goes through `load` and through a cluster, beside DuckDB or else the server's own client.
"""

import json
import os
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster import Cluster, cluster
from harness import ROOT, TIDELOAD, folder, mariadb, measure, postgres, print_table, rabbitmq, sql
from load_peers import duckdb_value

LARGE, SMALL = 400_000, 1000
ROUNDS = int(os.environ.get("ROUNDS", "3"))
# Timestamps, UUIDs, floats, NULLs, and text with quotes, commas and line breaks.
EVENTS = """create table events as select n::bigint as id, md5(n::text)::uuid as token,
    timestamp '2024-01-01' + n * interval '37.001 s' as at, sin(n) * 1000 as score,
    case when n % 3 = 0 then n % 1000 end as rare, n % 2 = 0 as flag, n % 50000 as customer,
    repeat(E'a "quoted", long\\nnote ' || md5((-n)::text), 1 + n % 7) as note from generate_series(1, {rows}) n"""
WIDE = ", ".join(f"nullif((id + {n}) % 7, 0) as c{n}" for n in range(300))
EMPTY = "create table t (like seed.events)"
FULL = "create table t as table seed.events"
KEYED = f"{FULL}; update t set score = 0 where id % 10 = 0; alter table t add primary key (id)"
INSERT = "insert into t (id, at, note) values"


@dataclass
class Case:
    title: str
    # A file's name, or `pg`, `mariadb`, `sqlite` or `odbc`.
    source: str = "pg"
    target: str = "pg"
    step: dict[str, Any] = field(default_factory=dict)
    setup: str = ""
    # For DuckDB, in which the source's rows are ROWS. By default it copies them all.
    peer: str | None = ""
    # The share of the source's rows that the target ends with.
    share: float = 1


def staged(statement: str) -> str:
    return f"create table target.s as from ROWS; call postgres_execute('target', '{statement}; drop table s')"


def cases() -> Iterator[Case]:
    for name in ["csv", "csv.gz", "jsonl", "json", "parquet"]:
        yield Case(f"from .{name}", f"events.{name}")
    yield Case("from .csv, 300 columns", "wide.csv", share=0.2)
    yield Case("from .xlsx", "events.xlsx", share=0.2)
    for name, title in [("pg", "PostgreSQL"), ("mariadb", "MariaDB"), ("sqlite", "SQLite"), ("odbc", "ODBC")]:
        yield Case(f"from {title}", name)
    yield Case("to MariaDB", target="mariadb")
    yield Case("to SQLite", target="sqlite")
    yield Case("to ODBC", "fifth", "odbc", share=0.2)
    for name in ["csv", "csv.gz", "jsonl", "parquet"]:
        yield Case(f"to .{name}", target=f"out.{name}")
    yield Case("to .xlsx", "fifth", "out.xlsx", share=0.2)

    def mode(name: str) -> dict[str, Any]:
        return {"to": {"mode": name}}

    for source, origin in [("pg", "a table"), ("events.csv", ".csv")]:
        insert, replace = "insert into target.t from ROWS", "create or replace table target.t as from ROWS"
        yield Case(f"`append` from {origin}", source, "pg", mode("append"), EMPTY, insert)
        yield Case(f"`replace` from {origin}, no key", source, "pg", mode("replace"), FULL, replace)
        keyed = f"{replace}; call postgres_execute('target', 'alter table t add primary key (id)')"
        yield Case(f"`replace` from {origin}, by key", source, "pg", mode("replace"), KEYED, keyed)
    changes = ", ".join(
        f"{name} = s.{name}" for name in ["token", "at", "score", "rare", "flag", "customer", "note"]
    )
    upsert = f"insert into t table s on conflict (id) do update set {changes.replace('= s.', '= excluded.')}"
    yield Case("`upsert`", step=mode("upsert"), setup=KEYED, peer=staged(upsert))
    update = f"update t set {changes} from s where s.id = t.id"
    yield Case("`update`", step=mode("update"), setup=KEYED, peer=staged(update))
    delete = staged("delete from t using s where s.id = t.id")
    yield Case("`delete`", "fifth", step=mode("delete"), setup=KEYED, peer=delete, share=0.8)

    record = "({{record.id}}, {{record.at}}, {{record.note}})"
    page = "{{#each records}}{{#unless @first}}, {{/unless}}({{id}}, {{at}}, {{note}}){{/each}}"
    for title, to in [
        ("`batch`", {"method": "batch", "mode": "append"}),
        ("`per_record`", {"sql": f"{INSERT} {record}"}),
        ("`per_record`, `parallel: 4`", {"sql": f"{INSERT} {record}", "parallel": 4}),
        ("`per_page`", {"sql": f"{INSERT} {page}", "method": "per_page"}),
    ]:
        yield Case(title, "fifth", step={"to": to}, setup=EMPTY, peer=None, share=0.2)

    copy = "create table target.t as select"
    columns = {"id": "id", "note": "upper(note)", "twice": "score * 2", "day": "cast(at as date)"}
    peer = f'{copy} id, upper(note) as note, score * 2 as twice, cast("at" as date) as day from ROWS where id % 2 = 0'
    step: dict[str, Any] = {"from": {"where": "id % 2 = 0"}, "columns": columns}
    yield Case("expressions and a filter", "events.parquet", step=step, peer=peer, share=0.5)
    for title, key in [("a lookup of 50,000 keys", "customer"), ("a lookup too large to hold", "id")]:
        setup = (
            f"create table known as select distinct {key} as key, md5({key}::text) as name from seed.events"
        )
        step = {
            "lookups": {"name": {"table": "known", "match": {"key": key}, "value": "name"}},
            "columns": {"id": "id", "note": "note", "name": "lookup.name"},
        }
        peer = f"{copy} id, note, name from ROWS join target.known on key = {key}"
        yield Case(title, step=step, setup=f"{setup}; alter table known add primary key (key)", peer=peer)
    peer = f"{copy} id, line.* from (select id, unnest(lines) as line from ROWS)"
    yield Case("`one_to_many`", "orders.jsonl", step={"one_to_many": "lines"}, peer=peer)
    yield Case("`incremental`, the first run", step={"from": {"incremental": "at"}})
    yield Case("`on_bad_row: reject`", step={"on_bad_row": "reject"})
    yield Case("`checks`", step={"checks": [{"not_null": "note"}, {"unique": "id"}]})


@dataclass
class Bench:
    server: str
    other: str
    home: Path
    ours: Cluster
    rows: int = 0

    def prepare(self, rows: int) -> None:
        self.rows, source = rows, f"{self.server}/source"
        sql(self.server, "drop database if exists source with (force)", "create database source")
        sql(source, EVENTS.format(rows=rows), "create table fifth as table events limit " + str(rows // 5))
        sql(source, "vacuum analyze")
        sql(self.server, "drop database if exists seed", "create database seed template source")
        sql(f"{self.server}/seed", "create schema seed", "alter table events set schema seed")
        files = {f"events.{name}": "from ROWS" for name in ["csv", "csv.gz", "jsonl", "parquet"]} | {
            "wide.csv": f"select id, {WIDE} from ROWS limit {rows // 5}",
            "orders.jsonl": "select id // 4 as id, list({n: id, note: note}) as lines from ROWS group by 1",
        }
        script = [f"copy ({query}) to '{self.home / name}'" for name, query in files.items()]
        script.append(f"copy (from ROWS) to '{self.home}/events.json' (array)")
        measure(self.duckdb("; ".join(script), source, "events"))
        measure(
            [
                TIDELOAD,
                "load",
                source,
                str(self.home / "events.xlsx"),
                "--table",
                "fifth",
                "--mode",
                "replace",
            ]
        )
        for name in ["mariadb", "sqlite"]:
            measure(
                [TIDELOAD, "load", source, self.url(name), "--table", "events", "--mode", "replace"]
                + ["--set", "types.token=text"]
            )

    def url(self, name: str, database: str = "source") -> str:
        port = self.server.rsplit(":", 1)[1]
        return {
            "pg": f"{self.server}/{database}",
            "fifth": f"{self.server}/{database}",
            "mariadb": self.other,
            "sqlite": str(self.home / f"{database}.db"),
            "odbc": f"odbc:Driver=PostgreSQL Unicode;Server=127.0.0.1;Port={port};Database={database};UID=postgres",
        }.get(name, str(self.home / name))

    def duckdb(self, script: str, source: str, table: str, target: str = "") -> list[str]:
        return [sys.executable, str(ROOT / "benches/load_peers.py"), "script", source, table, target, script]

    def commands(self, case: Case) -> list[list[str]]:
        """`load`, `submit` and the peer."""
        source, target = self.url(case.source), self.url(case.target, "target")
        table = "" if "." in case.source else "fifth" if case.source == "fifth" else "events"
        step: dict[str, Any] = {"from": {}, "to": {}} | case.step
        origin = {"table": table} if table else {"files": case.source}
        goal = {"file": case.target} if "." in case.target else {} if "sql" in step["to"] else {"table": "t"}
        step["to"] = (
            ({"mode": "append" if "table" in goal else "replace"} if goal else {}) | goal | step["to"]
        )
        step["from"] = origin | step["from"]
        settings = {f"{side}.{key}": value for side in ["from", "to"] for key, value in step[side].items()}
        settings |= {key: value for key, value in step.items() if key not in ["from", "to"]}
        load = [TIDELOAD, "load", source, target, *(["--table", table] if table else [])]
        for key, value in settings.items():
            load += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        step["from"]["connection"], step["to"]["connection"] = "in", "out"
        connections = {
            name: (str(self.home) if "." in end else url).replace(":unchecked", "")
            for name, end, url in [("in", case.source, source), ("out", case.target, target)]
        }
        self.ours.apply({"case": {"steps": {"s": step}}}, connections)

        if "odbc" in (case.source, case.target):
            peer = [sys.executable, str(ROOT / "benches/load_peers.py"), "pyodbc"]
            peer += [source] if case.source == "odbc" else [target, source]
        elif case.peer is None:
            inserts = f"select format('{INSERT} (%L, %L, %L);', id, at, note) from fifth"
            (self.home / "inserts.sql").write_text(sql(source, inserts))
            peer = ["psql", target, "-q1f", str(self.home / "inserts.sql")]
        else:
            whole = (
                f"copy (from ROWS) to '{target}'"
                if "." in case.target
                else "create table target.t as from ROWS"
            )
            peer = self.duckdb(
                case.peer or whole + " (format xlsx, header true)" * target.endswith("xlsx"),
                source,
                table,
                target,
            )
        return [load, self.ours.command("submit", "case", "--wait"), peer]

    def time(self, case: Case, command: list[str]) -> float:
        """On a fresh target, which is then counted."""
        target = self.url(case.target.replace("odbc", "pg"), "target")
        if target.startswith("postgres"):
            template = "seed" if case.setup else "template1"
            create = f"create database target template {template} strategy file_copy"
            sql(self.server, "drop database if exists target with (force)", create)
            sql(target, *([case.setup, "vacuum analyze"] if case.setup else []), "checkpoint")
        elif case.target == "mariadb":
            duckdb_value(target, "call mysql_execute('db', 'drop table if exists t')")
        else:
            Path(target).unlink(missing_ok=True)
        seconds, _ = measure(command)
        if case.source == "odbc" and "pyodbc" in command:
            return seconds
        count = "select count(*) from t"
        found = sql(target, count) if target.startswith("postgres") else duckdb_value(target, count)
        if int(found) != round(self.rows * case.share):
            raise RuntimeError(f"{case.title}: {command[:2]} left {found} rows")
        return seconds

    def medians(self, case: Case, rounds: int) -> list[float]:
        commands = self.commands(case)
        timed = [[self.time(case, command) for command in commands] for _ in range(rounds)]
        medians = [statistics.median(times) for times in zip(*timed, strict=True)]
        print(case.title, self.rows, *(f"{median:.3f}" for median in medians), file=sys.stderr)
        return medians


def main(words: list[str]) -> None:
    chosen = [case for case in cases() if not words or any(word in case.title for word in words)]
    with (
        postgres() as server,
        mariadb() as other,
        rabbitmq() as broker,
        cluster(server, broker) as ours,
        folder() as home,
    ):
        bench = Bench(server, other, home, ours)
        bench.prepare(SMALL)
        small = [bench.medians(case, 1) for case in chosen]
        bench.prepare(LARGE)
        large = [bench.medians(case, ROUNDS) for case in chosen]
    rows = [
        [case.title, *(f"{seconds:.2f} s" for seconds in many), f"{many[2] / many[0]:.1f}x"]
        + [" / ".join(f"{1000 * seconds:.0f}" for seconds in few)]
        for case, many, few in zip(chosen, large, small, strict=True)
    ]
    print_table(
        ["feature", "`load`", "cluster", "peer", "against the peer", "the same for 1,000 rows, ms"], rows
    )


if __name__ == "__main__":
    main(sys.argv[1:])
