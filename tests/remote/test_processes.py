"""Pickles, forks, signals, secrets and exceptions. The server runs on this process's threads, so a
read that held the GIL would never be answered."""

import errno
import json
import multiprocessing
import os
import pickle
import pty
import select
import signal
import subprocess
import time

import numpy as np
import pytest
import tensorfile
import tensorfile.torch
import torch
from front import COMMAND, MIB, assert_same, cli, matrices, python, run, wait_until
from servers import Reply

ARRAYS = matrices(2, 1024)
SECRET = "s3cret"


@pytest.fixture
def url(server):
    tensorfile.save(server.root / "a.safetensors", ARRAYS)
    return f"{server.url}/a.safetensors"


@pytest.fixture(params=["cached", "uncached"])
def either_way(request, environment):
    if request.param == "uncached":
        environment(TENSORFILE_CACHE="off")


def test_every_kind_of_small_read_lets_the_server_run(server, url, either_way):
    reads = [
        lambda row: row.numpy(),
        lambda row: row.torch(),
        lambda row: row.tolist(),
        lambda row: row.copy(),
        lambda row: row.gather(list(range(1024))),
        lambda row: row.read_into(np.empty(1024, np.float32)),
        lambda row: memoryview(row),
        lambda row: np.from_dlpack(row),
        lambda row: np.frombuffer(row.open().read(), np.float32),
        lambda row: pickle.loads(pickle.dumps(row)),
        lambda row: tensorfile.unpack(b"".join(tensorfile.pack({"a": row})))["a"],
    ]
    for number, read in enumerate(reads):
        # A new version, of which nothing is cached.
        os.utime(server.root / "a.safetensors", (number, number))
        row = tensorfile.open(url, storage_options={"timeout": 5})["w1"][900]
        np.testing.assert_array_equal(read(row), ARRAYS["w1"][900], f"read {number}")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loaders_workers_read_a_store(url, start):
    store = tensorfile.open(url)
    store["w0"][600].numpy()
    loader = torch.utils.data.DataLoader(
        store,
        sampler=list(store),
        batch_size=None,
        collate_fn=np.array,
        num_workers=2 if start == "fork" else 1,
        multiprocessing_context=start,
        timeout=120,
    )
    assert_same(dict(zip(store, loader, strict=True)), ARRAYS)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_transfer_finishes_it(server, url, either_way):
    server.rate = 4 * MIB
    store = tensorfile.open(url)
    store.prefetch()
    child = multiprocessing.get_context("fork").Process(target=assert_same, args=(store, ARRAYS))
    child.start()
    assert_same(store, ARRAYS)
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_a_pickle_is_of_one_version(server, url, either_way):
    store = tensorfile.open(url)
    pickled = pickle.dumps(store)
    assert len(pickled) < 1000
    assert_same(pickle.loads(pickled), ARRAYS)

    changed = ARRAYS | {"w1": ARRAYS["w1"].copy()}
    changed["w1"][500, 7] = -1
    tensorfile.save(server.root / "a.safetensors", changed)
    with pytest.raises(OSError) as caught:
        pickle.loads(pickled)
    assert caught.value.errno == errno.ESTALE and store.is_stale()
    store.refresh()
    assert_same(store, changed)


def test_a_pickle_takes_its_token_from_the_environment(hub, server, url, environment):
    hub.push("owner/model", server.root)
    hub.token = SECRET
    options = {"token": SECRET, "timeout": 30}
    pickled = pickle.dumps(
        tensorfile.open("hf://owner/model/a.safetensors", storage_options=options)
    )
    assert SECRET.encode() not in pickled and b"timeout" in pickled
    with pytest.raises(PermissionError, match="lacks the option 'token'"):
        pickle.loads(pickled)
    environment(HF_TOKEN=SECRET)
    assert_same(pickle.loads(pickled), ARRAYS)


def test_a_pickle_keeps_its_endpoint_and_loses_its_keys(seaweed, server, url, environment):
    seaweed.upload(server.root, "private/pickled")
    keys = {"aws_access_key_id": seaweed.key, "aws_secret_access_key": seaweed.secret}
    options = keys | {"endpoint": seaweed.url}
    store = tensorfile.open("s3://private/pickled/a.safetensors", storage_options=options)
    pickled = pickle.dumps(store)
    assert seaweed.key.encode() not in pickled and seaweed.secret.encode() not in pickled
    with pytest.raises(PermissionError, match="in the environment"):
        pickle.loads(pickled)
    environment(**{name.upper(): value for name, value in keys.items()})
    assert_same(pickle.loads(pickled), ARRAYS)


