"""The order that shuffles blocks, and the sampler that uses it."""

import json
import pickle
from pathlib import Path

import pytest
from tensorfile import Order
from tensorfile.torch import ResumableSampler

PINNED = Path(__file__).parents[2] / "tests/dataset/fixtures/block_order_v1.json"


def test_the_order_is_that_of_version_1_and_pickles():
    for length, keys, sizes, position, rows in json.loads(PINNED.read_text())["cases"]:
        order = Order(length, *keys).in_blocks(*sizes).resume(position)
        assert pickle.loads(pickle.dumps(order))[: len(rows)] == rows


@pytest.mark.parametrize(
    ("order", "rows", "words"),
    [(Order(9), 2, "seed"), (Order(9, 1).resume(1), 2, "first"), (Order(9, 1), 0, "one row")],
)
def test_blocks_that_mean_nothing_are_refused(order, rows, words):
    with pytest.raises(ValueError, match=words):
        order.in_blocks(rows)


def sampler(rank, ranks, **options):
    return ResumableSampler(2400, 10, rank=rank, ranks=ranks, **options)


def rows_of(sampler):
    return [row for batch in sampler.track(sampler) for row in batch]


@pytest.mark.parametrize("options", [{"block_rows": 20, "window": 4}, {}])
def test_a_sampler_finishes_an_epoch_in_the_order_that_it_began(options):
    seen = []
    for rank in range(4):
        first = sampler(rank, 4, block_rows=20, window=4)
        for _, batch in zip(range(6), first.track(first), strict=False):
            seen += batch
    assert len({row // 20 for row in seen}) <= 4 * 5
    state = json.loads(json.dumps(first.state_dict()))
    for rank in range(3):
        later = sampler(rank, 3, **options)
        later.load_state_dict(state)
        seen += rows_of(later)
    assert sorted(seen) == list(range(2400))

    fresh = sampler(2, 3, **options)
    fresh.set_epoch(1)
    assert rows_of(later) == rows_of(fresh)
    with pytest.raises(ValueError, match="upgrade"):
        later.load_state_dict(state | {"blocks": {"version": 2}})
