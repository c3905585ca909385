"""Checkpoints that `torch.distributed.checkpoint` saved on several ranks."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.torch
import save_checkpoints
import tensorfile
import torch
import torch.distributed.checkpoint as dcp
from save_checkpoints import CONSOLIDATED, TENSORS, whole
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

LAYOUTS = ["native", "per_rank", "sharded"]
SHARD = "shard-{:05}-model-00001-of-00002.safetensors".format


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    subprocess.run([sys.executable, save_checkpoints.__file__, root], check=True, timeout=300)
    return root


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert torch.equal(found.double(), expected.double())
    else:
        assert found == expected


def model():
    return {name: whole(name) for name in TENSORS}


def tensors_of(store):
    return {name: store[name].torch() for name in store}


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def storage_of(metadata, name, *corner):
    return metadata.storage_data[dcp.metadata.MetadataIndex(name, corner or None)]


def chunk_bytes(folder, name, *corner):
    """The file that holds a chunk, and where in it."""
    info = storage_of(pickle.loads((folder / ".metadata").read_bytes()), name, *corner)
    return folder / info.relative_path, slice(info.offset, info.offset + info.length)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mmap", [True, False])
def test_tensors_are_whole_and_slice_across_chunks(saved, layout, mmap):
    with tensorfile.open(saved / layout, mmap=mmap) as store:
        assert_same(tensors_of(store), model())
        for name, index in [("grid", np.s_[3:8, 1:6:2]), ("columns", np.s_[1:, 70:230])]:
            assert_same(store[name][index].torch(), whole(name)[index])
        assert_same(tensors_of(pickle.loads(pickle.dumps(store))), model())
    assert_same(tensorfile.load(saved / layout, framework="torch"), model())


def test_merging_equals_torchs_own(cli, saved, tmp_path):
    dcp_to_torch_save(saved / "native", tmp_path / "theirs.pt")
    files = dict.fromkeys(CONSOLIDATED, 1)
    consolidate_safetensors_files(str(saved / "floats"), str(tmp_path), files)
    theirs = {
        "native": torch.load(tmp_path / "theirs.pt"),
        "floats": safetensors.torch.load_file(tmp_path / "model-00001-of-00001.safetensors"),
    }
    for layout, expected in theirs.items():
        cli("convert", saved / layout, tmp_path / "ours.safetensors")
        assert_same(safetensors.torch.load_file(tmp_path / "ours.safetensors"), expected)
    cli("diff", saved / "sharded", tmp_path / "theirs.pt")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_command_lists_shows_and_verifies(cli, saved, layout):
    listing = cli.listing(saved / layout)
    assert listing["format"] == "distributed"
    shapes = {name: tuple(tensor["shape"]) for name, tensor in listing["tensors"].items()}
    assert shapes == {name: shape for name, (shape, _, _) in TENSORS.items()}
    assert str(whole("middle")[2, 6, 1].item()) in cli("show", saved / layout, "middle").decode()
    report = json.loads(cli("verify", saved / layout, "--json"))
    found = {tensor["name"]: tensor["integrity"] for tensor in report["tensors"]}
    assert found["grid"] == ("no_checksum" if layout == "sharded" else "sound")


@pytest.mark.parametrize("layout", [*LAYOUTS, "below"])
def test_merging_to_a_folder_copies_side_files_but_no_shards(cli, saved, tmp_path, layout):
    source, target = tmp_path / "source", tmp_path / "merged"
    if layout == "below":
        shutil.copytree(saved / "sharded", source / "sharded")
    else:
        shutil.copytree(saved / layout, source)
    (source / "config.json").write_text("{}")
    if layout == "native":
        (source / "__9_0.distcp").write_bytes(b"of an earlier save")
    cli("convert", source, target)
    assert sorted(os.listdir(target)) == ["config.json", "model.safetensors"]
    with safetensors.safe_open(target / "model.safetensors", "pt") as merged:
        assert not [key for key in merged.metadata() if key.startswith("DCP")]
    assert_same(safetensors.torch.load_file(target / "model.safetensors"), model())


def test_plain_values_are_metadata_and_the_state_dict_is_nested_again(cli, saved, tmp_path):
    assert cli.listing(saved / "training")["metadata"] == {
        "optimizer.param_groups.0.lr": 0.01,
        "optimizer.param_groups.0.betas": [0.9, 0.99],
        "optimizer.param_groups.0.params": '["rows","mask"]',
        "scheduler._last_lr": [0.5, 0.25],
        "scheduler.milestones.30": 1,
        "step": 7,
        "loader": "\ufffd\ufffd",
        "rng.0": "MT19937",
    }
    dcp_to_torch_save(saved / "training", tmp_path / "theirs.pt")
    expected = torch.load(tmp_path / "theirs.pt", weights_only=False)
    expected["rng"] = {"0": "MT19937", "1": torch.from_numpy(expected["rng"][1])}
    cli("convert", saved / "training", tmp_path / "merged.safetensors")
    for path in [saved / "training", tmp_path / "merged.safetensors"]:
        assert_same(tensorfile.load(path, framework="torch"), expected)


class Command:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_nothing_is_run_and_what_is_not_understood_is_unreadable(tmp_path):
    folder, marker = tmp_path / "checkpoint", tmp_path / "marker"
    state = {"w": torch.ones(2), "zstd": torch.ones(2), "odd": object(), "cut": 1}
    dcp.save(state | {"command": Command(marker)}, checkpoint_id=folder, no_dist=True)

    def change(metadata):
        storage_of(metadata, "zstd", 0).transform_descriptors = ["stream.zstd/1"]
        storage_of(metadata, "cut").length -= 30
        metadata.planner_data = Command(marker)

    edit_metadata(folder, change)
    with tensorfile.open(folder) as store:
        assert list(store) == ["w"]
        assert sorted(store.unreadable) == ["cut", "odd", "zstd"]
        assert "stream.zstd/1" in str(store.unreadable["zstd"])
    assert not marker.exists()


def test_chunks_that_are_misaligned_or_strided_are_read(copy):
    folder, expected = copy("native"), model()
    expected["grid"][5:, 4:] = replacement = torch.arange(40.0).double().reshape(5, 8).T[::2, 1:4]
    blob = io.BytesIO()
    torch.save(replacement, blob)
    (folder / "extra").write_bytes(b"x" + blob.getvalue())

    def change(metadata):
        for info in metadata.storage_data.values():
            info.offset += 3
        info = storage_of(metadata, "grid", 5, 4)
        info.relative_path, info.offset, info.length = "extra", 1, blob.tell()

    edit_metadata(folder, change)
    for file in folder.glob("*.distcp"):
        file.write_bytes(b"pad" + file.read_bytes())
    assert_same(tensorfile.load(folder, framework="torch"), expected)


def test_only_the_chunks_that_are_read_are_opened(cli, copy):
    folder = copy("native")
    for corner in [76, 228]:
        file, place = chunk_bytes(folder, "columns", 0, corner)
        data = bytearray(file.read_bytes())
        data[place] = bytes(place.stop - place.start)
        file.write_bytes(data)
    with tensorfile.open(folder) as store:
        assert_same(store["columns"][:, 160:170].torch(), whole("columns")[:, 160:170])
        with pytest.raises(ValueError, match=r'columns.*\[0..6, 76..152\] in "__1_0.distcp"'):
            store["columns"].torch()


def test_damage_is_found_by_verify_and_convert(cli, copy, tmp_path):
    folder = copy("native")
    file, _ = chunk_bytes(folder, "rows", 3, 0)
    sound = whole("rows")[3:6].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(sound, sound[::-1]))
    result = cli.run("verify", folder)
    assert result.returncode == 1 and b"[3..6, 0..6]" in result.stdout
    assert file.name in cli.error("convert", folder, tmp_path / "merged.safetensors")


def test_damage_to_a_replica_is_found(cli, copy):
    file = copy("per_rank") / "__3_0.distcp"
    sound = whole("replicated").view(torch.uint8).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(sound, sound[::-1]))
    result = cli.run("verify", file.parent)
    assert result.returncode == 1 and file.name.encode() in result.stdout


def rows(metadata):
    return metadata.state_dict_metadata["rows"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: rows(m).chunks.pop(1), "hole at [3..6, 0..6]"),
        (
            lambda m: setattr(rows(m).chunks[0], "sizes", torch.Size([4, 6])),
            '[0..4, 0..6] in "__0_0.distcp" overlaps the chunk [3..6, 0..6] in "__1_0.distcp"',
        ),
        (lambda m: setattr(rows(m), "size", torch.Size([9, 6])), "outside the shape [9, 6]"),
        (lambda m: setattr(rows(m), "size", torch.Size([2**62, 6])), "rows"),
        (
            lambda m: setattr(rows(m).properties, "dtype", torch.int32),
            "f32 [3, 6], but the metadata says i32 [3, 6]",
        ),
        (
            lambda m: m.storage_data.pop(dcp.metadata.MetadataIndex("rows", [3, 0])),
            "which file holds its chunk at [3, 0]",
        ),
        (
            lambda m: setattr(storage_of(m, "rows", 0, 0), "relative_path", "../native/x"),
            "would leave the folder",
        ),
        (
            lambda m: setattr(storage_of(m, "rows", 0, 0), "relative_path", "/native/x"),
            "would leave the folder",
        ),
    ],
)
def test_false_metadata_is_an_error_that_names_the_tensor(cli, copy, tmp_path, change, message):
    folder = copy("native")
    edit_metadata(folder, change)
    error = cli.error("convert", folder, tmp_path / "merged.safetensors")
    assert message in error and "rows" in error


def test_metadata_that_repeats_one_list_is_refused_before_it_takes_quadratic_time(cli, copy):
    def change(metadata):
        rows(metadata).chunks[:] = rows(metadata).chunks[:1] * 5000
        rows(metadata).chunks[0].sizes = torch.Size([0, 6])
        metadata.state_dict_metadata = dict.fromkeys(map(str, range(5000)), rows(metadata))

    folder = copy("native")
    edit_metadata(folder, change)
    assert "repeats shared objects" in cli.error("ls", folder)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("native", "__2_0.distcp"),
        ("native", ".metadata"),
        ("per_rank", "__1.metadata"),
        ("sharded", SHARD(2)),
    ],
)
def test_a_missing_or_short_file_is_named(cli, copy, layout, name):
    file = copy(layout) / name
    file.write_bytes(file.read_bytes()[:-9])
    assert name in cli.error("ls", file.parent)
    for other in file.parent.glob(name.replace("00001-of", "*-of")):
        other.unlink()
    assert f'"{name}" is missing' in cli.error("ls", file.parent)


def test_it_cannot_be_changed(cli, copy):
    folder = copy("native")
    with pytest.raises(OSError, match="distributed checkpoint cannot be updated"):
        tensorfile.open(folder, "r+")
    assert "`convert` it first" in cli.error("edit", folder, "--remove", "rows")
    with tensorfile.open(folder, "c") as store:
        store["rows"][2:4] = -1
        assert store["rows"][1:5, 0].tolist() == [whole("rows")[1, 0], -1, -1, whole("rows")[4, 0]]
    assert_same(tensorfile.load(folder, framework="torch"), model())


def test_a_model_beside_the_checkpoint_comes_first(cli, copy):
    folder = copy("native")
    torch.save({"other": torch.ones(1)}, folder / "common.pt")
    result = cli.run("ls", folder)
    assert b"other" in result.stdout and b".metadata" in result.stderr
    assert cli.listing(folder / ".metadata")["tensors"].keys() == TENSORS.keys()


@pytest.mark.parametrize("flags", [[], ["--no-mmap"]])
def test_there_may_be_more_ranks_than_descriptors(cli, tmp_path, flags):
    expected = torch.arange(600.0).reshape(3, 200)
    for rank in range(200):
        safetensors.torch.save_file(
            {"w": expected[:, rank : rank + 1].contiguous()},
            tmp_path / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors",
            {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0, rank]}})},
        )
    limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "-", cli.path]
    subprocess.run([*limited, "convert", tmp_path, tmp_path / "w.npy", *flags], check=True)
    assert np.array_equal(np.load(tmp_path / "w.npy"), expected)
