"""The types of keys and of small tensors in the GGUF files that we write, as gguf-py reads them."""

import copy
import inspect
import json
import weakref

import gguf
import numpy as np
import pytest
import tensorfile
from gguf import GGUFValueType as Kind
from test_gguf import add_metadata, write

TOKEN_TYPES = "tokenizer.ggml.token_type"
ONE = {"w": np.ones((2, 2), "f4")}


def types(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.types for key, field in fields.items() if not key.startswith("GGUF.")}


def add_standard_keys(writer):
    """Calls each method of gguf-py's that sets one key to a number, a text, a bool or a list."""
    values = {"int": 32, "float": 0.5, "bool": True, "str": "text"}
    values |= {f"Sequence[{name}]": [value] * 2 for name, value in values.items()}
    for name, method in inspect.getmembers(writer, inspect.ismethod):
        parameters = list(inspect.signature(method).parameters.values())
        if name.startswith("add_") and len(parameters) == 1:
            kinds = [kind for kind in parameters[0].annotation.split(" | ") if kind in values]
            if kinds:
                method(values[kinds[0]])


@pytest.fixture(scope="module")
def standard(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("keys") / "a.gguf", ONE, add_standard_keys)
    assert len(types(path)) > 200
    return path


def test_new_standard_keys_get_the_types_that_gguf_py_gives_them(cli, tmp_path, standard):
    wanted, plain = types(standard), dict(tensorfile.open(standard).metadata)
    tensorfile.save(saved := tmp_path / "saved.gguf", ONE, plain)
    assert types(saved) == wanted

    with tensorfile.edit(edited := write(tmp_path / "edited.gguf", ONE)) as edit:
        edit.metadata.update(plain)
    assert types(edited) == wanted

    texts = {
        k: value if isinstance(value, str) else json.dumps(value) for k, value in plain.items()
    }
    path = write(tmp_path / "command.gguf", ONE)
    cli("edit", path, *(f"--meta={key}={text}" for key, text in texts.items()))
    cli("diff", standard, path, "--metadata")
    assert types(path) == wanted


def test_standard_keys_regain_their_types_after_safetensors(cli, tmp_path, standard):
    cli("convert", standard, tmp_path / "a.safetensors")
    cli("convert", tmp_path / "a.safetensors", tmp_path / "b.gguf")
    assert types(tmp_path / "b.gguf") == types(standard)


def few_keys(writer):
    add_metadata(writer)
    del writer.kv_data[0]["tokenizer.ggml.tokens"]
    writer.add_token_types([1, 3])
    writer.add_head_count(4)
    # Not the standard type.
    writer.add_uint64("llama.context_length", 8)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.gguf", ONE, few_keys)


def test_keys_keep_their_types_in_an_edit(path):
    before = path.read_bytes()
    with tensorfile.edit(path) as edit:
        for key in set(edit.metadata) - {"nested"}:
            edit.metadata[key] = edit.metadata[key]
    assert path.read_bytes() == before

    changes = {TOKEN_TYPES: np.array([3, 1, 1]), "many.FLOAT32": [1, 2], "many.UINT8": []}
    changes |= {"one.INT16": "7", "llama.context_length": 16, "llama.attention.head_count": [4, 8]}
    wanted = types(path) | {"llama.attention.head_count": [Kind.ARRAY, Kind.UINT32]}
    with tensorfile.edit(path) as edit:
        edit.metadata.update(changes)
    # gguf-py does not tell the type of an empty array.
    assert types(path) == wanted | {"many.UINT8": [Kind.ARRAY]}
    with tensorfile.edit(path) as edit:
        assert [edit.metadata[key] for key in changes] == [[3, 1, 1], [1, 2], [], 7, 16, [4, 8]]
        edit.metadata["many.UINT8"] = [1]
    assert types(path) == wanted


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (TOKEN_TYPES, [1, 2**31]),
        (TOKEN_TYPES, [0.5]),
        (TOKEN_TYPES, 1),
        ("many.UINT8", [256]),
        ("one.UINT32", 2**63),
        ("llama.block_count", -1),
        ("llama.block_count", "many"),
    ],
)
def test_what_does_not_fit_is_refused(path, key, value):
    with tensorfile.edit(path) as edit, pytest.raises(ValueError, match=key):
        edit.metadata[key] = value


def test_a_type_can_still_be_chosen(cli, path):
    with tensorfile.edit(path) as edit:
        edit.metadata.update({"one.UINT8": np.int16(-1), "one.INT8": "text"})
        edit.metadata.update({"llama.context_length": np.uint32(8), "other.context_length": 8})
    cli("edit", path, "--typed-meta", "llama.attention.head_count=i64:4")
    wanted = {"one.UINT8": [Kind.INT16], "one.INT8": [Kind.STRING]}
    wanted |= {"llama.context_length": [Kind.UINT32], "other.context_length": [Kind.INT64]}
    wanted |= {"llama.attention.head_count": [Kind.INT64]}
    assert wanted.items() <= types(path).items()


