"""Runs functions on gloo ranks, all forked from one interpreter that has imported torch.

`Launcher` starts this file as that interpreter, and sends it one job a line.
"""

import datetime
import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


class Launcher:
    def __init__(self):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        settings = {"GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            env={**os.environ, **settings, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def statuses(self, count, function, *arguments):
        """Gives each rank's exit status, and what it returned or the text of what it raised."""
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "arguments").write_bytes(pickle.dumps(arguments))
            job = [function.__module__, function.__name__, count, scratch]
            print(json.dumps(job), file=self.process.stdin, flush=True)
            statuses = json.loads(self.process.stdout.readline())
            files = [Path(scratch, str(rank)) for rank in range(count)]
            return statuses, [pickle.loads(f.read_bytes()) if f.exists() else None for f in files]

    def __call__(self, count, function, *arguments):
        """Gives what each rank returned."""
        statuses, results = self.statuses(count, function, *arguments)
        assert not any(statuses), f"{statuses}\n" + "\n".join(map(str, results))
        return results

    def close(self):
        self.process.communicate()


def run_rank(function, rank, count, scratch):
    import torch.distributed as dist

    try:
        timeout = datetime.timedelta(seconds=120)
        meeting = f"file://{scratch}/meeting"
        dist.init_process_group("gloo", meeting, timeout, world_size=count, rank=rank)
        status, result = 0, function(*pickle.loads(Path(scratch, "arguments").read_bytes()))
        dist.barrier()
    except BaseException:  # noqa: BLE001 (torch's CheckpointException is no Exception)
        status, result = 1, traceback.format_exc()
    Path(scratch, str(rank)).write_bytes(pickle.dumps(result))
    return status


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        module, name, count, scratch = json.loads(line)
        function, children = getattr(importlib.import_module(module), name), []
        for rank in range(count):
            if not (child := os.fork()):
                try:
                    os._exit(run_rank(function, rank, count, scratch))
                finally:
                    os._exit(2)
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(statuses), file=replies, flush=True)


if __name__ == "__main__":
    serve()
