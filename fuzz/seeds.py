"""Writes starting inputs for each fuzz target into corpus/TARGET, most by the reference libraries."""

import argparse
import collections
import gzip
import io
import json
import pickle
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dill
import gguf
import numpy as np
import onnx
import pyarrow as pa
import safetensors.torch
import torch
from portal import packlib
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

SEPARATOR = b"\n\xa5cut\xa5\n"

MATRIX = np.arange(6, dtype="<f4").reshape(2, 3)
ARRAYS = [
    MATRIX,
    MATRIX.T.astype(">i2", order="F"),
    np.array(True),
    np.zeros((0, 3), "c8"),
    np.array(["ab", "é"]),
    np.zeros(2, "M8[25s]"),
    np.zeros(2, [("a", "u1"), (("title", "β"), [("c", ">f8", (2,))])]),
]

Seeds = Iterator[bytes]


def join(*parts: bytes) -> bytes:
    return SEPARATOR.join(parts)


def written(write: Callable[..., object], *args: Any, **options: Any) -> bytes:
    file = io.BytesIO()
    write(file, *args, **options)
    return file.getvalue()


def checkpoints(**options: Any) -> Seeds:
    matrix = torch.from_numpy(MATRIX)
    pair = torch.tensor([1 + 2j, 3j])
    cycle: list[object] = [matrix]
    cycle.append(cycle)
    for value in [
        {"t": matrix.T, "row": matrix[1], "wide": matrix[0].expand(4, 3), "conj": pair.conj()},
        {"f8": matrix.to(torch.float8_e4m3fn), 3: [torch.nn.Parameter(matrix), pair.conj().imag]},
        torch.nn.Sequential(torch.nn.Linear(2, 1)),
        collections.OrderedDict(array=MATRIX.T, scalar=np.float64(1), text=np.str_("é")),
        [matrix.to_sparse(), matrix.to_sparse_csc(), matrix.to_sparse_bsr((2, 1))],
        torch.quantize_per_tensor(matrix, 0.5, 1, torch.qint8),
        torch.quantize_per_channel(matrix, torch.ones(2), torch.ones(2), 0, torch.quint4x2),
        argparse.Namespace(a={1}, b=b"\xff", c=(2**70, -1.5, None), d=torch.Size([2]), e=cycle),
    ]:
        yield written(lambda file, value=value: torch.save(value, file, **options))


def deflated(archive: bytes) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    return file.getvalue()


def torch_files() -> Seeds:
    yield from checkpoints()
    yield from map(deflated, checkpoints())
    yield from checkpoints(_use_new_zipfile_serialization=False)


def pickles() -> Seeds:
    for protocol in range(6):
        for archive in checkpoints(pickle_protocol=protocol):
            yield zipfile.ZipFile(io.BytesIO(archive)).read("archive/data.pkl")


def bare_pickles() -> Seeds:
    matrix = torch.from_numpy(MATRIX)
    for protocol in range(6):
        yield dill.dumps(MATRIX, protocol)
        for value in ([matrix.T, MATRIX], matrix.to_sparse_csr(), np.array({"a": MATRIX})):
            yield pickle.dumps(value, protocol)


def tars() -> Seeds:
    def records(*values: object) -> bytes:
        return b"".join(v if isinstance(v, bytes) else pickle.dumps(v, 2) for v in values)

    elements = struct.pack("<q", 6) + MATRIX.tobytes()
    yield join(
        b"}Vw\nV3\nQs.",
        records(1, (3, 2, torch.FloatTensor), struct.pack("<6q", 2, 2, 2, 2, 1, 0)),
        records(1, (1, "cpu", torch.FloatStorage), elements, [(2, 1, 1, 5)]),
    )


def npy_files() -> Seeds:
    yield written(np.save, MATRIX) + written(np.save, MATRIX.T)
    for array in ARRAYS:
        yield written(np.lib.format.write_array, array, (3, 0) if array.dtype.names else (1, 0))


def zips() -> Seeds:
    yield from npy_files()
    for save in (np.savez, np.savez_compressed):
        yield written(save)
        yield written(save, *ARRAYS[:2], object=np.array(None))


def safetensors_files() -> Seeds:
    for dtype in (torch.float32, torch.bool, torch.complex64, torch.float8_e5m2):
        tensors = {"a": torch.ones(2, 3).to(dtype), 'é"': torch.ones(0)}
        file = safetensors.torch.save(tensors, {"key": "value\n"})
        end = 8 + int.from_bytes(file[:8], "little")
        yield file
        yield join(file[8:end], file[end:])
    yield join(b'{"a":{"dtype":"F4","shape":[2,3],"data_offsets":[0,3]}}', b"abc")


