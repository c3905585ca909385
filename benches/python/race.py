"""The method: contenders take turns in one run, and must all give the same answer."""

import gc
import json
import mmap
import multiprocessing
import os
import statistics
import time
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Call = Callable[[], Any]
Made = TypeVar("Made")

# torch's threads spin for a while after their work, and would slow whoever is next.
SETTLE_SECONDS = 0.03


# A contender this much slower than the best of its kind, twice, is given no further turns.
HOPELESS = 1.5


class Peer(NamedTuple):
    """Ways to do the work, of which the fastest counts, and how many times as fast we aim to be.

    A `ceiling` is no library, but does the least that any must.
    """

    calls: Mapping[str, Call]
    target: float | None
    ceiling: bool = False


def race(
    work: str,
    ours: Call,
    *peers: Peer,
    rounds: int = 9,
    warm_up: bool = True,
    before: Call = lambda: None,
    new_memory: int = 0,
    new_process: bool = False,
    answer: Callable[[Any], object] = lambda made: made,
) -> None:
    """Times each call once a round. `before` each call, and the `answer` after it, are not timed.

    Answers are compared in the first round, which does not count if it is there to `warm_up`.
    `new_memory` is how many bytes a call fills for the first time, in the page cache or out of it.
    With `new_process`, each turn is taken `in_child`.
    """

    def turn(call: Call, is_checked: bool) -> tuple[float, object]:
        before()
        _claim_from_host(new_memory)
        elapsed, made = _time(call)
        return elapsed, answer(made) if is_checked else None

    calls = {"tensorfile": ours} | {name: it for peer in peers for name, it in peer.calls.items()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(warm_up + rounds):
        first, answers = number % len(calls), {}
        for name in [*calls][first:] + [*calls][:first]:
            take = partial(turn, calls[name], number == 0)
            elapsed, answers[name] = in_child(take) if new_process else take()
            seconds[name].append(elapsed)
        if any(given != answers["tensorfile"] for given in answers.values()):
            raise AssertionError(f"{work}: the contenders disagree: {answers}")
        for peer in peers if number == 1 else ():
            fastest = {name: min(seconds[name]) for name in peer.calls}
            for name in peer.calls:
                if fastest[name] > HOPELESS * min(fastest.values()):
                    del calls[name]

    counted = {name: seconds[name][warm_up:] for name in calls}
    for peer in peers:
        best = min(peer.calls.keys() & calls, key=lambda name: statistics.median(counted[name]))
        label = best if len(peer.calls) == 1 else f"{best}, the best of {len(peer.calls)}"
        _report(work, label, peer, counted["tensorfile"], counted[best])


def in_child(call: Callable[[], Made]) -> Made:
    """Calls it in a forked process. torch's threads do not survive that, so none may have begun."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(call()))
    child.start()
    sender.close()
    try:
        made: Made = results.recv()
        return made
    finally:
        child.join()


def section(title: str) -> None:
    """Says under which heading the results that follow are published."""
    _record({"section": title})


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


def _report(work: str, label: str, peer: Peer, ours: list[float], theirs: list[float]) -> None:
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    aim = "" if peer.target is None else f"; target {peer.target}"
    print(
        f"{work}\n    {statistics.median(ratios):.2f}x {label} "
        f"({min(ratios):.2f} to {max(ratios):.2f}{aim}): "
        f"{statistics.median(ours) * 1e3:.3f} ms against {statistics.median(theirs) * 1e3:.3f} ms",
        flush=True,
    )
    row = {"work": work, "peer": label, "target": peer.target, "ceiling": peer.ceiling}
    _record({**row, "ours": ours, "theirs": theirs})


def _record(line: dict[str, Any]) -> None:
    if path := os.environ.get("BENCH_RESULTS"):
        with open(path, "a") as results:
            print(json.dumps(line), file=results)
