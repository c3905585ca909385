"""GGUF files, to and from gguf-py."""

import struct

import gguf
import numpy as np
import pytest
import safetensors.numpy
from arrays import assert_holds, sample
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian as Endian
from gguf import GGUFValueType as Kind

ARRAYS = {code: sample(code, (2, 3, 5)) for code in ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]} | {
    "four axes, é": sample("f4", (2, 1, 3, 4)),
    "n" * 63: sample("i1", (33,)),
}

VALUES = {
    Kind.UINT8: 255,
    Kind.INT8: -128,
    Kind.UINT16: 65_000,
    Kind.INT16: -300,
    Kind.UINT32: 4_000_000_000,
    Kind.INT32: -70_000,
    Kind.UINT64: 2**64 - 2,
    Kind.INT64: -(2**63),
    Kind.FLOAT32: 0.375,
    Kind.FLOAT64: 0.1,
    Kind.BOOL: True,
    Kind.STRING: 'a "template"\n\x1b[2J 名',
}

DEQUANTIZED = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "BF16",
]


def write(path, arrays=ARRAYS, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_metadata(writer):
    for kind, value in VALUES.items():
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, Kind.ARRAY, kind)
    writer.add_array("nested", [[1, 2], ["a"], [[0.5]]])
    writer.add_array("unbounded", [float("inf"), float("-inf"), float("nan")])
    writer.add_key_value("latin1", b"caf\xe9", Kind.STRING)
    writer.add_token_list([b"\xff\xfe", b""] + [f"token{i}".encode() for i in range(20_000)])


def blocks(kind):
    """Three rows of two random blocks. No byte is large enough to make a scale infinite."""
    return sample("u1", (3, 2 * gguf.GGML_QUANT_SIZES[kind][1])) & 0xBF


def write_blocks(path, kinds):
    def add(writer):
        for kind in kinds:
            writer.add_tensor(kind.name, blocks(kind), raw_dtype=kind)

    return write(path, {}, add)


