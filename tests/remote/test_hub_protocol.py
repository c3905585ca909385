"""The Hub's protocol, against a stand-in that the official client downloads from."""

import subprocess
import sys

import numpy as np
import pytest
from servers import Reply


@pytest.fixture
def sums(hub, write_model, tmp_path):
    sums = write_model(tmp_path / "model", shards=2)
    (tmp_path / "model/README.md").write_text("A model.")
    hub.push("me/model", tmp_path / "model")
    return sums


def resolutions(hub):
    return [request.path for request in hub.requests if request.method == "HEAD"]


def test_what_the_official_client_downloads_is_used(hub, sums, fetch, environment, tmp_path):
    environment(HF_HOME=tmp_path / "hf", HF_HUB_DISABLE_TELEMETRY=1, HF_HUB_DISABLE_XET=1)
    script = """if True:
        import huggingface_hub as hub
        for entry in hub.list_repo_tree("me/model"):
            print(hub.hf_hub_download("me/model", entry.path))"""
    paths = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    downloaded = {path.name: path.read_bytes() for path in map(tmp_path.joinpath, paths)}
    assert downloaded == {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}

    def state():
        return {path: path.lstat().st_mtime_ns for path in (tmp_path / "hf").rglob("*")}

    before = state()
    hub.cdn.reset()
    assert fetch("hf://me/model", *sums) == sums
    # A new commit has the same blobs.
    hub.push("me/model", tmp_path / "model")
    assert fetch("hf://me/model", *sums) == sums
    assert not hub.cdn.requests

    hub.reset()
    environment(HF_HUB_OFFLINE=1)
    assert fetch("hf://me/model", *sums) == sums
    assert "offline" in fetch.error("hf://me/other")
    assert not hub.requests

    environment(HF_HUB_OFFLINE=0)
    hub.__exit__()
    assert fetch("hf://me/model", *sums, retries=0) == sums
    assert state() == before


def test_one_broken_request_does_not_bring_an_old_commit_back(
    hub, sums, fetch, environment, tmp_path
):
    repo, old = tmp_path / "hf/models--me--model", "0" * 40
    (repo / "snapshots" / old).mkdir(parents=True)
    (repo / "snapshots" / old / "model.safetensors").write_text("old")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(old)
    environment(HF_HUB_CACHE=tmp_path / "hf")
    hub.fault = lambda request, reply: setattr(reply, "stalls", len(hub.requests) == 1)
    assert fetch("hf://me/model", *sums, timeout=1) == sums


def test_offline_our_cache_adds_to_the_official_one(hub, sums, fetch, environment, tmp_path):
    repo, (commit,) = tmp_path / "hf/models--me--model", hub.commits
    (repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    index = "model.safetensors.index.json"
    (repo / "snapshots" / commit / index).write_bytes((tmp_path / "model" / index).read_bytes())
    environment(HF_HUB_CACHE=tmp_path / "hf")
    assert fetch("hf://me/model", *sums, cache=tmp_path / "ours") == sums
    hub.__exit__()
    assert fetch("hf://me/model", *sums, cache=tmp_path / "ours", retries=0) == sums
    assert fetch("hf://me/model", *sums, cache=tmp_path / "ours", offline=True) == sums


@pytest.mark.parametrize("has_tree_api", [True, False])
def test_each_file_is_resolved_once(hub, sums, fetch, has_tree_api):
    hub.has_tree_api = has_tree_api
    assert fetch("hf://me/model", *sums) == sums
    assert len(set(resolutions(hub))) == len(resolutions(hub))


def test_listing_a_file_takes_two_requests(hub, write_model, fetch, tmp_path):
    write_model(tmp_path / "model")
    hub.push("me/model", tmp_path / "model")
    fetch("hf://me/model/model.safetensors")
    assert len(hub.requests + hub.cdn.requests) == 2


def test_revisions_datasets_folders_and_small_files(hub, sums, write_model, fetch, tmp_path):
    other = write_model(tmp_path / "other/sub", seed=1)
    np.save(tmp_path / "other/small.npy", np.arange(4))
    commit = hub.push("me/model", tmp_path / "other", "refs/pr/1")
    hub.push("datasets/me/data", tmp_path / "other")
    for repo in ["me/model@refs/pr/1", f"me/model@{commit}", "datasets/me/data"]:
        assert fetch(f"hf://{repo}/sub", *other) == other
        assert fetch(f"hf://{repo}/small.npy", "data") == {"data": 6}
    assert "Revision not found" in fetch.error("hf://me/model@absent")
    assert fetch.error("hf://me/model/absent.gguf").endswith("(FileNotFound)")


def test_all_shards_come_from_one_commit(hub, sums, write_model, fetch, tmp_path):
    newer = write_model(tmp_path / "newer", shards=2, seed=1)

    def move_the_branch(request, reply):
        if request.method == "HEAD" and len(hub.commits) == 1:
            hub.push("me/model", tmp_path / "newer")

    hub.fault = move_the_branch
    assert fetch("hf://me/model", *sums) == sums
    assert fetch("hf://me/model", *sums) == newer


def test_the_token_goes_to_the_hub_alone(hub, sums, fetch, environment, tmp_path):
    hub.token = "hf_right"
    message = fetch.error("hf://me/model")
    assert "401" in message and "HF_TOKEN" in message
    environment(HF_HOME=tmp_path)
    (tmp_path / "token").write_text("hf_right\n")
    assert fetch("hf://me/model", *sums) == sums
    environment(HF_TOKEN="hf_wrong")
    assert "hf_wrong" not in fetch.error("hf://me/model")
    fetch("hf://me/model", token="hf_right")
    assert not any("Authorization" in request.headers for request in hub.cdn.requests)


def test_an_expired_url_is_resolved_again_once(hub, write_model, fetch, tmp_path):
    sums, url = write_model(tmp_path / "model"), "hf://me/model/model.safetensors"
    hub.push("me/model", tmp_path / "model")
    hub.cdn.fault = lambda request, _: hub.cdn.signatures.clear() if request.start == 0 else None
    assert fetch(url, *sums) == sums
    assert len(resolutions(hub)) == 2

    hub.reset()
    hub.fault = lambda *_: hub.cdn.signatures.clear()
    message = fetch.error(url, *sums)
    assert "403" in message and "has expired" in message and "signed-" not in message
    assert len(resolutions(hub)) == 2


def test_a_renamed_repository_is_followed(hub, sums, fetch):
    def rename(request, reply):
        if "/old/" in request.path:
            return Reply(307, {"Location": request.path.replace("/old/", "/me/")})

    hub.fault = rename
    assert fetch("hf://old/model", *sums) == sums
