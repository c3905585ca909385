"""Gives each test servers on 127.0.0.1, and an environment that leads to no other."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import servers
from example import Fetch
from safetensors.numpy import save_file


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    """Sets variables, given as keywords. There are no credentials, proxies or caches at first."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    for name in list(filter(servers.OUTSIDE.fullmatch, os.environ)):
        monkeypatch.delenv(name)
    home = tmp_path / "home"
    set_all(HOME=home, XDG_CACHE_HOME=home / ".cache", TENSORFILE_CACHE=tmp_path / "cache")
    # A test that forgets its endpoint must not reach the real one, or a metadata service.
    nowhere = f"{servers.HOST}:{servers.free_ports(1)[0]}"
    set_all(GCE_METADATA_HOST=nowhere, GCE_METADATA_IP=nowhere)
    names = ["HF_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"]
    set_all(**dict.fromkeys(names, f"http://{nowhere}"))
    return set_all


@pytest.fixture
def server(tmp_path):
    """Our own server, for the empty folder `server.root`."""
    (tmp_path / "served").mkdir()
    with servers.Server(tmp_path / "served") as server:
        yield server


@pytest.fixture
def hub(tmp_path, environment):
    with servers.Hub(tmp_path / "hub") as hub:
        environment(HF_ENDPOINT=hub.url)
        yield hub


def require(program, advice):
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    require(servers.find_nginx(), "nginx is missing; install nginx-light")
    with servers.nginx(*map(tmp_path_factory.mktemp, ["www", "nginx"])) as server:
        yield server


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    advice = "SeaweedFS is missing; install micromamba and run scripts/setup-seaweedfs"
    require(servers.find_seaweed(), advice)
    with servers.seaweed(tmp_path_factory.mktemp("weed")) as server:
        yield server


@pytest.fixture(scope="session")
def write_model():
    """Writes `shards` files of one 3 MiB tensor each, called `w0` and so on, and gives their sums."""

    def write(folder: Path, shards: int = 1, seed: int = 0) -> dict[str, float]:
        folder.mkdir(parents=True, exist_ok=True)
        random, sums, files = np.random.default_rng(seed), {}, {}
        for number in range(shards):
            name, values = f"w{number}", random.integers(1 << 20, size=(768, 1024), dtype=np.int32)
            suffix = f"-{number + 1:05}-of-{shards:05}" if shards > 1 else ""
            sums[name], files[name] = float(values.sum()), f"model{suffix}.safetensors"
            save_file({name: values}, folder / files[name])
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return sums

    return write


@pytest.fixture(params=["direct", "cached"])
def fetch(request, tmp_path):
    """Runs with no cache, and then with an empty one each time."""
    folders = (tmp_path / f"cache-{number}" for number in itertools.count())
    return Fetch(folders if request.param == "cached" else itertools.repeat("off"))
