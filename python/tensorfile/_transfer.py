"""Copying many stored tensors into torch tensors that exist, on any device. It imports torch.

Row-major memory on the CPU is filled in place. Everything else goes through a small ring of
buffers, which torch copies from. For a GPU they are pinned, and one is filled while others drain.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch

from . import _native
from ._native import DType, Tensor
from ._types import Progress

Pair = tuple[Tensor, torch.Tensor]

RING_BUFFERS = 3
BUFFER_BYTES = 16 << 20

# About how much is copied between two looks for a signal.
BATCH_BYTES = 64 << 20

# Enough for any dtype, and for a GPU to copy at full speed.
_ALIGNMENT = 256


def copy_all(
    pairs: Iterable[Pair], progress: Progress | None = None, names: Iterable[str] | None = None
) -> None:
    """Copies each tensor of a store, or slice of one, into the torch tensor beside it, as its dtype.

    It checks every pair before it writes any. When it returns, GPUs have finished too. `names` are
    those of the whole model, for the warning about fp8 codes that have scales.
    """
    pairs = list(pairs)
    if problems := [f"{pair[0].name!r}: {why}" for pair in pairs if (why := problem(*pair))]:
        raise ValueError("\n".join(problems))
    copy_checked(pairs, progress, names)


@functools.cache
def _dtype(dtype: torch.dtype) -> DType:
    return DType(dtype)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage holds its elements, as that of a wrapper subclass does not."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _is_packed(source: Tensor, dtype: torch.dtype) -> bool:
    """torch counts pairs of 4-bit floats, where we count each."""
    return dtype.itemsize == 1 and _dtype(dtype).itemsize is None and source.dtype == _dtype(dtype)


def empty_like(source: Tensor, dtype: DType, device: torch.device | str | int) -> torch.Tensor:
    """Somewhere to copy `source` to."""
    target = getattr(torch, "float4_e2m1fn_x2" if dtype == "f4" else dtype.name, None)
    if not isinstance(target, torch.dtype):
        raise TypeError(f"torch has no dtype for {dtype}")
    shape = source.view("u8").shape if _is_packed(source, target) else source.shape
    return torch.empty(shape, dtype=target, device=device)


def problem(source: Tensor, destination: torch.Tensor) -> str | None:
    """Why the copy would fail, if it would. It reads only integers that may not fit."""
    if destination.layout != torch.strided or destination.is_nested or destination.is_quantized:
        return "the destination is sparse, nested or quantized"
    try:
        dtype = _dtype(destination.dtype)
        if _is_packed(source, destination.dtype):
            source, dtype = source.view("u8"), _dtype(torch.uint8)
        if source.shape != destination.shape:
            return shape_problem(source, destination)
        if source.dtype != dtype:
            loader = _native.Loader([(source, dtype)])
            if dtype.kind in ("signed", "unsigned"):
                _read_and_discard(loader, _byte_count(destination))
    except (TypeError, ValueError, OverflowError) as error:
        return str(error)
    if not source.size or destination.is_meta or not _is_plain(destination):
        return None
    if destination.is_contiguous():
        end = destination.storage_offset() + source.size
    else:
        axes = list(zip(destination.shape, destination.stride(), strict=True))
        if any(length > 1 and not stride for length, stride in axes):
            return "the destination repeats its memory, as after expand()"
        end = destination.storage_offset() + 1 + sum((n - 1) * stride for n, stride in axes)
    if destination.untyped_storage().nbytes() < end * destination.element_size():
        return "the destination's storage has been freed"
    return None


def _read_and_discard(loader: _native.Loader, size: int) -> None:
    scratch = torch.empty(min(size, BUFFER_BYTES), dtype=torch.uint8, device="cpu")
    for start in range(0, size, BUFFER_BYTES):
        loader.read([(scratch.data_ptr(), min(BUFFER_BYTES, size - start))])


def shape_problem(source: Tensor, destination: torch.Tensor) -> str:
    return f"the source has the shape {source.shape}, the destination {tuple(destination.shape)}"


def copy_checked(
    pairs: list[Pair], progress: Progress | None = None, names: Iterable[str] | None = None
) -> None:
    """`copy_all`, for pairs that have no `problem`. It empties `pairs`, so that a tensor that has
    to be inflated is freed as soon as it has been copied."""
    for _, destination in pairs:
        # Before writing, so that autograd also notices a load that fails half way.
        torch.autograd.graph.increment_version(destination)
    if names is None:
        names = [source.name or "" for source, _ in pairs]
    loader, destinations = _plan(pairs)
    pairs.clear()
    total, done = sum(map(_byte_count, destinations)), 0
    ring = _Ring([each for each in destinations if _is_plain(each) and not _is_direct(each)])
    try:
        for outs in _batches(destinations, ring):
            loader.read(outs)
            ring.send()
            done += sum(length for _, length in outs)
            if progress is not None and outs:
                progress(done, total)
    finally:
        ring.wait()
    loader.finish(list(names))


def _plan(pairs: list[Pair]) -> tuple[_native.Loader, list[torch.Tensor]]:
    """A loader of the sources in file order, and their destinations."""
    pairs = _without_aliases([pair for pair in pairs if pair[0].size])
    pairs = [pairs[at] for at in _native.file_order([source for source, _ in pairs])]
    loader = _native.Loader([(source, _dtype(each.dtype)) for source, each in pairs])
    return loader, [destination for _, destination in pairs]


def _without_aliases(pairs: list[Pair]) -> list[Pair]:
    """Copies first each source whose memory a destination shares, unless they are the same tensor.

    The tensors of a read-only store are only ever handed out in other mappings.
    """
    if not any(source.writable or source.name is None for source, _ in pairs):
        return pairs

    def span(destination: torch.Tensor) -> tuple[int, int]:
        is_in_memory = destination.is_cpu and _is_plain(destination)
        return _native.addresses(_native.on_host(destination)) if is_in_memory else (0, 0)

    def is_itself(source: Tensor, destination: torch.Tensor) -> bool:
        return (
            _is_direct(destination)
            and source.contiguous
            and source.byte_order == "little"
            and source.dtype == _dtype(destination.dtype)
            and _native.addresses(source) == span(destination)
        )

    def is_written(source: Tensor) -> bool:
        start, end = _native.addresses(source)
        before = bisect.bisect_left(spans, (end,))
        return before > 0 and ends[before - 1] > start

    pairs = [pair for pair in pairs if not is_itself(*pair)]
    spans = sorted(span(destination) for _, destination in pairs)
    ends = list(itertools.accumulate((end for _, end in spans), max))
    return [(source.copy() if is_written(source) else source, each) for source, each in pairs]


def _byte_count(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_direct(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and _is_plain(tensor)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _batches(destinations: list[torch.Tensor], ring: "_Ring") -> Iterator[list[tuple[int, int]]]:
    """The addresses and lengths to fill. Each batch is filled and sent before the next is made."""
    outs: list[tuple[int, int]] = []
    room = BATCH_BYTES
    for destination in destinations:
        if _is_direct(destination):
            address, size = destination.data_ptr(), _byte_count(destination)
            for start in range(0, size, BATCH_BYTES):
                length = min(BATCH_BYTES, size - start)
                if length > room:
                    yield outs
                    outs, room = [], BATCH_BYTES
                outs.append((address + start, length))
                room -= length
        elif _is_plain(destination):
            for piece in _pieces(destination.detach()):
                if not ring.has_room_for(piece):
                    yield outs
                    outs, room = [], BATCH_BYTES
                outs.append(ring.stage(piece))
        else:
            # A subclass decides what a copy means, and may not know how to be sliced.
            whole = torch.empty(destination.shape, dtype=destination.dtype, device="cpu")
            yield [*outs, (whole.data_ptr(), _byte_count(whole))]
            outs, room = [], BATCH_BYTES
            with torch.no_grad():
                destination.copy_(whole)
    yield outs


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that each fit in a buffer, in row-major order."""
    size = _byte_count(tensor)
    if size <= BUFFER_BYTES:
        yield tensor
    elif (rows := BUFFER_BYTES // (size // len(tensor))) > 0:
        yield from torch.split(tensor, rows)
    else:
        for row in tensor.unbind():
            yield from _pieces(row)


class _Event(Protocol):
    def synchronize(self) -> None: ...


def _start_copies(copies: list[tuple[torch.Tensor, torch.Tensor]]) -> list[_Event]:
    """Starts copying to each destination from the buffer beside it. The events say when it is done.

    Copies go on the caller's current stream for their device. So they follow whatever is still using
    the destination, or the memory that torch's allocator gave it, with no further ordering.
    """
    # This mode may write both inference tensors and others.
    with torch.inference_mode():
        for destination, staged in copies:
            destination.copy_(staged, non_blocking=destination.is_cuda)
    gpus = {destination.device for destination, _ in copies if destination.is_cuda}
    return [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]


class _Ring:
    """Buffers that are used in turn, each only once the copies out of it have ended."""

    def __init__(self, destinations: list[torch.Tensor]) -> None:
        self._size = min(BUFFER_BYTES, sum(_byte_count(each) + _ALIGNMENT for each in destinations))
        self._is_pinned = any(destination.is_cuda for destination in destinations)
        self._buffers: list[torch.Tensor] = []
        self._events: list[list[_Event]] = [[] for _ in range(RING_BUFFERS)]
        self._turn = self._used = 0
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def has_room_for(self, piece: torch.Tensor) -> bool:
        return self._used + _byte_count(piece) <= self._size

    def stage(self, piece: torch.Tensor) -> tuple[int, int]:
        """The address and length to fill, which `send` will copy to `piece`."""
        if self._turn == len(self._buffers):
            self._buffers.append(
                torch.empty(self._size, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned)
            )
        self._wait_for(self._turn)
        size = _byte_count(piece)
        staged = self._buffers[self._turn][self._used : self._used + size]
        self._copies.append((piece, staged.view(piece.dtype).view(piece.shape)))
        self._used += size + -size % _ALIGNMENT
        return staged.data_ptr(), size

    def send(self) -> None:
        if self._copies:
            self._events[self._turn] = _start_copies(self._copies)
            # A buffer that was copied at once can be used again while it is still in the cache.
            if self._events[self._turn]:
                self._turn = (self._turn + 1) % RING_BUFFERS
            self._copies, self._used = [], 0

    def wait(self) -> None:
        for turn in range(RING_BUFFERS):
            self._wait_for(turn)

    def _wait_for(self, turn: int) -> None:
        while self._events[turn]:
            self._events[turn].pop().synchronize()
