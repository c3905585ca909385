"""ONNX weights, held against the onnx package."""

import numpy as np
import onnx
import pytest
import torch
from arrays import NAMES, sample
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

DTYPES = NAMES | {
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8_e4m3",
    "float8_e4m3fnuz": "f8_e4m3fnuz",
    "float8_e5m2": "f8_e5m2",
    "float8_e5m2fnuz": "f8_e5m2fnuz",
    "float8_e8m0fnu": "f8_e8m0",
    "float6_e2m3fn": "f6_e2m3",
    "float6_e3m2fn": "f6_e3m2",
    "float4_e2m1fn": "f4",
}
UNREADABLE = ["STRING", "INT4", "UINT4", "INT2", "UINT2"]
READABLE = [name for name in TensorProto.DataType.keys()[1:] if name not in UNREADABLE]


def graph(initializers=(), nodes=(), **options):
    return helper.make_graph(list(nodes), "g", [], [], list(initializers), **options)


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def assert_holds(cli, path, arrays):
    listing = cli.listing(path)
    assert listing["tensors"].keys() == arrays.keys()
    for name, array in arrays.items():
        found = listing["tensors"][name]
        assert (found["dtype"], found["shape"]) == (DTYPES[array.dtype.name], list(array.shape))
        assert cli("cat", path, name) == numpy_helper.from_array(array).raw_data, name
    return listing


def weights(path):
    """The initializers and constants of the main graph, as onnx reads them."""
    main = onnx.load(path).graph
    found = {tensor.name: tensor for tensor in main.initializer}
    found |= {n.output[0]: n.attribute[0].t for n in main.node if n.op_type == "Constant"}
    return {name: numpy_helper.to_array(tensor) for name, tensor in found.items()}


def assert_converts(cli, path, tmp_path):
    wanted, copy = weights(path), tmp_path / "copy.safetensors"
    cli("convert", path, copy)
    found = load_file(copy)
    copy.unlink()
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        same = found[name].dtype == array.dtype and np.array_equal(found[name], array)
        assert same, name


def unpacked(model):
    """The model as protobuf writes it from a schema in which packed fields are not, and back."""
    schema = descriptor_pb2.FileDescriptorProto()
    model.DESCRIPTOR.file.CopyToProto(schema)
    (tensor,) = (message for message in schema.message_type if message.name == "TensorProto")
    for field in tensor.field:
        if field.options.packed or field.name == "dims":
            field.options.packed = not field.options.packed
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))
    return kind.FromString(model.SerializeToString()).SerializeToString()


@pytest.mark.parametrize("form", ["raw", "packed", "unpacked", "one file", "a file each"])
def test_every_dtype_in_every_form(cli, tmp_path, form):
    tensors, path = [], tmp_path / "m.onnx"
    for name in READABLE:
        code = TensorProto.DataType.Value(name)
        dtype = helper.tensor_dtype_to_np_dtype(code)
        for shape in [(3, 404)] + [(), (0, 2)] * (name in ("FLOAT", "INT64")):
            array = sample(dtype if dtype.name in NAMES else "f4", shape)
            array = (abs(array) if name == "FLOAT8E8M0" else array).astype(dtype)
            label = f"{name}.{array.size}"
            if form.endswith("packed"):
                tensors.append(helper.make_tensor(label, code, shape, array))
                assert not tensors[-1].HasField("raw_data")
            else:
                tensors.append(numpy_helper.from_array(array, label))
    model = helper.make_model(graph(tensors))
    if form == "unpacked":
        path.write_bytes(unpacked(model))
        assert path.stat().st_size > model.ByteSize()
    else:
        external = {"all_tensors_to_one_file": form == "one file", "size_threshold": 0}
        onnx.save(model, path, save_as_external_data="file" in form, **external)

    listed = assert_holds(cli, path, weights(path))["tensors"]
    assert (listed["FLOAT.1212"]["file"] != str(path)) == ("file" in form)
    assert (listed["FLOAT.1212"]["offset"] is None) == (form == "unpacked")
    cli("verify", path)


