"""`Store.stream`. The library's own tests watch the page cache."""

import json
import sys

import numpy as np
import pytest
import tensorfile
import torch
from tensorfile.torch import load_into

VALUES = {
    "narrow": np.arange(5, dtype=np.uint8),
    "wide": np.arange(6.0).reshape(2, 3),
    "empty": np.zeros((0, 2), np.float32),
    "scalar": np.array(1.5, np.float32),
}


@pytest.fixture
def path(tmp_path):
    tensorfile.save(tmp_path / "a.safetensors", VALUES)
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"mode": "r+"}, {"mode": "c"}])
@pytest.mark.parametrize("budget", [0, "1GB"])
def test_arrays_come_in_file_order_and_are_the_callers_own(path, options, budget):
    arrays = {}
    with tensorfile.open(path, **options) as store:
        for name, array in store.stream(budget=budget):
            arrays[name] = array.add_(1)
        assert np.array_equal(store["wide"], VALUES["wide"])
    assert [name for name in arrays if name != "empty"] == ["wide", "scalar", "narrow"]
    torch.testing.assert_close(arrays, {name: torch.tensor(it + 1) for name, it in VALUES.items()})


def test_frameworks_and_dtypes_are_as_in_load(path, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", big=np.ones(3, ">f4"), text=np.array(["ab"]), **VALUES)
    for source, framework in [(path, "torch"), (path, "tensorfile"), (tmp_path / "a.npz", "numpy")]:
        for dtype in (None, "f16"):
            streamed = dict(tensorfile.open(source).stream(framework, dtype))
            loaded = tensorfile.load(source, framework, dtype)
            assert tensorfile.tree.equal({name: streamed[name] for name in loaded}, loaded)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoints_and_quantized_models_stream_and_load_into(tmp_path):
    import torch.distributed.checkpoint as dcp

    weights = {"a.weight": torch.randn(32, 48), "norm": torch.ones(3)}
    dcp.save(weights, checkpoint_id=tmp_path / "checkpoint", no_dist=True)
    codes, scales = weights["a.weight"].to(torch.float8_e4m3fn), torch.full((2, 3), 2.0)
    stored = weights | {"a.weight": codes, "a.weight_scale_inv": scales}
    tensorfile.save(tmp_path / "model.safetensors", stored, max_shard_size=1000)
    scheme = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    for store, expected in [
        (tensorfile.open(tmp_path / "checkpoint"), weights),
        (tensorfile.open(tmp_path, dequantize=True), weights | {"a.weight": codes.float() * 2}),
    ]:
        torch.testing.assert_close(dict(store.stream(budget=4000)), expected)
        target = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        load_into(target, store)
        torch.testing.assert_close(target, expected)
    with pytest.warns(tensorfile.LossWarning, match="without their scales"):
        load_into(target, tmp_path, strict=False)


def test_mistakes_raise_at_once_and_casts_warn(path):
    store = tensorfile.open(path)
    for arguments in ({"framework": "tf"}, {"budget": "much"}, {"budget": -1}, {"dtype": "f7"}):
        with pytest.raises(ValueError):
            store.stream(**arguments)
    stream = store.stream()
    store.close()
    with pytest.raises(ValueError, match="closed"):
        next(stream)
    tensorfile.save(path, {"w": np.array([1e9])})
    with pytest.warns(tensorfile.LossWarning, match="too large"):
        list(tensorfile.open(path).stream(dtype="f16"))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")
def test_memory_stays_in_the_budget_in_a_forked_child_too(python):
    python("""
        import os, numpy as np, tensorfile
        tensorfile.save("a.safetensors", {str(n): np.full(4 << 20, n, "u1") for n in range(40)})
        with open("a.safetensors") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        stream = tensorfile.open("a.safetensors").stream("numpy", budget="32MiB")
        _, first = next(stream)
        before, child, count = resident(), os.fork(), 0
        for name, array in stream:
            assert array.min() == array.max() == int(name)
            assert resident() - before < 32 << 20
            count += 1
        assert count == 39 and not first.any()
        assert not child or os.waitpid(child, 0)[1] == 0
    """)
