"""Datasets by URL: their rows, the requests of an epoch, and workers."""

import errno
import pickle
import shutil
import struct
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
import tensorfile
from servers import Reply
from tensorfile import Dataset

ROWS, WIDTH = 12_000, 512
SCHEMA = {"x": ("i32", (WIDTH,)), "tokens": ("u16", (None,)), "text": "text"}


def columns(ids):
    return {
        "x": np.repeat(np.array(ids, np.int32)[:, None], WIDTH, 1),
        "tokens": [np.full(id % 7, id, np.uint16) for id in ids],
        "text": [f"row {id}" for id in ids],
    }


def write(path, ids, part=None):
    with Dataset.appender(path, part, schema=SCHEMA) as appender:
        appender.append(columns(ids))


def ids_of(batch):
    """Checks that all the columns are of the same rows."""
    ids = batch["x"][:, -1].tolist()
    assert batch["text"] == [f"row {id}" for id in ids]
    assert [row.tolist() for row in batch["tokens"]] == [[id] * (id % 7) for id in ids]
    return ids


def epoch(batches):
    return [id for batch in batches for id in ids_of(batch)]


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """24 blocks of 512 rows."""
    path = tmp_path_factory.mktemp("big")
    write(path, range(ROWS))
    return path


@pytest.fixture
def url(server, big):
    (server.root / "big").symlink_to(big)
    return f"{server.url}/big"


BYTES = ROWS * (4 * WIDTH + 32)
HEADS = 5 * (256 << 10)


@pytest.mark.parametrize("cached", [True, False])
def test_an_epoch_takes_few_requests(server, url, environment, cached):
    if not cached:
        environment(TENSORFILE_CACHE="off")
    dataset = Dataset(url)
    assert (len(dataset), dataset.path, dataset.block_rows) == (ROWS, url, 512)
    assert {request.path for request in server.requests} == {"/big/dataset.json"}
    mine = dataset.shuffled(1, ranks=4).split(2, 4)
    assert epoch(dataset.batches(64, mine)) == list(mine)
    assert len(server.requests) <= 45 and server.sent <= 0.27 * BYTES + HEADS

    server.reset()
    assert sorted(epoch(dataset.batches(64, dataset.shuffled(1, 1)))) == list(range(ROWS))
    assert len(server.requests) <= 50 and server.sent <= BYTES
    if cached:
        server.reset()
        assert epoch(dataset.scan(1000)) == list(range(ROWS)) and not server.requests


def test_a_loop_over_rows_is_not_a_request_a_row(server, url, environment):
    """The server is a thread of this process, so it would never answer if the GIL were held."""
    environment(TENSORFILE_CACHE="off", TENSORFILE_TIMEOUT=20, TENSORFILE_RETRIES=0)
    dataset, local = Dataset(url), Dataset(server.root / "big")
    for name, value in dataset[-9].items():
        assert type(value) is type(local[-9][name]) and np.array_equal(value, local[-9][name])
    assert dataset[9000]["x"].flags.writeable and dataset.view(8000)["text"] == "row 8000"
    assert dataset.gather("x", [7000])[0, 0] == 7000 and dataset.lengths("tokens", [6000]) == [1]
    assert server.sent <= HEADS
    server.reset()
    assert [dataset[row]["x"][0] for row in range(1024, 2048)] == list(range(1024, 2048))
    assert len(server.requests) <= 2 * 3 * 5


