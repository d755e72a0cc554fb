"""One load by a peer that is a Python library: load_peers.py TOOL SOURCE TARGET_URL.

Each imports only its own library, since the whole process is timed.
"""

import sys
import tempfile
from pathlib import Path


def with_duckdb(source: str, target: str) -> None:
    import duckdb

    packages = Path(duckdb.__file__).parent.parent
    extension = next(packages.glob("duckdb_extension_postgres_scanner/**/*.duckdb_extension"))
    duckdb.execute(f"load '{extension}'; attach '{target}' as target (type postgres)")
    if source.endswith(".csv"):
        duckdb.execute(f"create table target.lineitem as from '{source}'")
    else:
        duckdb.execute(f"attach '{source}' as source (type postgres, read_only)")
        duckdb.execute("create table target.lineitem as from source.lineitem")


def with_dlt(source: str, target: str) -> None:
    import dlt
    import pyarrow.csv
    from dlt.sources.sql_database import sql_table

    if source.endswith(".csv"):
        rows = pyarrow.csv.open_csv(source, read_options=pyarrow.csv.ReadOptions(block_size=16 << 20))
    else:
        rows = sql_table(
            source, "lineitem", backend="connectorx", backend_kwargs={"return_type": "arrow_stream"}
        )
    with tempfile.TemporaryDirectory() as state:
        destination = dlt.destinations.postgres(target)
        pipeline = dlt.pipeline("bench", pipelines_dir=state, destination=destination, dataset_name="public")
        pipeline.run(rows, table_name="lineitem", loader_file_format="csv")


if __name__ == "__main__":
    {"duckdb": with_duckdb, "dlt": with_dlt}[sys.argv[1]](sys.argv[2], sys.argv[3])
