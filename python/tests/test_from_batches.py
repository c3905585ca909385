"""`Dataset.from_batches`, with the batches of NumPy, PyTorch, pyarrow and pandas."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensorfile import Dataset, DType

ROWS = {
    "n": [1, 2, 3, 4],
    "real": [0.5, 1.5, 2.5, 3.5],
    "flag": [True, False, False, True],
    "text": ["a", "", "é", "d"],
    "blob": [b"\xff", b"", b"c", b"d"],
    "tokens": [[], [1, 2], [3], []],
    "boxes": [[[1.0, 2.0]], [], [], []],
    "meta": [{"id": number, "tag": "x"} for number in range(4)],
}
SCHEMA = {
    "n": (DType("i64"), ()),
    "real": (DType("f64"), ()),
    "flag": (DType("bool"), ()),
    "text": "text",
    "blob": "bytes",
    "tokens": (DType("i64"), (None,)),
    "boxes": (DType("f64"), (None, 2)),
    "meta.id": (DType("i64"), ()),
    "meta.tag": "text",
}


def plain(dataset):
    def values(rows):
        return [row.tolist() if hasattr(row, "tolist") else row for row in rows]

    return {name: values(rows) for name, rows in dataset[:].items()}


def parquet(folder):
    pq.write_table(pa.table(ROWS), folder / "rows.parquet")
    return pq.ParquetFile(folder / "rows.parquet").iter_batches(2)


SOURCES = {
    "lists": lambda _: ({k: v[at : at + 2] for k, v in ROWS.items()} for at in (4, 0, 2)),
    "arrow": lambda _: pa.table(ROWS).to_batches(2),
    "arrow tables": lambda _: [pa.table(ROWS).slice(at, 2) for at in (4, 0, 2)],
    "one table": lambda _: pa.table(ROWS),
    "parquet": parquet,
    "pandas": lambda _: [pd.DataFrame(ROWS).iloc[at : at + 2] for at in (0, 2)],
    "pandas from arrow": lambda _: pa.table(ROWS).to_pandas(),
    "pandas over arrow": lambda _: pa.table(ROWS).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_dataset(tmp_path, source):
    dataset = Dataset.from_batches(tmp_path / "ds", SOURCES[source](tmp_path))
    expected = {name: rows for name, rows in ROWS.items() if name != "meta"}
    assert dataset.schema == SCHEMA
    assert plain(dataset) == expected | {"meta.id": [0, 1, 2, 3], "meta.tag": ["x"] * 4}


def test_arrays_make_fixed_columns_of_their_own_dtype(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    first = {
        "numpy": x,
        "torch": torch.from_numpy(x).bfloat16().requires_grad_(),
        "each": [torch.ones(1, dtype=torch.int16), torch.ones(2, dtype=torch.int16)],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(x),
        "list": pa.array(x.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
        "coded": pa.array(["a", "b"]).dictionary_encode(),
    }
    second = first | {"numpy": first["torch"], "torch": x.astype(">f8"), "each": np.ones((2, 3))}
    dataset = Dataset.from_batches(tmp_path / "ds", [first, second])
    fixed = (DType("f32"), (2, 3))
    assert dataset.schema == dict.fromkeys(["numpy", "tensor", "list"], fixed) | {
        "torch": (DType("bf16"), (2, 3)),
        "each": (DType("i16"), (None,)),
        "coded": "text",
    }
    for name in ("numpy", "torch", "tensor", "list"):
        assert dataset.gather(name, slice(None), dtype="f32").tolist() == x.tolist() * 2
    assert dataset.lengths("each").tolist() == [1, 2, 3, 3]
    assert Dataset.from_batches(tmp_path / "bare", [x, x])[2:]["data"].tolist() == x.tolist()


def test_a_schema_overrides_some_columns(tmp_path):
    batch = pa.table({"v": [[1.0, 2.0]], "ids": [[7]], "at": pa.array([5], pa.timestamp("s"))})
    schema = {"v": ("f16", (2,)), "at": "i64"}
    dataset = Dataset.from_batches(tmp_path / "ds", [batch], schema)
    assert dataset.schema["v"] == (DType("f16"), (2,))
    assert plain(dataset) == {"v": [[1.0, 2.0]], "ids": [[7]], "at": [5]}
    assert len(Dataset.from_batches(tmp_path / "none", [], schema)) == 0
    wide = Dataset.from_batches(tmp_path / "wide", [{"x": [1, 2**63 + 1]}], {"x": "u64"})
    assert plain(wide) == {"x": [1, 2**63 + 1]}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (np.uint8([1]), np.int64([256]), "has 256"),
        (np.uint8([1]), torch.tensor([-1]), "has -1"),
        (np.uint64([1]), pa.array([-1]), "has -1"),
        ([1], [1.5], "has 1.5"),
        ([np.uint16([1])], pa.array([[70_000]]), "has 70000"),
        (np.float16([1]), [1e6], "has 1000000"),
        (np.float32([1]), pd.Series([1e300]), "has 1e"),
        (np.float32([1]), [2**40 + 1], "has 1099511627777"),
        ([[2**63 + 1], [-1]], [[1]], "has 9223372036854775809"),
        ([1], [None], "nulls"),
        (["a"], ["a", None], "nulls"),
        ([1], pa.array([1, None]), "nulls"),
        ([[1.0]], pa.array([[1.0, None]]), "nulls"),
        ([1.0], pd.Series([1.0, None], dtype="Float64"), "nulls"),
        ([1], ["a"], "has text"),
        (np.ones((1, 2)), pa.array([[1.0], [1.0, 2.0]]), "differ in length"),
        (np.ones((1, 2)), np.ones((1, 3)), "each row must be"),
        ([1], pa.array([["a"]]), "lists of strings"),
        (np.array([1], "M8[s]"), [1], "'i64'"),
        ([[]], [[1]], "only empty rows"),
    ],
)
def test_what_does_not_fit_is_refused_and_leaves_nothing(tmp_path, first, second, message):
    with pytest.raises((ValueError, TypeError), match=message) as raised:
        Dataset.from_batches(tmp_path / "ds", [{"column": first}, {"column": second}])
    assert "'column'" in str(raised.value).replace('"', "'")
    assert not (tmp_path / "ds").exists()


def test_a_dataset_in_the_way_is_kept(tmp_path):
    Dataset.from_batches(tmp_path / "ds", [{"x": [1]}])
    with pytest.raises(FileExistsError):
        Dataset.from_batches(tmp_path / "ds", [{"x": [2]}])
    assert plain(Dataset(tmp_path / "ds")) == {"x": [1]}


def test_an_empty_folder_can_be_tried_again(tmp_path):
    with pytest.raises(ValueError, match=r"has 0\.5"):
        Dataset.from_batches(tmp_path, [{"x": [1]}, {"x": [0.5]}])
    assert list(tmp_path.iterdir()) == []
    assert plain(Dataset.from_batches(tmp_path, [{"x": [0.5]}, {"x": [1]}])) == {"x": [0.5, 1]}


def test_times_of_two_units_are_not_mixed(tmp_path):
    batches = [{"t": np.array([1], "M8[s]")}, {"t": pa.array([1000], pa.timestamp("ms"))}]
    with pytest.raises(ValueError, match=r"both datetime64\[s\] and datetime64\[ms\]"):
        Dataset.from_batches(tmp_path / "ds", batches, {"t": "i64"})


def test_a_table_of_only_empty_lists_fits_a_ragged_column(tmp_path):
    batches = [pa.table({"ids": rows}) for rows in ([[1]], [[], []])]
    assert plain(Dataset.from_batches(tmp_path / "ds", batches)) == {"ids": [[1], [], []]}


def test_the_rows_of_a_hugging_face_dataset_are_not_taken_for_batches(tmp_path):
    source = datasets.Dataset.from_dict({"ids": [[1, 2], [3]]}).select([1, 0])
    for name, rows in {"table": source, "stream": source.to_iterable_dataset()}.items():
        assert plain(Dataset.from_batches(tmp_path / name, rows)) == {"ids": [[3], [1, 2]]}
