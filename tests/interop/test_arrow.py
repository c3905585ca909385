"""Arrow files and the folders of Hugging Face `datasets`, against the libraries that write them."""

import contextlib
import decimal
import json
import pickle
import random
import resource
import shutil
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pytest
import tensorfile
from pyarrow import feather
from tensorfile import Dataset, DType, LossWarning

datasets.config.HF_HUB_OFFLINE = True
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
datasets.disable_progress_bars()

COUNT = 23
NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64"]


def readable():
    rows = range(COUNT)
    ragged = [list(range(row, row + row % 4)) for row in rows]
    texts = ["é" * (row % 3) + str(row) * (row % 2) for row in rows]
    pairs = [[[item, -item] for item in row] for row in ragged]
    cube = np.arange(COUNT * 6, dtype=np.float32).reshape(COUNT, 2, 3)
    columns = {name: np.arange(COUNT, dtype=name) for name in NUMBERS} | {
        "flag": [row % 3 == 0 for row in rows],
        "flags": [[item % 3 == 0 for item in row] for row in ragged],
        "ragged": pa.array(ragged, pa.list_(pa.int32())),
        "large": pa.array(ragged, pa.large_list(pa.uint8())),
        "empty": pa.array([[]] * COUNT, pa.list_(pa.int32())),
        "pairs": pa.array(pairs, pa.list_(pa.list_(pa.int16(), 2))),
        "matrix": pa.array(cube.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
        "text": texts,
        "large_text": pa.array(texts, pa.large_string()),
        "blob": [text.encode() for text in texts],
        "large_blob": pa.array([text.encode() for text in texts], pa.large_binary()),
        "hash": pa.array([bytes([row, 0, 255]) for row in rows], pa.binary(3)),
        "struct": [{"n": row, "inner": {"ids": ragged[row], "t": texts[row]}} for row in rows],
    }
    return pa.table(columns)


def flat(table):
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def plain(batch):
    def values(rows):
        return [row.tolist() if hasattr(row, "tolist") else row for row in rows]

    return {name: values(rows) for name, rows in batch.items()}


def write(path, table, size=5, new=pa.ipc.new_stream, **options):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, size)
        if options:
            writer.write_batch(pa.RecordBatch.from_pylist([], table.schema))
    return path


def quietly(source):
    with warnings.catch_warnings(action="ignore", category=LossWarning):
        return Dataset(source)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 1},
        {"size": 11},
        {"size": COUNT},
        {"new": pa.ipc.new_file},
        {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4},
    ],
)
def test_every_type_reads_as_pyarrow_has_it(tmp_path, options, mmap):
    table = readable()
    dataset = Dataset(write(tmp_path / "rows.arrow", table, **options), mmap=mmap)
    table, rows = flat(table), random.Random(0).choices(range(COUNT), k=40)
    assert plain(dataset[:]) == table.to_pydict() and not dataset.unreadable
    assert plain(dataset[rows]) == table.take(rows).to_pydict()
    assert [plain(batch) for batch in dataset.scan(7)][1] == table.slice(7, 7).to_pydict()
    assert plain(pickle.loads(pickle.dumps(dataset))[rows]) == plain(dataset[rows])
    assert [dataset.schema[name] for name in NUMBERS] == [(DType(name), ()) for name in NUMBERS]
    assert dataset.schema["pairs"] == (DType("i16"), (None, 2))
    assert dataset.schema["matrix"] == (DType("f32"), (2, 3))


def test_tensors_and_lists_of_structs(tmp_path):
    cube = np.arange(24.0).reshape(4, 2, 3)
    table = pa.table(
        {
            "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(cube),
            "objects": [[{"id": row, "name": "x"}] * row for row in range(4)],
        }
    )
    dataset = quietly(write(tmp_path / "rows", table, 3))
    assert plain(dataset[:]) == {"cube": cube.tolist(), "objects.id": [[], [1], [2, 2], [3] * 3]}
    assert list(dataset.unreadable) == ["objects.name"]


