"""Celery's side of runs.py: celery_peer.py RUNS CALLERS PAUSE_MILLIS, with BROKER and perhaps BACKEND set.

Prints runs a second, and the median milliseconds from a call to its task's start.
"""

import multiprocessing
import os
import statistics
import sys
import time
import warnings
from multiprocessing.synchronize import Barrier

from celery import Celery
from celery.signals import worker_process_init
from harness import until

RUNS, CALLERS, PAUSE = (int(word) for word in sys.argv[1:])

app = Celery("bench", broker=os.environ["BROKER"], backend=os.environ.get("BACKEND"))
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_ignore_result="BACKEND" not in os.environ,
    task_track_started="BACKEND" in os.environ,
    worker_prefetch_multiplier=64,
)
# Each task's start, and its delay. The worker inherits both.
starts, delays = multiprocessing.RawArray("d", RUNS + 1), multiprocessing.RawArray("d", RUNS + 1)


def keep_connections(**_: object) -> None:
    """Otherwise Celery opens a new connection for each state that it records."""
    if "BACKEND" in os.environ:
        app.backend.session_manager.forked = True


worker_process_init.connect(keep_connections)


def record(number: int, called_at: float) -> None:
    starts[number] = time.time()
    delays[number] = starts[number] - called_at


empty = app.task(record, name="empty")


def work() -> None:
    warnings.simplefilter("ignore")
    pool = ["--pool", "prefork", "--concurrency", "2"] if "BACKEND" in os.environ else ["--pool", "solo"]
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel", "ERROR"]
    app.worker_main(["--quiet", "worker", *pool, *quiet])


def call(numbers: range, ready: Barrier) -> None:
    empty.delay(RUNS, time.time())
    ready.wait()
    ready.wait()
    for number in numbers:
        empty.delay(number, time.time())
        if PAUSE:
            time.sleep(PAUSE / 1000)


def main() -> None:
    worker, ready = multiprocessing.Process(target=work), multiprocessing.Barrier(CALLERS + 1)
    worker.start()
    for first in range(CALLERS):
        multiprocessing.Process(target=call, args=(range(first, RUNS, CALLERS), ready)).start()
    ready.wait()
    until(lambda: starts[RUNS] > 0)
    time.sleep(1)
    start = time.time()
    ready.wait()
    until(lambda: all(starts), pause=0.25)
    worker.terminate()
    worker.join()
    print(RUNS / (max(starts) - start), 1000 * statistics.median(delays[:RUNS]))


if __name__ == "__main__":
    main()
