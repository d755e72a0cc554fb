"""What one scheduler, one PostgreSQL and one RabbitMQ carry, with 200 workers that only sleep."""

import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cluster import Cluster, cluster
from harness import postgres, print_table, rabbitmq, until

WORKERS, SLOTS = 200, 8
PARTS = {"scheduler": "scheduler", "postgres": "PostgreSQL", "beam.smp": "RabbitMQ", "worker": "workers"}


def usage() -> tuple[Counter[str], Counter[str]]:
    """Of the processes under this one, by their part: ticks of the clock, and KB."""
    ticks, memory, pending = Counter[str](), Counter[str](), [os.getpid()]
    while pending:
        home = Path(f"/proc/{pending.pop()}")
        try:
            pending += [
                int(child) for task in home.glob("task/*/children") for child in task.read_text().split()
            ]
            name, words = (home / "comm").read_text().strip(), (home / "cmdline").read_text().split("\0")
            part = words[1] if name == "tideload" else name
            ticks[part] += sum(map(int, (home / "stat").read_text().rsplit(")", 1)[1].split()[11:15]))
            memory[part] += int((home / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
        except (OSError, IndexError):
            continue
    return ticks, memory


def row(title: str, work: Callable[[], str]) -> list[str]:
    before, start = usage()[0], time.monotonic()
    rate = work()
    seconds, (after, memory) = time.monotonic() - start, usage()
    cells = [
        f"{(after[part] - before[part]) / seconds:.0f}%, {memory[part] / 1024:,.0f} MB" for part in PARTS
    ]
    return [title, rate, *cells]


def backlog(ours: Cluster, job: str, runs: int) -> str:
    return f"{ours.submit(job, runs, 32)[0]:,.0f}"


def main() -> None:
    with postgres() as server, rabbitmq() as broker, cluster(server, broker) as ours:
        for _ in range(WORKERS):
            ours.start("worker", "--pool=many", f"--slots={SLOTS}")
        until(lambda: ours.call("workers").count(" many ") == WORKERS, 1)
        sleeps = {"0s": 30_000, "500ms": 30_000, "2s": 16_000, "10s": 4800}
        ours.apply(
            {
                f"j{sleep}": {"concurrency_id": "", "pool": "many", "steps": {"s": {"sleep": sleep}}}
                for sleep in sleeps
            }
        )

        def idle() -> str:
            time.sleep(10)
            return ""

        rows = [row("none", idle)]
        delay = ours.submit("j0s", 150, 1, 25)[1]
        for sleep, runs in reversed(sleeps.items()):
            rows.append(row(f"each sleeps {sleep}", partial(backlog, ours, f"j{sleep}", runs)))
        lost = (ours.home / "scheduler.log").read_text().count("a lease ran out")
        size = ours.store("select pg_database_size(current_database()) / count(*) from runs")
        connections = ours.store(
            "select count(*) - 1 from pg_stat_activity where datname = current_database()"
        )
    print_table(["tasks", "runs a second", *PARTS.values()], rows)
    print(f"From call to start when idle: {delay:.1f} ms. Leases lost: {lost}.")
    print(f"The store: {size} bytes a run, {connections} connections.")


if __name__ == "__main__":
    main()
