"""Times what should not depend on the data or the network: scale.py [rows] [large] [distance] [parts]"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from time import time_ns

from cluster import cluster
from features import EVENTS, INSERT
from harness import TIDELOAD, folder, mariadb, measure, postgres, print_table, proxy, rabbitmq, sql
from loads import ROUNDS, make_data

ROUND_TRIP_MILLIS = 20
THROTTLE = 1_000_000


def fresh(server: str, *statements: str) -> None:
    sql(server, "drop database if exists target with (force)", "create database target", "checkpoint")
    sql(f"{server}/target", "select 1", *statements)


def loaded(command: list[str], server: str, table: str, rows: int) -> tuple[float, float]:
    measured = measure(command)
    if (found := sql(f"{server}/target", f"select count(*) from {table}")) != str(rows):
        raise RuntimeError(f"{command[:4]} left {found} rows, not {rows}")
    return measured


def many_rows(server: str, files: Path) -> None:
    small, large = make_data()[0], files / "lineitem.csv"
    subprocess.run(
        f"(cat {small}; for n in $(seq 9); do tail -n +2 {small}; done) >{large}; sync",
        shell=True,
        check=True,
    )
    timed = []
    for source, rows in [(small, 2_000_888), (str(large), 20_008_880)]:
        fresh(server)
        timed.append(loaded([TIDELOAD, "load", source, f"{server}/target"], server, "lineitem", rows))
        sql(server, "checkpoint")
        copy = [TIDELOAD, "load", f"{server}/target", f"{server}/target", "--table=lineitem", "--to-table=t"]
        timed.append(loaded(copy, server, "t", rows))
    large.unlink()
    table = [
        [
            title,
            *(f"{seconds:.3g} s, {peak:.0f} MB" for seconds, peak in pair),
            f"{pair[1][0] / pair[0][0]:.1f}",
        ]
        for title, pair in [("CSV to PostgreSQL", timed[::2]), ("PostgreSQL to PostgreSQL", timed[1::2])]
    ]
    print_table(["load", "2 million rows", "20 million", "times as long"], table)


def large_rows(server: str, files: Path) -> None:
    """Eight tasks at once in one worker."""
    source, table = f"{server}/source", []
    sql(
        source,
        "create table big as select n as id, repeat(md5(n::text), 3276800) as body from generate_series(1, 4) n",
    )
    sql(source, f"\\copy big to '{files}/big.csv' csv header")
    with proxy(server, 0, 2 * THROTTLE) as slow:
        for title, origin, target, rows in [
            ("Rows of 100 MB from a table", {"connection": "db", "table": "big"}, server, 4),
            ("Rows of 100 MB from a file", {"connection": "in", "files": "big.csv"}, server, 4),
            (
                "A destination that takes 2 MB/s a connection",
                {"connection": "db", "table": "events"},
                slow,
                200_000,
            ),
        ]:
            steps = {
                f"s{n}": {"from": origin, "to": {"connection": "out", "table": f"t{n}", "mode": "append"}}
                for n in range(8)
            }
            connections = {"db": source, "in": str(files), "out": f"{target}/target"}
            (files / "jobs.json").write_text(
                json.dumps({"connections": connections, "jobs": {"j": {"steps": steps}}})
            )
            fresh(server)
            seconds, peak = loaded([TIDELOAD, "run", str(files / "jobs.json")], server, "t7", rows)
            table.append([title, f"{seconds:.3g} s", f"{peak:.0f} MB"])
    print_table(["eight tasks at once", "time", "the worker's peak"], table)


def distance(server: str, other: str) -> None:
    """Both go through the proxy, so that its own cost is in both."""
    empty = "create table t (id bigint, token uuid, at timestamp, score float, rare int, flag bool, customer int, note text)"
    known = "create table known as select n as key, md5(n::text) as name from generate_series(1, 200000) n"
    lookup = [
        '--set=lookups={"name": {"table": "known", "match": {"key": "id"}, "value": "name"}}',
        "--set=columns={id: id, name: lookup.name}",
    ]
    table, few = [], "--where=id <= 20000"

    def time(source: str, target: str, flags: list[str], setup: list[str]) -> float:
        fresh(server, *setup)
        if target.startswith("mysql"):
            flags = [f"--to-table=t{time_ns()}"]
        return measure(
            [
                TIDELOAD,
                "load",
                source,
                target,
                *([] if source.endswith(".csv") else ["--table=events"]),
                *flags,
            ]
        )[0]

    for title, source, target, flags, setup in [
        ("CSV to PostgreSQL, 2 million rows", make_data()[0], "{pg}/target", [], []),
        ("PostgreSQL to PostgreSQL, 200,000 rows", "{pg}/source", "{pg}/target", [], []),
        (
            "The same as an `upsert`",
            "{pg}/source",
            "{pg}/target",
            ["--to-table=t"],
            [empty, "alter table t add primary key (id)"],
        ),
        ("MariaDB to PostgreSQL", "{my}", "{pg}/target", [], []),
        ("PostgreSQL to MariaDB", "{pg}/source", "{my}", [], []),
        ("`batch`, 20,000 rows", "{pg}/source", "{pg}/target", [few, "--set=to.method=batch"], []),
        (
            "`per_record`, 20,000 rows",
            "{pg}/source",
            "{pg}/target",
            [few, f"--set=to.sql={INSERT} ({{{{record.id}}}}, {{{{record.at}}}}, {{{{record.note}}}})"],
            [empty],
        ),
        (
            "A lookup of 200,000 keys that is too large to hold",
            "{pg}/source",
            "{pg}/target",
            lookup,
            [known, "alter table known add primary key (key)"],
        ),
    ]:
        medians = []
        for millis in (0, ROUND_TRIP_MILLIS):
            with proxy(server, millis) as pg, proxy(other, millis) as my:
                ends = source.format(pg=pg, my=my), target.format(pg=pg, my=my)
                medians.append(statistics.median(time(*ends, flags, setup) for _ in range(ROUNDS)))
        table.append([title, *(f"{seconds:.2f} s" for seconds in [*medians, medians[1] - medians[0]])])
    print_table(["load", "near", f"{ROUND_TRIP_MILLIS} ms away", "longer by"], table)


def parts(server: str, other: str) -> None:
    table = []
    with rabbitmq() as broker, cluster(server, broker) as ours:
        for _ in range(4):
            ours.start("worker", "--pool=four", "--slots=1")
        for title, url, rate in [
            ("PostgreSQL", f"{server}/source", THROTTLE),
            ("MariaDB", other, 3 * THROTTLE),
        ]:
            times = []
            with proxy(url.replace(":unchecked", ""), 0, rate) as source:
                for count in (1, 4):
                    step = {
                        "from": {"connection": "in", "table": "skewed", "parts": count},
                        "to": {"connection": "out", "table": "t", "mode": "append"},
                    }
                    connections = {"in": source, "out": f"{server}/target".replace(":unchecked", "")}
                    ours.apply({"j": {"pool": "four", "steps": {"s": step}}}, connections)
                    fresh(server)
                    times.append(loaded(ours.command("submit", "j", "--wait"), server, "t", 400_000)[0])
            table.append(
                [
                    f"{title}, {rate // THROTTLE} MB/s a connection",
                    *(f"{seconds:.3g} s" for seconds in times),
                    f"{times[0] / times[1]:.2f}x",
                ]
            )
    print_table(["source", "one worker", "four, with `parts: 4`", "speed"], table)


def main(wanted: list[str]) -> None:
    wanted = wanted or ["rows", "large", "distance", "parts"]
    with postgres() as server, mariadb() as other, folder() as files:
        sql(server, "create database source")
        skewed = (
            EVENTS.format(rows=400_000)
            .replace("events", "skewed")
            .replace("n::bigint as id", "n::bigint * n * n as id")
        )
        sql(
            f"{server}/source",
            EVENTS.format(rows=200_000),
            skewed,
            "alter table skewed add primary key (id)",
            "vacuum analyze",
        )
        measure([TIDELOAD, "load", f"{server}/source", other, "--table=*"])
        if "rows" in wanted:
            many_rows(server, files)
        if "large" in wanted:
            large_rows(server, files)
        if "distance" in wanted:
            distance(server, other)
        if "parts" in wanted:
            parts(server, other)


if __name__ == "__main__":
    main(sys.argv[1:])