def test_rows_within_a_batch_are_not_copied(tmp_path):
    path = write(tmp_path / "rows.arrow", readable())
    dataset, store = Dataset(path), tensorfile.open(path)
    for name in ("matrix", "ragged"):
        assert np.shares_memory(dataset.view(7)[name], dataset.view(7)[name])
    assert np.shares_memory(store["matrix"][5:10].numpy(), store["matrix"][7].numpy())


def test_offsets_need_not_start_at_zero(tmp_path):
    table = pa.table({"ids": [[7, 8], [9], [10]], "flags": [[True] * 9, [False, True], []]})
    data = write(tmp_path / "rows.arrow", table).read_bytes()
    for before, after in ([0, 2, 3, 4], [1, 2, 3, 4]), ([0, 9, 11, 11], [7, 9, 11, 11]):
        data = data.replace(np.int32(before).tobytes(), np.int32(after).tobytes())
    (tmp_path / "moved.arrow").write_bytes(data)
    expected = pa.ipc.open_stream(data).read_all().to_pydict()
    assert expected != table.to_pydict()
    assert plain(Dataset(tmp_path / "moved.arrow")[:]) == expected


def test_an_unreadable_column_is_named_and_spoils_no_other(tmp_path, cli):
    codes, two = pa.array([0, 1, 0], pa.int8()), [pa.array([1, 2, 3]), pa.array(["a", "b", "c"])]
    others = [
        ("nulls", pa.array([1, 2, None])),
        ("nulls", pa.array([[1], [2], [None]])),
        ("nulls", pa.nulls(3)),
        ("dictionary", pa.array(["a", "b", "a"]).dictionary_encode()),
        ("dictionary", pa.DictionaryArray.from_arrays(codes, pa.array([[1], [2]]))),
        ("decimals", pa.array([decimal.Decimal(1)] * 3)),
        ("timestamps", pa.array([1, 2, 3], pa.timestamp("s"))),
        ("dates", pa.array([1, 2, 3], pa.date32())),
        ("times", pa.array([1, 2, 3], pa.time32("s"))),
        ("durations", pa.array([1, 2, 3], pa.duration("s"))),
        ("intervals", pa.array([(1, 2, 3)] * 3, pa.month_day_nano_interval())),
        ("maps", pa.array([[("a", 1)]] * 3, pa.map_(pa.string(), pa.int8()))),
        ("unions", pa.UnionArray.from_sparse(codes, two)),
        ("unions", pa.UnionArray.from_dense(codes, pa.array([0, 0, 1], pa.int32()), two)),
        ("run-end", pa.RunEndEncodedArray.from_arrays([3], [1])),
        ("string views", pa.array(["long enough to need a buffer"] * 3, pa.string_view())),
        ("list views", pa.array([[1]] * 3, pa.list_view(pa.int8()))),
        ("lists of strings", pa.array([["a"]] * 3)),
        ("nested lists", pa.array([[[1], [2, 3]]] * 3)),
    ]
    good = {f"good{number}": [number, -1, 9] for number in range(len(others))}
    columns = {}
    for number, (_, array) in enumerate(others):
        columns |= {f"bad{number}": array, f"good{number}": good[f"good{number}"]}
    path = write(tmp_path / "rows.arrow", pa.table(columns), 2)
    with pytest.warns(LossWarning) as warned:
        dataset = Dataset(path)
    assert plain(dataset[:]) == good and len(warned) == len(others)
    for number, (reason, _) in enumerate(others):
        assert reason in dataset.unreadable[f"bad{number}"]
    for use in (lambda: dataset.select("bad3"), lambda: dataset.gather("bad3", [0])):
        with pytest.raises(Exception, match="dictionary"):
            use()
    listed = cli.run("ls", path)
    assert b"bad3" in listed.stdout + listed.stderr


def test_columns_around_an_unknown_type_are_found(tmp_path):
    def written(kind):
        table = pa.table({"before": [1], "new": pa.array(["x"], kind), "after": ["y"]})
        return write(tmp_path / "rows.arrow", table).read_bytes()

    data, other = bytearray(written(pa.string())), written(pa.binary())
    data[next(at for at, byte in enumerate(data) if byte != other[at])] = 99
    (tmp_path / "new.arrow").write_bytes(data)
    dataset = quietly(tmp_path / "new.arrow")
    assert plain(dataset[:]) == {"before": [1], "after": ["y"]}
    assert "unknown type" in dataset.unreadable["new"]


