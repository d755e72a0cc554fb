"""One load by a peer that is a Python library: load_peers.py TOOL SOURCE TARGET_URL [QUERY].

Each imports only its own library, since the whole process is timed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def extend(name: str) -> None:
    import duckdb

    packages = Path(duckdb.__file__).parent.parent
    duckdb.execute(f"load '{next(packages.glob(f'duckdb_extension_{name}/**/*.duckdb_extension'))}'")


def attach(url: str, name: str) -> bool:
    """Says whether it is a database."""
    import duckdb

    kind = "sqlite" if url.endswith(".db") else url.split("://")[0].replace("postgresql", "postgres")
    if url.endswith(".xlsx"):
        extend("excel")
    if kind not in ("sqlite", "mysql", "postgres"):
        return False
    extend(f"{kind}_scanner")
    duckdb.execute(f"attach '{url}' as {name} (type {kind})")
    return True


def duckdb_value(url: str, statement: str) -> str:
    """The first value that a statement gives, in which `t` is the file or its table."""
    return subprocess.check_output([sys.executable, __file__, "value", url, statement], text=True)


def print_value(url: str, statement: str) -> None:
    import duckdb

    rows = "db.t" if attach(url, "db") else f"'{url}'"
    print(*duckdb.execute(statement.replace("from t", f"from {rows}")).fetchone() or [])


def with_script(source: str, table: str, target: str, script: str) -> None:
    import duckdb

    rows = f"source.{table}" if attach(source, "source") else f"'{source}'"
    attach(target, "target")
    duckdb.execute(script.replace("ROWS", rows))


def with_duckdb(source: str, target: str, query: str = "") -> None:
    import duckdb

    rows, replaces = f"'{source}'", query == "--mode=replace"
    if query and not replaces:
        # Left to itself it sniffs every file, which takes many times as long.
        first = duckdb.read_csv(source.replace("*", "0000"))
        types = dict(zip(first.columns, map(str, first.types), strict=True))
        rows = f"(with files as (from read_csv('{source}', columns = {types}, header = true, auto_detect = false)) {query})"
    if not source.endswith(".csv"):
        attach(source, "source")
        rows = "source.lineitem"
    if target.endswith(".parquet"):
        duckdb.execute(f"copy (from {rows}) to '{target}'")
        return
    attach(target, "target")
    if replaces or not source.endswith(("/few", "/changed")):
        duckdb.execute(f"create or replace table target.lineitem as from {rows}")
        return
    duckdb.execute(f"create table target.staging as from {rows}")
    changes = ", ".join(
        f"{name} = excluded.{name}" for (name, *_) in duckdb.execute("describe target.staging").fetchall()
    )
    upsert = (
        f"insert into lineitem table staging on conflict (l_orderkey, l_linenumber) do update set {changes}"
    )
    duckdb.execute(f"call postgres_execute('target', '{upsert}; drop table staging')")


def with_dlt(source: str, target: str) -> None:
    os.environ["NORMALIZE__DATA_WRITER__DISABLE_COMPRESSION"] = "true"
    import dlt
    import pyarrow.csv
    from dlt.sources.sql_database import sql_table

    if source.endswith(".csv"):
        rows = pyarrow.csv.open_csv(source, read_options=pyarrow.csv.ReadOptions(block_size=16 << 20))
    else:
        rows = sql_table(
            source.replace("mysql:", "mysql+pymysql:"),
            "lineitem",
            backend="connectorx",
            backend_kwargs={"return_type": "arrow_stream"},
        )
    with tempfile.TemporaryDirectory() as state:
        destination = dlt.destinations.postgres(target)
        pipeline = dlt.pipeline("bench", pipelines_dir=state, destination=destination, dataset_name="public")
        pipeline.run(rows, table_name="lineitem", loader_file_format="csv")


def api_with_dlt(api: str, lake: str) -> None:
    os.environ["NORMALIZE__WORKERS"] = str(os.cpu_count())
    os.environ["DATA_WRITER__FILE_MAX_ITEMS"] = "100000"
    import dlt
    from dlt.sources.helpers.rest_client import RESTClient, paginators

    cursor = paginators.JSONResponseCursorPaginator(cursor_path="next", cursor_param="after")
    pages = RESTClient(api, paginator=cursor, data_selector="items").paginate("/")
    with tempfile.TemporaryDirectory() as state:
        destination = dlt.destinations.filesystem(lake)
        pipeline = dlt.pipeline("bench", pipelines_dir=state, destination=destination, dataset_name="lake")
        pipeline.run(pages, table_name="ledger", loader_file_format="parquet")


def with_pyodbc(settings: str, source: str = "") -> None:
    """The driver's share: only fetches the events, or inserts those of `source`, which are fetched natively."""
    import pyodbc  # type: ignore[import-not-found]

    connection = pyodbc.connect(f"{settings.removeprefix('odbc:')};UseDeclareFetch=1;Fetch=4096")
    cursor = connection.cursor()
    if not source:
        cursor.execute("select * from events")
        while cursor.fetchmany(4096):
            pass
        return
    import duckdb

    attach(source, "source")
    rows = duckdb.execute("select * replace (token::text as token) from source.fifth")
    cursor.execute(
        "create table t (id bigint, token text, at timestamp, score float, rare int, flag bool, customer int, note text)"
    )
    while page := rows.fetchmany(4096):
        cursor.executemany("insert into t values (?, ?, ?, ?, ?, ?, ?, ?)", page)
    connection.commit()


if __name__ == "__main__":
    if sys.argv[1] == "duckdb":
        with_duckdb(*sys.argv[2:])
    elif sys.argv[1] == "script":
        with_script(*sys.argv[2:])
    elif sys.argv[1] == "pyodbc":
        with_pyodbc(*sys.argv[2:])
    elif sys.argv[1] == "value":
        print_value(*sys.argv[2:])
    elif sys.argv[2].startswith("http"):
        api_with_dlt(*sys.argv[2:])
    else:
        with_dlt(*sys.argv[2:])
