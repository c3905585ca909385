"""Loading from a server that adds 20 ms to each request and gives each connection 50 MB/s.

The server is that of the tests, since nginx sends a second's worth of each reply at full speed.
Cloud clients call out by default, so the job runs only in a network namespace that has only loopback.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Any

import tensorfile
import torch
from files import GIB, MIB, warm, write_model
from owned import checksums
from race import Peer, bound, in_child, race
from runai_model_streamer import SafetensorsStreamer

SERVER = Path(__file__).resolve().parents[2] / "tests/remote/servers.py"


def run(folder: Path, size: int = GIB) -> None:
    if subprocess.check_output(["ip", "route", "show"]):
        sys.exit("run this through scripts/bench, which keeps it off the network")
    model = folder / "bucket/model.safetensors"
    model.parent.mkdir()
    write_model(model, size)
    warm(model)
    command = [sys.executable, str(SERVER), str(folder), "--delay", "0.02", "--rate", "50e6"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            measure(folder, model, server.stdout.readline().strip(), size)
        finally:
            server.kill()


def measure(folder: Path, model: Path, url: str, size: int) -> None:
    cache, copy = folder / "cache", folder / "copy.safetensors"
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_REGION="us-east-1",
        AWS_ENDPOINT_URL=url,
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        TENSORFILE_CACHE=str(cache),
    )
    link, key = f"{url}/bucket/model.safetensors", "s3://bucket/model.safetensors"
    amount = f"{size / GIB:g} GiB"

    def forget() -> None:
        shutil.rmtree(cache, ignore_errors=True)
        copy.unlink(missing_ok=True)

    def download() -> Any:
        with urllib.request.urlopen(link) as reply, open(copy, "wb") as file:
            shutil.copyfileobj(reply, file, MIB)
        return tensorfile.load(copy, "torch", mmap=True)

    def stream() -> dict[str, torch.Tensor]:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(key)
            return dict(streamer.get_tensors())

    def sent() -> int:
        with urllib.request.urlopen(f"{url}/_stats") as reply:
            return int(json.load(reply)["bytes"])

    def read_a_quarter() -> None:
        with tensorfile.open(link) as store:
            for tensor in store.values():
                tensor.split(0, 1, 4).torch()

    race_cold = functools.partial(
        race, warm_up=False, before=forget, new_process=True, new_memory=2 * size, answer=checksums
    )
    race_cold(
        f"load {amount} over HTTP, at 20 ms a request and 50 MB/s a connection",
        lambda: tensorfile.load(link, "torch"),
        Peer({"one plain download": download}, 8),
        rounds=1,
    )
    for how, options in [("filling the cache", {}), ("with no cache", {"cache": False})]:
        race_cold(
            f"load {amount} from S3 at those speeds, {how}",
            functools.partial(tensorfile.load, key, "torch", storage_options=options),
            Peer({"Run:ai Model Streamer": stream}, 1),
            rounds=3,
        )

    forget()
    before = sent()
    in_child(read_a_quarter)
    share = 100 * (sent() - before) / model.stat().st_size
    bound("bytes fetched for a quarter of each tensor's rows", share, 30, "%")

    tensorfile.load(link)
    os.sync()
    race(
        f"load {amount} from a URL that is cached",
        lambda: tensorfile.load(link, "torch"),
        Peer({"a local file": lambda: tensorfile.load(model, "torch")}, 0.9, ceiling=True),
        rounds=7,
        new_memory=size,
        answer=checksums,
    )
