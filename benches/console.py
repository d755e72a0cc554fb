"""The invoke URL under 32 callers, and the console's pages over a million runs."""

import subprocess
import time
import urllib.request
from statistics import median

from cluster import Cluster, cluster
from harness import ROOT, postgres, print_table, rabbitmq, sql, until

REQUESTS, CALLERS, RUNS, JOBS = 8000, 32, 1_000_000, 200
DEFAULT_SLOTS = 8
TO = {"connection": "db", "table": "lines", "mode": "append"}
PAGES = [
    "/",
    "/?span=week",
    "/jobs",
    "/jobs/lines",
    "/jobs/j7",
    "/jobs/picky/rejects",
    "/runs",
    "/runs?state=failed",
    "/runs?state=succeeded&job=j7&after=500000",
    "/runs?state=failed&job=lines",
    "/runs/{run}",
    "/workers",
    "/connections",
    "/imports",
    "/audit",
    "/new?source=db&table=lines",
    "/editor?job=lines",
]


def invoke(ours: Cluster, query: str) -> list[str]:
    """Timed until the last row can be read in the target."""
    work = ours.environment["DB"]
    sql(work, "truncate lines")
    url = f"http://{ours.environment['TIDELOAD_SERVER']}/v1/jobs/lines/invoke{query}"
    start = time.perf_counter()
    subprocess.check_call(
        [str(word) for word in (ROOT / "target/release/invokers", url, REQUESTS, CALLERS)],
        env=ours.environment,
    )
    answered = time.perf_counter() - start
    until(lambda: sql(work, "select count(*) from lines") == str(10 * REQUESTS), 0.25)
    loaded = time.perf_counter() - start
    return [query or "202 at once", f"{REQUESTS / answered:,.0f}", f"{REQUESTS / loaded:,.0f}"]


def fill_history(ours: Cluster) -> None:
    """Copies of a run, over many jobs, one in fifty of them failed."""
    first = int(ours.call("submit", "j0"))
    until(lambda: "succeeded" in ours.call("runs", "list", "--job=j0"))
    ours.store(
        f"""insert into runs (id, job, state, idle_since, body)
        select n, name, ended, idle_since,
            body::jsonb || jsonb_build_object('id', n, 'job', name, 'state', 'RUN_STATE_' || upper(ended))
        from runs, generate_series({first + 10_000}, {first + 10_000 + RUNS}) n,
            lateral (select 'j' || n % {JOBS} as name,
                case when n % 51 = 0 then 'failed' else 'succeeded' end as ended) made
        where id = {first}""",
        "analyze",
    )


def pages(ours: Cluster) -> list[list[str]]:
    origin = f"http://{ours.environment['TIDELOAD_SERVER']}"
    browser = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )
    browser.open(f"{origin}/signin", f"token={ours.environment['TIDELOAD_TOKEN']}".encode()).close()

    def millis(path: str) -> float:
        start = time.perf_counter()
        with browser.open(origin + path.format(run=RUNS // 2)) as reply:
            reply.read()
        return 1000 * (time.perf_counter() - start)

    times = {path: [millis(path) for _ in range(9)] for path in PAGES}
    return [[path, f"{median(each):.0f}", f"{max(each):.0f}"] for path, each in times.items()]


def main() -> None:
    with postgres() as server, rabbitmq() as broker, cluster(server, broker, DEFAULT_SLOTS) as ours:
        sql(ours.environment["DB"], "create table lines (id bigint, sku text, price numeric, at timestamptz)")
        ours.apply(
            {
                "lines": {"concurrency_id": "", "steps": {"s": {"from": "input", "to": TO}}},
                "picky": {"steps": {"s": {"from": "input", "on_bad_row": "reject", "to": TO}}},
                **{f"j{n}": {"steps": {"s": {"sleep": "0s"}}} for n in range(JOBS)},
            }
        )
        rates = [[str(DEFAULT_SLOTS), *invoke(ours, query)] for query in ("", "?wait=true")]
        ours.start("worker", f"--slots={CALLERS - DEFAULT_SLOTS}")
        rates += [[str(CALLERS), *invoke(ours, query)] for query in ("", "?wait=true")]
        print_table(["slots", "invoke", "answered a second", "loaded a second"], rates)
        fill_history(ours)
        print_table(["page", "median ms", "slowest ms"], pages(ours))


if __name__ == "__main__":
    main()
