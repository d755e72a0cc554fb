"""A Tideload scheduler and worker for the benchmarks, and what they measure of them."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from statistics import median

from harness import ROOT, TIDELOAD, folder, free_port, sql, succeeds, until

SLOTS = 128
EMPTY = {"s": {"sleep": "0s"}}
JOBS = {
    "empty": {"concurrency_id": "", "steps": EMPTY},
    "serial": {"concurrency_id": "lane-{{params.lane}}", "steps": EMPTY},
    "statement": {
        "concurrency_id": "",
        "steps": {"s": {"connection": "db", "sql": "insert into t values ({{run.id}})"}},
    },
    "stuck": {"pool": "nobody", "steps": EMPTY},
}


@dataclass
class Cluster:
    home: Path
    environment: dict[str, str]
    scheduler_pid: int = 0
    processes: ExitStack = field(default_factory=ExitStack)

    def start(self, *words: str) -> int:
        """A role, until the cluster ends. Gives its process's id."""
        log = self.processes.enter_context((self.home / f"{words[0]}.log").open("a"))
        process = self.processes.enter_context(
            subprocess.Popen([TIDELOAD, *words], env=self.environment, stderr=log)
        )
        self.processes.callback(process.kill)
        return process.pid

    def call(self, *words: str) -> str:
        return subprocess.check_output(
            [TIDELOAD, *words], env=self.environment, text=True, stderr=subprocess.DEVNULL
        )

    def store(self, *statements: str) -> str:
        return sql(
            self.environment["TIDELOAD_DATABASE_URL"], "set search_path = tideload_scheduler", *statements
        )

    def command(self, *words: str) -> list[str]:
        settings = [
            f"{name}={value}" for name, value in self.environment.items() if name.startswith("TIDELOAD_")
        ]
        return ["env", *settings, TIDELOAD, *words]

    def apply(self, jobs: object, connections: dict[str, str] | None = None) -> None:
        file = self.home / "jobs.json"
        file.write_text(json.dumps({"connections": connections or {"db": "${DB}"}, "jobs": jobs}))
        self.call("apply", str(file))

    def executions(self) -> dict[str, float]:
        """When the worker logged each run's task as done. An empty task is done as soon as it starts."""
        lines = re.findall(
            r"^(\S+) +INFO done.* run=(\d+)", (self.home / "worker.log").read_text(), re.MULTILINE
        )
        return {run: datetime.fromisoformat(time).timestamp() for time, run in lines}

    def submit(
        self, job: str, runs: int, callers: int, pause: int = 0, *, lanes: int = 0
    ) -> tuple[float, float]:
        """Runs a second, and the median milliseconds from a call to its task's start."""
        command = [str(word) for word in (ROOT / "target/release/callers", job, runs, callers, pause, lanes)]
        lines = subprocess.check_output(command, env=self.environment, text=True).splitlines()
        calls = {run: int(micros) / 1e6 for run, micros in map(str.split, lines)}
        end, executed = calls.pop("end"), self.executions()
        return runs / (end - min(calls.values())), 1000 * median(
            executed[run] - at for run, at in calls.items()
        )

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.scheduler_pid}/stat").read_text().split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def peak_memory(self) -> float:
        status = Path(f"/proc/{self.scheduler_pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


@contextmanager
def cluster(server: str, broker: str, slots: int = SLOTS) -> Iterator[Cluster]:
    sql(server, "create database store", "create database work")
    sql(f"{server}/work", "create table t (run bigint)")
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "DATABASE_URL": f"{server}/store",
        "AMQP_URL": broker,
        "LISTEN": address,
        "SERVER": address,
        "TOKEN": "bench",
        "SLOTS": str(slots),
    }
    environment = (
        os.environ
        | {f"TIDELOAD_{name}": value for name, value in settings.items()}
        | {"DB": f"{server}/work"}
    )
    with folder() as home, ExitStack() as processes:
        started = Cluster(home, environment, processes=processes)
        started.start("worker")
        started.scheduler_pid = started.start("scheduler")
        until(lambda: succeeds([TIDELOAD, "jobs"], environment))
        started.apply(JOBS)
        started.call("submit", "empty", "--wait")
        yield started
