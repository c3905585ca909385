"""`tensorfile.distributed` in one process."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import json
import math
import os
import pickle
import random
import threading
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import tensorfile
import torch
import torch.distributed.checkpoint as dcp
from helpers import PLAIN, SMALL_FLOATS, raw
from tensorfile.distributed import Reader, Writer
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore:Detected an existing checkpoint"),
]

MANIFEST = "tensorfile-checkpoint.json"
SHARD = "shard-00001-model-00001-of-00001.safetensors"


def save(folder, state, **options):
    return dcp.save(state, storage_writer=Writer(folder), **options)


def load(folder, state, **options):
    dcp.load(state, storage_reader=Reader(folder), **options)
    return state


def filled(value):
    return {"w": torch.full((3, 2), float(value))}


def holds(folder):
    return load(folder, filled(0))["w"].unique().item()


def test_importing_the_package_does_not_import_torch(python):
    code = """
        import sys, tensorfile
        print("torch" in sys.modules, tensorfile.distributed.Writer.__name__)
    """
    assert python(code) == "False Writer"


def test_two_threads_import_the_module_in_different_ways(python):
    code = """
        import faulthandler, sys, threading, time, tensorfile

        class Slow:
            def find_spec(self, name, *_):
                if name == "tensorfile.distributed":
                    begun.set()
                    time.sleep(0.3)

        faulthandler.dump_traceback_later(120, exit=True)
        begun = threading.Event()
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=__import__, args=["tensorfile.distributed"]).start()
        begun.wait()
        print(tensorfile.distributed.Writer.__name__)
    """
    assert python(code) == "Writer"


def test_without_torch_the_package_lacks_the_modules_that_need_it(python):
    code = """
        import sys, tensorfile
        sys.modules["torch"] = None
        print(hasattr(tensorfile, "distributed"), hasattr(tensorfile, "torch"))
    """
    assert python(code) == "False False"


def test_tensors_of_every_dtype_and_layout_come_back(tmp_path):
    names = [name for name in PLAIN + SMALL_FLOATS if name != "complex128"]
    state = {name: torch.tensor([[1, 2, 4]]).to(getattr(torch, name)) for name in names}
    base = torch.arange(24.0).reshape(4, 6)
    state |= {"tied": base, "twin": base, "turned": base.T, "strided": base[::2, 1::2]}
    state |= {"scalar": torch.tensor(3), "empty": torch.empty(0, 4)}
    state |= {"parameter": torch.nn.Parameter(base), "expanded": base[:1].expand(3, 6)}
    state["pairs"] = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    save(tmp_path, state)

    def as_bytes(tensors):
        return {
            name: (it.dtype, it.shape, raw(it.view(torch.uint8) if name == "pairs" else it))
            for name, it in tensors.items()
        }

    blank = {name: torch.empty(it.shape, dtype=it.dtype) for name, it in state.items()}
    assert as_bytes(load(tmp_path, blank)) == as_bytes(state)
    assert as_bytes(safetensors.torch.load_file(tmp_path / SHARD)) == as_bytes(state)
    assert sorted(os.listdir(tmp_path)) == [SHARD, MANIFEST]


def test_loading_converts_and_fills_any_layout(tmp_path):
    values = torch.arange(12.0).reshape(3, 4)
    save(tmp_path, dict.fromkeys(["half", "turned", "parameter"], values))
    state = {
        "half": torch.zeros(3, 4, dtype=torch.bfloat16),
        "turned": torch.zeros(4, 3).T,
        "parameter": torch.nn.Parameter(torch.zeros(3, 4)),
    }
    load(tmp_path, dict(state))
    assert all(torch.equal(tensor, values.to(tensor.dtype)) for tensor in state.values())


VALUES = [
    None,
    True,
    -0.0,
    math.inf,
    math.nan,
    1e-8,
    -(2**200),
    2**127,
    "text \udc80",
    b"\0\xff",
    bytearray(b"ab"),
    1 + 2j,
    (0.9, (0.999,), [1, ()]),
    ({1: "a", None: 2, 1.5: 3, b"k": 4}, {(1, 2): 3}, {"$type": "set", "value": []}),
    (collections.Counter({30: 1, 80: 2}), collections.OrderedDict(b=1, a=2)),
    (collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5)),
    ({1, 2}, frozenset({"a"}), range(10**12), slice(1, None)),
    argparse.Namespace(lr=0.1, out=Path("/runs/1"), dtype=torch.bfloat16),
    (torch.device("cuda:1"), torch.Size([2, 3])),
    (datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.timedelta(1, 2, 3)),
    (decimal.Decimal("1.10"), fractions.Fraction(1, 3)),
    random.Random(1).getstate(),
    np.random.RandomState(1).get_state(),
    (np.random.default_rng(1).bit_generator.state,),
    (np.float32(0.1), np.float64(0.1), np.int8(-1), np.str_("a"), np.dtype("f2")),
    (np.arange(6).reshape(2, 3).T.copy(), np.array(["ab"]), np.empty((0, 2))),
    (torch.arange(3, dtype=torch.bfloat16), torch.tensor(2), torch.empty(0, 2)),
]


# What the fixture holds: all but the generators' long states. So add new values at the end.
FIRST_VALUES = VALUES[:21] + VALUES[23:27]


def spelled(value):
    """Text that differs if any type or value does."""
    with np.printoptions(threshold=10**6):
        return ascii(value)


@pytest.mark.parametrize("saver", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_plain_values_come_back_with_their_types(tmp_path, saver):
    state = {str(number): value for number, value in enumerate(VALUES)}
    saver(state | {"stream": io.BytesIO(b"abc")}, storage_writer=Writer(tmp_path))
    loaded = load(tmp_path, dict.fromkeys([*state, "stream"]))
    assert loaded.pop("stream").getvalue() == b"abc"
    assert {k: spelled(v) for k, v in loaded.items()} == {k: spelled(v) for k, v in state.items()}


def test_plain_values_are_the_stores_metadata(tmp_path):
    group = {"lr": 0.5, "betas": (0.9, 0.99), "dtype": torch.float16, "names": ["a", None]}
    save(tmp_path, filled(1) | {"step": 7, "groups": [group]})
    assert tensorfile.open(tmp_path).metadata == {
        "step": 7,
        "groups.0.lr": 0.5,
        "groups.0.betas": [0.9, 0.99],
        "groups.0.dtype": "torch.float16",
        "groups.0.names": '["a",null]',
    }


class Phase(enum.Enum):
    WARM = 1
    DECAY = 2


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True)
class Settings:
    phase: Phase
    points: list


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_the_users_classes_come_back_if_they_are_given(tmp_path, writer):
    saved, state = Settings(Phase.DECAY, [Point(1, 2)]), {"settings": None}
    dcp.save({"settings": saved}, storage_writer=writer(tmp_path))
    dcp.load(state, storage_reader=Reader(tmp_path, classes=[Settings, Phase, Point]))
    assert repr(state["settings"]) == repr(saved)


def test_other_classes_become_plain_values_with_a_warning(tmp_path):
    save(tmp_path, {"settings": Settings(Phase.DECAY, [Point(1, 2)])})
    with pytest.warns(tensorfile.LossWarning, match="'settings' .* Phase, Point, Settings"):
        assert load(tmp_path, {"settings": None})["settings"] == {"phase": 2, "points": [(1, 2)]}


def cycle():
    items = []
    items.append(items)
    return (items,)


@pytest.mark.parametrize(
    "value",
    [len, object(), cycle(), np.array([None]), torch.zeros(1, dtype=torch.complex128)]
    + [torch.zeros(1, device="meta"), torch.eye(2).to_sparse()],
)
def test_what_cannot_be_stored_is_named_and_replaces_nothing(tmp_path, value):
    save(tmp_path, filled(1))
    with pytest.raises(dcp.CheckpointException, match=r"""['"]extra\.odd['"]"""):
        save(tmp_path, filled(2) | {"extra": {"odd": value}})
    assert holds(tmp_path) == 1
    assert sorted(os.listdir(tmp_path)) == [SHARD, MANIFEST]


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_nested_paths_rebuild_the_state_from_nothing(tmp_path, writer):
    state = {"a.b": {"w": torch.ones(2)}, "groups": [{"betas": (0.9, 0.99), "off": None}]}
    state["rng"] = np.random.RandomState(1).get_state()
    dcp.save(state, storage_writer=writer(tmp_path))
    loaded = {}
    _load_state_dict(loaded, Reader(tmp_path), no_dist=True, planner=_EmptyStateDictLoadPlanner())
    assert spelled(sorted(loaded.items())) == spelled(sorted(state.items()))


