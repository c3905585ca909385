"""A source and a sink for Ray Data."""

import errno
import functools
import itertools
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped,unused-ignore]
from ray.data import DataContext, Datasink, Datasource, ReadTask
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.datasource import WriteResult
from ray.data.extensions import (
    ArrowPythonObjectArray,
    ArrowTensorArray,
    ArrowVariableShapedTensorArray,
)

from ._appender import Appender
from ._columns import Column, SchemaLike, cast, parse_schema, to_schema
from ._native import local_path
from ._types import StrPath
from .dataset import Dataset

_BLOCK_BYTES = 128 << 20
_SAMPLED_ROWS = 1024
_LOCK_SECONDS = 60


class DatasetSource(Datasource):
    """For `ray.data.read_datasource`: the rows that are committed when the source is made.

    A task reads one part, or a share of one where Ray wants more tasks than there are parts.
    Arrow has no bfloat16 or 8-bit floats, so they come as float32, which holds them exactly.

    Args:
        source: A dataset, or a path that `Dataset` opens. Every node must have it at that path.
        columns: Those to read; by default all.
    """

    def __init__(self, source: StrPath | Dataset, columns: Sequence[str] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        whole = Dataset(source) if columns is None else Dataset(source).select(columns)
        self._row_bytes = _row_bytes(whole)
        self._pieces: list[tuple[Dataset, range]] = []
        parts = [part for part in whole.parts if part.rows]
        if sum(len(part.rows) for part in parts) != len(whole):  # Windows run across parts.
            self._pieces.append((whole, range(len(whole))))
            return
        # The path of a remote dataset has lost its query.
        is_local_path = isinstance(source, str | os.PathLike) and not whole.is_remote
        for part in parts:
            if part.name is None or whole.path is None or not is_local_path:
                self._pieces.append((whole, part.rows))
            else:
                # A task that opened the whole would read the manifests of all the other parts.
                alone = Dataset(os.path.join(whole.path, f"part-{part.name}"))
                self._pieces.append((alone.select(whole.schema), range(len(part.rows))))

    def get_name(self) -> str:
        return "Tensorfile"

    def estimate_inmemory_data_size(self) -> int:
        return self._row_bytes * sum(len(rows) for _, rows in self._pieces)

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        block_bytes = (data_context or DataContext.get_current()).target_max_block_size
        block_rows = max(1, (block_bytes or _BLOCK_BYTES) // self._row_bytes)
        total = sum(len(rows) for _, rows in self._pieces)
        tasks = []
        for dataset, rows in self._pieces:
            count = min(len(rows), max(1, round(parallelism * len(rows) / max(total, 1))))
            ends = [len(rows) * share // max(count, 1) for share in range(count + 1)]
            for start, end in itertools.pairwise(ends):
                share = rows[start:end][:per_task_row_limit]
                metadata = BlockMetadata(
                    num_rows=len(share),
                    size_bytes=len(share) * self._row_bytes,
                    exec_stats=None,
                    input_files=None if dataset.path is None else (dataset.path,),
                )
                read = functools.partial(_read, dataset, share, block_rows)
                tasks.append(ReadTask(read, metadata))
        return tasks


def _comes_as_float32(column: Column) -> bool:
    dtype = column.dtype
    return dtype.kind in ("float", "quantized") and dtype.short_name not in ("f16", "f32", "f64")


def _row_bytes(dataset: Dataset) -> int:
    """An estimate, above zero."""
    sample = slice(None, None, len(dataset) // _SAMPLED_ROWS + 1)
    total = 0.0
    for column in parse_schema(dataset.schema):
        size = math.prod(column.shape) * (
            4 if _comes_as_float32(column) else column.dtype.block_bytes
        )
        is_ragged = column.kind != "fixed" and len(dataset) > 0
        total += 8 + size * dataset.lengths(column.name, sample).mean() if is_ragged else size
    return max(1, math.ceil(total))


def _read(dataset: Dataset, rows: range, block_rows: int) -> Iterator[pa.Table]:
    columns = parse_schema(dataset.schema)
    for start in range(rows.start, rows.stop, block_rows):
        block = slice(start, min(start + block_rows, rows.stop))
        yield pa.table({column.name: _to_arrow(dataset, column, block) for column in columns})


def _to_arrow(dataset: Dataset, column: Column, rows: slice) -> pa.Array:
    name = column.name
    if column.kind in ("text", "bytes"):
        strings = dataset.select(name)[rows][name]
        return pa.array(strings, pa.large_string() if column.kind == "text" else pa.large_binary())
    items = dataset.gather(name, rows, dtype="f32" if _comes_as_float32(column) else None)
    is_ragged = column.kind == "ragged"
    values: Any = np.split(items, dataset.lengths(name, rows).cumsum()[:-1]) if is_ragged else items
    if column.dtype.kind in ("complex", "opaque"):
        return ArrowPythonObjectArray.from_objects(values)
    if is_ragged:
        return ArrowVariableShapedTensorArray.from_numpy(values)
    return ArrowTensorArray.from_numpy(items) if column.shape else pa.array(items)


class DatasetSink(Datasink[None]):
    """For `write_datasink`: each task writes one part, and commits it whole or not at all.

    A task that is run again after its commit adds nothing. If the job fails, the parts that were
    committed stay.

    Args:
        path: The dataset's folder, which every node must share.
        schema: As for `Dataset.create`. Numbers are cast to it, integers only if they fit.
        append: Add parts to a dataset that exists, rather than raise `FileExistsError`.
        min_rows_per_part: Have Ray give each task about this many rows at least.
    """

    def __init__(
        self,
        path: StrPath,
        schema: SchemaLike,
        *,
        append: bool = False,
        min_rows_per_part: int | None = None,
    ) -> None:
        self._path = os.path.join(os.getcwd(), local_path(path))
        self._columns = parse_schema(schema)
        self._append = append
        self._min_rows = min_rows_per_part
        self._job: str | None = None
        self._new_job_name()  # A dataset in the way is refused before any work is done.

    def get_name(self) -> str:
        return "Tensorfile"

    @property
    def min_rows_per_write(self) -> int | None:
        return self._min_rows

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        self._job = self._new_job_name()

    def _new_job_name(self) -> str:
        """A name that sorts after those of earlier jobs, and that no other job has."""
        earlier = 0
        if os.path.exists(os.path.join(self._path, "dataset.json")):
            if not self._append:
                raise FileExistsError(
                    errno.EEXIST, "there is a dataset here; append=True adds to it", self._path
                )
            earlier = len(Dataset(self._path).parts)
        return f"{earlier}-{uuid.uuid4().hex[:12]}"

    def write(self, blocks: Iterable[Any], ctx: Any) -> None:
        with self._open_part(ctx.task_idx) as part:
            if part.state is None:
                for block in map(BlockAccessor.for_block, blocks):
                    if block.num_rows():
                        part.append(self._to_batch(block))
                part.commit(state={"complete": True})

    def on_write_complete(self, write_result: WriteResult[None]) -> None:
        if self._job is None:  # With no rows there was no task to create the dataset.
            self.on_write_start()
            self._open_part(0).close()
        self._job = None

    def _open_part(self, task: int) -> Appender:
        if self._job is None:
            raise RuntimeError("Ray started a write task before it called on_write_start")
        # An attempt that Ray has given up on may not be dead yet.
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                schema = to_schema(self._columns)
                return Dataset.appender(self._path, f"{self._job}-{task}", schema=schema)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _to_batch(self, block: BlockAccessor) -> dict[str, Any]:
        if isinstance(table := block.to_block(), pa.Table):
            for name in table.column_names:
                if table[name].null_count:
                    raise ValueError(f"column {name!r} has nulls, which a dataset cannot hold")
        batch: dict[str, Any] = dict(block.to_numpy())
        for column in self._columns:
            if column.kind in ("fixed", "ragged") and (rows := batch.get(column.name)) is not None:
                batch[column.name] = _cast_rows(column, rows)
        return batch


def _cast_rows(column: Column, rows: np.ndarray[Any, Any]) -> Any:
    """Ray does not keep dtypes: a Python `int` becomes int64, and a list one object a row."""
    if not rows.dtype.hasobject:
        return cast(column, rows)
    nested = (row.tolist() if getattr(row, "dtype", None) == np.object_ else row for row in rows)
    return [cast(column, row) if np.size(row) or np.ndim(row) > 1 else [] for row in nested]
