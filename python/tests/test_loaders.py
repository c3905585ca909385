import itertools
import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tensorfile
import torch
from helpers import PLAIN, SMALL_FLOATS, raw, sample
from sample_dataset import SCHEMA, row, write
from tensorfile import Dataset, Order
from tensorfile.torch import PadCollate, ResumableSampler
from torch.utils.data import DataLoader, Subset

ROOT = Path(__file__).parents[2]


@pytest.fixture
def dataset(tmp_path):
    write(tmp_path, range(20), part=0)
    return Dataset(write(tmp_path, range(20, 50), part=1))


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_read_after_the_parent_has_used_its_threads(tmp_path, method):
    # Batches of 8 MiB, which the workers too spread over threads.
    values = np.random.default_rng(0).integers(0, 256, (96, 1 << 18), np.uint8)
    with Dataset.create(tmp_path, {"x": ("u8", values.shape[1:]), "id": "i64"}) as writer:
        writer.append({"x": values, "id": range(96)})
    dataset = Dataset(tmp_path)
    tensorfile.set_threads(2)
    try:
        assert np.array_equal(dataset[::-1]["x"], values[::-1])
        options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
        batches = list(DataLoader(dataset, batch_size=32, shuffle=True, **options))
    finally:
        tensorfile.set_threads(0)
    assert sorted(ids(batches)) == list(range(96))
    for batch in batches:
        assert np.array_equal(batch["x"].numpy(), values[batch["id"].numpy()])


def test_the_loader_fetches_a_batch_in_one_call(dataset):
    keys, reader = [], dataset.select("id")._reader

    class Spy:
        def __getitem__(self, key):
            keys.append(key)
            return reader[key]

    dataset._reader = Spy()
    assert ids(DataLoader(Subset(dataset, [9, 4, 30, 2]), batch_size=3)) == [9, 4, 30, 2]
    assert keys == [[9, 4, 30], [2]]


