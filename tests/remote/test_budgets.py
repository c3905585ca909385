"""How many requests and bytes the usual jobs take."""

import zlib

import numpy as np
import pytest
import tensorfile
import tensorfile.safetensors.numpy
import tensorfile.safetensors.torch
import tensorfile.torch
import torch
from front import assert_same, cli, matrices, python, run

ARRAYS = matrices(4, 4096)
SIZE = sum(array.nbytes for array in ARRAYS.values())


@pytest.fixture
def url(server):
    tensorfile.save(server.root / "model.safetensors", ARRAYS)
    yield f"{server.url}/model.safetensors"
    (server.root / "model.safetensors").unlink()


@pytest.mark.parametrize("scheme", ["http", "s3", "hf"])
@pytest.mark.parametrize(("name", "budget"), [("a.safetensors", 3), ("a.pt", 6), ("a.npz", 6)])
def test_listing(server, hub, environment, scheme, name, budget):
    path = server.root / "bucket" / name
    path.parent.mkdir()
    # So many that a safetensors header is longer than the first request.
    count = 3000 if name == "a.safetensors" else 300
    arrays = {f"layers.{at}.attention.weight": np.full(2000, at, np.float32) for at in range(count)}
    if name == "a.pt":
        torch.save({key: torch.from_numpy(array) for key, array in arrays.items()}, path)
    else:
        tensorfile.save(path, arrays)
    environment(**server.s3_environment())
    hub.push("owner/model", path.parent)
    url = {"http": f"{server.url}/bucket", "s3": "s3://bucket", "hf": "hf://owner/model"}[scheme]
    for list_all in [
        lambda: cli("ls", f"{url}/{name}").count("attention"),
        lambda: len([it.shape for it in tensorfile.open(f"{url}/{name}").values()]),
    ]:
        environment(TENSORFILE_CACHE=server.root / f"cache-{id(list_all)}")
        for each in [server, hub, hub.cdn]:
            each.reset()
        assert list_all() == count
        assert len(server.requests + hub.requests + hub.cdn.requests) <= budget


def test_short_arrays_of_an_npz_share_requests(server):
    np.savez(server.root / "a.npz", **matrices(300, 10))
    assert len(tensorfile.open(f"{server.url}/a.npz")) == 300
    assert len(server.requests) <= 16


def test_a_second_load_fetches_no_payload(server, url):
    assert_same(tensorfile.load(url), ARRAYS)
    assert SIZE <= server.sent <= 1.01 * SIZE and len(server.requests) <= 80
    server.reset()
    assert_same(tensorfile.load(url, mmap=True), ARRAYS)
    cli("verify", url)
    assert server.sent <= 2


def test_four_processes_fetch_the_model_once(server, url):
    server.rate = 20e6
    code = """
        import sys, zlib, tensorfile
        print(flush=True)
        input()
        print([zlib.crc32(array) for array in tensorfile.load(sys.argv[1]).values()])
    """
    processes = [python(code, url) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    printed = {process.communicate(timeout=120)[0].strip() for process in processes}
    assert printed == {str([zlib.crc32(array) for array in ARRAYS.values()])}
    assert SIZE <= server.sent <= 1.1 * SIZE


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("way", ["numpy", "torch", "copy", "cat"])
def test_a_quarter_of_the_rows(server, url, environment, way, has_cache):
    if not has_cache:
        environment(TENSORFILE_CACHE="off")
    if way == "cat":
        found = {name: run("cat", url, name, "--slice", "1024:2048").stdout for name in ARRAYS}
        found = {
            name: np.frombuffer(it, np.float32).reshape(-1, 1024) for name, it in found.items()
        }
    else:
        found = {
            name: getattr(it.split(0, 1, 4), way)() for name, it in tensorfile.open(url).items()
        }
    assert_same(found, {name: array[1024:2048] for name, array in ARRAYS.items()})
    assert server.sent <= 0.3 * SIZE


@pytest.mark.parametrize("has_cache", [True, False])
def test_small_tensors_share_requests(server, environment, tmp_path, has_cache):
    if not has_cache:
        environment(TENSORFILE_CACHE="off")
    arrays, url = matrices(500, 4), f"{server.url}/a.safetensors"
    one_pass = [] if has_cache else ["--no-verify"]
    state = {name: torch.zeros(4, 1024) for name in arrays}
    for job in [
        lambda: tensorfile.load(url),
        lambda: tensorfile.load(url, "torch", mmap=True),
        lambda: tensorfile.load(url, verify=True),
        lambda: tensorfile.safetensors.torch.load_file(url),
        lambda: tensorfile.safetensors.numpy.load_file(url),
        lambda: tensorfile.torch.load_into(state, url),
        lambda: list(tensorfile.open(url).stream()),
        lambda: cli("show", url),
        lambda: cli("verify", url),
        lambda: cli("diff", url, server.root / "a.safetensors"),
        lambda: cli("convert", url, tmp_path / "out.npz", *one_pass),
    ]:
        # A new version, of which nothing is cached.
        tensorfile.save(server.root / "a.safetensors", arrays)
        server.reset()
        job()
        line = job.__code__.co_firstlineno
        assert len(server.requests) <= 20, f"line {line}"
        assert server.sent <= 1.1 * (server.root / "a.safetensors").stat().st_size, f"line {line}"
