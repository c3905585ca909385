"""The method: contenders take turns in one run, and must all give the same answer."""

import gc
import json
import mmap
import os
import statistics
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

Call = Callable[[], Any]

# torch's threads spin for a while after their work, and would slow whoever is next.
SETTLE_SECONDS = 0.03


class Peer(NamedTuple):
    """Ways to do the work, of which the fastest counts, and how many times as fast we aim to be."""

    calls: Mapping[str, Call]
    target: float | None


def race(
    work: str,
    ours: Call,
    *peers: Peer,
    rounds: int = 9,
    warm_up: bool = True,
    before: Call = lambda: None,
    new_memory: int = 0,
    answer: Callable[[Any], object] = lambda made: made,
) -> None:
    """Times each call once a round. `before` each call, and the `answer` after it, are not timed.

    Answers are compared in the first round, which does not count if it is there to `warm_up`.
    `new_memory` is how many bytes a call fills for the first time, in the page cache or out of it.
    """
    calls = [("tensorfile", ours), *(named for peer in peers for named in peer.calls.items())]
    seconds: dict[str, list[float]] = {name: [] for name, _ in calls}
    answers = {}
    for number in range(warm_up + rounds):
        first = number % len(calls)
        for name, call in calls[first:] + calls[:first]:
            before()
            _claim_from_host(new_memory)
            elapsed, made = _time(call)
            if number == 0:
                answers[name] = answer(made)
            if number >= warm_up:
                seconds[name].append(elapsed)
            del made
        if any(given != answers["tensorfile"] for given in answers.values()):
            raise AssertionError(f"{work}: the contenders disagree: {answers}")

    for peer in peers:
        best = min(peer.calls, key=lambda name: statistics.median(seconds[name]))
        label = best if len(peer.calls) == 1 else f"{best}, the best of {len(peer.calls)}"
        _report(work, label, peer.target, seconds["tensorfile"], seconds[best])


def bound(work: str, found: float, limit: float, unit: str) -> None:
    """Reports a cost that has no peer, and should stay under `limit`."""
    print(f"{work}\n    {found:.1f} {unit} (target under {limit})", flush=True)
    _record({"work": work, "found": found, "limit": limit, "unit": unit})


def crc(array: np.ndarray | torch.Tensor) -> int:
    """A checksum of a row-major array's bytes, to serve as an answer."""
    if isinstance(array, torch.Tensor):
        array = array.view(torch.uint8).numpy()
    return zlib.crc32(array.view(np.uint8).data)


def _claim_from_host(size: int) -> None:
    """Touches memory and frees it again.

    A virtual machine may hand idle memory back to its host, and getting it again takes ten times as
    long as filling it. That would fall on whichever contender happened to come next.
    """
    if size:
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def _time(call: Call) -> tuple[float, Any]:
    time.sleep(SETTLE_SECONDS)
    gc.disable()
    try:
        start = time.perf_counter()
        made = call()
        return time.perf_counter() - start, made
    finally:
        gc.enable()


def _report(
    work: str, peer: str, target: float | None, ours: list[float], theirs: list[float]
) -> None:
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    aim = "" if target is None else f"; target {target}"
    print(
        f"{work}\n    {statistics.median(ratios):.2f}x {peer} "
        f"({min(ratios):.2f} to {max(ratios):.2f}{aim}): "
        f"{statistics.median(ours) * 1e3:.3f} ms against {statistics.median(theirs) * 1e3:.3f} ms",
        flush=True,
    )
    _record({"work": work, "peer": peer, "target": target, "ours": ours, "theirs": theirs})


def _record(line: dict[str, Any]) -> None:
    if path := os.environ.get("BENCH_RESULTS"):
        with open(path, "a") as results:
            print(json.dumps(line), file=results)
