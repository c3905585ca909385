"""Loading into PyTorch's modules, and reading a `Dataset` with its `DataLoader`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed
from torch.utils.data import Sampler, default_collate

from ._arguments import natural
from ._columns import Column, SchemaLike, cast, parse_schema
from ._load_into import IncompatibleKeys, load_into
from ._native import DType, Tensor, as_tensor
from ._order import WINDOW, Order
from ._types import DTypeLike
from .dataset import Dataset

__all__ = ["IncompatibleKeys", "PadCollate", "ResumableSampler", "load_into"]

_Batch = TypeVar("_Batch")


class ResumableSampler(Sampler[list[int]]):
    """Shuffled batches of row numbers, which resume from the last batch that training consumed.

    A loader asks for batches well before it hands them out, so a sampler cannot tell by itself how
    far training has come. Iterate over `track(loader)`, which counts them as they arrive.

    Give it to a `DataLoader` as `batch_sampler`. Or give it as `sampler`, with `batch_size=None`:
    then batches are never taken apart into rows, which is faster.

    Args:
        dataset: Anything with a length, or the length. It is read once.
        batch_size: The rows in each rank's batch.
        seed: The same on every rank. None keeps the rows in sequence.
        drop_last: Leave out a last batch that is not full.
        rank: By default that of `torch.distributed`, as is `ranks`. Every rank gets the same number
            of rows, so fewer rows than there are ranks may be left out of an epoch.
        block_rows: Shuffle blocks of so many rows, as `Order.in_blocks` does. By default only a
            remote `Dataset` is shuffled so, in blocks of its `block_rows`.
        window: How many blocks each rank draws from at a time.
    """

    # The arguments of `in_blocks`. A loaded state's hold until its epoch ends.
    _own_blocks: dict[str, int] | None = None
    _blocks: dict[str, int] | None = None

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int,
        *,
        seed: int | None = 0,
        drop_last: bool = False,
        rank: int | None = None,
        ranks: int | None = None,
        block_rows: int | None = None,
        window: int = WINDOW,
    ) -> None:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if rank is None and ranks is None:
            rank = torch.distributed.get_rank() if is_distributed else 0
            ranks = torch.distributed.get_world_size() if is_distributed else 1
        if rank is None or ranks is None or not 0 <= rank < ranks:
            raise ValueError(f"there is no rank {rank} among {ranks}")
        self.length = len(dataset) if isinstance(dataset, Sized) else natural("length", dataset)
        self.batch_size = natural("batch_size", batch_size, 1)
        self.seed = None if seed is None else natural("seed", seed)
        self.drop_last, self.rank, self.ranks = drop_last, rank, ranks
        if block_rows is None and isinstance(dataset, Dataset) and dataset.is_remote:
            block_rows = dataset.block_rows
        if block_rows is not None and seed is not None:
            rows, window = natural("block_rows", block_rows, 1), natural("window", window, 1)
            self._own_blocks = {"rows": rows, "window": window, "ranks": ranks}
        self._is_tracking = False
        self._move_to(0, 0)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or about to start."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of `epoch`, unless that is the one under way."""
        if epoch != self._epoch:
            self._move_to(natural("epoch", epoch), 0)

    def track(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        """Yields the rest of this epoch's batches from `loader`, then moves to the next epoch.

        A batch counts as consumed once it is yielded, so save the state after training on it.
        """
        if not getattr(loader, "in_order", True):
            raise ValueError(
                "the loader must deliver batches in order, or no position describes it"
            )
        self._is_tracking, self._has_started, self._lost_count = True, False, False
        try:
            for batch in loader:
                if not self._has_started:
                    raise ValueError("the loader does not take its batches from this sampler")
                left = self._left_after(self._position)
                self._position += min(self.batch_size * self.ranks, len(left))
                yield batch
            self._move_to(self._epoch + 1, 0)
        finally:
            self._is_tracking, self._start = False, self._position

    def state_dict(self) -> dict[str, Any]:
        """Where to resume. It is the same on every rank, and suits any batch size and ranks."""
        if self._lost_count:
            raise RuntimeError(
                "the sampler cannot know how many batches were consumed, as the loader reads "
                "ahead; iterate over sampler.track(loader)"
            )
        place: dict[str, Any] = {"epoch": self._epoch, "position": self._position}
        if self._blocks is not None:
            place["blocks"] = {"version": 1, **self._blocks}
        return {"length": self.length, "seed": self.seed, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass start with the first row that had not been consumed."""
        for name, own in (("length", self.length), ("seed", self.seed)):
            if state[name] != own:
                raise ValueError(
                    f"the state has the {name} {state[name]}, but the sampler {own}, so the order "
                    "would not be the same"
                )
        blocks = state.get("blocks")
        if blocks is not None:
            if blocks["version"] != 1:
                raise ValueError("a later release made this state; upgrade tensorfile")
            blocks = {name: natural(name, blocks[name], 1) for name in ("rows", "window", "ranks")}
        self._move_to(natural("epoch", state["epoch"]), natural("position", state["position"]))
        if self._position:
            self._blocks = blocks

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._blocks = epoch, self._own_blocks
        # Rows of this epoch, over all ranks: consumed so far, and consumed when this pass began.
        self._position: int = position
        self._start = position
        self._lost_count = False

    def _left_after(self, position: int) -> Order:
        order = Order(self.length, self.seed, self._epoch)
        order = (order.in_blocks(**self._blocks) if self._blocks else order).resume(position)
        return order.whole_multiple_of(self.ranks * (self.batch_size if self.drop_last else 1))

    def __iter__(self) -> Iterator[list[int]]:
        self._start, self._has_started = self._position, True
        self._lost_count = not self._is_tracking
        mine, size = self._left_after(self._start).split(self.rank, self.ranks), self.batch_size
        return (mine[start : start + size] for start in range(0, len(mine), size))

    def __len__(self) -> int:
        """The batches in the pass that is under way, or else in the next."""
        return len(range(0, len(self._left_after(self._start)), self.batch_size * self.ranks))


class PadCollate:
    """A `collate_fn` that pads each ragged column to the batch's longest row, and casts columns.

    A ragged column `x` gives a tensor `x`, and `x_lengths` with the length of each row. Text and
    bytes stay lists. It takes a list of rows, or a batch as `dataset[rows]` gives it.

    Args:
        schema: The dataset's.
        pad: What to fill with: one value, or one for each column. The default is 0.
        dtypes: The columns to cast, as in `{"tokens": torch.int64}`. Casting comes before padding,
            and fails for an integer that does not fit.
        multiple_of: Round the padded length up to a multiple of this.
    """

    def __init__(
        self,
        schema: SchemaLike,
        *,
        pad: float | Mapping[str, float] = 0,
        dtypes: "Mapping[str, DTypeLike] | None" = None,
        multiple_of: int = 1,
    ) -> None:
        columns = {column.name: column for column in parse_schema(schema)}
        ragged = [name for name, column in columns.items() if column.kind == "ragged"]
        numeric = [name for name, column in columns.items() if column.kind in ("fixed", "ragged")]
        pads = pad if isinstance(pad, Mapping) else dict.fromkeys(ragged, pad)
        for what, names, known in (("pad", pads, ragged), ("cast", dtypes or {}, numeric)):
            if unknown := [name for name in names if name not in known]:
                raise KeyError(f"cannot {what} the column {unknown[0]!r}, only {known}")
        if taken := [f"{name}_lengths" for name in ragged if f"{name}_lengths" in columns]:
            raise ValueError(f"the column {taken[0]!r} has the name that lengths would be given")

        self._multiple_of = natural("multiple_of", multiple_of, 1)
        self._dtypes = {name: DType(dtype) for name, dtype in (dtypes or {}).items()}
        self._columns = columns
        self._pads = {name: self._pad_bytes(columns[name], pads.get(name, 0)) for name in ragged}

    def _pad_bytes(self, column: Column, pad: float) -> bytes:
        dtype = self._dtypes.get(column.name, column.dtype)
        if dtype.kind == "float":
            return as_tensor([float(pad)]).to(dtype).view("u8").numpy().tobytes()
        try:
            return cast(column._replace(dtype=dtype), pad).tobytes()
        except ValueError:
            raise ValueError(
                f"the column {column.name!r} cannot be padded with {pad} as {dtype}; cast it"
            ) from None

    def __call__(self, batch: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            batch = {name: [row[name] for row in batch] for name in batch[0]}
        collated: dict[str, Any] = {}
        for name, rows in batch.items():
            kind = self._columns[name].kind if name in self._columns else None
            try:
                if kind == "ragged":
                    collated[name], collated[f"{name}_lengths"] = self._padded(name, rows)
                elif kind == "fixed":
                    collated[name] = self._cast(name, _stacked(rows)).torch()
                else:
                    collated[name] = list(rows) if kind else default_collate(list(rows))
            except ValueError as error:
                raise ValueError(f"column {name!r}: {error}") from error
        return collated

    def _cast(self, name: str, array: Any) -> Tensor:
        tensor = as_tensor(array)
        dtype = self._dtypes.get(name, tensor.dtype)
        is_ready = dtype == tensor.dtype and tensor.writable and tensor.contiguous
        return tensor if is_ready else tensor.to(dtype)

    def _padded(self, name: str, rows: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        column, lengths = self._columns[name], [len(row) for row in rows]
        longest = -(-max(lengths, default=0) // self._multiple_of) * self._multiple_of
        dtype = self._dtypes.get(name, column.dtype)
        shape = (len(rows), longest, *column.shape)
        padded = torch.empty(shape, dtype=getattr(torch, dtype.name))
        if padded.numel():
            # As opaque elements, which NumPy copies whatever the dtype.
            element = np.dtype((np.void, padded.element_size()))
            items = as_tensor(np.concatenate(rows)).to(dtype).view("u8").numpy().view(element)
            slots = padded.view(torch.uint8).numpy().view(element)
            slots[...] = np.frombuffer(self._pads[name], element)
            start = 0
            for slot, length in zip(slots, lengths, strict=True):
                slot[:length] = items[start : start + length]
                start += length
        return padded, torch.tensor(lengths, dtype=torch.int64)


def _stacked(rows: Any) -> Any:
    if not isinstance(rows, list):
        return rows
    return torch.stack(rows) if isinstance(rows[0], torch.Tensor) else np.array(rows)