def journals() -> Seeds:
    file = safetensors.torch.save({"a": torch.ones(4)})
    longer = safetensors.torch.save({"b": torch.ones(5)})
    new_len = struct.pack("<2Q", 0, len(file) ^ len(longer))
    yield join(file, b"12345678", struct.pack("<4Q", len(file) - 4, 4, len(file) - 16, 4))
    yield join(file, longer, struct.pack("<2Q", 0, len(longer)), new_len)


def gguf_file(types: list[gguf.GGMLQuantizationType], **options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "model.gguf"), "llama", **options)
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("nested", [[1.5], [2.5]])
        writer.add_custom_alignment(8)
        writer.add_tensor("plain", MATRIX)
        for kind in types:
            block = np.arange(gguf.GGML_QUANT_SIZES[kind][1]).astype("u1")
            writer.add_tensor(kind.name, block[None], raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return join(*(path.read_bytes() for path in sorted(Path(folder).iterdir())))


def gguf_files() -> Seeds:
    yield from (gguf_file([kind]) for kind in gguf.GGMLQuantizationType)
    yield gguf_file([gguf.GGMLQuantizationType.Q8_0], endianess=gguf.GGUFEndian.BIG)
    yield gguf_file([gguf.GGMLQuantizationType.Q4_0], split_max_tensors=1)


def dataset_files() -> Seeds:
    idx = b"\0\0\x0d\x02" + struct.pack(">2I", 2, 3) + MATRIX.tobytes()
    megatron = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q2q", 1, 8, 2, 2, 1, 2, 0, 2, 0, 2)
    yield join(b"ubyte", idx)
    yield join(b"gz", gzip.compress(idx, mtime=0))
    yield join(b"idx", megatron, b"tokens")
    yield join(b"bin", struct.pack("<3i1012x", 20240520, 1, 3) + b"tokens")
    for extension in (b"fvecs", b"ivecs", b"bvecs"):
        yield join(extension, struct.pack("<i16xi16x", 4, 4))
    for extension in (b"fbin", b"ibin", b"u8bin", b"i8bin"):
        yield join(extension, struct.pack("<2I", 2, 3) + MATRIX.tobytes())


def manifests() -> Seeds:
    arrays = {"x": MATRIX, "text": np.frombuffer(b"abc", "u1"), "text.offsets": np.array([0, 1, 3])}
    x, text, offsets = (
        {"file": f"{name}.npy", "items": len(array), "crc32": zlib.crc32(array.tobytes())}
        for name, array in arrays.items()
    )
    columns = [
        {"name": "x", "kind": "fixed", "dtype": "f32", "shape": [3], "values": x},
        {
            "name": "text",
            "kind": "text",
            "dtype": "u8",
            "shape": [],
            "values": text,
            "offsets": offsets,
        },
    ]
    manifest = {"format": "tensorfile.dataset", "version": 1, "id": "1", "parts": False}
    manifest |= {"rows": 2, "state": None, "columns": columns}
    plain = join(json.dumps(manifest).encode(), *(written(np.save, a) for a in arrays.values()))
    yield plain
    reference = [1, [["path", [], ["1", 2, "a1:5*3,7"]]], ["x"], [2, 1]]
    yield join(plain, b"", json.dumps(reference).encode())
    yield join(plain, json.dumps(manifest | {"parts": True, "rows": 0}).encode())


def onnx_models() -> Seeds:
    make, raw = onnx.helper, onnx.numpy_helper.from_array(MATRIX, "raw")

    def graph(tensors: list[Any], *nodes: Any, **options: Any) -> Any:
        return make.make_graph(nodes, "g", [], [], tensors, **options)

    def model(graph: Any, **options: Any) -> bytes:
        made = make.make_model(graph, **options)
        make.set_model_props(made, {"key": "value"})
        return bytes(made.SerializeToString())

    for name, code in onnx.TensorProto.DataType.items()[1:]:
        values: Any = [b"a"] * 4 if name == "STRING" else [1, 0, 1, 1]
        yield model(graph([raw, make.make_tensor(name, code, [1, 4], values)]))
    sparse = make.make_sparse_tensor(raw, raw, [9])
    kinds: dict[str, Any] = {
        "value": raw,
        "value_int": -1,
        "value_floats": [0.5, 2.0],
        "sparse_value": sparse,
    }
    nodes = [make.make_node("Constant", [], ["c"], **{k: value}) for k, value in kinds.items()]
    loop = make.make_node("Loop", [], [], body=graph([raw], *nodes))
    function = make.make_function("ours", "F", [], [], nodes, [])
    yield model(graph([raw], loop, sparse_initializer=[sparse]), functions=[function])
    onnx.external_data_helper.set_external_data(raw, "data", 1, MATRIX.nbytes)
    raw.ClearField("raw_data")
    yield join(model(graph([raw])), b"." + MATRIX.tobytes())


def packed_trees() -> Seeds:
    for tree in [{"a": MATRIX, "b": [None, "é", b"\xff", 1, 2.5, True, {}]}, ARRAYS[2:5]]:
        yield b"".join(bytes(buffer) for buffer in packlib.pack(tree))


def saved_trees() -> Seeds:
    tensors = ["a", ["tensor", "a"], "b", ["list", ["tensor", "b.0"], ["tensor", "b.1"]]]
    plain = [
        1,
        ["tuple", None, 1.5, ["int", "9" * 20]],
        ["bytes", "ff"],
        ["float", "7ff" + "0" * 13],
    ]
    for tree in (["map", *tensors], ["map", *tensors, *plain], ["map"]):
        yield json.dumps({"version": 1, "tree": tree}).encode()


def shard_indexes() -> Seeds:
    weights = {"a": "1", "b": "./2", "both": "2"}
    text = json.dumps({"metadata": {"total_size": 6, "note": [1]}, "weight_map": weights})
    yield from (text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16"))


def quantized_models() -> Seeds:
    def model(method: str, tensors: str, text: str = "", **scheme: Any) -> bytes:
        config = {"quantization_config": {"quant_method": method, **scheme}, "model_type": "gpt2"}
        lines = "\n".join(f"c_fc.{tensor.strip()}" for tensor in tensors.split(","))
        return join(json.dumps(config).encode(), lines.encode(), text.encode())

    def compressed(tensors: str, text: str = "", **weights: Any) -> bytes:
        groups = {
            "a": {"targets": ["re:c_.*", "Embedding"], "weights": weights},
            "b": {"targets": ["Linear", "x.y"], "weights": {"block_structure": "2x2"}},
        }
        return model("compressed-tensors", tensors, text, config_groups=groups)

    fp8 = "weight f8_e4m3 5 6, input_scale f32, "
    yield model("fp8", fp8 + "weight_scale_inv f32 2 2", weight_block_size=[4, 4])
    yield model("fp8", "weight i8 2 32, scale u8 2 2", weight_block_size=[4, 4])
    yield model("fbgemm_fp8", fp8 + "weight_scale bf16 5 1")
    yield model("mxfp4", "up_blocks u8 2 3 2 16, up_scales u8 2 3 2")
    nvfp4 = "weight u8 2 16, weight_scale f8_e4m3 2 2, weight_scale_2 f32"
    layers = {"c_fc": {"quant_algo": "NVFP4", "group_size": 16}}
    yield model("modelopt", nvfp4, quant_algo="MIXED_PRECISION", quantized_layers=layers)
    nvfp4 = "weight_packed u8 2 16, weight_scale f8_e4m3 2 2, weight_global_scale f32 1"
    yield compressed(nvfp4, num_bits=4, type="float", strategy="tensor_group", group_size=16)
    packed = "weight_packed i32 5 2, weight_scale f16 5 2, weight_shape i64 2 = 5 12, "
    packed += "weight_zero_point i32 1 2, weight_g_idx i32 12 = 1 0"
    yield compressed(packed, num_bits=3, symmetric=False, group_size=6)
    gptq = "qweight i32 2 8, qzeros i32 2 1, scales f16 2 8, g_idx i32 16 = 1 0"
    yield model("gptq", gptq, bits=8, group_size=8, dynamic={"+:c.*": {"bits": 4}})
    yield model("awq", "qweight i32 6 1, qzeros i32 2 1, scales f16 2 8", group_size=4)
    state = {"blocksize": 4, "shape": [3, 5], "nested_blocksize": 2, "nested_offset": 0.5}
    nf4 = "weight u8 8 1, weight.absmax u8 4, weight.quant_map f32 16, weight.nested_absmax f32 2, "
    nf4 += "weight.nested_quant_map f32 256, weight.quant_state.bitsandbytes__nf4 text"
    yield model("bitsandbytes", nf4, json.dumps(state), bnb_4bit_quant_type="nf4")


def arrow_files() -> Seeds:
    def write(table: Any, new: Any = pa.ipc.new_stream, **options: Any) -> bytes:
        file = io.BytesIO()
        with new(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, 2)
        return file.getvalue()

    lists = [[[1, 2]], [[3, 4]], [[5, 6]]]
    for array in (
        pa.array([1.0, 2.0, None]),
        pa.array([[True], [], [False] * 9], pa.large_list(pa.bool_())),
        pa.array([b"ab"] * 3, pa.binary(2)),
        pa.array([[{"x": 1, "y": "a"}]] * 3),
        pa.array(lists, pa.list_(pa.list_(pa.int8(), 2))),
        pa.array(["a", "b", "a"]).dictionary_encode(),
        pa.array(["long enough to need a buffer"] * 3, pa.string_view()),
        pa.UnionArray.from_sparse(pa.array([0] * 3, pa.int8()), [pa.array([1, 2, 3])]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(lists)),
    ):
        table = pa.table({"first": array, "text": ["a", "", "é"]})
        yield from (write(table), write(table, pa.ipc.new_file))
    features = json.dumps({"info": {"features": {"grid": {"shape": [1, 2]}}}})
    table = pa.table({"grid": lists, "ids": [[1], [], [2]]}, metadata={"huggingface": features})
    yield from (write(table, use_legacy_format=True), write(table, compression="lz4"))
    files = {"_data_files": "a-train.arrow", "_indices_data_files": "indices.arrow"}
    state = json.dumps({key: [{"filename": name}] for key, name in files.items()}).encode()
    yield join(write(table), write(pa.table({"indices": [2, 0, 2]})), state)
    yield join(write(table), b"", b"", b'{"splits": {"train": {"num_examples": 3}}}')


def distributed_checkpoints() -> Seeds:
    """Chunks share one zip, so that a seed stays small."""
    matrix, key = torch.from_numpy(MATRIX), dcp.MetadataIndex
    cases: list[tuple[torch.Tensor, list[tuple[int, ...]], tuple[int, ...]]] = [
        (matrix, [(0, 0), (2, 0)], (4, 3)),
        (matrix.T, [(0, 0), (0, 2), (3, 0), (3, 2), (3, 2)], (6, 4)),
        (matrix[0, 0], [()], ()),
    ]
    for saved, corners, shape in cases:
        data = written(lambda file, value: torch.save(value, file), saved)
        chunks = [dcp.ChunkStorageMetadata(torch.Size(corner), saved.shape) for corner in corners]
        tensor = dcp.TensorStorageMetadata(dcp.TensorProperties(), torch.Size(shape), chunks)
        storage = {key("a.0", corner): _StorageInfo("0", 0, len(data)) for corner in corners}
        yield join(pickle.dumps(dcp.Metadata({"a.0": tensor}, {"a.0": ("a", 0)}, storage)), data)
    for value in [7, (0.9, None, b"\xff", {1: ["a"]}), ("rng", MATRIX)]:
        data = written(lambda file, value: torch.save(value, file), value)
        storage = {key("a.b"): _StorageInfo("0", 0, len(data))}
        metadata = dcp.Metadata({"a.b": dcp.BytesStorageMetadata()}, {"a.b": ("a", "b")}, storage)
        yield join(pickle.dumps(metadata), data)

    def info(*corner: int) -> bytes:
        corners = {"w": corner, "scalar": [], "empty": corner}
        return json.dumps({name: {"saved_offsets": at} for name, at in corners.items()}).encode()

    yield from (join(info(0, 0), info(*corner)) for corner in [(2, 0), (0, 3), (0, 0)])

    manifest = {"format": "tensorfile.checkpoint", "version": 1, "id": "0" * 32}
    manifest["files"] = {"shard-00001-model-00001-of-00001.safetensors": "1"}
    manifest |= {"shapes": {"w": [2, 3], "scalar": [], "empty": [0, 2]}, "beside_model": False}
    values = ["map", "a.0", ["map", "$type", "set", "value", ["list", 1.5, ["bytes", "ff"], None]]]
    paths = ["map", "a.0", ["tuple", "a", 0], "w", ["tuple", "w"]]
    state = {"version": 1, "tree": ["map", "values", values, "planner_data", paths]}
    yield join(json.dumps(manifest).encode()[:-1], json.dumps(state).encode())


def main() -> None:
    checksums = "".join(f"={zlib.crc32(bytes([1] * size)):08x}" for size in (8, 4)) + "?00000000"
    targets = {
        "arrow": arrow_files(),
        "bare_pickle": bare_pickles(),
        "dataset_files": dataset_files(),
        "distributed": distributed_checkpoints(),
        "extras": [join(checksums.encode(), b'{"tied":"a","b.2":"b.0"}', b"1")],
        "gguf": gguf_files(),
        "journal": journals(),
        "manifest": manifests(),
        "npy": npy_files(),
        "onnx": onnx_models(),
        "packed_tree": packed_trees(),
        "pickle": pickles(),
        "quantized": quantized_models(),
        "safetensors": safetensors_files(),
        "saved_tree": saved_trees(),
        "shard_index": shard_indexes(),
        "slice": [b"0,2:10:2,...", b"None,::-1,-1", b"[..., 32:]", b"-9223372036854775808:"],
        "torch": torch_files(),
        "torch_tar": tars(),
        "zip": zips(),
    }
    for target, seeds in targets.items():
        folder = Path(__file__).parent / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main()