LOADER = """
import sys, torch
from tensorfile import Dataset
from tensorfile.torch import ResumableSampler

dataset = Dataset(sys.argv[1])
dataset[0], dataset[2], dataset[4]
sampler = ResumableSampler(dataset, 50, rank=0, ranks=2)
loader = torch.utils.data.DataLoader(
    dataset, sampler=sampler, batch_size=None, num_workers=2, multiprocessing_context=sys.argv[2]
)
ids = [id for batch in sampler.track(loader) for id in batch["x"][:, 0].tolist()]
assert ids == list(dataset.shuffled(0, ranks=2).split(0, 2))
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_what_they_fetch(server, url, start):
    subprocess.run([sys.executable, "-c", LOADER, url, start], check=True, timeout=300)
    assert len(server.requests) <= 300 and server.sent <= 0.65 * BYTES + 3 * HEADS


def test_a_pickle_names_the_same_rows_and_no_secret(server):
    write(server.root / "set", range(10))
    address = server.url.replace("//", "//user:hunter2@")
    dataset = Dataset(f"{address}/set?Signature=hunter2")
    pickled = pickle.dumps(dataset.select("x", "text", "tokens"))
    assert b"hunter2" not in pickled and "hunter2" not in repr(dataset)
    write(server.root / "set", range(10, 15))
    again = pickle.loads(pickled)
    assert ids_of(again[:]) == list(range(10))
    assert again.refresh() == 5 and ids_of(again[:]) == list(range(15))
    shutil.rmtree(server.root / "set")
    write(server.root / "set", range(10))
    with pytest.raises(OSError, match="replaced"):
        pickle.loads(pickled)


def test_a_column_that_changes_under_a_reader_is_a_conflict(server):
    write(server.root / "set", range(1000))
    dataset = Dataset(f"{server.url}/set")
    assert dataset[0]["text"] == "row 0"
    write(server.root / "set", range(1000, 1001))
    with pytest.raises(OSError) as raised:
        dataset[900]
    assert raised.value.errno == errno.ESTALE
    assert dataset.refresh() == 1 and ids_of(dataset[[900, 1000]]) == [900, 1000]


def test_a_local_path_wins_over_a_url(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / f"{server.url}/set", range(3))
    dataset = pickle.loads(pickle.dumps(Dataset(f"{server.url}/set")))
    assert len(dataset) == 3 and not dataset.is_remote and not server.requests


def test_parts_come_from_a_bucket(seaweed, environment, tmp_path):
    for part in range(12):
        write(tmp_path / "parts", range(part * 20, part * 20 + 20), part)
    seaweed.upload(tmp_path / "parts", "datasets/parts")
    environment(**seaweed.s3_environment())
    dataset = pickle.loads(pickle.dumps(Dataset("s3://datasets/parts")))
    assert epoch(dataset.batches(32, dataset.shuffled(3))) == list(dataset.shuffled(3))


def test_parts_open_side_by_side(server, environment):
    for part in range(6):
        write(server.root / "bucket/parts", range(part * 5, part * 5 + 5), part)
    environment(**server.s3_environment())
    together = threading.Barrier(6, timeout=60)

    def wait_for_the_others(request, reply):
        if "/part-" in request.path and request.path.endswith(("dataset.json", "x.npy")):
            together.wait()

    server.fault = wait_for_the_others
    assert Dataset("s3://bucket/parts").gather("x", slice(None))[:, 0].tolist() == list(range(30))
    assert not together.broken


def test_parts_on_plain_http_are_joined_by_hand(nginx):
    for part in range(2):
        write(nginx.root / "parts", range(part * 5, part * 5 + 5), part)
    with pytest.raises(ValueError, match="cannot list"):
        Dataset(f"{nginx.url}/parts")
    joined = Dataset([f"{nginx.url}/parts/part-{part}/" for part in range(2)])
    assert ids_of(pickle.loads(pickle.dumps(joined))[:]) == list(range(10))


def test_megatron_files(server):
    lengths = np.arange(50_000, dtype="<i4") % 90
    starts = np.cumsum(lengths, dtype="<i8") - lengths
    index = [b"MMIDIDX\0\0", struct.pack("<QBQQ", 1, 8, len(lengths), 2), lengths, 2 * starts]
    (server.root / "text.idx").write_bytes(b"".join([*index, struct.pack("<qq", 0, len(lengths))]))
    np.repeat(np.arange(len(lengths), dtype="<u2"), lengths).tofile(server.root / "text.bin")
    dataset = pickle.loads(pickle.dumps(Dataset(f"{server.url}/text.idx")))
    order = dataset.shuffled(5)
    rows = [row for batch in dataset.batches(5000, order) for row in batch["tokens"]]
    assert all(row.tolist() == [id] * (id % 90) for id, row in zip(order, rows, strict=True))
    assert len(server.requests) <= 25


def arrow_table(rows):
    values = columns(range(rows))
    return pa.table(values | {"x": pa.FixedSizeListArray.from_arrays(values["x"].ravel(), WIDTH)})


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize(("batch_rows", "requests", "share"), [(20, 30, 1.1), (2000, 20, 0.1)])
def test_an_arrow_file_opens_in_few_requests(server, new, batch_rows, requests, share):
    table = arrow_table(8000)
    with new(server.root / "rows.arrow", table.schema) as writer:
        writer.write_table(table, batch_rows)
    dataset = Dataset(f"{server.url}/rows.arrow")
    assert len(server.requests) <= requests and server.sent <= share * table.nbytes
    server.reset()
    assert epoch(dataset.batches(500, dataset.shuffled(1))) == list(dataset.shuffled(1))
    assert len(server.requests) <= 40


def test_folders_of_save_to_disk(server, hub):
    import datasets

    splits = datasets.DatasetDict(train=datasets.Dataset(arrow_table(90)))
    splits.save_to_disk(server.root / "saved", num_shards={"train": 3})
    hub.push("datasets/owner/saved", server.root / "saved")
    for url in [f"{server.url}/saved", "hf://datasets/owner/saved"]:
        dataset = pickle.loads(pickle.dumps(Dataset(f"{url}/train")))
        assert ids_of(dataset[:]) == list(range(90))
        with pytest.raises(ValueError, match="name one"):
            Dataset(url)


def test_options_reach_each_dataset_of_a_pickle(server, tmp_path):
    for name, ids in [("a", range(5)), ("b", range(8, 12))]:
        (server.root / name).mkdir()
        write(server.root / name / "set", ids)
    write(tmp_path / "local", range(5, 8))
    options = {"endpoint": server.url}
    web = Dataset(f"{server.url}/b/set", storage_options={"token": "hunter2"})
    joined = Dataset(["s3://a/set", tmp_path / "local", web], storage_options=options)
    pickled = pickle.dumps(joined.select("x", "text", "tokens"))
    assert b"hunter2" not in pickled
    assert ids_of(pickle.loads(pickle.dumps(pickle.loads(pickled)))[:]) == list(range(12))
    server.fault = lambda request, _: Reply(401) if request.path.startswith("/b/") else None
    with pytest.raises(PermissionError, match="lacks the option 'token'"):
        pickle.loads(pickled)


@pytest.mark.parametrize("proxy", ["me:hunter2@127.0.0.1:1", "socks5://me:hunter2@127.0.0.1:1"])
def test_a_proxys_password_is_not_pickled(server, proxy):
    write(server.root / "set", range(5))
    options = {"proxy_url": proxy, "offline": True}
    Dataset(f"{server.url}/set")
    assert b"hunter2" not in pickle.dumps(Dataset(f"{server.url}/set", storage_options=options))


@pytest.mark.parametrize("schema", [SCHEMA, {"x": SCHEMA["x"]}])
def test_a_dataset_is_not_opened_as_a_store(server, environment, schema):
    (server.root / "bucket").mkdir()
    with Dataset.create(server.root / "bucket/set", schema) as appender:
        appender.append({name: columns(range(5))[name] for name in schema})
    environment(**server.s3_environment())
    folders = [server.root / "bucket/set", f"{server.url}/bucket/set", "s3://bucket/set"]
    for source in [*folders, "s3://bucket/set/dataset.json"]:
        with pytest.raises(ValueError, match=r"is a dataset.*tensorfile\.Dataset"):
            tensorfile.open(source)
    assert tensorfile.diff(folders[0], folders[2]).same