@pytest.mark.parametrize("endian", Endian)
def test_tensors_and_metadata_are_read(cli, tmp_path, endian):
    path = write(tmp_path / "a.gguf", prepare=add_metadata, endianess=endian)
    assert_holds(cli, path, ARRAYS)
    metadata = cli.listing(path)["metadata"]
    for kind, value in VALUES.items():
        assert (metadata[f"one.{kind.name}"], metadata[f"many.{kind.name}"]) == (value, [value] * 3)
    assert metadata["nested"] == [[1, 2], ["a"], [[0.5]]]
    assert metadata["unbounded"] == ["Infinity", "-Infinity", "NaN"]
    assert metadata["latin1"] == "caf\ufffd"
    assert metadata["tokenizer.ggml.tokens"][-1] == "token19999"


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("endian", Endian)
def test_a_rewritten_file_has_the_bytes_that_gguf_py_gives_it(cli, tmp_path, endian, alignment):
    def prepare(writer):
        add_metadata(writer)
        if alignment:
            writer.add_custom_alignment(alignment)

    arrays = ARRAYS | {"scalar": sample("f4", ()), "empty": sample("f4", (4, 0))}
    source = write(tmp_path / "a.gguf", arrays, prepare, endianess=endian)
    wanted = write(tmp_path / "little.gguf", arrays, prepare)
    cli("convert", source, tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == wanted.read_bytes()


def test_every_type_is_listed_sliced_by_row_and_copied(cli, tmp_path):
    # gguf-py gives Q8_1 blocks 40 bytes, but ggml's have 36.
    kinds = [kind for kind in Type if kind != Type.Q8_1]
    path = write_blocks(tmp_path / "a.gguf", kinds)
    tensors = cli.listing(path)["tensors"]
    for kind in kinds:
        shape = [3, 2 * gguf.GGML_QUANT_SIZES[kind][0]]
        assert (tensors[kind.name]["dtype"], tensors[kind.name]["shape"]) == (
            kind.name.lower(),
            shape,
        )
        assert cli("cat", path, kind.name, "--slice", "1:") == blocks(kind)[1:].tobytes()
    cli("convert", path, tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == path.read_bytes()
    assert "q8_k" in cli.error("cat", path, "Q8_K", "--dtype", "f32")


def test_a_quantized_model_converts_to_safetensors(cli, tmp_path):
    path = write_blocks(tmp_path / "a.gguf", [Type[name] for name in DEQUANTIZED])
    cli("convert", path, tmp_path / "b.safetensors", "--dtype", "f32")
    found = safetensors.numpy.load_file(tmp_path / "b.safetensors")
    for name in DEQUANTIZED:
        wanted = gguf.dequantize(blocks(Type[name]), Type[name])
        np.testing.assert_array_equal(found[name], wanted, name, strict=True)


def test_gguf_py_reads_a_model_that_came_from_safetensors(cli, tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "a.safetensors", {"general.name": "tiny"})
    cli("convert", tmp_path / "a.safetensors", tmp_path / "b.gguf")
    reader = gguf.GGUFReader(tmp_path / "b.gguf")
    assert reader.fields["general.name"].contents() == "tiny"
    assert {tensor.name for tensor in reader.tensors} == ARRAYS.keys()
    for tensor in reader.tensors:
        np.testing.assert_array_equal(tensor.data, ARRAYS[tensor.name], strict=True)


@pytest.mark.parametrize(
    ("name", "array", "complaint"),
    [
        ("w", np.ones(2, "u1"), "cannot hold u8"),
        ("w", np.ones((1,) * 5), "at most 4 axes"),
        ("é" * 32, np.ones(2), "at most 63 bytes"),
    ],
)
def test_what_llama_cpp_would_refuse_is_not_written(cli, tmp_path, name, array, complaint):
    np.savez(tmp_path / "a.npz", **{name: array})
    assert complaint in cli.error("convert", tmp_path / "a.npz", tmp_path / "b.gguf")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.npz"]


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_splits_are_joined_from_any_part(cli, tmp_path, small_first_shard):
    write(tmp_path / "m.gguf", split_max_tensors=4, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    assert_holds(cli, parts[1], ARRAYS)
    whole = write(tmp_path / "whole.gguf").read_bytes()
    for part in parts:
        cli("convert", part, tmp_path / "joined.gguf")
        assert (tmp_path / "joined.gguf").read_bytes() == whole


def test_part_of_a_model_is_never_taken_for_the_whole(cli, tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=4)
    first, second, third = sorted(tmp_path.iterdir())
    renamed = second.rename(tmp_path / "renamed.gguf")
    assert second.name in cli.error("ls", first)
    assert "-00002-of-00003.gguf" in cli.error("ls", renamed)
    second.write_bytes(third.read_bytes())
    assert "part 3" in cli.error("ls", first)


def test_version_2_and_a_forks_type(cli, tmp_path):
    path = write(tmp_path / "a.gguf", {"forked": ARRAYS["f4"], "known": ARRAYS["f2"]})
    file = bytearray(path.read_bytes())
    struct.pack_into("<I", file, 4, 2)
    struct.pack_into("<I", file, file.index(b"forked") + len("forked") + 4 + 3 * 8, 137)
    path.write_bytes(file)
    assert_holds(cli, path, {"known": ARRAYS["f2"]})
    assert "ggml type 137" in cli.error("cat", path, "forked")


def test_a_vocabulary_with_no_tensors_and_no_padding(cli, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_token_list(["a", "b"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert (tmp_path / "a.gguf").stat().st_size % 32 != 0
    cli("convert", tmp_path / "a.gguf", tmp_path / "b.gguf")
    fields = gguf.GGUFReader(tmp_path / "b.gguf").fields
    assert fields["tokenizer.ggml.tokens"].contents() == ["a", "b"]


def test_a_half_download_says_all_that_is_missing(cli, tmp_path):
    path = write(tmp_path / "a.gguf", {name: sample("f4", (256,)) for name in "abc"})
    path.write_bytes(path.read_bytes()[:-2500])
    assert "2500 bytes are missing" in cli.error("ls", path)


@pytest.mark.parametrize("splits", [0, 1])
@pytest.mark.parametrize("endian", Endian)
def test_an_update_changes_one_tensor_and_nothing_else(example, tmp_path, endian, splits):
    def model(folder, arrays):
        folder.mkdir()
        write(folder / "m.gguf", arrays, endianess=endian, split_max_tensors=splits)
        return sorted(folder.iterdir())

    found = model(tmp_path / "found", ARRAYS)
    wanted = model(tmp_path / "wanted", ARRAYS | {"f4": ARRAYS["f4"] * 2})
    example("scale_in_place")(found[0], "f4", 2)
    assert [path.read_bytes() for path in found] == [path.read_bytes() for path in wanted]
