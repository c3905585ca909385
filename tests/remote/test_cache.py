"""The cache, against real servers and real file systems."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import servers
from example import Fetch

SIZE = 3 << 20

# Stops the file system as a power cut would, once its journal is written: EXT4_IOC_SHUTDOWN.
CUT_POWER = (
    "import fcntl, os, struct; fcntl.ioctl(os.open('disk', 0), 0x8004587D, struct.pack('I', 1))"
)


@pytest.fixture
def fetch(tmp_path):
    """Every run has the same cache."""
    return Fetch(itertools.repeat(tmp_path / "cache"))


def test_signatures_are_not_kept_and_other_queries_tell_files_apart(
    server, write_model, fetch, tmp_path
):
    sums, url = write_model(server.root), f"{server.url}/model.safetensors"

    def sent_for(query):
        server.reset()
        assert fetch(f"{url}?{query}", "w0", token="s3cret-token") == sums
        return server.sent

    assert sent_for("id=s3cret-1&X-Amz-Signature=s3cret-a") > SIZE
    assert sent_for("id=s3cret-1&X-Amz-Signature=s3cret-b") == 1
    assert sent_for("id=s3cret-2&X-Amz-Signature=s3cret-a") > SIZE
    for path in (tmp_path / "cache").rglob("*"):
        assert "s3cret" not in path.name
        assert path.is_dir() or b"s3cret" not in path.read_bytes()


def test_a_folder_opens_when_its_server_has_gone(write_model, fetch, tmp_path):
    sums = write_model(tmp_path / "www/model", shards=2)
    with servers.Server(tmp_path / "www") as server:
        url = f"{server.url}/model"
        fetch(url, "w0")
    assert fetch(url, "w0", retries=0) == {"w0": sums["w0"]}
    assert "not in the cache" in fetch.error(url, "w1", retries=0)


def test_the_hubs_offline_variable_uses_the_cache(hub, write_model, fetch, environment, tmp_path):
    sums = write_model(tmp_path / "model", shards=2)
    hub.push("me/model", tmp_path / "model")
    fetch("hf://me/model", *sums)
    hub.reset()
    hub.cdn.reset()
    environment(HF_HUB_OFFLINE=1)
    assert fetch("hf://me/model", *sums) == sums
    assert "offline" in fetch.error("hf://me/model@other")
    assert hub.requests + hub.cdn.requests == []


def test_two_commits_are_not_mixed_offline(hub, write_model, fetch, environment, tmp_path):
    old = write_model(tmp_path / "model", shards=2)
    hub.push("me/model", tmp_path / "model")
    fetch("hf://me/model", *old)
    new = write_model(tmp_path / "model", shards=2, seed=1)
    hub.push("me/model", tmp_path / "model")
    shard = "hf://me/model/model-00002-of-00002.safetensors"
    fetch(shard, "w1")
    environment(HF_HUB_OFFLINE=1)
    assert fetch(shard, "w1") == {"w1": new["w1"]}
    assert "offline" in fetch.error("hf://me/model", *old)


@pytest.fixture
def with_mounts(tmp_path):
    """Runs a script whose mounts go when it ends, with the cache in its folder `disk`."""
    unshare = ["unshare", "--mount", "--propagation", "private"]
    can_mount = sys.platform == "linux" and os.geteuid() == 0 and shutil.which("mkfs.ext4")
    if not can_mount or subprocess.run([*unshare, "true"], check=False).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting needs root and mkfs.ext4")
    (tmp_path / "disk").mkdir()

    def run(script):
        fetch = servers.TARGET / "debug/examples/fetch"
        env = os.environ | {"TENSORFILE_CACHE": "disk", "FETCH": str(fetch)}
        command = [*unshare, "sh", "-ec", script]
        return subprocess.run(
            command, cwd=tmp_path, env=env, check=False, capture_output=True, text=True
        )

    return run


def test_a_power_cut_that_keeps_the_record_and_loses_the_data(server, write_model, with_mounts):
    sums = write_model(server.root)
    result = with_mounts(f"""
        truncate -s 32M image; mkfs.ext4 -q image; mount -o loop image disk
        "$FETCH" {server.url}/model.safetensors w0
        sync disk/*/*.blocks disk/*/*.json disk/*/names/*
        {sys.executable} -c "{CUT_POWER}"
        umount disk; mount -o loop image disk
        "$FETCH" {server.url}/model.safetensors w0
    """)
    assert result.stdout.count(f"w0 sums to {sums['w0']:.0f}\n") == 2, result
    assert server.sent > 1.5 * SIZE


def test_a_full_disk_is_an_error_or_no_cache(server, write_model, with_mounts):
    sums = write_model(server.root, shards=2)
    load = f'"$FETCH" {server.url}/ w0 w1'
    for options in ["size=2m", "ro"]:
        result = with_mounts(f"mount -t tmpfs -o {options},mode=700 none disk; {load}")
        assert f"w1 sums to {sums['w1']:.0f}\n" in result.stdout, result
    # Each shard has room when it is opened, but not both.
    result = with_mounts(f"mount -t tmpfs -o size=5m,mode=700 none disk; {load}")
    assert result.returncode == 1, result
    assert "No space left" in result.stderr
    assert "TENSORFILE_CACHE" in result.stderr
