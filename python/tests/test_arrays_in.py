"""Other libraries' arrays become tensors where they are."""

import array
import ctypes
import gc
import sys
import weakref

import ctranslate2
import ml_dtypes
import numpy as np
import pytest
import tensorfile
import torch
from helpers import PLAIN, SMALL_FLOATS, address, raw, sample
from tensorfile import DType, Tensor, as_tensor


@pytest.mark.parametrize("name", [*PLAIN, ">f4", "<U3", "datetime64[s]", "longdouble", "i4,f2"])
def test_from_array_has_the_address_shape_and_type_string(name):
    x = np.zeros((2, 3), name)
    tensor = Tensor.from_array(x)
    assert tensor.__array_interface__ == x.__array_interface__
    assert tensor.dtype.name == x.dtype.name
    assert (tensor.numpy().dtype, address(tensor.numpy())) == (x.dtype, address(x))


@pytest.mark.parametrize("name", PLAIN + SMALL_FLOATS)
def test_every_dtype_crosses_from_numpy_to_torch_and_back(name):
    x = sample(name)
    there = Tensor.from_array(x).torch()
    assert (there.dtype, there.data_ptr()) == (getattr(torch, name), address(x))
    assert raw(there) == x.tobytes()
    back = Tensor.from_array(there).numpy()
    assert (back.dtype, back.shape, address(back)) == (x.dtype, x.shape, address(x))


def test_pairs_of_four_bit_floats_cross_to_and_from_torch():
    pairs = torch.tensor([[0x21, 0x43], [0x65, 0x07]], dtype=torch.uint8)
    tensor = as_tensor(pairs.view(torch.float4_e2m1fn_x2))
    assert tensor.to("f32").tolist() == [[0.5, 1, 1.5, 2], [3, 4, 6, 0]]
    back = tensor.torch()
    assert (back.dtype, back.shape) == (torch.float4_e2m1fn_x2, (2, 2))
    assert back.data_ptr() == pairs.data_ptr()
    with pytest.raises(TypeError, match="blocks"):
        tensor.numpy()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OnlyLegacyDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__array_interface__ = array, array.__array_interface__


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(4, np.float32),
        lambda: np.ones(4, ml_dtypes.bfloat16),
        lambda: torch.ones(4),
        lambda: array.array("f", [1] * 4),
        lambda: OnlyDLPack(np.ones(4)),
        lambda: OnlyInterface(np.ones(4)),
    ],
)
def test_exactly_one_reference_is_held_until_the_last_user_is_gone(make):
    x = make()
    before = sys.getrefcount(x)
    tensor = Tensor.from_array(x)
    assert sys.getrefcount(x) == before + 1
    users = [tensor[1:], tensor.numpy(), tensor.torch(), tensor.__dlpack__()]
    del tensor
    while users:
        assert sys.getrefcount(x) == before + 1
        users.pop(0)
    assert sys.getrefcount(x) == before


def test_writes_are_seen_both_ways_and_the_array_is_kept():
    x = np.zeros(3, np.int32)
    tensor, alive = Tensor.from_array(x), weakref.ref(x)
    x[0] = 7
    tensor[1] = 8
    with pytest.raises(OverflowError):
        tensor[2] = 2**40
    assert (tensor.to("f32").tolist(), x.tolist()) == ([7, 8, 0], [7, 8, 0])
    del x
    gc.collect()
    assert alive() is not None
    del tensor
    assert alive() is None


def test_a_torch_tensor_that_is_given_other_memory_leaves_ours_valid():
    weight = torch.nn.Parameter(torch.full((1 << 20,), 3.0))
    tensor = as_tensor(weight)
    weight.data = torch.zeros(1)
    assert tensor[-1].tolist() == 3.0