@pytest.mark.parametrize("copied", [lambda m: m, dict, copy.deepcopy, lambda m: {**m}])
def test_saving_with_a_stores_metadata_keeps_its_types(tmp_path, path, copied):
    metadata, saved = copied(tensorfile.open(path).metadata), tmp_path / "b.gguf"
    for _ in range(8):
        assert list(tensorfile.open(path).metadata) == list(metadata)
    tensorfile.save(saved, ONE, metadata)
    assert saved.read_bytes() == path.read_bytes()
    metadata["many.INT8"].append(5)
    metadata["one.FLOAT32"] = 2
    tensorfile.save(saved, ONE, metadata)
    assert types(saved) == types(path)
    assert tensorfile.diff(path, saved, metadata=True).metadata == ["many.INT8", "one.FLOAT32"]


def test_a_stores_metadata_is_a_plain_dict_that_is_freed(tmp_path, path):
    class Marker:
        pass

    metadata = tensorfile.open(path).metadata
    assert type(metadata) is dict
    # Equal keys that did not come from the file have no types.
    tensorfile.save(tmp_path / "b.gguf", ONE, {"one.UINT8": metadata["one.UINT8"]})
    assert types(tmp_path / "b.gguf") == {"one.UINT8": [Kind.INT64]}

    marker = weakref.ref(metadata.setdefault("marker", Marker()))
    del metadata
    assert any(tensorfile.open(path).metadata and marker() is None for _ in range(1000))


def test_a_save_warns_of_a_standard_key_that_does_not_fit(tmp_path):
    with pytest.warns(tensorfile.TensorfileWarning, match="general.file_type"):
        tensorfile.save(tmp_path / "a.gguf", ONE, {"general.file_type": "mine"})
    assert types(tmp_path / "a.gguf") == {"general.file_type": [Kind.STRING]}


def test_diff_compares_types(cli, tmp_path):
    def file(kind):
        def prepare(writer):
            writer.add_key_value("one", 1, kind)
            writer.add_key_value("many", [1], Kind.ARRAY, kind)
            writer.add_float32("nan", np.nan)

        return write(tmp_path / f"{kind.name}.gguf", ONE, prepare)

    found = cli.run("diff", file(Kind.INT32), file(Kind.INT64), "--metadata", "--json")
    assert (found.returncode, json.loads(found.stdout)["metadata"]) == (1, ["one", "many"])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_what_llama_cpp_needs_as_f32_stays_so(cli, tmp_path, dtype):
    matrix = np.ones((2, 4), "f4")
    stays = {"output_norm.weight": np.ones(4, "f2"), "blk.0.attn_q.bias": matrix[0]}
    roles = ["attn_q_norm.weight", "ffn_up_exps.bias", "ffn_gate_inp.weight", "ssm_a"]
    roles += ["ssm_conv1d.weight", "shortconv.conv.weight"]
    stays |= {f"blk.0.{role}": matrix for role in roles}
    roles = ["attn_q.weight", "shortconv.in_proj.weight", "norm_out.linear.weight"]
    arrays = stays | {f"blk.0.{role}": matrix for role in roles}
    source = write(tmp_path / "a.gguf", arrays, lambda writer: writer.add_file_type(0))
    cli("convert", source, tmp_path / "b.gguf", "--dtype", dtype)
    reader = gguf.GGUFReader(tmp_path / "b.gguf")
    found = {tensor.name: tensor.tensor_type.name.lower() for tensor in reader.tensors}
    assert found == {name: "f32" if name in stays else dtype for name in arrays}
    file_type = gguf.LlamaFileType(reader.fields["general.file_type"].contents())
    assert file_type.name == f"MOSTLY_{dtype.upper()}"

    tensorfile.save(tmp_path / "c.gguf", arrays, tensorfile.open(source).metadata, dtype=dtype)
    assert (tmp_path / "c.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()

    cli("edit", source, "--remove-meta", "general.architecture")
    cli("convert", source, source, "--dtype", dtype)
    assert {tensor["dtype"] for tensor in cli.listing(source)["tensors"].values()} == {dtype}


def test_an_image_models_tensors_do_not_block_an_edit_or_a_copy(cli, tmp_path):
    arrays = {"patch": np.ones((2, 1, 1, 2, 2), "f4"), "model." + "long" * 20: np.ones(2, "f4")}
    path, copied = write(tmp_path / "a.gguf", arrays), tmp_path / "b.gguf"
    assert cli.run("convert", path, copied).stderr == b""
    assert copied.read_bytes() == path.read_bytes()
    with pytest.warns(tensorfile.TensorfileWarning, match="llama.cpp"):
        tensorfile.save(copied, arrays, tensorfile.open(path).metadata)
    assert copied.read_bytes() == path.read_bytes()

    cli("edit", path, "--remove-meta", "general.architecture")
    cli("edit", path, "--strip-prefix", "model.")
    found = {tensor.name: tensor.data.shape for tensor in gguf.GGUFReader(path).tensors}
    assert found == {"patch": (2, 1, 1, 2, 2), "long" * 20: (2,)}


def test_an_edit_does_not_take_a_model_beyond_llama_cpps_limits(cli, path):
    assert "at most 63 bytes" in cli.error("edit", path, "--rename", "w=" + "w" * 64)
