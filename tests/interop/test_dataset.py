"""Append-only datasets against NumPy, and against a separate reading of their documented format."""

import itertools
import json
import re
import shutil
import zlib
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

FIXTURES = Path(__file__).resolve().parents[1] / "dataset" / "v1"


def mapped(path):
    array = np.load(path, mmap_mode="r")
    assert isinstance(array, np.memmap)
    return array


def ragged(folder, name):
    items, offsets = mapped(folder / f"{name}.npy"), mapped(folder / f"{name}.offsets.npy")
    assert (offsets.dtype, offsets[0], offsets[-1]) == (np.int64, 0, len(items))
    return [items[start:end] for start, end in itertools.pairwise(offsets)]


def manifest_crc32(manifest):
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return zlib.crc32(text.encode())


def check_against_manifest(folder):
    manifest = json.loads((folder / "dataset.json").read_bytes())
    assert manifest["crc32"] == manifest_crc32(manifest)
    for column, role in itertools.product(manifest["columns"], ["values", "offsets"]):
        if entry := column.get(role):
            array = mapped(folder / entry["file"])
            assert (len(array), zlib.crc32(array.tobytes())) == (entry["items"], entry["crc32"])
            assert array.offset + array.nbytes == (folder / entry["file"]).stat().st_size
    return manifest


def shuffled(length, seed, epoch, position):
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    half = max(4, -(-(length - 1).bit_length() // 2))
    keys = [mix(mix(seed) ^ epoch)]
    while len(keys) < 6:
        keys.append(mix(keys[-1]))
    while True:
        left, right = divmod(position, 2**half)
        for key in keys:
            left, right = right, left ^ mix(right ^ key) % 2**half
        position = left * 2**half + right
        if position < length:
            return position


def test_numpy_reads_fixed_ragged_text_and_bytes_columns():
    part, ids = FIXTURES / "parts" / "part-10", [4, 5, 6]
    assert mapped(part / "x.npy").dtype == np.float32
    assert mapped(part / "x.npy").tolist() == [[n, 0.5, -n] for n in ids]
    assert [row.tolist() for row in ragged(part, "tokens")] == [[28, 29, 30, 31], [], [42]]
    assert [row.tobytes().decode() for row in ragged(part, "caption")] == [f"røw {n}" for n in ids]
    assert [row.tobytes() for row in ragged(part, "blob")] == [b"\xfb", b"\xfa\xfa", b""]


def test_numpy_reads_the_dtypes_that_it_has_no_name_for():
    folder, values = FIXTURES / "dtypes", [[0.5, -1], [1.5, 2], [-3, 448]]
    assert mapped(folder / "bf16.npy").view(ml_dtypes.bfloat16).tolist() == values
    assert mapped(folder / "fp8.npy").view(ml_dtypes.float8_e4m3fn).tolist() == values
    blocks = gguf.dequantize(mapped(folder / "q8.npy"), gguf.GGMLQuantizationType.Q8_0)
    assert (blocks == (np.arange(3)[:, None] + np.arange(32)) / 2).all()
    assert mapped(folder / "column.3.npy").tolist() == [False, True, False]
    assert [row.shape for row in ragged(folder, "boxes")] == [(3, 2), (0, 2), (1, 2)]


@pytest.mark.parametrize("name", ["dtypes", "parts", "parts/part-2", "parts/part-10"])
def test_the_fixtures_follow_the_documented_format(name):
    assert check_against_manifest(FIXTURES / name)["version"] == 1


def test_the_training_example_writes_and_shuffles_as_documented(example, tmp_path):
    output = example("training_reader")(tmp_path / "set").decode()
    parts = sorted((tmp_path / "set").glob("part-*"))
    rows = sum(check_against_manifest(part)["rows"] for part in parts)
    labels = np.concatenate([mapped(part / "label.npy") for part in parts])
    assert len(parts) > 1 and (labels == np.arange(rows) % 10).all()
    first = json.loads(re.search(r"epoch 1 starts with rows (\[.*\])", output)[1])
    assert first == [shuffled(rows, 42, 1, position) for position in range(4)]


def test_the_embedding_service_checks_its_own_answers(example):
    assert "every answer was right" in example("embedding_service")().decode()


def test_the_command_reads_a_dataset_that_numpy_wrote(cli, tmp_path):
    array = np.arange(12, dtype="<f8").reshape(4, 3)
    np.save(tmp_path / "x.npy", array)
    values = {"file": "x.npy", "items": 3, "crc32": zlib.crc32(array[:3].tobytes())}
    column = {"name": "x", "kind": "fixed", "dtype": "f64", "shape": [3], "values": values}
    manifest = {"format": "tensorfile.dataset", "version": 1, "id": "0" * 32, "parts": False}
    manifest |= {"rows": 3, "state": None, "columns": [column]}
    manifest["crc32"] = manifest_crc32(manifest)
    (tmp_path / "dataset.json").write_text(json.dumps(manifest, indent=4))
    assert cli("cat", tmp_path, "x") == array[:3].tobytes()


def test_repair_shows_numpy_the_rows_that_a_lagging_header_hid(cli, tmp_path):
    folder = shutil.copytree(FIXTURES / "parts", tmp_path / "set")
    path = folder / "part-2" / "x.npy"
    sound = path.read_bytes()
    path.write_bytes(sound.replace(b"(4, 3)", b"(1, 3)") + b"half a row")
    assert len(mapped(path)) == 1
    assert len(cli("cat", folder, "x")) == 7 * 12
    cli("repair", folder)
    assert path.read_bytes() == sound
    cli("verify", folder)