def test_from_array_says_why_it_refuses_and_as_tensor_keeps_the_flags():
    x = np.arange(12.0).reshape(3, 4)
    frozen = x.view()
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="is read-only$"):
        Tensor.from_array(frozen)
    for strided in (x.T, x[:, ::2], x[::-1], torch.ones(3, 4).T):
        with pytest.raises(ValueError, match="is not contiguous$"):
            Tensor.from_array(strided)
    with pytest.raises(ValueError, match="list is not an array"):
        Tensor.from_array([1, 2])
    for view in (frozen, x.T, x[::-1, 1::2], np.broadcast_to(x[0], (5, 4)), x[:0], x[1, 1, ...]):
        back = as_tensor(view).numpy()
        assert (address(back), back.flags.writeable) == (address(view), view.flags.writeable)
        assert back.strides == view.strides or not view.size
        np.testing.assert_array_equal(as_tensor(view).copy().numpy(), view, strict=True)


def test_other_kinds_of_array():
    x = np.arange(6, dtype=np.int16).reshape(2, 3).T
    for wrapper, writable in [(OnlyDLPack, True), (OnlyLegacyDLPack, False), (memoryview, True)]:
        tensor = as_tensor(wrapper(x))
        assert (address(tensor), tensor.strides, tensor.writable) == (address(x), (2, 6), writable)
    doubles = (ctypes.c_double * 2)(1, 2)
    assert address(as_tensor(doubles)) == ctypes.addressof(doubles)
    assert as_tensor(b"ab").tolist() == [97, 98]
    assert as_tensor([[1.5], [2]]).shape == (2, 1)
    assert (as_tensor(np.float16(2)).dtype, as_tensor(np.float16(2)).tolist()) == ("f16", 2)
    tensor = as_tensor(x)
    assert as_tensor(tensor) is tensor


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.array([{}]), "object"),
        ({"a": 1}, "dict cannot"),
        (np.ma.masked_array([1], [True]), "mask"),
        (np.zeros(2, ml_dtypes.float4_e2m1fn), "pack"),
        (np.zeros(2, ml_dtypes.int4), "int4"),
        (torch.ones(2).to_sparse(), "sparse"),
    ],
)
def test_what_would_be_misread_is_refused(value, message):
    with pytest.raises(TypeError, match=message):
        as_tensor(value)


def test_a_lazy_conjugate_is_refused():
    with pytest.raises(ValueError, match="resolve_conj"):
        as_tensor(torch.tensor([1j]).conj())


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "float16", "float32"])
def test_ctranslate2_shares_memory_in_both_directions(name):
    x = sample(name)
    view = ctranslate2.StorageView.from_array(Tensor.from_array(x))
    assert (address(view), view.shape) == (address(x), [2, 3])
    tensor = Tensor.from_array(view)
    assert (address(tensor), tensor.shape, tensor.dtype) == (address(x), (2, 3), name)
    assert (tensor.device, tensor.device_index) == (view.device, view.device_index)


def test_str_shows_live_values_device_dtype_and_shape():
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    tensor = Tensor.from_array(x)
    x[0, 0] = 9
    assert str(tensor) == (
        "tensor([9.0, 1.0, 2.0, ..., 5.0, 6.0, 7.0], device=cpu, dtype=float32, shape=(2, 4))"
    )


def test_one_element_is_a_number_and_its_bytes_are_not_text():
    assert int(as_tensor(np.uint8([ord("7")]))) == float(as_tensor(np.uint8(ord("7")))) == 55
    assert float(as_tensor(sample("bfloat16"))[1, 1]) == 16
    assert complex(as_tensor(np.complex64(1 + 2j))) == 1 + 2j
    assert as_tensor(np.array([2**64 - 1], ">u8")).item() == 2**64 - 1
    with pytest.raises(ValueError, match="not one element"):
        int(as_tensor(b"12"))


def test_to_converts_into_new_memory():
    x = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)
    for dtype in ("bf16", "bfloat16", ml_dtypes.bfloat16, torch.bfloat16, DType("bf16")):
        assert as_tensor(x).T.to(dtype).numpy().tobytes() == x.T.astype("bfloat16").tobytes()
    same = as_tensor(x).to(np.float32)
    assert same.writable and address(same) != address(x)
    with pytest.raises(ValueError, match="300"):
        as_tensor([300]).to("u8")
    with pytest.raises(ValueError, match='did you mean "float32"'):
        as_tensor(x).to("flaot32")


