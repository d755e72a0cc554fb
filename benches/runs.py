"""Times the scheduler, beside Celery and Graphile Worker: runs.py [celery] [graphile] [tideload] [scale]"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import datetime
from statistics import median, quantiles

from cluster import EMPTY, Cluster, cluster
from harness import ROOT, measure, postgres, print_table, rabbitmq, sql

# A system under test: (runs, callers, pause in milliseconds) -> (runs a second, median delay).
System = Callable[[int, int, int], tuple[float, float]]

RUNS = 10_000
SCHEDULES = 100_000


def peer(command: list[str], after: list[str], **environment: str) -> System:
    def system(runs: int, callers: int, pause: int) -> tuple[float, float]:
        words = [*command, str(runs), str(callers), str(pause), *after]
        rate, delay = subprocess.check_output(words, env=os.environ | environment, text=True).split()[-2:]
        return float(rate), float(delay)

    return system


def row(name: str, system: System, runs: int = RUNS) -> list[str]:
    """The better rate of 8 and of 32 callers, and the delay when idle."""
    rate = max(system(runs, callers, 0)[0] for callers in (8, 32))
    return [name, f"{rate:,.0f}", f"{system(150, 1, 25)[1]:.1f}"]


def our_rows(ours: Cluster, suffix: str = "") -> list[list[str]]:
    return [
        row(f"Tideload, every run recorded{suffix}", lambda *load: ours.submit("empty", *load)),
        row(
            f"Tideload, over 100 concurrency IDs{suffix}",
            lambda *load: ours.submit("serial", *load, lanes=100),
        ),
        row(
            f"Tideload, one statement each{suffix}", lambda *load: ours.submit("statement", *load), RUNS // 2
        ),
    ]


def fill_history(ours: Cluster) -> None:
    """Copies a finished run up to a million, and puts 100,000 behind one concurrency ID."""
    ours.store(
        """insert into runs select n, job, state, null, null, idle_since, replace(body, '"id":1,', '"id":' || n || ',')
           from runs, generate_series((select max(id) + 1 from runs), 1000000) n where id = 1""",
        """insert into tasks select id, 0, null, null, since, t.body from runs, tasks t
           where t.run = 1 and id > (select max(run) from tasks)""",
    )
    for _ in range(10):
        ours.call("backfill", "stuck", "--from", "1990-01-01", "--to", "2017-05-18")
    ours.store("vacuum analyze", "checkpoint")


def schedule(ours: Cluster, cron: Callable[[int], str]) -> None:
    for first in range(0, SCHEDULES, 5000):
        ours.apply({f"job{n}": {"schedule": cron(n), "steps": EMPTY} for n in range(first, first + 5000)})


def scale_rows(ours: Cluster) -> list[list[str]]:
    lists = [
        [],
        ["--job", "serial"],
        ["--state", "failed"],
        ["--job", "stuck", "--state", "running"],
        ["--job", "empty", "--state", "waiting"],
    ]
    slowest = max(
        median(measure(ours.command("runs", "list", *flags))[0] for _ in range(5)) for flags in lists
    )

    schedule(ours, lambda n: f"{n % 60} 3 29 2 *")
    time.sleep(2)
    before = ours.cpu_seconds()
    time.sleep(15)
    idle = (ours.cpu_seconds() - before) / 15

    # Hourly, spread over the seconds of the hour: 28 fall due each second.
    schedule(ours, lambda n: f"{n % 60} {n // 60 % 60} * * * *")
    time.sleep(30)
    fired = json.loads(ours.call("runs", "list", "--json", "--limit", "800", "--state", "succeeded"))["runs"]
    executed = ours.executions()
    delays = [executed[run["id"]] - datetime.fromisoformat(run["scheduledAt"]).timestamp() for run in fired]
    return [
        ["`runs list` with that history, the slowest of five filters", f"{1000 * slowest:.0f} ms"],
        ["100,000 schedules, none due: the scheduler's share of a core", f"{100 * idle:.2f}%"],
        [
            "100,000 hourly schedules: from due to started, 99th percentile",
            f"{1000 * quantiles(delays, n=100)[98]:.0f} ms",
        ],
        ["The scheduler's peak memory through all of this", f"{ours.peak_memory():.0f} MB"],
    ]


def main(wanted: list[str]) -> None:
    wanted = wanted or ["celery", "graphile", "tideload", "scale"]
    rows, at_scale = [], []
    with postgres() as server, rabbitmq() as broker:
        sql(server, "create database celery", "create database graphile")
        if "celery" in wanted:
            celery = [sys.executable, str(ROOT / "benches/celery_peer.py")]
            backend = f"db+{server.replace('postgresql', 'postgresql+psycopg2')}/celery"
            rows.append(row("Celery, keeping no record", peer(celery, [], BROKER=broker)))
            rows.append(
                row(
                    "Celery, recording state in PostgreSQL",
                    peer(celery, [], BROKER=broker, BACKEND=backend),
                    RUNS // 5,
                )
            )
        if "graphile" in wanted:
            graphile = ["node", str(ROOT / "benches/graphile/bench.js"), f"{server}/graphile"]
            rows.append(row("Graphile Worker, which deletes a finished job", peer(graphile, ["0"])))
            rows.append(row("Graphile Worker, over 100 serial queues", peer(graphile, ["100"]), RUNS // 2))
        with cluster(server, broker) as ours:
            if "tideload" in wanted:
                rows += our_rows(ours)
            if "scale" in wanted:
                fill_history(ours)
                rows += our_rows(ours, "; a million past runs, 100,000 waiting")
                at_scale = scale_rows(ours)
    print_table(["system", "runs a second", "call to start when idle, median ms"], rows)
    if at_scale:
        print_table(["at scale", "measured"], at_scale)


if __name__ == "__main__":
    main(sys.argv[1:])
