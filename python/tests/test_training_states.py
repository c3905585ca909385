"""What training states hold besides tensors, saved as plain values."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import random
import types

import ml_dtypes
import numpy as np
import pytest
import tensorfile
import torch
from torch.optim import lr_scheduler

Point = collections.namedtuple("Point", "x y")


class Stage(enum.Enum):
    FIT = "fit"
    TEST = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    output: pathlib.PurePath
    extra: object = None
    unset: int = dataclasses.field(init=False)


@pytest.fixture
def round_trip(tmp_path):
    def run(tree, framework="numpy"):
        tensorfile.save(tmp_path / "state.safetensors", tree)
        return tensorfile.load(tmp_path / "state.safetensors", framework)

    return run


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (pathlib.PurePosixPath("runs/1"), "runs/1"),
        (np.dtype("f4"), "float32"),
        (np.dtype(">i2"), ">i2"),
        (np.float16, "float16"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (torch.bfloat16, "torch.bfloat16"),
        (tensorfile.DType("f32"), "float32"),
        (torch.device("cuda", 1), "cuda:1"),
        (torch.channels_last, "torch.channels_last"),
        (torch.Size([2, 3]), (2, 3)),
        (Point(1, [2]), (1, [2])),
        (Stage.FIT, "fit"),
        (range(1, 6, 2), [1, 3, 5]),
        (collections.deque([0.5, 1], maxlen=4), [0.5, 1]),
        (collections.Counter([3, 3, 8]), {3: 2, 8: 1}),
        (argparse.Namespace(lr=0.1, keys=None), {"lr": 0.1, "keys": None}),
        (types.SimpleNamespace(a=types.SimpleNamespace()), {"a": {}}),
        (Config(pathlib.Path("out"), {10, 9}), {"output": "out", "extra": [9, 10]}),
        ({Stage.TEST: 1, torch.int8: 2, pathlib.Path("p"): 3}, {2: 1, "torch.int8": 2, "p": 3}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_plain(round_trip, value, plain):
    assert repr(round_trip({"value": value})) == repr({"value": plain})


def test_fields_name_their_tensors_and_keep_their_ties(round_trip):
    weight = np.arange(4.0)
    loaded = round_trip(Config(pathlib.Path("."), argparse.Namespace(a=weight, b=weight)))
    assert loaded["extra"]["a"] is loaded["extra"]["b"]
    assert loaded["extra"]["a"].tolist() == weight.tolist()


def test_a_dataclass_that_is_an_array_stays_one(round_trip):
    @dataclasses.dataclass
    class Wrapper:
        size: int

        def __array__(self, dtype=None, copy=None):
            return np.arange(self.size)

    @dataclasses.dataclass
    class Batch:
        label: int

        def __getitem__(self, name):
            return getattr(self, name)

    loaded = round_trip([Wrapper(3), Batch(7)])
    assert loaded[0].tolist() == [0, 1, 2] and loaded[1] == {"label": 7}


def test_what_has_no_plain_value_is_named(round_trip):
    loop = types.SimpleNamespace()
    loop.again = loop
    for bad, error, message in [
        (argparse.Namespace(func=print), TypeError, r"at tree\['func'\]"),
        ([Config], TypeError, r"at tree\[0\]"),
        ({"a": 1, pathlib.Path("a"): 2}, ValueError, "stored as one"),
        (loop, ValueError, "contain itself"),
    ]:
        with pytest.raises(error, match=message):
            round_trip(bad)


def test_loading_imports_nothing(round_trip, python):
    round_trip(argparse.Namespace(dtype=torch.float16, config=Config(pathlib.Path("out"))))
    printed = python("""
        import sys, tensorfile
        before = set(sys.modules)
        print(tensorfile.load("state.safetensors")["dtype"], set(sys.modules) - before)
    """)
    assert printed == "torch.float16 set()"


def warm_then_steps(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 2, 4])]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (torch.optim.AdamW, warm_then_steps),
        (torch.optim.NAdam, lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 2, 2)),
        (torch.optim.RMSprop, lambda it: lr_scheduler.CyclicLR(it, 0.01, 0.1, 2)),
        (torch.optim.Adafactor, lambda it: lr_scheduler.LambdaLR(it, lambda step: 0.9**step)),
    ],
)
def test_training_resumes_exactly(round_trip, optimizer, scheduler):
    def begin(seed):
        torch.manual_seed(seed), random.seed(seed)
        run = types.SimpleNamespace(model=torch.nn.Linear(4, 4), rng=np.random.RandomState(seed))
        run.optimizer = optimizer(run.model.parameters())
        run.scheduler = scheduler(run.optimizer)
        run.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return run

    def train(run):
        for _ in range(4):
            run.optimizer.zero_grad()
            loss = run.model(torch.randn(3, 4) * random.random() + run.rng.randn()).square().mean()
            run.scaler.scale(loss).backward()
            run.scaler.step(run.optimizer), run.scaler.update(), run.scheduler.step()
        return run.model.weight.tolist(), run.scaler.get_scale()

    parts, first = ("model", "optimizer", "scheduler", "scaler"), begin(1)
    train(first)
    state = types.SimpleNamespace(**{name: getattr(first, name).state_dict() for name in parts})
    state.rng = torch.get_rng_state(), random.getstate(), first.rng.get_state()
    loaded = round_trip(state, "torch")
    unbroken = train(first)

    second = begin(2)
    for name in parts:
        getattr(second, name).load_state_dict(loaded[name])
    of_torch, of_python, (kind, key, *rest) = loaded["rng"]
    torch.set_rng_state(of_torch), random.setstate(of_python)
    second.rng.set_state((kind, key.numpy(), *rest))
    assert train(second) == unbroken
