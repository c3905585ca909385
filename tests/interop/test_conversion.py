"""Holds conversions against ml_dtypes and NumPy, and dequantizing against gguf-py."""

import json
import struct
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

NARROW_FLOATS = {
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "f8_e8m0": ml_dtypes.float8_e8m0fnu,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
}
FLOATS = NARROW_FLOATS | {"f32": np.float32, "f64": np.float64}
INTEGERS = {
    f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)
}
TYPES = FLOATS | INTEGERS | {"bool": np.bool_, "c64": np.complex64, "c128": np.complex128}
SMALL_BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4"]
LARGE_BLOCKS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "TQ1_0", "TQ2_0"]
LARGE_BLOCKS += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]

# NumPy warns of the NaNs and overflows that these tests are made of.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def write_safetensors(path, dtype, count, data):
    """Writes one tensor, `x`. The library's NumPy front end lacks most of the small types."""
    entry = {"dtype": dtype.upper(), "shape": [count], "data_offsets": [0, len(data)]}
    header = json.dumps({"x": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


def write_gguf(path, blocks, kind):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("x", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(cli, path, target):
    return np.frombuffer(cli("cat", path, "x", "--dtype", target), TYPES[target])


@pytest.fixture
def convert(cli, tmp_path):
    def run(values, source, target):
        path = write_safetensors(tmp_path / "x.safetensors", source, values.size, values.tobytes())
        return read(cli, path, target)

    return run


def assert_same_bits(got, wanted, what):
    """Any NaN stands for any other: the references do not agree on payloads among themselves."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    bits = f"V{got.itemsize}"
    wrong = (got.view(bits) != wanted.view(bits)) & ~(np.isnan(got) & np.isnan(wanted))
    assert not wrong.any(), (what, np.flatnonzero(wrong)[:5], got[wrong][:5], wanted[wrong][:5])


def every_pattern(name):
    size = np.dtype(TYPES[name]).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(TYPES[name])


@pytest.mark.parametrize("source", [*NARROW_FLOATS, "u8", "i8", "u16", "i16"])
def test_every_pattern_to_every_float(convert, source):
    values = every_pattern(source)
    for target in [*FLOATS, "c64", "c128", "bool"]:
        # Each of these sources is exact in float32, and not every pair has a direct cast.
        wanted = values.astype(np.float32).astype(TYPES[target])
        assert_same_bits(convert(values, source, target), wanted, target)


@pytest.mark.parametrize("source", [*NARROW_FLOATS, "u8", "i8", "u16", "i16"])
def test_every_pattern_that_fits_to_every_integer(convert, source):
    values = every_pattern(source)
    whole = np.trunc(values.astype(np.float64))
    for target, dtype in INTEGERS.items():
        fits = (whole >= np.iinfo(dtype).min) & (whole < float(np.iinfo(dtype).max + 1))
        assert_same_bits(convert(values[fits], source, target), whole[fits].astype(dtype), target)


@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_every_value_and_tie_of_a_narrow_float(convert, source, target):
    ladder = np.unique(every_pattern(target).astype(np.float64))
    ladder = ladder[np.isfinite(ladder)]
    # The tie with the first value that overflows, with and without a change of exponent.
    beyond = ladder[-1] + (ladder[-1] - ladder[-2]) * np.array([0.5, 1])
    ties = (ladder[:-1] + ladder[1:]) / 2
    points = np.concatenate([ladder, ties, beyond, -beyond, [0, np.inf, -np.inf, np.nan]])
    points = points.astype(TYPES[source])
    values = np.concatenate([np.nextafter(points, -np.inf), points, np.nextafter(points, np.inf)])
    assert_same_bits(convert(values, source, target), values.astype(TYPES[target]), target)


def test_four_bit_floats(cli, tmp_path):
    pairs = np.arange(256, dtype=np.uint8)
    path = write_safetensors(tmp_path / "x.safetensors", "f4", 512, pairs.tobytes())
    codes = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()
    wanted = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert_same_bits(read(cli, path, "f32"), wanted, "f4")


@pytest.mark.parametrize("value", [256.0, -1.0, np.nan])
def test_a_value_that_does_not_fit_is_an_error(cli, tmp_path, value):
    data = np.array([1, value], np.float32).tobytes()
    path = write_safetensors(tmp_path / "x.safetensors", "f32", 2, data)
    message = cli.error("cat", path, "x", "--dtype", "u8")
    assert f"value {value} does not fit u8" in message.lower()


def random_blocks(kind):
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(1).integers(0, 256, (400, 3 * block_bytes), np.uint8)


@pytest.mark.parametrize("name", SMALL_BLOCKS + LARGE_BLOCKS)
def test_dequantizing(cli, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_blocks(kind)
    path = write_gguf(tmp_path / "x.gguf", blocks, kind)
    wanted = gguf.dequantize(blocks, kind).ravel()
    for target in ["f32", "f16", "bf16"]:
        assert_same_bits(read(cli, path, target), wanted.astype(TYPES[target]), target)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4"])
def test_blocks_that_gguf_py_made_big_endian(cli, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_blocks(kind)
    path = write_gguf(tmp_path / "x.gguf", blocks, kind)
    script = [sys.executable, "-m", "gguf.scripts.gguf_convert_endian", path, "big"]
    subprocess.run(script, input=b"YES\n", capture_output=True, check=True, timeout=300)
    assert gguf.GGUFReader(path).endianess == gguf.GGUFEndian.BIG
    assert_same_bits(read(cli, path, "f32"), gguf.dequantize(blocks, kind).ravel(), name)
    assert cli("cat", path, "x") == blocks.tobytes()


def test_a_type_without_a_dequantizer_still_gives_its_bytes(cli, tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_K
    blocks = random_blocks(kind)
    path = write_gguf(tmp_path / "x.gguf", blocks, kind)
    assert "raw bytes are still available" in cli.error("cat", path, "x", "--dtype", "f32")
    assert cli("cat", path, "x") == blocks.tobytes()
