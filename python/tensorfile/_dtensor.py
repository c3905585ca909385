"""Which parts of a whole tensor a rank's DTensor holds. Nothing here communicates."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ._native import Tensor

if TYPE_CHECKING:
    import torch
    from torch.distributed.tensor import DTensor

Runs = list[range]
"""Positions along one axis of the whole tensor, in the order in which a rank holds them."""


def local_pairs(source: Tensor, destination: DTensor) -> Iterator[tuple[Tensor, torch.Tensor]]:
    """Slices of `source`, each with the part of this rank's shard that it fills."""
    coordinate = destination.device_mesh.get_coordinate()
    if coordinate is None:
        return
    local, axes = destination._local_tensor.detach(), _local_runs(destination, list(coordinate))
    shape = tuple(sum(map(len, runs)) for runs in axes)
    if 0 in shape and not local.numel():
        return
    if shape != local.shape:
        raise ValueError(
            f"this rank's shard has the shape {tuple(local.shape)}, but its placements "
            f"{destination.placements} give {shape}"
        )
    placed = [
        zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in axes
    ]
    for box in itertools.product(*placed):
        within = tuple(slice(start, start + len(run)) for run, start in box)
        yield _sliced(source, [run for run, _ in box]), local[within]


def _local_runs(tensor: DTensor, coordinate: list[int]) -> list[Runs]:
    axes = [[range(length)] for length in tensor.shape]
    for mesh_axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if (axis := getattr(placement, "dim", None)) is None:
            raise ValueError(f"a DTensor with the placement {placement!r} cannot be loaded")
        # A strided shard is a shard of each of several groups. An ordinary one has one group.
        count, ranks = getattr(placement, "split_factor", 1), tensor.device_mesh.size(mesh_axis)
        groups = [_chunk(axes[axis], count, group) for group in range(count)]
        axes[axis] = [run for runs in groups for run in _chunk(runs, ranks, coordinate[mesh_axis])]
    return axes


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """One of `count` chunks as `torch.chunk` cuts them: the last are short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = index * size, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            chunk.append(part)
        start -= len(run)
    return chunk


def _sliced(source: Tensor, box: list[range]) -> Tensor:
    slices = [slice(run.start, run.stop) for run in box]
    block = source.dtype.block_elements
    if not box or not (box[-1].start % block or box[-1].stop % block):
        return source[tuple(slices)]
    # Quantized blocks cannot be cut, so those that the box touches are decoded now.
    skip = box[-1].start % block
    slices[-1] = slice(box[-1].start - skip, box[-1].stop + -box[-1].stop % block)
    return source[tuple(slices)].to("f32")[..., skip : skip + len(box[-1])]
