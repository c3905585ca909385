"""Saves in the background: their futures, their order, and what happens at a fork and at exit.

Each save has two threads. The extension's waits for earlier saves, writes and commits, all without
the GIL. A Python thread watches it, reports its progress and completes its future.
"""

import concurrent.futures
import math
import os
import re
import threading
import time
import warnings
import weakref
from typing import TYPE_CHECKING, NamedTuple

from ._native import BackgroundSave
from ._types import Progress, Tree
from ._warnings import TensorfileWarning, category_of, note_commit, user_frame

if TYPE_CHECKING:
    from ._io import Settings

# A new save first waits while so many are pending, or while two or more hold so many bytes.
_MOST_SAVES = 64
_MOST_BYTES = 256 << 20

_POLL_SECONDS = 0.05
_INDEX = re.compile(r"(\.\w+)\.index(\.[^/\\]+)?\.json$")


class SaveFuture(concurrent.futures.Future[None]):
    """Warns of a failure that nobody has asked for, when it is dropped or the program ends."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._unseen: BaseException | None = None
        frame, _ = user_frame()
        module = frame.f_globals.get("__name__", "<unknown>")
        self._caller = frame.f_code.co_filename, frame.f_lineno, module

    def result(self, timeout: float | None = None) -> None:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # The exception's traceback refers to this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        # A wait for a lock misses Ctrl-C on Windows, and a signal that another thread receives.
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            concurrent.futures.wait([self], min(left, _POLL_SECONDS))
        error = super().exception(0)
        self._unseen = None
        return error

    def __del__(self) -> None:
        self._warn_if_unseen()

    def _warn(self, message: str, category: type[Warning]) -> None:
        """Warns at the line that called `save_async`."""
        warnings.warn_explicit(message, category, *self._caller)

    def _warn_if_unseen(self) -> None:
        error, self._unseen = self._unseen, None
        if error is None:
            return
        message = f"save_async to {self._path!r} failed with {type(error).__name__}: {error}"
        try:
            self._warn(message, TensorfileWarning)
        except TensorfileWarning as warning:
            # A filter made it an error, which at exit would keep Python from joining other threads.
            warnings.showwarning(warning, TensorfileWarning, *self._caller[:2])


class _Pending(NamedTuple):
    save: BackgroundSave
    names: frozenset[str]


_lock = threading.RLock()
_pending: list[_Pending] = []
_futures: weakref.WeakSet[SaveFuture] = weakref.WeakSet()
_watchers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_is_exiting = False


def start(path: str, tree: Tree, settings: "Settings", progress: Progress | None) -> SaveFuture:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not a {type(progress).__name__}")
    _wait_for_room()
    save, names, future = BackgroundSave(path, tree, settings), _names(path), SaveFuture(path)
    future.set_running_or_notify_cancel()
    # Not a daemon, so that the interpreter waits for it.
    watcher = threading.Thread(
        target=_watch, name="tensorfile-save", args=(save, future, progress), daemon=False
    )
    with _lock:
        earlier = _earlier(names)
        try:
            _pending.append(_Pending(save, names))
        finally:
            save.start(earlier)  # Even after Ctrl-C, since later saves will wait for this one.
        _futures.add(future)
        is_watched = not _is_exiting and _try_to_start(watcher)
    if not is_watched:
        watcher.run()
        if _is_exiting:
            future._warn_if_unseen()
    return future


def wait_for_saves_to(path: str) -> None:
    """Waits until what `save_async` has begun for `path` has ended, so that a write comes after."""
    if _unfinished():
        for save in _earlier(_names(path)):
            while not save.wait():
                pass


def _unfinished() -> list[_Pending]:
    with _lock:
        _pending[:] = [pending for pending in _pending if not pending.save.has_ended]
        return _pending.copy()


def _earlier(names: frozenset[str]) -> list[BackgroundSave]:
    return [pending.save for pending in _unfinished() if pending.names & names]


def _names(path: str) -> frozenset[str]:
    """The files that `path` may stand for. One too many only makes a save wait needlessly."""
    path = os.fsdecode(path)
    plain = _INDEX.sub(r"\2\1", path)
    files = path, plain, os.path.join(path, "model.safetensors")
    return frozenset(os.path.realpath(file).casefold() for file in files)


def _wait_for_room() -> None:
    while len(saves := [pending.save for pending in _unfinished()]) >= 2:
        if len(saves) < _MOST_SAVES and sum(save.nbytes for save in saves) < _MOST_BYTES:
            return
        saves[0].wait()


def _try_to_start(watcher: threading.Thread) -> bool:
    try:
        watcher.start()
    except RuntimeError:
        return False  # The system refused a thread.
    _watchers.add(watcher)
    return True


def _watch(save: BackgroundSave, future: SaveFuture, progress: Progress | None) -> None:
    error = _follow(save, progress)
    try:
        given = save.outcome()
    except Exception as failure:  # noqa: BLE001  The future raises it.
        # A traceback would refer to the future, which then could not warn as soon as it is dropped.
        error = error or failure.with_traceback(None)
    else:
        for target, message in given:
            try:
                future._warn(message, category_of(target))
            except Exception as warning:  # noqa: BLE001  A filter made it an error.
                error = error or warning
        if error is not None:
            note_commit(error)
    if error is None:
        future.set_result(None)
    else:
        future._unseen = error
        future.set_exception(error)


def _follow(save: BackgroundSave, progress: Progress | None) -> BaseException | None:
    """Reports progress until the save ends. An exception cancels the save, and is returned."""
    raised, reported, has_ended = None, 0, False
    while not has_ended:
        try:
            has_ended = save.wait()
            done, total = save.progress
            if progress is not None and raised is None and done > reported:
                reported = done
                progress(done, total)
        except BaseException as error:  # noqa: BLE001
            raised = error
            save.cancel()
    return raised


def _at_exit() -> None:
    """Later saves, as from an `atexit` function, block: nothing would wait for them."""
    global _is_exiting
    with _lock:
        _is_exiting = True
        watchers, futures = list(_watchers), list(_futures)
    for watcher in watchers:
        watcher.join()
    for future in futures:
        future._warn_if_unseen()


def _in_child() -> None:
    """The threads were not forked. The parent finishes its saves, and reports their failures."""
    global _lock
    _lock = threading.RLock()
    for future in list(_futures):
        future._unseen = None
        # The watcher may have held this lock.
        future._condition = threading.Condition()
        if not future.done():
            concurrent.futures.Future.__init__(future)  # Forgets the parent's callbacks.
            future.set_exception(RuntimeError("this save belongs to the parent process"))
    _pending.clear()
    _futures.clear()
    _watchers.clear()


try:
    # As in `concurrent.futures`. A child of `multiprocessing` runs these, but not those of `atexit`.
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined,unused-ignore]
except RuntimeError:
    _is_exiting = True
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