def test_a_name_that_is_used_twice(tmp_path):
    table = pa.table([[[1]], [2], [3]], names=["x", "x", "x.offsets"])
    dataset = quietly(write(tmp_path / "rows.arrow", table))
    assert plain(dataset[:]) == {"x": [[1]]} and list(dataset.unreadable) == ["x", "x.offsets"]


def test_compression_is_named(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        feather.write_feather(readable(), tmp_path / "rows.feather")
    with pytest.raises(Exception, match="compressed with LZ4"):
        Dataset(tmp_path / "rows.feather")


def test_no_rows(tmp_path):
    dataset = Dataset(write(tmp_path / "rows.arrow", readable().slice(0, 0)))
    assert plain(dataset[:]) == flat(readable()).slice(0, 0).to_pydict()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_damage_gives_errors_and_no_panic(tmp_path, new):
    table = readable().select(["flags", "pairs", "hash", "struct"]).slice(0, 4)
    data, path = write(tmp_path / "rows.arrow", table, 2, new).read_bytes(), tmp_path / "bad.arrow"
    path.write_bytes(data[:-20])
    with pytest.raises(Exception, match="cut short"):
        Dataset(path)
    chance, refused = random.Random(0), 0
    for at in range(0, len(data), 4):
        path.unlink()
        path.write_bytes(data[:at] + bytes([chance.choice([0, 1, 127, 255])]) + data[at + 1 :])
        refused += 1
        # A panic is no `Exception`.
        with contextlib.suppress(Exception):
            dataset = quietly(path)
            dataset[: min(len(dataset), 9)]
            refused -= 1
    assert 0 < refused < len(data) / 4


FEATURES = datasets.Features(
    {
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "flag": datasets.Value("bool"),
        "text": datasets.Value("string"),
        "ids": datasets.List(datasets.Value("int32")),
        "vector": datasets.List(datasets.Value("float32"), length=3),
        "grid": datasets.Array2D((2, 3), "int16"),
        "frames": datasets.Array3D((None, 2, 1), "float32"),
        "meta": {"page": datasets.Value("int64")},
    }
)


def examples(first=0):
    for row in range(first, first + COUNT):
        yield {
            "label": row % 2,
            "flag": row % 3 == 0,
            "text": f"row {row}",
            "ids": list(range(row % 5)),
            "vector": [row, 0.5, -row],
            "grid": np.arange(row, row + 6).reshape(2, 3),
            "frames": np.full((1 + row % 3, 2, 1), row),
            "meta": {"page": row},
        }


def rows_of(theirs):
    return flat(pa.Table.from_batches(theirs.with_format("arrow")[:].to_batches())).to_pydict()


@pytest.fixture(scope="module")
def source():
    return datasets.Dataset.from_list(list(examples()), features=FEATURES)


def test_save_to_disk(tmp_path, source, cli):
    folder = tmp_path / "saved"
    source.shuffle(0).save_to_disk(folder, num_shards=3)
    state = json.loads((folder / "state.json").read_text())
    state["_data_files"].reverse()
    (folder / "state.json").write_text(json.dumps(state))
    theirs, ours = datasets.load_from_disk(folder), Dataset(folder)
    expected = rows_of(theirs)
    assert plain(ours[:]) == expected and len(ours.parts) == 3
    assert np.array_equal(ours[[9, 2]]["grid"], theirs.with_format("numpy")[[9, 2]]["grid"])
    assert ours.schema["frames"] == (DType("f32"), (None, 2, 1))
    assert np.shares_memory(ours.view(9)["grid"], ours.view(9)["grid"])

    assert cli.listing(folder)["tensors"]["grid"]["shape"] == [COUNT, 2, 3]
    assert cli("cat", folder, "meta.page") == np.int64(expected["meta.page"]).tobytes()
    cli("verify", folder)
    cli("convert", folder, tmp_path / "rows.safetensors")
    assert plain(Dataset(tmp_path / "rows.safetensors")[:]) == expected

    sent = pickle.dumps(ours.select("text"))
    folder.rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", folder)
    assert pickle.loads(sent)[:] == {"text": expected["text"]}
    shutil.rmtree(folder)
    source.save_to_disk(folder, num_shards=3)
    with pytest.raises(OSError, match="replaced"):
        pickle.loads(sent)
    (folder / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="data-00001-of-00003"):
        Dataset(folder)


def test_the_indices_of_early_releases(tmp_path, source):
    source.save_to_disk(tmp_path, num_shards=2)
    state = json.loads((tmp_path / "state.json").read_text())
    state["_indices_data_files"] = [{"filename": "indices.arrow"}]
    (tmp_path / "state.json").write_text(json.dumps(state))
    rows = [20, 0, 5, 5, 13]
    write(tmp_path / "indices.arrow", pa.table({"indices": np.uint64(rows)}), 2)
    assert plain(Dataset(tmp_path)[:]) == rows_of(source.select(rows))
    write(tmp_path / "indices.arrow", pa.table({"indices": np.uint64([COUNT])}))
    with pytest.raises(Exception, match=f"indices, row {COUNT} is outside"):
        Dataset(tmp_path)


def test_nulls_in_one_shard_cost_one_column(tmp_path, cli):
    theirs = datasets.Dataset.from_dict({"x": [1, 2, 3, None], "y": [5, 6, 7, 8]})
    theirs.save_to_disk(tmp_path, num_shards=2)
    dataset = quietly(tmp_path)
    assert plain(dataset[:]) == {"y": [5, 6, 7, 8]} and "nulls" in dataset.unreadable["x"]
    assert "nulls" in cli.error("cat", tmp_path, "x")


def test_more_unmapped_shards_than_descriptors(tmp_path, cli):
    def lower_the_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))

    datasets.Dataset.from_dict({"x": range(40)}).save_to_disk(tmp_path, num_shards=40)
    output = cli("cat", tmp_path, "x", "--no-mmap", preexec_fn=lower_the_limit)
    assert output == np.arange(40, dtype=np.int64).tobytes()


