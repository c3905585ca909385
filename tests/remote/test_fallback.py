"""What the cache gives when the server is away."""

import errno

import pytest
import servers
import tensorfile


def sums_of(store, names):
    return {name: float(store[name].numpy().sum()) for name in names}


def test_an_older_snapshot_does_not_add_to_the_cache(hub, write_model, environment, tmp_path):
    repo, commit = tmp_path / "hf/models--me--model", "0" * 40
    write_model(repo / "snapshots" / commit, shards=2)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    environment(HF_HUB_CACHE=tmp_path / "hf")
    new = write_model(tmp_path / "new", shards=2, seed=1)
    hub.push("me/model", tmp_path / "new")
    old = sums_of(tensorfile.open(repo), new)

    tensorfile.load("hf://me/model/model-00001-of-00002.safetensors")
    assert sums_of(tensorfile.open("hf://me/model", storage_options={"offline": True}), old) == old
    assert sums_of(tensorfile.open("hf://me/model"), new) == new
    hub.__exit__()
    assert sums_of(tensorfile.open("hf://me/model"), new) == new


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_server_that_comes_back_gives_the_rest(write_model, tmp_path, has_changed):
    sums = write_model(tmp_path / "www", shards=2)
    with servers.Server(tmp_path / "www") as server:
        tensorfile.open(f"{server.url}/")["w0"].numpy()
    # These retries would take days.
    store = tensorfile.open(f"{server.url}/", storage_options={"retries": 100_000})
    assert sums_of(store, ["w0"]) == {"w0": sums["w0"]}
    if has_changed:
        write_model(tmp_path / "www", shards=2, seed=1)
    with servers.Server(tmp_path / "www", port=server.server_port):
        if has_changed:
            with pytest.raises(OSError, match="changed") as caught:
                store["w1"].numpy()
            assert caught.value.errno == errno.ESTALE
        else:
            assert sums_of(store, sums) == sums
