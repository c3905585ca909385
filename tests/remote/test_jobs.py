"""Whole jobs on URLs, by the command and by the Python package."""

import copy
import gzip
import io
import json
import os
import pickle
from pathlib import Path

import gguf
import numpy as np
import onnx
import pyarrow as pa
import pytest
import safetensors.numpy
import safetensors.torch
import tensorfile
import tensorfile.distributed
import tensorfile.safetensors.numpy
import tensorfile.safetensors.torch
import tensorfile.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from front import assert_same, cli, matrices, run
from servers import Reply

ARRAYS = matrices(3, 200)
TENSORS = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}


@pytest.fixture(params=["cached", "uncached"])
def either_way(request, environment):
    if request.param == "uncached":
        environment(TENSORFILE_CACHE="off")


@pytest.fixture(params=["nginx", "seaweed", "hub"])
def publish(request, environment, tmp_path):
    """Serves a folder, and gives its URL."""
    server, name = request.getfixturevalue(request.param), tmp_path.name

    def publish(folder):
        if request.param == "nginx":
            (server.root / name).symlink_to(folder)
            return f"{server.url}/{name}"
        if request.param == "hub":
            server.push("owner/model", folder)
            return "hf://owner/model"
        environment(**server.s3_environment())
        server.upload(folder, f"private/{name}")
        return f"s3://private/{name}"

    return publish


@pytest.fixture
def model(tmp_path):
    """A folder of shards, with a variant and side files."""
    folder = tmp_path / "model"
    folder.mkdir()
    tensorfile.save(folder / "model.safetensors", ARRAYS, max_shard_size="1MB")
    tensorfile.save(folder / "model.fp16.safetensors", ARRAYS, dtype="f16")
    (folder / "config.json").write_text('{"torch_dtype": "float32"}')
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    return folder


def test_the_command_reads_a_url_as_it_does_a_folder(publish, model, tmp_path, either_way):
    url, out = publish(model), tmp_path / "out"
    for name, *flags in [
        ["show"],
        ["show", "w1", "--slice", "3:9"],
        ["cat", "w2", "--slice", "::7,5:", "--no-mmap"],
        ["cat", "w0", "--variant", "fp16"],
        ["verify", "--finite"],
    ]:
        assert run(name, url, *flags).stdout == run(name, model, *flags).stdout != b""
    listed = json.loads(cli("ls", url, "--json"))["tensors"]
    assert [(it["name"], it["shape"]) for it in listed] == [(it, [200, 1024]) for it in ARRAYS]
    assert "3 equal" in cli("diff", url, model)
    assert "3 different" in cli("diff", url, f"{url}/model.fp16.safetensors", status=1)

    cli("convert", url, f"{out}/", "--dtype", "f16", "--max-shard-size", "1MB")
    assert "3 equal" in cli("diff", out, model / "model.fp16.safetensors")
    assert (out / "model-00002-of-00002.safetensors").exists()
    assert (out / "tokenizer.json").read_text() == (model / "tokenizer.json").read_text()
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "float16"


def test_python_reads_a_url_as_it_does_a_folder(publish, model, tmp_path, either_way):
    url = publish(model)
    with tensorfile.open(url) as store:
        assert store.path == url
        np.testing.assert_array_equal(store["w0"][5:9].numpy(), ARRAYS["w0"][5:9])
        np.testing.assert_array_equal(store["w1"][:, 3::2].torch(), ARRAYS["w1"][:, 3::2])
        np.testing.assert_array_equal(store["w2"][[199, 0]], ARRAYS["w2"][[199, 0]])
        assert tensorfile.statistics(store["w2"]) == tensorfile.statistics(ARRAYS["w2"])
        assert_same(dict(store.stream(framework="numpy")), ARRAYS)
    assert_same(tensorfile.load(url), ARRAYS)
    assert_same(tensorfile.load(url, "torch", mmap=True, verify=True), ARRAYS)
    assert tensorfile.load(url, variant="fp16")["w0"].dtype == np.float16
    state = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}
    tensorfile.torch.load_into(state, url)
    assert_same(state, ARRAYS)

    reports = []
    assert tensorfile.verify(url, progress=lambda *report: reports.append(report))
    assert reports[-1] == (3 * ARRAYS["w0"].nbytes,) * 2
    assert tensorfile.diff(url, model).same
    tensorfile.convert(url, tmp_path / "out.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "out.safetensors"), ARRAYS)


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(50_000)])
    for name, array in ARRAYS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(path, **options):
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    graph = onnx.helper.make_graph([], "graph", [], [], weights)
    onnx.save(onnx.helper.make_model(graph), path, **options)


