"""Times loads of TPC-H `lineitem`, ours beside the peers': loads.py [TOOL]..."""

import os
import re
import shlex
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from harness import ROOT, TIDELOAD, folder, mariadb, measure, postgres, print_table, sql

DATA = ROOT / "target/bench-data"
ROUNDS = int(os.environ.get("ROUNDS", "3"))
TABLES = 500
# A tool that takes longer is timed once.
SLOW_SECONDS = 5
TABLE = """create table lineitem (l_orderkey bigint, l_partkey bigint, l_suppkey bigint, l_linenumber int,
    l_quantity numeric(15,2), l_extendedprice numeric(15,2), l_discount numeric(15,2), l_tax numeric(15,2),
    l_returnflag text, l_linestatus text, l_shipdate date, l_commitdate date, l_receiptdate date,
    l_shipinstruct text, l_shipmode text, l_comment text)"""
CHECK = "select count(*), sum(l_extendedprice::numeric(15,2)), sum(length(trim(l_comment))) from lineitem"


def tideload(source: str, target: str) -> list[str]:
    return [TIDELOAD, "load", source, target] + ([] if source.endswith(".csv") else ["--table", "lineitem"])


def library(name: str) -> Callable[[str, str], list[str]]:
    return lambda source, target: [sys.executable, str(ROOT / "benches/load_peers.py"), name, source, target]


def sling(source: str, target: str) -> list[str]:
    binary = next(Path(sysconfig.get_path("purelib")).glob("sling_linux_amd64/bin/sling*"))
    origin = (
        [f"file://{source}"]
        if source.endswith(".csv")
        else ["public.lineitem", "--src-conn", f"{source}?sslmode=disable"]
    )
    goal = ["--tgt-conn", f"{target}?sslmode=disable", "--tgt-object", "public.lineitem"]
    return [str(binary), "run", "--src-stream", *origin, *goal, "--mode", "full-refresh"]


def psql(source: str, target: str) -> list[str]:
    if source.endswith(".csv"):
        return ["psql", target, "-c", TABLE, "-c", f"\\copy lineitem from '{source}' csv header"]
    read = shlex.join(["psql", source, "-c", "copy lineitem to stdout binary"])
    write = shlex.join(["psql", target, "-c", TABLE, "-c", "copy lineitem from stdin binary"])
    return ["sh", "-c", f"{read} | {write}"]


def servers_share(load: "Load", target: str) -> list[str]:
    def one(url: str, *statements: str) -> str:
        return shlex.join(
            ["psql", url or target, "-v", "ON_ERROR_STOP=1", *(f"-c{each}" for each in statements)]
        )

    return ["sh", "-c", " ".join(f"{one(*connection)} &" for connection in load.share) + " wait"]


TOOLS = {
    "Tideload": tideload,
    "DuckDB": library("duckdb"),
    "dlt": library("dlt"),
    "Sling": sling,
    "psql": psql,
}


def make_data() -> tuple[str, str]:
    large, small = DATA / "lineitem.csv", DATA / "small/lineitem.csv"
    if not small.exists():
        flags = ["-s", "0.3334", "--tables", "lineitem", "--output-dir", str(DATA)]
        subprocess.run(["tpchgen-cli", "csv", *flags], check=True)
        small.parent.mkdir()
        with large.open() as lines:
            small.write_text("".join(next(lines) for _ in range(1001)))
    return str(large), str(small)


@dataclass
class Load:
    title: str
    source: str
    expected: str
    # The tools that take part, apart from Tideload and DuckDB.
    others: tuple[str, ...] = ("dlt", "Sling", "psql")
    # The database that the target starts as a copy of.
    template: str = "template1"
    file: str | None = None
    goal: str = ""
    replaces: bool = False
    # What the server alone must do: statements for `psql`, each list over a connection of its own.
    share: list[list[str]] = field(default_factory=list)


def checksum(target: str) -> str:
    if target.endswith(".parquet"):
        # In a process of its own, whose memory the timed ones do not inherit.
        query = f"import duckdb; print(*duckdb.sql(\"{CHECK.replace('lineitem', repr(target))}\").fetchone(), sep='|')"
        return subprocess.check_output([sys.executable, "-c", query], text=True).strip()
    return sql(target, CHECK)


def compare(server: str, load: Load, tools: list[str]) -> list[str]:
    """Each tool's median time and peak memory. They take turns, each on a fresh target."""
    target = load.file or f"{server}/target"
    results: dict[str, list[tuple[float, float]]] = {
        tool: [] for tool in tools if tool in ("Tideload", "DuckDB", *load.others)
    }
    create = f"create database target template {load.template} strategy file_copy"
    for _ in range(ROUNDS):
        for tool, timed in results.items():
            if not timed or timed[0][0] < SLOW_SECONDS:
                sql(server, "drop database target with (force)", create, "checkpoint")
                if load.file:
                    Path(load.file).unlink(missing_ok=True)
                timed.append(measure(TOOLS[tool](load.source, target) + ["--mode=replace"] * load.replaces))
                if (found := checksum(target)) != load.expected:
                    raise RuntimeError(f"{tool} loaded {found}, not {load.expected}")
    for _ in range(ROUNDS if load.share else 0):
        sql(server, "drop database target with (force)", create, "checkpoint")
        sql(f"{server}/target", TABLE.replace("lineitem", "copied"))
        results.setdefault("share", []).append(measure(servers_share(load, f"{server}/target")))
    medians = {tool: statistics.median(seconds for seconds, _ in timed) for tool, timed in results.items()}
    cells = {
        tool: f"{medians[tool]:.3g} s, {max(peak for _, peak in timed):.0f} MB"
        for tool, timed in results.items()
    }
    row = [
        load.title,
        *(cells.get(tool, "") for tool in tools),
        f"{medians['share']:.3g} s" if load.share else "",
        f"{medians['DuckDB'] / medians['Tideload']:.2f}x",
        load.goal,
    ]
    print(*row, sep="; ", file=sys.stderr)
    return row


