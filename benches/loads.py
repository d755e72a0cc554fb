"""Times loads of TPC-H `lineitem`, ours beside the peers': loads.py [TOOL]..."""

import os
import shlex
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from harness import ROOT, TIDELOAD, measure, postgres, print_table, sql

DATA = ROOT / "target/bench-data"
ROUNDS = 5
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


def compare(server: str, source: str, expected: str, tools: list[str]) -> list[str]:
    """Each tool's median time and peak memory. They take turns, each on a fresh database."""
    results: dict[str, list[tuple[float, float]]] = {tool: [] for tool in tools}
    for _ in range(ROUNDS):
        for tool, timed in results.items():
            if not timed or timed[0][0] < SLOW_SECONDS:
                sql(
                    server,
                    "drop database target with (force)",
                    "create database target",
                    "checkpoint",
                )
                timed.append(measure(TOOLS[tool](source, f"{server}/target")))
                if (found := sql(f"{server}/target", CHECK)) != expected:
                    raise RuntimeError(f"{tool} loaded {found}, not {expected}")
    medians = {tool: statistics.median(seconds for seconds, _ in timed) for tool, timed in results.items()}
    cells = [
        f"{medians[tool]:.3g} s, {max(peak for _, peak in timed):.0f} MB" for tool, timed in results.items()
    ]
    return cells + [f"{medians['DuckDB'] / medians['Tideload']:.2f}x"]


def main(wanted: list[str]) -> None:
    os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", SLING_DISABLE_TELEMETRY="true")
    tools = [tool for tool in TOOLS if not wanted or tool.lower() in [*wanted, "tideload", "duckdb"]]
    large, small = make_data()
    with postgres() as server:
        sql(server, "create database target")
        expected = {}
        for name, file in [("large", large), ("small", small)]:
            sql(server, f"create database {name}")
            subprocess.run(psql(file, f"{server}/{name}"), check=True, stdout=subprocess.DEVNULL)
            expected[name] = sql(f"{server}/{name}", "vacuum analyze", CHECK)
        loads = [
            ("CSV to a new PostgreSQL table", large, "large"),
            ("PostgreSQL to PostgreSQL, no key", f"{server}/large", "large"),
            ("A CSV of 1,000 rows", small, "small"),
        ]
        rows = [[title, *compare(server, source, expected[size], tools)] for title, source, size in loads]
    print_table(["load", *tools, "against DuckDB"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
