"""What the benchmarks share: private servers, timed processes and tables."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).resolve().parent.parent
TIDELOAD = str(ROOT / "target/release/tideload")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def succeeds(command: Sequence[str], environment: dict[str, str] | None = None) -> bool:
    return subprocess.run(command, env=environment, capture_output=True, check=False).returncode == 0


def until(holds: Callable[[], bool], pause: float = 0.05) -> None:
    deadline = time.monotonic() + 600
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)


@contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tideload-bench-") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@contextmanager
def server(*args: object) -> Iterator[None]:
    command = [str(arg) for arg in (ROOT / "scripts/server", *args)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ):
        yield


@contextmanager
def postgres() -> Iterator[str]:
    """Gives the server's URL, with no database."""
    port = free_port()
    url = f"postgresql://postgres:unchecked@127.0.0.1:{port}"
    with (
        folder() as home,
        server(
            "postgres",
            home,
            port,
            "-c",
            "shared_buffers=1GB",
            "-c",
            "max_wal_size=8GB",
            "-c",
            "max_connections=200",
        ),
    ):
        until(lambda: succeeds(["psql", url, "-c", ""]))
        yield url


@contextmanager
def mariadb() -> Iterator[str]:
    """Gives the URL of an empty database."""
    port = free_port()
    with folder() as home, server("mariadb", home, port, "--innodb-buffer-pool-size=1G"):
        create = [
            "mariadb",
            "--no-defaults",
            "-uroot",
            "-h127.0.0.1",
            f"-P{port}",
            "-e",
            "create database bench",
        ]
        until(lambda: succeeds(create))
        yield f"mysql://root@127.0.0.1:{port}/bench"


@contextmanager
def rabbitmq() -> Iterator[str]:
    port, epmd = free_port(), free_port()
    with folder() as home, server("epmd", epmd):
        until(lambda: is_open(epmd))
        with server("rabbitmq", home / "bench", port, epmd, free_port()):
            until(lambda: is_open(port))
            yield f"amqp://guest:guest@127.0.0.1:{port}"


@contextmanager
def proxy(url: str, round_trip_millis: int, bytes_a_second: int = 0) -> Iterator[str]:
    """The same URL, through a connection that is delayed and perhaps throttled."""
    port, theirs = free_port(), urlsplit(url).port
    numbers = [str(number) for number in (port, theirs, round_trip_millis, bytes_a_second)]
    with subprocess.Popen([ROOT / "target/release/proxy", *numbers], stdin=subprocess.PIPE):
        until(lambda: is_open(port))
        yield url.replace(f":{theirs}", f":{port}")


def sql(url: str, *statements: str) -> str:
    commands = [word for statement in statements for word in ("-c", statement)]
    return subprocess.check_output(
        ["psql", url, "-qAt", "-v", "ON_ERROR_STOP=1", *commands], text=True
    ).strip()


def measure(command: Sequence[str]) -> tuple[float, float]:
    """A command's wall time in seconds, and its peak memory in MB."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status != 0:
            output.seek(0)
            raise RuntimeError(f"{command[:2]} failed:\n{output.read().decode()[-3000:]}")
    return seconds, usage.ru_maxrss / 1024


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(len(row[n]) for row in [header, *rows]) for n in range(len(header))]
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)