def derive(server: str, name: str, *statements: str) -> str:
    """Makes a changed copy of the database `large`, and gives its checksum."""
    sql(server, f"create database {name} template large strategy file_copy")
    return sql(f"{server}/{name}", *statements, "vacuum analyze", CHECK)


def upserts(server: str, whole: str, files: Path) -> list[Load]:
    derive(server, "keyed", "alter table lineitem add primary key (l_orderkey, l_linenumber)")
    raise_price = "update lineitem set l_extendedprice = l_extendedprice + 1"
    changed = derive(server, "changed", f"{raise_price} where l_orderkey % 100 = 1")
    some = derive(
        server,
        "few",
        "delete from lineitem where l_orderkey % 10 <> 1",
        raise_price,
        "update lineitem set l_orderkey = -l_orderkey where l_orderkey % 20 = 1",
        "vacuum full",
    )
    replaced = sql(f"{server}/large", f"{CHECK} where l_orderkey % 20 = 11")
    parts = zip(*(map(Decimal, sums.split("|")) for sums in (whole, some, replaced)), strict=True)
    merged = "|".join(str(old + new - gone) for old, new, gone in parts)
    sql(f"{server}/few", f"\\copy lineitem to '{files}/few' binary")
    changes = ", ".join(f"{name} = excluded.{name}" for name in re.findall(r"l_\w+", TABLE))
    upsert = f"insert into lineitem table s on conflict (l_orderkey, l_linenumber) do update set {changes}"
    share = [["", "create temp table s (like lineitem)", f"\\copy s from '{files}/few' binary", upsert]]
    return [
        Load(
            "Upsert 200,000 rows, half new, into 2 million",
            f"{server}/few",
            merged,
            (),
            "keyed",
            goal="2x, or 1.3 times the share",
            share=share,
        ),
        Load(
            "Upsert all 2 million, of which 1% changed", f"{server}/changed", changed, (), "keyed", goal="4x"
        ),
        Load("Replace them, no key", f"{server}/large", whole, (), "large", goal="1x", replaces=True),
        Load(
            "Replace them by key, 1% changed",
            f"{server}/changed",
            changed,
            (),
            "keyed",
            goal="1x",
            replaces=True,
        ),
    ]


def many_tables(server: str) -> None:
    sql(server, "create database many", "drop database target with (force)", "create database target")
    rows = "as select n as id, md5(n::text) as name from generate_series(1, 100) n"
    sql(
        f"{server}/many",
        *(f"create table t{n} {rows}; alter table t{n} add primary key (id)" for n in range(TABLES)),
    )
    for title in ("into new tables", "again"):
        seconds, peak = measure([TIDELOAD, "load", f"{server}/many", f"{server}/target", "--table", "*"])
        print(
            f"{TABLES} tables of 100 rows, {title}: {1000 * seconds / TABLES:.1f} ms a table, {peak:.0f} MB"
        )
    if sql(f"{server}/target", f"select count(*) from t{TABLES - 1}") != "100":
        raise RuntimeError("the last table was not loaded")


def main(wanted: list[str]) -> None:
    os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", SLING_DISABLE_TELEMETRY="true")
    tools = [tool for tool in TOOLS if not wanted or tool.lower() in [*wanted, "tideload", "duckdb"]]
    large, small = make_data()
    with postgres() as server, mariadb() as other, folder() as files:
        sql(server, "create database target")
        expected = {}
        for name, file in [("large", large), ("small", small)]:
            sql(server, f"create database {name}")
            subprocess.run(psql(file, f"{server}/{name}"), check=True, stdout=subprocess.DEVNULL)
            expected[name] = sql(f"{server}/{name}", "vacuum analyze", CHECK)
        whole = expected["large"]
        halves = [f"(select * from lineitem where ctid {operator} '(17800,0)')" for operator in ("<", ">=")]
        for n, half in enumerate(halves):
            sql(f"{server}/large", f"\\copy {half} to '{files}/{n}' binary")
        writing = [["", f"\\copy copied from '{files}/{n}' binary"] for n in range(2)]
        reading = [[f"{server}/large", f"copy {half} to '/dev/null' binary"] for half in halves]
        parquet = str(files / "lineitem.parquet")
        loads = [
            Load("CSV to a new PostgreSQL table", large, whole, goal="1.5x", share=writing),
            Load(
                "PostgreSQL to PostgreSQL, no key",
                f"{server}/large",
                whole,
                goal="2x",
                share=reading + writing,
            ),
            Load("A CSV of 1,000 rows", small, expected["small"], goal="3x"),
            Load(
                "PostgreSQL to Parquet",
                f"{server}/large",
                whole,
                (),
                file=parquet,
                goal="1.5x",
                share=reading,
            ),
            *upserts(server, whole, files),
        ]
        rows = [compare(server, load, tools) for load in loads]
        subprocess.run(tideload(f"{server}/large", other), check=True, stdout=sys.stderr)
        rows.append(
            compare(
                server, Load("MariaDB to PostgreSQL", other, whole, ("dlt",), goal="2x the faster"), tools
            )
        )
        many_tables(server)
    print_table(["load", *tools, "the server's share", "against DuckDB", "goal"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