def test_a_dataset_dict_names_its_splits(tmp_path, source):
    datasets.DatasetDict(train=source, test=source.select([1])).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match='splits "train", "test"'):
        Dataset(tmp_path)
    assert Dataset(tmp_path / "test")[:]["text"] == ["row 1"]


class Pages(datasets.GeneratorBasedBuilder):
    def _info(self):
        return datasets.DatasetInfo(features=FEATURES)

    def _split_generators(self, dl_manager):
        firsts = {"train": 0, "test": 100}
        return [datasets.SplitGenerator(name, {"first": first}) for name, first in firsts.items()]

    def _generate_examples(self, first):
        for row, example in enumerate(examples(first)):
            yield datasets.builder.Key(0, row), example


def test_the_cache(tmp_path):
    builder = Pages(cache_dir=str(tmp_path), writer_batch_size=4)
    builder.download_and_prepare(max_shard_size=1000)
    theirs, folder = builder.as_dataset(), tmp_path / builder.cache_dir
    theirs["train"].shuffle(0)  # It leaves a file of its own there.
    with pytest.raises(ValueError, match='splits "t'):
        Dataset(folder)
    for split in ("train", "test"):
        ours = pickle.loads(pickle.dumps(Dataset(folder / split)))
        assert plain(ours[:]) == rows_of(theirs[split]) and len(ours.parts) > 1
    next(folder.glob("*-train-00001-*")).unlink()
    with pytest.raises(Exception, match=f"records {COUNT}"):
        Dataset(folder / "train")

    lone = datasets.Dataset.from_generator(lambda: iter([{"x": 7}]), cache_dir=str(tmp_path))
    assert plain(Dataset((tmp_path / lone.cache_files[0]["filename"]).parent)[:]) == {"x": [7]}