def test_a_signed_url_is_never_shown(server, url, tmp_path):
    server.fault = lambda request, _: None if request.query.get("sig") == SECRET else Reply(403)
    signed = f"{url}?sig={SECRET}".replace("://", f"://me:{SECRET}@")
    store = tensorfile.open(signed)
    assert store.path == url
    shown = [repr(store), store._repr_html_(), repr(vars(store)), pickle.dumps(store)]
    with pytest.raises(PermissionError, match="lacks the URL's query"):
        pickle.loads(pickle.dumps(store))
    for fail in [
        lambda: store["absent"],
        lambda: tensorfile.open(signed.replace("a.safe", "absent.safe")),
        lambda: tensorfile.open(signed, limits={"tensors": 1}),
        lambda: tensorfile.open(f"s3://me:{SECRET}@bucket/a"),
        lambda: tensorfile.torch.load_into({}, signed),
    ]:
        with pytest.raises((KeyError, OSError, ValueError, RuntimeError)) as caught:
            fail()
        shown += [str(caught.value), pickle.dumps(caught.value)]
    assert json.loads(cli("ls", signed, "--json"))["tensors"][0]["file"] == url
    for arguments in [
        ["ls", "--json"],
        ["verify", "--json"],
        ["cat"],
        ["convert", tmp_path / "a.npy"],
    ]:
        result = run(arguments[0], signed, *arguments[1:])
        shown += [result.stdout, result.stderr]
    shown += [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not [it for it in shown if (SECRET if isinstance(it, str) else SECRET.encode()) in it]


@pytest.mark.parametrize(
    ("reply", "expected", "code"),
    [
        (Reply(403), PermissionError, errno.EACCES),
        (Reply(500), OSError, errno.EIO),
        (Reply(412), OSError, errno.ESTALE),
        (Reply(200, stalls=True), TimeoutError, errno.ETIMEDOUT),
    ],
)
def test_a_failure_is_an_error_and_no_verdict(server, url, environment, reply, expected, code):
    environment(TENSORFILE_RETRIES=0, TENSORFILE_TIMEOUT=1 if reply.stalls else 60)
    server.fault = lambda request, _: reply if request.start else None
    with pytest.raises(OSError) as caught:
        tensorfile.open(url)["w1"].numpy()
    error = caught.value
    assert (type(error), error.errno, error.filename) == (expected, code, url)
    assert url in cli("verify", url, status=2)
    assert url in cli("diff", url, server.root / "a.safetensors", status=2)


def test_what_is_not_there(server, environment):
    environment(TENSORFILE_RETRIES=0)
    with pytest.raises(FileNotFoundError):
        tensorfile.open(f"{server.url}/absent.safetensors")
    cli("verify", f"{server.url}/absent.safetensors", status=2)
    with pytest.raises(ConnectionError):
        tensorfile.open("hf://owner/model")


def test_damage_is_still_found(server, url):
    with open(server.root / "a.safetensors", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\xff")
    assert "1 damaged" in cli("verify", url, status=1)
    assert tensorfile.verify(url).damaged == ["w1"]


# Without an answer to the signal, each would outlast the test.
ENDLESS = {
    "stall": Reply(200, stalls=True),
    "retry": Reply(429, {"Retry-After": "500"}),
}


@pytest.mark.parametrize("wait", ENDLESS)
def test_ctrl_c_ends_any_wait_in_python(server, environment, tmp_path, wait, either_way):
    environment(TENSORFILE_TIMEOUT=1000)
    tensorfile.save(server.root / "model.safetensors", ARRAYS, max_shard_size="5MB")
    calls = [
        "tensorfile.open(url + '/endless.npy')",
        "store['w1'].numpy()",
        "store['w1'][900].tolist()",
        "store['w1'][900].__dlpack__()",
        "store['w1'].T.to('f16')",
        "repr(store['w1'][500:])",
        "list(store.stream('numpy'))",
        "tensorfile.statistics(store['w1'])",
        "tensorfile.load(url)",
        "tensorfile.Dataset(url + '/endless.npy')",
        "tensorfile.Dataset(url)[900]",
        "tensorfile.verify(url)",
        "tensorfile.diff(url, url)",
        "tensorfile.convert(url, out)",
    ]
    code = """
        import signal, sys, tensorfile
        signal.signal(signal.SIGINT, signal.default_int_handler)
        url, out = sys.argv[1:]
        for call in sys.stdin:
            store = tensorfile.open(url)
            try:
                print(eval(call), flush=True)
            except KeyboardInterrupt:
                print("interrupted", flush=True)
            del store
    """
    held = []

    def fault(request, _):
        if request.start or "endless" in request.path:
            held.append(request)
            return ENDLESS[wait]

    server.fault = fault
    process = python(code, server.url, tmp_path / "out.npz")
    try:
        for call in calls:
            time.sleep(0.1)
            held.clear()
            print(call, file=process.stdin, flush=True)
            wait_until(lambda: held)
            process.send_signal(signal.SIGINT)
            assert select.select([process.stdout], [], [], 30)[0], call
            assert process.stdout.readline() == "interrupted\n", call
        server.fault = lambda *_: None
        last = process.communicate("store['w1'][900, 5].item()\n", timeout=60)[0]
        assert float(last) == ARRAYS["w1"][900, 5] and not (tmp_path / "out.npz").exists()
    finally:
        process.kill()


@pytest.mark.parametrize("wait", ENDLESS)
@pytest.mark.parametrize("job", ["verify", "convert"])
def test_the_command_shows_a_bar_and_answers_ctrl_c(server, url, environment, tmp_path, wait, job):
    environment(TENSORFILE_TIMEOUT=1000, TERM="xterm")
    server.fault = lambda request, _: ENDLESS[wait] if request.start > 4 * MIB else None
    (tmp_path / "out").mkdir()
    target = [tmp_path / "out/a.npz"] if job == "convert" else []
    screen, device = pty.openpty()
    # A shell has its background jobs ignore the signal, and the command would inherit that.
    heeding = ["env", "--default-signal=INT"]
    process = subprocess.Popen([*heeding, COMMAND, job, f"{url}?{SECRET}", *target], stderr=device)
    try:
        seen = b""
        while b"fetching [" not in seen:
            assert select.select([screen], [], [], 60)[0], seen
            seen += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT
    finally:
        process.kill()
        os.close(screen)
        os.close(device)
    assert SECRET.encode() not in seen and os.listdir(tmp_path / "out") == []