def test_constants_subgraphs_functions_and_metadata(cli, tmp_path):
    a, b, c = (sample("f4", (n, 2)) for n in (1, 2, 3))
    tensor = numpy_helper.from_array
    loop = helper.make_node("Loop", [], [], body=graph([tensor(c, "deep")]))
    branches = {
        "else_branch": graph([tensor(a, "w")], [loop]),
        "then_branch": graph([], [constant("w", value=tensor(b, "ignored"))]),
    }
    nodes = [
        helper.make_node("If", ["c"], ["y"], **branches),
        helper.make_node("ConstantOfShape", ["ints"], ["filled"], value=tensor(a[0, :1])),
        constant("float", value_float=1.5),
        constant("floats", value_floats=[0.5, -2.0]),
        constant("int", value_int=-7),
        constant("ints", value_ints=[1 << 40, -1, 0]),
    ]
    passed_in = constant("passed in")
    passed_in.attribute.add(name="value_int", ref_attr_name="n", type=onnx.AttributeProto.INT)
    body = [constant("local", value=tensor(c)), passed_in]
    function = helper.make_function("ours", "F", [], [], body, [], ["n"])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ours", 1)]
    fields = {"producer_name": "a test", "ir_version": 10, "opset_imports": opsets}
    model = helper.make_model(graph([], nodes), functions=[function], **fields)
    model.training_info.add(algorithm=graph([tensor(b, "moment")]))
    helper.set_model_props(model, {"author": "é"})
    onnx.save(model, tmp_path / "no extension")

    arrays = {"w": a, "w#2": b, "deep": c, "local": c, "moment": b}
    arrays |= {"float": np.array(1.5, "f4"), "floats": np.array([0.5, -2], "f4")}
    arrays |= {"int": np.array(-7), "ints": np.array([1 << 40, -1, 0])}
    assert assert_holds(cli, tmp_path / "no extension", arrays)["metadata"] == {
        "ir_version": 10,
        "producer_name": "a test",
        "graph_name": "g",
        "opset_import.ai.onnx": 21,
        "opset_import.ours": 1,
        "author": "é",
    }


def test_what_we_lack_is_listed_as_unreadable(cli, tmp_path):
    good, path = sample("f4", (2,)), tmp_path / "m.onnx"
    tensors = [numpy_helper.from_array(good, "good"), TensorProto(name="new", data_type=99)]
    tensors.append(helper.make_tensor("odd", TensorProto.FLOAT4E2M1, [3], [1, 2, 3]))
    for name in UNREADABLE:
        values = [b"a"] * 4 if name == "STRING" else [1] * 4
        tensors.append(helper.make_tensor(name, TensorProto.DataType.Value(name), [4], values))
    parts = numpy_helper.from_array(good, "sparse"), numpy_helper.from_array(np.arange(2))
    sparse = helper.make_sparse_tensor(*parts, [9])
    nodes = [constant("text", value_string="a"), constant("holes", sparse_value=sparse)]
    onnx.save(helper.make_model(graph(tensors, nodes, sparse_initializer=[sparse])), path)

    causes = {name: name.lower() for name in UNREADABLE} | {"new": "99", "odd": "split a block"}
    causes |= {"sparse": "sparse tensors", "holes": "sparse tensors", "text": "string"}
    unreadable = assert_holds(cli, path, {"good": good})["unreadable"]
    assert {entry["name"] for entry in unreadable} == causes.keys()
    for name, cause in causes.items():
        assert cause in cli.error("cat", path, name)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_torch_exports(cli, tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Conv1d(2, 90, 3), torch.nn.Flatten(), torch.nn.Linear(180, 4)
    module, path = torch.nn.Sequential(*layers, torch.nn.ReLU6()), tmp_path / "m.onnx"
    torch.onnx.export(module, (torch.ones(1, 2, 4),), path, dynamo=False)
    assert cli("cat", path, "2.weight") == module[2].weight.detach().numpy().tobytes()
    assert_converts(cli, path, tmp_path)

    external = {"location": "m.onnx_data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(onnx.load(path), path, save_as_external_data=True, **external)
    assert cli.listing(tmp_path)["tensors"]["2.weight"]["file"].endswith("m.onnx_data")
    assert_converts(cli, path, tmp_path)


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_a_published_model(cli, tmp_path, file):
    assert_converts(cli, hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), tmp_path)