def test_a_subclass_that_changes_rows_is_not_bypassed(dataset):
    class Doubled(Dataset):
        def __getitem__(self, index):
            return {"id": super().__getitem__(index)["id"] * 2}

    assert ids(DataLoader(Doubled(dataset), batch_size=8)) == list(range(0, 100, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PLAIN + SMALL_FLOATS)
def test_both_collates_keep_every_dtype(tmp_path, name):
    values = sample(name, (4, 3))
    schema = {"x": (name, (3,)), "one": name, "word": "text", "some": (name, (None,))}
    with Dataset.create(tmp_path, schema) as writer:
        some = [values[0, :length] for length in (1, 0, 3, 2)]
        writer.append({"x": values, "one": values[:, 1], "word": list("abcd"), "some": some})
    dataset = Dataset(tmp_path)
    [default] = DataLoader(dataset.select("x", "one", "word"), batch_size=4)
    [padded] = DataLoader(dataset, batch_size=4, collate_fn=PadCollate(schema, pad=1))
    for batch in (default, padded):
        assert batch["x"].dtype == batch["one"].dtype == getattr(torch, name)
        assert (batch["x"].shape, batch["one"].shape) == ((4, 3), (4,))
        assert (raw(batch["x"]), raw(batch["one"])) == (values.tobytes(), values[:, 1].tobytes())
        assert batch["word"] == list("abcd")
    wanted = np.array([[1, 1, 1], [1, 1, 1], [1, 2, 4], [1, 2, 1]]).astype(values.dtype)
    assert (padded["some"].dtype, raw(padded["some"])) == (getattr(torch, name), wanted.tobytes())


def test_padding_and_casting(dataset):
    dtypes = {"tokens": torch.int64, "x": "bf16"}
    collate = PadCollate(dataset.schema, pad={"tokens": -100}, dtypes=dtypes, multiple_of=2)
    rows = [8, 5, 1]
    for batch in (collate(dataset[rows]), collate([dataset[number] for number in rows])):
        assert batch["tokens"].tolist() == [[8, 9, 10, -100], [-100] * 4, [1, -100, -100, -100]]
        assert batch["tokens_lengths"].tolist() == [3, 0, 1]
        assert batch["boxes"][2].tolist() == [[-1, 0], [0, 0]]
        assert batch["x"].tolist() == [row(number)["x"].tolist() for number in rows]
        dtypes = [batch[name].dtype for name in ("tokens", "x", "boxes")]
        assert dtypes == [torch.int64, torch.bfloat16, torch.int16]
        assert batch["blob"] == [row(number)["blob"] for number in rows]
    assert collate(dataset[[0, 15]])["tokens"].shape == (2, 0)
    assert collate([{**dataset[1], "weight": 0.5}])["weight"].tolist() == [0.5]


def test_the_collate_never_wraps_a_number_round(dataset):
    with pytest.raises(ValueError, match="'tokens' cannot be padded with -100 as uint16"):
        PadCollate(SCHEMA, pad=-100)
    with pytest.raises(ValueError, match="column 'boxes'"):
        PadCollate(SCHEMA, dtypes={"boxes": "u8"})(dataset[[4]])
    with pytest.raises(KeyError, match="token"):
        PadCollate(SCHEMA, dtypes={"token": "i64"})


@pytest.mark.parametrize("whole_batches", [False, True])
def test_the_sampler_resumes_from_what_was_consumed_not_prefetched(dataset, whole_batches):
    def start():
        sampler = ResumableSampler(dataset, 4, seed=3)
        given = {"sampler": sampler, "batch_size": None} if whole_batches else {}
        options = {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": True}
        options |= given or {"batch_sampler": sampler}
        return sampler, DataLoader(dataset, collate_fn=PadCollate(SCHEMA), **options)

    sampler, loader = start()
    before = ids(itertools.islice(sampler.track(loader), 3))
    state = json.loads(json.dumps(sampler.state_dict()))
    assert ids(sampler.track(loader)) == Order(50, 3, 0)[12:]

    sampler, loader = start()
    sampler.load_state_dict(state)
    sampler.set_epoch(0)
    assert len(loader) == 10
    assert before + ids(sampler.track(loader)) == list(Order(50, 3, 0))
    assert (sampler.epoch, len(loader)) == (1, 13)
    assert ids(sampler.track(loader)) == list(Order(50, 3, 1))


@pytest.mark.parametrize(("drop_last", "seen"), [(False, 101), (True, 92)])
def test_ranks_share_an_epoch_evenly_and_resume_as_another_number(drop_last, seen):
    def run(ranks, size, state, steps=None):
        shares, states = [], []
        for rank in range(ranks):
            sampler = ResumableSampler(103, size, drop_last=drop_last, rank=rank, ranks=ranks)
            sampler.load_state_dict(state or sampler.state_dict())
            shares.append(list(itertools.islice(sampler.track(sampler), steps)))
            states.append(sampler.state_dict())
        assert all(list(map(len, share)) == list(map(len, shares[0])) for share in shares)
        assert states == [states[0]] * ranks
        return [row for share in shares for batch in share for row in batch], states[0]

    first, state = run(2, 5, None, steps=2)
    rest, state = run(3, 4, state)
    assert sorted(first + rest) == sorted(Order(103, 0)[:seen])
    assert (state["epoch"], state["position"]) == (1, 0)


def test_the_sampler_refuses_to_give_or_take_a_wrong_position(dataset):
    sampler, dataset = ResumableSampler(dataset, 4), dataset.select("id")
    with pytest.raises(ValueError, match="length 50, but the sampler 51"):
        ResumableSampler(51, 4).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="does not take its batches from this sampler"):
        next(sampler.track(DataLoader(dataset)))
    with pytest.raises(ValueError, match="in order"):
        next(sampler.track(DataLoader(dataset, batch_sampler=sampler, in_order=False)))
    next(iter(DataLoader(dataset, batch_sampler=sampler)))
    with pytest.raises(RuntimeError, match="track"):
        sampler.state_dict()


def test_the_example_loads_a_slice_for_each_rank(tmp_path):
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate": (7, 4), "up": (7, 4), "down": (4, 7)}
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    model = {f"model.layers.0.mlp.{name}_proj.weight": w for name, w in weights.items()}
    safetensors.torch.save_file(model | {"model.norm.weight": torch.ones(4)}, tmp_path / "model")
    command = [sys.executable, ROOT / "python/examples/rank_slices.py", tmp_path / "model"]
    result = subprocess.run(command, check=False, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr

    held, outputs = (json.loads(line.partition(":")[2]) for line in result.stdout.splitlines()[-2:])
    x = torch.linspace(-1, 1, 4)
    whole = weights["down"] @ (torch.nn.functional.silu(weights["gate"] @ x) * (weights["up"] @ x))
    assert held == [3 * 4 * 4 + 4, 3 * 3 * 4 + 4]
    torch.testing.assert_close(torch.tensor(outputs), whole)