class Halving(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        value = value.half() if torch.is_tensor(value) else (value, "seen")
        return super().transform_object(write_item, value)


class Doubling(dcp.DefaultLoadPlanner):
    def resolve_tensor(self, read_item):
        return torch.empty_like(super().resolve_tensor(read_item))

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).copy_(2 * tensor)


def test_planners_may_change_what_is_saved_and_loaded(tmp_path):
    save(tmp_path, filled(3) | {"step": 1}, planner=Halving())
    assert tensorfile.open(tmp_path)["w"].dtype == "f16"
    loaded = load(tmp_path, filled(0) | {"step": 0}, planner=Doubling())
    assert (loaded["w"].unique().item(), loaded["step"]) == (6, (1, "seen"))


class Creates:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_planners_own_bytes_are_loaded_only_on_request(tmp_path):
    class Pickling(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return io.BytesIO(pickle.dumps(value))

    class Keeping(dcp.DefaultLoadPlanner):
        def load_bytes(self, read_item, value):
            self.original_state_dict["x"] = value.read()

    value, state = Creates(tmp_path / "ran"), {"x": None}
    save(tmp_path, {"x": value}, planner=Pickling())
    with pytest.raises(dcp.CheckpointException, match="opaque=True"):
        load(tmp_path, state)
    dcp.load(state, storage_reader=Reader(tmp_path, opaque=True), planner=Keeping())
    assert state["x"] == pickle.dumps(value)
    assert not (tmp_path / "ran").exists()


def test_a_value_of_torchs_own_checkpoint_runs_no_code(tmp_path):
    dcp.save(filled(1) | {"x": Creates(tmp_path / "ran")}, checkpoint_id=tmp_path)
    assert holds(tmp_path) == 1
    with pytest.raises(dcp.CheckpointException, match="'x' cannot be loaded"):
        load(tmp_path, {"x": None})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value",
    [
        ["map", "$type", "eval", "value", "1"],
        ["map", "$type", "set", "value", ["map", "$type", "range", "value", ["list", 10**15]]],
        ["map", "$type", "torch.dtype", "value", "torch.load"],
        ["map", "$type", "numpy.ndarray", "value", ["list", "u8", "'O'", 8, ["bytes", "11" * 8]]],
    ],
)
def test_a_manifest_cannot_ask_for_other_types(tmp_path, value):
    save(tmp_path, {"x": 1})
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    manifest["state"]["tree"][2] = ["map", "x", value]
    manifest["state_crc32"] = zlib.crc32(json.dumps(manifest["state"]).encode())
    (tmp_path / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(dcp.CheckpointException, match="the value of 'x' cannot be loaded"):
        load(tmp_path, {"x": None})


TORCH_WRITERS = {
    "native": dcp.FileSystemWriter,
    "sharded": lambda path: dcp.HuggingFaceStorageWriter(str(path), save_distributed=True),
}


@pytest.mark.parametrize("writer", TORCH_WRITERS.values(), ids=TORCH_WRITERS)
def test_the_last_save_wins_whoever_made_it(tmp_path, writer):
    (tmp_path / "config.json").write_text("{}")
    for value in (1, 3):
        dcp.save(filled(value), storage_writer=writer(tmp_path))
        assert holds(tmp_path) == value
        save(tmp_path, filled(value + 1))
        assert holds(tmp_path) == value + 1
        assert sorted(os.listdir(tmp_path)) == ["config.json", SHARD, MANIFEST]


def test_a_model_that_torch_saves_later_wins_and_is_never_removed(tmp_path):
    save(tmp_path, filled(1))
    dcp.save(filled(2), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    assert holds(tmp_path) == 2
    with pytest.warns(tensorfile.ReplaceWarning, match="will shadow"):
        save(tmp_path, filled(3))
    assert holds(tmp_path) == 3
    assert holds(tmp_path / "model.safetensors.index.json") == 2


def test_values_of_torchs_own_checkpoint_keep_their_types(tmp_path):
    values = VALUES[:8] + VALUES[9:15] + VALUES[16:19] + [np.arange(3), b"", {1}, np.dtype("f2")]
    values += [np.random.RandomState(1).get_state(), ({"t": torch.arange(3)},)]
    state = {str(number): value for number, value in enumerate(values)}
    dcp.save(state, checkpoint_id=tmp_path)
    loaded = load(tmp_path, dict.fromkeys(state))
    assert {k: spelled(v) for k, v in loaded.items()} == {k: spelled(v) for k, v in state.items()}


def test_a_single_file_gives_its_plain_values_too(tmp_path):
    state = {"model": filled(5), "run": {"step": 7}}
    tensorfile.save(tmp_path / "state.safetensors", state)
    torch.save(state, tmp_path / "state.pt")
    for name in ("state.safetensors", "state.pt"):
        loaded = load(tmp_path / name, {"model": filled(0), "run": {"step": 0}})
        assert (loaded["model"]["w"].unique().item(), loaded["run"]) == (5, {"step": 7})


@pytest.mark.filterwarnings("ignore::tensorfile.ReplaceWarning")
@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_a_model_that_is_exported_beside_a_checkpoint_does_not_hide_it(tmp_path, writer):
    dcp.save(filled(1), storage_writer=writer(tmp_path))
    tensorfile.save(tmp_path, filled(2) | {"b": torch.ones(9)}, max_shard_size=8)
    assert holds(tmp_path) == 1


def test_merging_into_a_folder_leaves_the_manifest_behind(tmp_path):
    save(tmp_path / "a", {"model": filled(1), "step": 7})
    tensorfile.convert(tmp_path / "a", f"{tmp_path}/b/")
    assert os.listdir(tmp_path / "b") == ["model.safetensors"]
    assert tensorfile.load(tmp_path / "b")["step"] == tensorfile.load(tmp_path / "a")["step"] == 7


def test_the_first_version_still_loads():
    """Three ranks saved it."""
    folder = Path(__file__).parents[2] / "tests/store/fixtures/checkpoint-v1"
    state = load(folder, {"model": {"w": torch.zeros(7, 2)}, "step": 0, "values": None})
    assert torch.equal(state["model"]["w"], torch.arange(14.0).reshape(7, 2))
    assert (state["step"], spelled(state["values"])) == (7, spelled(tuple(FIRST_VALUES)))


def test_a_plain_model_is_read_too(tmp_path):
    tensorfile.save(tmp_path / "model.safetensors", filled(5) | {"other": np.array([1])})
    state = filled(0)
    dcp.load(state, checkpoint_id=tmp_path, storage_reader=Reader())
    assert state["w"].unique().item() == 5


def test_damage_is_found_on_request(tmp_path):
    save(tmp_path, filled(1))
    (tmp_path / SHARD).write_bytes((tmp_path / SHARD).read_bytes()[:-1] + b"\x01")
    with pytest.raises(dcp.CheckpointException, match="CRC-32"):
        dcp.load(filled(0), storage_reader=Reader(tmp_path, verify=True))


def test_a_reader_beside_a_writer_always_gets_one_save(tmp_path):
    def state(value):
        return filled(value) | {"step": value}

    save(tmp_path, state(0))
    writer = threading.Thread(target=lambda: [save(tmp_path, state(n)) for n in range(1, 30)])
    writer.start()
    try:
        while writer.is_alive():
            loaded = load(tmp_path, state(-1))
            assert loaded["w"].unique().item() == loaded["step"]
    finally:
        writer.join()
    assert holds(tmp_path) == 29


def test_async_save_copies_everything_before_it_returns(tmp_path):
    state = {"w": torch.ones(3, 2).T, "log": [1], "inner": (torch.ones(1),)}
    state["conjugate"] = torch.tensor([1j]).conj()
    future = dcp.async_save(state, storage_writer=Writer(tmp_path))
    for changed in (state["w"], state["inner"][0], state["conjugate"]):
        changed.zero_()
    state["log"].append(2)
    future.result()
    load(tmp_path, state)
    assert (state["w"].sum(), state["log"], state["inner"][0]) == (6, [1], 1)
    assert state["conjugate"].item() == -1j


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("folder", {"use_collectives": False}, "use_collectives=True"),
        (None, {}, "checkpoint_id"),
        ("s3://bucket/run", {}, "not to a URL"),
        ("file", {}, "this is a file"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, monkeypatch, path, options, message):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises((ValueError, dcp.CheckpointException), match=message):
        save(path, filled(1), **options)
    assert os.listdir() == ["file"]
