"""Submits a run and follows it, with nothing but code generated from proto/.

pip install grpcio grpcio-tools
python -m grpc_tools.protoc -I proto --python_out=OUT --grpc_python_out=OUT proto/tideload/v1/*.proto
PYTHONPATH=OUT TIDELOAD_TOKEN=... python examples/python/submit.py JOB [NAME=VALUE]...
"""

import os
import sys
import uuid

import grpc
from tideload.v1 import run_pb2, scheduler_pb2, scheduler_pb2_grpc


def main(job: str, params: list[str]) -> int:
    server = os.environ.get("TIDELOAD_SERVER", "http://127.0.0.1:7433")
    bearer = (("authorization", f"Bearer {os.environ['TIDELOAD_TOKEN']}"),)
    with grpc.insecure_channel(server.removeprefix("http://")) as channel:
        scheduler = scheduler_pb2_grpc.SchedulerStub(channel)
        # With a key, this call can be repeated without making a second run.
        request = scheduler_pb2.SubmitRunRequest(
            job=job,
            params=dict(param.split("=", 1) for param in params),
            idempotency_key=str(uuid.uuid4()),
        )
        run = scheduler.SubmitRun(request, metadata=bearer)
        changes = scheduler.WatchRun(scheduler_pb2.RunId(id=run.id), metadata=bearer)
        for run in changes:
            print(f"run {run.id}: {run_pb2.RunState.Name(run.state)}")
    for task in run.tasks:
        print(f"{task.step}: {task.error.message or f'{task.outcome.counts.written} written'}")
    return 0 if run.state == run_pb2.RUN_STATE_SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