def test_a_copy_that_is_made_in_stretches_is_whole():
    row = np.arange(1 << 20, dtype=np.uint32)
    copy = as_tensor(np.broadcast_to(row, (1, 33, len(row)))).copy().numpy()
    assert (copy == row).all()


def test_a_dtype_equals_its_other_spellings():
    dtype = as_tensor(np.zeros(1, np.float32)).dtype
    assert all(dtype == other for other in ("f32", "float32", "<f4", np.float32, torch.float32))
    assert all(dtype != other for other in ("f16", "nonsense", np.int32, None, 3))
    assert np.zeros(1, dtype).dtype == np.float32
    assert {"float32": 1}[dtype] == 1
    assert (DType("i8").name, DType("<i8").name) == ("int8", "int64")
    block = DType("q4_k")
    assert (block.itemsize, block.block_elements, block.block_bytes) == (None, 256, 144)


@pytest.mark.parametrize(
    "key",
    [1, -1, np.int64(2), slice(1, None), slice(None, None, -2), slice(-(10**30), 10**30), ()]
    + [(..., 1), (None, 0, slice(1, 3)), (1, 2, 3), (slice(3, 1), ...)],
    ids=repr,
)
def test_basic_indexing_is_numpys(key):
    x = np.arange(60).reshape(3, 4, 5)
    part = as_tensor(x)[key].numpy()
    np.testing.assert_array_equal(part, x[key], strict=True)
    assert np.shares_memory(part, x) or not part.size


def test_layout_changes_share_memory():
    x = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    tensor = as_tensor(x)
    for ours, theirs in [
        (tensor.reshape(-1, 4), x.reshape(-1, 4)),
        (tensor.reshape((24,)), x.ravel()),
        (tensor.transpose(1, -1, 0), x.transpose(1, -1, 0)),
        (tensor.view("u8"), x.view(np.uint8)),
        (tensor.view("i32", "big"), x.view(">i4")),
        (tensor.split(1, 1, 2), x[:, 2:]),
        (list(tensor)[1], x[1]),
    ]:
        assert address(ours) == address(theirs)
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    with pytest.raises(ValueError, match="without a copy"):
        tensor.T.reshape(24)
    with pytest.raises(IndexError, match="index 2 is outside axis 0"):
        tensor[2]
    for key in (True, 1.0, "a", (0, [1])):
        with pytest.raises(TypeError):
            tensor[key]


def test_gather():
    x = np.arange(20, dtype=np.int16).reshape(5, 4)
    tensor = as_tensor(x)
    for rows in ([4, -5, 4], np.array([3], np.uint8), torch.tensor([1]), range(2), []):
        np.testing.assert_array_equal(tensor[rows].numpy(), x[list(map(int, rows))], strict=True)
    for out in (np.zeros((2, 4), np.float32), torch.zeros(2, 4, dtype=torch.bfloat16)):
        assert tensor.gather((4, 0), out=out) is out
        assert out.tolist() == x[[4, 0]].tolist()
    with pytest.raises(IndexError, match="row 5 .* length 5"):
        tensor.gather([5])
    with pytest.raises(TypeError, match="integers"):
        tensor.gather([True, False])
    for out, why in [
        (np.zeros((4, 2)), "shape"),
        (np.zeros((4, 2)).T, "contiguous"),
        (np.zeros((2, 4), ">f4"), "byte order"),
        (x[:2], "shares memory"),
    ]:
        with pytest.raises(ValueError, match=why):
            tensor.gather([1, 0], out=out)


def test_importing_the_package_imports_no_framework_but_numpy(python):
    code = """
        import sys
        sys.modules["ml_dtypes"] = None
        import tensorfile
        half = tensorfile.as_tensor([1.0]).to("bf16")
        try:
            half.numpy()
        except TypeError as error:
            print(error, "torch" in sys.modules)
    """
    assert python(code).endswith("install ml_dtypes, or convert the tensor to float32 False")


def test_the_number_of_threads_can_be_set():
    usual = tensorfile.threads()
    tensorfile.set_threads(usual + 1)
    assert tensorfile.threads() == usual + 1
    tensorfile.set_threads(0)
    assert tensorfile.threads() == usual
