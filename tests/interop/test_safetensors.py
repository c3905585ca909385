"""The safetensors library writes what we read, and reads what we write and edit."""

import json
import zlib

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict
from safetensors import safe_open

EXACT = {"rtol": 0, "atol": 0}
TORCH_DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "u16": torch.uint16,
    "i16": torch.int16,
    "u32": torch.uint32,
    "i32": torch.int32,
    "u64": torch.uint64,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "f8_e4m3": torch.float8_e4m3fn,
    "f8_e5m2": torch.float8_e5m2,
    "f8_e4m3fnuz": torch.float8_e4m3fnuz,
    "f8_e5m2fnuz": torch.float8_e5m2fnuz,
    "f8_e8m0": torch.float8_e8m0fnu,
    "f4": torch.float4_e2m1fn_x2,
}


def raw(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def contents(path):
    """What the stock parser finds, whatever the dtypes."""
    found = safetensors.deserialize(path.read_bytes())
    return {name: (t["dtype"].lower(), t["shape"], bytes(t["data"])) for name, t in found}


def read_by_us(cli, path):
    listed = cli.listing(path)["tensors"]
    return {name: (t["dtype"], t["shape"], cli("cat", path, name)) for name, t in listed.items()}


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def integrity(cli, path):
    return {t["name"]: t["integrity"] for t in json.loads(cli("verify", path, "--json"))["tensors"]}


def load_shards(folder):
    """Follows the index, as `transformers` does."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    tensors = {}
    for name, shard in index["weight_map"].items():
        with safe_open(folder / shard, "pt") as file:
            assert file.metadata()["format"] == "pt"
            tensors[name] = file.get_tensor(name)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    shards = {path.name for path in folder.glob("*.safetensors")}
    assert shards == set(index["weight_map"].values())
    return tensors


@pytest.fixture
def layers():
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{n}.weight": torch.randn(16, 8, generator=generator) for n in range(6)}


@pytest.fixture
def stock(tmp_path, layers):
    path = tmp_path / "stock.safetensors"
    safetensors.torch.save_file(layers, path, {"author": "them"})
    return path


@pytest.fixture
def ours(cli, stock):
    path = stock.with_name("ours.safetensors")
    cli("convert", stock, path)
    return path


def test_every_dtype_of_the_torch_front_goes_both_ways(cli, tmp_path):
    generator = torch.Generator().manual_seed(0)

    def noise(dtype):
        limit, shape = 2 if dtype == torch.bool else 256, (3, 5 * dtype.itemsize)
        return torch.randint(limit, shape, dtype=torch.uint8, generator=generator).view(dtype)

    tensors = {name: noise(dtype) for name, dtype in TORCH_DTYPES.items()}
    theirs, ours = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"
    safetensors.torch.save_file(tensors, theirs)
    assert read_by_us(cli, theirs) == {
        name: (name, [3, 10 if name == "f4" else 5], raw(t)) for name, t in tensors.items()
    }

    cli("convert", theirs, ours)
    loaded = safetensors.torch.load_file(ours)
    assert {name: (t.dtype, t.shape, raw(t)) for name, t in loaded.items()} == {
        name: (t.dtype, t.shape, raw(t)) for name, t in tensors.items()
    }


@pytest.mark.parametrize("dtype", ["f6_e2m3", "f6_e3m2"])
def test_dtypes_that_no_front_has_pass_the_stock_parser(cli, tmp_path, dtype):
    path, elements = tmp_path / "a.safetensors", bytes(range(6))
    cli("convert", "-", path, "--raw-dtype", dtype, "--raw-shape", "2,4", input=elements)
    assert contents(path) == read_by_us(cli, path) == {"data": (dtype, [2, 4], elements)}


def test_odd_names_and_shapes_of_the_numpy_front_go_both_ways(cli, tmp_path):
    arrays = {
        "": np.array(1.5),
        'a "b"\\\n': np.zeros((0, 3), np.float32),
        "../é/😀": np.arange(3, dtype=np.uint8),
        "deep": np.arange(6, dtype=np.int16).reshape(1, 2, 1, 3, 1, 1),
    }
    notes = {"note": 'line\n"two" \x1b', "": ""}
    theirs, ours = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"
    safetensors.numpy.save_file(arrays, theirs, notes)
    assert read_by_us(cli, theirs) == contents(theirs)
    assert cli.listing(theirs)["metadata"] == notes

    cli("convert", theirs, ours)
    assert contents(ours) == contents(theirs)
    assert metadata(ours).items() >= notes.items()


def test_our_checksums_are_those_of_zlib(cli, ours, layers):
    listed = cli.listing(ours)["tensors"]
    assert {name: tensor["crc32"] for name, tensor in listed.items()} == {
        name: zlib.crc32(raw(tensor)) for name, tensor in layers.items()
    }


def test_shards_from_the_hubs_splitter_are_read_and_edited(cli, tmp_path, layers):
    folder = tmp_path / "model"
    folder.mkdir()
    save_torch_state_dict(layers, folder, max_shard_size=1024)
    assert len(list(folder.glob("*.safetensors"))) == 3
    wanted = {name: ("f32", [16, 8], raw(tensor)) for name, tensor in layers.items()}
    assert read_by_us(cli, folder) == wanted
    assert read_by_us(cli, folder / "model.safetensors.index.json") == wanted

    cli("checksum", folder)
    np.save(tmp_path / "new.npy", np.arange(4))
    cli("edit", folder, "--remove", "layers.0.weight", "--set", f"steps={tmp_path / 'new.npy'}")
    del layers["layers.0.weight"]
    torch.testing.assert_close(load_shards(folder), layers | {"steps": torch.arange(4)}, **EXACT)
    assert set(integrity(cli, folder).values()) == {"sound"}


def test_our_shards_are_laid_out_as_the_hubs_are(cli, tmp_path, layers):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    theirs.mkdir()
    save_torch_state_dict(layers, theirs, max_shard_size="2KB")
    torch.save(layers, tmp_path / "model.pt")
    cli("convert", tmp_path / "model.pt", ours, "--max-shard-size", "2KB")
    indexes = [(folder / "model.safetensors.index.json").read_text() for folder in (ours, theirs)]
    assert json.loads(indexes[0]) == json.loads(indexes[1])
    torch.testing.assert_close(load_shards(ours), layers, **EXACT)


def test_a_hub_cache_is_read_and_never_changed(cli, tmp_path, layers):
    repository = tmp_path / "hub" / "models--us--tiny"
    snapshot = repository / "snapshots" / ("c" * 40)
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(snapshot.name)
    save_torch_state_dict(layers, snapshot, max_shard_size=1024)
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(repository / "blobs" / f"{number:064x}")
        file.symlink_to(f"../../blobs/{number:064x}")

    def files():
        return {path: path.read_bytes() for path in repository.rglob("*") if path.is_file()}

    before, shard = files(), snapshot / "model-00001-of-00003.safetensors"
    for path in (repository, snapshot):
        assert cli("cat", path, "layers.5.weight") == raw(layers["layers.5.weight"])
    for command in (
        ["edit", snapshot, "--remove", "layers.0.weight"],
        ["edit", shard, "--in-place", "--remove", "layers.0.weight"],
        ["checksum", repository],
        ["convert", shard, shard, "--dtype", "f16"],
    ):
        assert "cache" in cli.error(*command).replace(str(tmp_path), "")
    cli("edit", repository, "--remove", "layers.0.weight", "--output", tmp_path / "a.safetensors")
    assert len(contents(tmp_path / "a.safetensors")) == 5
    assert files() == before


def test_tied_weights_are_stored_once_unless_duplicated(cli, tmp_path):
    weight, path = torch.arange(6.0), tmp_path / "a.safetensors"
    torch.save({"embed": weight, "head": weight}, tmp_path / "tied.pt")
    assert b'"head"' in cli.run("convert", tmp_path / "tied.pt", path).stderr
    assert list(contents(path)) == ["embed"]
    assert cli("cat", path, "head") == raw(weight)
    cli("convert", path, path, "--duplicate-tied")
    assert contents(path) == dict.fromkeys(["embed", "head"], ("f32", [6], raw(weight)))


@pytest.mark.parametrize("mode", [[], ["--in-place"]])
def test_the_library_reads_our_edits_of_our_file(cli, ours, layers, mode):
    new = ours.with_name("new.npy")
    np.save(new, np.arange(5, dtype=np.int8))
    changes = ["--set", f"layers.2.weight={new}", "--set", f"added={new}", "--meta", "step=9"]
    changes += ["--remove", "layers.0.weight", "--rename", "layers.1.weight=first"]
    cli("edit", ours, *changes, *mode)

    del layers["layers.0.weight"]
    layers["first"] = layers.pop("layers.1.weight")
    layers["added"] = layers["layers.2.weight"] = torch.arange(5, dtype=torch.int8)
    torch.testing.assert_close(safetensors.torch.load_file(ours), layers, **EXACT)
    assert metadata(ours).items() >= {"author": "them", "step": "9"}.items()
    assert set(integrity(cli, ours).values()) == {"sound"}


@pytest.mark.parametrize("mode", [[], ["--in-place"]])
def test_the_library_reads_our_edits_of_its_file(cli, stock, layers, mode):
    new, inode = stock.with_name("new.npy"), stock.stat().st_ino
    np.save(new, np.ones((8, 16), np.float32))
    cli("edit", stock, "--set", f"layers.3.weight={new}", "--remove", "layers.1.weight", *mode)
    del layers["layers.1.weight"]
    layers["layers.3.weight"] = torch.ones(8, 16)
    torch.testing.assert_close(safetensors.torch.load_file(stock), layers, **EXACT)
    assert metadata(stock)["author"] == "them"
    assert (stock.stat().st_ino == inode) == bool(mode)


def test_a_header_with_no_room_is_refused_in_place(cli, stock):
    before = stock.read_bytes()
    assert "header" in cli.error("checksum", stock, "--in-place").replace(str(stock), "")
    assert stock.read_bytes() == before


def test_checksums_change_nothing_that_the_library_reads(cli, stock):
    before = contents(stock)
    assert set(integrity(cli, stock).values()) == {"no_checksum"}
    cli("checksum", stock)
    assert contents(stock) == before
    assert set(integrity(cli, stock).values()) == {"sound"}


def test_extras_that_the_library_carried_over_are_ignored(cli, tmp_path):
    weight, path = torch.arange(6.0), tmp_path / "a.safetensors"
    torch.save({"embed": weight, "head": weight, "epoch": 3}, tmp_path / "tied.pt")
    cli("convert", tmp_path / "tied.pt", path)
    extras = metadata(path)
    assert {"tensorfile.crc32", "tensorfile.aliases"} <= extras.keys()

    safetensors.torch.save_file({"embed": weight + 1}, path, extras)
    assert integrity(cli, path) == {"embed": "no_checksum"}
    assert not any(key.startswith("tensorfile.") for key in cli.listing(path)["metadata"])
    cli("checksum", path)
    assert integrity(cli, path) == {"embed": "sound"}
    assert cli("cat", path) == raw(weight + 1)


def test_a_file_with_a_tail_is_salvaged_as_its_error_says(cli, tmp_path):
    source, target, weight = tmp_path / "a.safetensors", tmp_path / "b.safetensors", np.arange(3.0)
    source.write_bytes(safetensors.numpy.save({"w": weight}) + b"tail")
    assert "convert --no-verify" in cli.error("convert", source, target)
    assert b"4 unread bytes" in cli.run("convert", source, target, "--no-verify").stderr
    assert np.array_equal(safetensors.numpy.load_file(target)["w"], weight)