def write_arrow(path):
    table = pa.table({name: array.ravel() for name, array in ARRAYS.items()})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=50_000)


W0 = ARRAYS["w0"]
IDX = b"\0\0\x0d\x02" + np.array(W0.shape, ">u4").tobytes() + W0.astype(">f4").tobytes()
FORMATS = {
    "a.safetensors": lambda path: safetensors.numpy.save_file(ARRAYS, path),
    "a.npy": lambda path: np.save(path, np.asfortranarray(W0)),
    "a.npz": lambda path: np.savez(path, **ARRAYS),
    "deflated.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "a.pt": lambda path: torch.save({"model": TENSORS, "view": TENSORS["w1"].T}, path),
    "legacy.pt": lambda path: torch.save(TENSORS, path, _use_new_zipfile_serialization=False),
    "a.gguf": write_gguf,
    "a.onnx": write_onnx,
    "external.onnx": lambda path: write_onnx(path, save_as_external_data=True, location="a.data"),
    "a.arrow": write_arrow,
    "a.fvecs": lambda path: np.c_[np.full((200, 1), 1024, "<i4").view("<f4"), W0].tofile(path),
    "a.fbin": lambda path: path.write_bytes(np.array(W0.shape, "<u4").tobytes() + W0.tobytes()),
    "images-idx2-ubyte": lambda path: path.write_bytes(IDX),
    "images-idx2-ubyte.gz": lambda path: path.write_bytes(gzip.compress(IDX, 1)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(server, name, either_way):
    path, url = server.root / name, f"{server.url}/{name}"
    FORMATS[name](path)
    wanted = tensorfile.tree.flatten(tensorfile.load(path))
    with tensorfile.open(url) as remote, tensorfile.open(path) as local:
        assert remote.format == local.format and len(local) > 0
        assert_same(
            {key: it[1:].copy() for key, it in remote.items()},
            {key: it[1:].copy() for key, it in local.items()},
        )
    assert tensorfile.tree.equal(tensorfile.tree.flatten(tensorfile.load(url)), wanted)
    assert cli("verify", url) == cli("verify", path)
    cli("diff", url, path)


def test_a_server_that_refuses_the_names_that_it_lacks(server, tmp_path):
    tensorfile.save(server.root / "model.safetensors", ARRAYS)
    (server.root / "tokenizer.json").write_text("{}")
    server.fault = lambda _, reply: Reply(403) if reply.status == 404 else None
    cli("convert", f"{server.url}/", f"{tmp_path}/out/")
    assert_same(tensorfile.load(tmp_path / "out"), ARRAYS)
    assert (tmp_path / "out/tokenizer.json").exists()
    server.fault = lambda *_: Reply(403)
    for read in [tensorfile.open, tensorfile.Dataset, tensorfile.verify]:
        with pytest.raises(PermissionError, match="credentials"):
            read(f"{server.url}/")


def test_a_quantized_model_is_dequantized(server, tmp_path):
    weight, scales = TENSORS["w0"][:128].to(torch.float8_e4m3fn), torch.rand(1, 8)
    stored = {"a.weight": weight, "a.weight_scale_inv": scales}
    safetensors.torch.save_file(stored, server.root / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (server.root / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    wanted = {"a.weight": (weight.float() * scales.repeat_interleave(128, 1)).numpy()}
    assert_same(tensorfile.load(server.url, dequantize=True), wanted)
    cli("convert", server.url, tmp_path / "out.npz", "--dequantize", "--no-cache")
    assert_same(dict(np.load(tmp_path / "out.npz")), wanted)


def test_a_pipeline_is_listed_and_converted(hub, tmp_path):
    folder = tmp_path / "pipeline"
    (folder / "unet").mkdir(parents=True)
    (folder / "model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    tensorfile.save(folder / "unet/diffusion_pytorch_model.safetensors", ARRAYS)
    hub.push("owner/pipeline-v1.5", folder)
    assert cli("ls", "hf://owner/pipeline-v1.5").startswith("unet/\nsafetensors: 3 tensors")
    cli("convert", "hf://owner/pipeline-v1.5", f"{tmp_path}/out/")
    assert_same(tensorfile.load(tmp_path / "out/unet"), ARRAYS)
    assert (tmp_path / "out/model_index.json").exists()


def test_transformers_gives_equal_logits_from_the_hub(hub, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=4, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    saved, loaded = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    saved.save_pretrained(tmp_path / "llama", max_shard_size="200KB")
    hub.push("owner/llama", tmp_path / "llama")
    tokens = torch.arange(16)[None]
    assert not torch.equal(loaded(tokens).logits, saved(tokens).logits)
    assert tensorfile.torch.load_into(loaded, "hf://owner/llama") == ([], [])
    assert torch.equal(loaded(tokens).logits, saved(tokens).logits)


def test_the_readers_of_the_drop_in(server):
    url = f"{server.url}/a.safetensors"
    safetensors.numpy.save_file(ARRAYS, server.root / "a.safetensors")
    with tensorfile.safetensors.safe_open(url, "pt") as file:
        assert torch.equal(file.get_slice("w1")[2:4], TENSORS["w1"][2:4])
    assert_same(tensorfile.safetensors.torch.load_file(url), ARRAYS)
    assert_same(tensorfile.safetensors.numpy.load_file(url, backend="pread"), ARRAYS)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, tensorfile.distributed.Writer])
def test_a_distributed_checkpoint(publish, writer, tmp_path):
    dcp.save(TENSORS | {"step": 7}, storage_writer=writer(tmp_path / "saved"))
    state = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()} | {"step": 0}
    dcp.load(state, storage_reader=tensorfile.distributed.Reader(publish(tmp_path / "saved")))
    assert state.pop("step") == 7
    assert_same(state, ARRAYS)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoints_reader_keeps_its_secrets(server):
    tensorfile.save(server.root / "a.safetensors", ARRAYS)
    url, options = f"{server.url}/a.safetensors", {"token": "hunter2"}
    reader = tensorfile.distributed.Reader(f"{url}?sig=hunter2", storage_options=options)
    assert reader.path == reader.checkpoint_id == url
    assert b"hunter2" not in pickle.dumps(reader)
    dcp.load({"w0": torch.zeros(200, 1024)}, storage_reader=copy.deepcopy(reader))
    assert {it.headers["Authorization"] for it in server.requests} == {"Bearer hunter2"}


def test_arrays_alias_the_cache_and_writes_to_them_stay_private(server):
    tensorfile.save(server.root / "a.safetensors", ARRAYS)
    store = tensorfile.open(f"{server.url}/a.safetensors")
    assert np.shares_memory(store["w0"].numpy(), store["w0"][1:].numpy())
    store["w1"].torch().zero_()
    assert_same(store, ARRAYS)
    assert_same(tensorfile.load(f"{server.url}/a.safetensors"), ARRAYS)


def test_only_text_is_a_url_and_a_local_path_wins(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"{server.url}/a.npy"
    np.save(server.root / "a.npy", [1])

    class Named:
        def __fspath__(self):
            return url

    for call in [tensorfile.open, tensorfile.verify, tensorfile.safetensors.numpy.load_file]:
        for path in [Path(url), Named()]:
            with pytest.raises(FileNotFoundError):
                call(path)
    with pytest.raises(tensorfile.UnknownFormatError):
        tensorfile.open(url.encode())
    cli("ls", url.replace("http", "ftp"), status=2)

    os.makedirs(os.path.dirname(url))
    tensorfile.save(url, np.uint8([2]))
    assert tensorfile.open(url)["data"].tolist() == [2]
    assert cli("cat", url) == "\x02"
    assert server.requests == []


def test_nothing_is_written_to_a_url(server, environment, tmp_path, monkeypatch):
    environment(**server.s3_environment())
    local, empty = tmp_path / "a.safetensors", tmp_path / "empty"
    tensorfile.save(local, ARRAYS)
    empty.mkdir()
    monkeypatch.chdir(empty)
    specs = {"a": ("f32", (1,))}
    for url in ["s3://bucket/a.safetensors", "s3://bucket/folder/", f"{server.url}/a?s3cret"]:
        for call, *arguments in [
            (tensorfile.save, url, ARRAYS),
            (tensorfile.save_async, url, ARRAYS),
            (tensorfile.writer, url, specs),
            (tensorfile.create, url, specs),
            (tensorfile.open, url, "r+"),
            (tensorfile.convert, local, url),
            (tensorfile.edit, url),
            (lambda url: tensorfile.edit(local, output=url), url),
            (tensorfile.checksum, url),
            (tensorfile.repair, url),
            (tensorfile.Dataset.create, url, specs),
            (tensorfile.Dataset.appender, url),
            (lambda url: tensorfile.Dataset.appender(url, 1, schema=specs), url),
            (tensorfile.Dataset.from_batches, url, ARRAYS),
        ]:
            with pytest.raises(io.UnsupportedOperation, match="can only be read") as caught:
                call(*arguments)
            assert "s3cret" not in str(caught.value)
        with pytest.raises(tensorfile.safetensors.SafetensorError, match="can only be read"):
            tensorfile.safetensors.numpy.save_file(ARRAYS, url)
        for arguments in [
            ["convert", local, url],
            ["edit", url, "--remove", "w0"],
            ["edit", local, "--output", url],
            ["checksum", url],
            ["repair", url],
        ]:
            assert "can only be read" in cli(*arguments, status=2)
        with pytest.raises(dcp.CheckpointException, match="URL"):
            dcp.save(TENSORS, storage_writer=tensorfile.distributed.Writer(url), no_dist=True)
    assert (os.listdir(), server.requests) == ([], [])


def test_options_come_from_keywords_and_flags(server, tmp_path):
    (server.root / "bucket").mkdir()
    tensorfile.save(server.root / "bucket/a.safetensors", ARRAYS)
    url, cache = "s3://bucket/a.safetensors", tmp_path / "chosen"
    options = {"endpoint": server.url, "retries": 0, "timeout": 30.5, "region": None}
    assert_same(tensorfile.load(url, storage_options=options | {"cache": False}), ARRAYS)
    flags = ["--storage-option", f"endpoint={server.url}"]
    cli("verify", url, *flags, "--no-cache")
    assert not (tmp_path / "cache").exists()
    assert "offline" in cli("ls", url, *flags, "--offline", status=2)

    assert tensorfile.verify(url, storage_options=options | {"cache": cache})
    server.reset()
    cli("verify", url, *flags, "--offline", "--storage-option", f"cache={cache}")
    assert server.requests == []
    with pytest.raises(ValueError, match="regoin"):
        tensorfile.open(url, storage_options={"regoin": "x"})
    with pytest.raises(TypeError, match="client_kwargs"):
        tensorfile.open(url, storage_options={"client_kwargs": {}})
