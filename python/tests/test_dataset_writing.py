import json
import os
import pickle
import threading

import numpy as np
import pytest
import tensorfile
import torch
from helpers import PLAIN, SMALL_FLOATS, sample
from sample_dataset import SCHEMA, assert_same, batch, write
from tensorfile import Dataset


def test_readers_see_rows_once_they_are_committed_and_refreshed(tmp_path):
    with Dataset.create(tmp_path, SCHEMA) as writer:
        writer.append(batch(range(4)))
        dataset = Dataset(tmp_path)
        assert (len(dataset), len(writer), writer.committed) == (0, 4, 0)
        writer.commit()
        assert (len(dataset), dataset.refresh(), len(dataset)) == (0, 4, 4)
        old = dataset.view(3)["x"]
        writer.append(batch(range(4, 3000)))
    assert dataset.refresh() == 2996
    assert_same(dataset[:], batch(range(3000)))
    assert old.tolist() == [3, 1.5, -3]
    assert dataset.schema == writer.schema == SCHEMA


def test_numpy_reads_the_columns(tmp_path):
    write(tmp_path, range(9))
    assert_same(np.array(np.load(tmp_path / "x.npy", mmap_mode="r")), batch(range(9))["x"])
    assert_same(np.load(tmp_path / "tokens.npy"), np.concatenate(batch(range(9))["tokens"]))


def test_an_exception_an_abort_and_a_crash_discard_only_what_was_not_committed(tmp_path, python):
    with pytest.raises(ZeroDivisionError), Dataset.create(tmp_path / "d", {"n": "u8"}) as writer:
        writer.append({"n": [1]})
        writer.commit()
        writer.append({"n": [2]})
        raise ZeroDivisionError
    writer = Dataset.appender(tmp_path / "d")
    writer.append({"n": [3]})
    writer.abort()
    python("""
        import os, tensorfile
        writer = tensorfile.Dataset.appender("d")
        writer.append({"n": [4]})
        writer.commit(state="four")
        writer.append({"n": [5] * 3_000_000})
        os._exit(0)
    """)
    with Dataset.appender(tmp_path / "d") as writer:
        assert (writer.committed, writer.state) == (2, "four")
        writer.append({"n": [6]})
    assert Dataset(tmp_path / "d")[:]["n"].tolist() == [1, 4, 6]


def test_state_is_committed_with_the_rows_and_kept_until_replaced(tmp_path):
    state = {"file": "a.jsonl", "line": 2**70, "done": [1.5, None]}
    with Dataset.create(tmp_path, {"n": "u8"}) as writer:
        assert writer.state is None
        writer.commit(state)
        writer.append({"n": [1]})
        with pytest.raises(TypeError, match="JSON"):
            writer.commit(object())
        assert writer.committed == 0
    assert Dataset(tmp_path).parts == [(None, range(1), state)]
    with Dataset.appender(tmp_path) as writer:
        writer.commit(0)
        assert writer.state == 0


def test_state_that_is_not_json_is_given_as_its_text(tmp_path):
    with Dataset.create(tmp_path, {"n": "u8"}) as writer:
        writer._writer.commit("page 1")
        assert writer.state == "page 1"


def test_parts_are_written_side_by_side_and_joined_by_number(tmp_path):
    writers = {part: Dataset.create(tmp_path, SCHEMA, part=part) for part in (10, "2", np.int8(1))}
    for writer, numbers in zip(writers.values(), (range(5, 9), range(3, 5), range(3)), strict=True):
        writer.append(batch(numbers))
        writer.commit(state=numbers.stop)
        writer.close()
    dataset = Dataset(tmp_path)
    assert dataset.parts == [("1", range(3), 3), ("2", range(3, 5), 5), ("10", range(5, 9), 9)]
    with Dataset.appender(tmp_path, 10) as writer:
        writer.append(batch([9]))
    dataset.refresh()
    assert_same(dataset[:], batch(range(10)))


@pytest.mark.parametrize("name", PLAIN + SMALL_FLOATS)
def test_every_dtype_comes_back(tmp_path, name):
    values = sample(name, (4, 3))
    schema = {"fixed": (values.dtype, (3,)), "ragged": (name, (None,)), "one": getattr(torch, name)}
    rows = {"fixed": values, "ragged": [values[0, :n] for n in range(4)], "one": values[:, 1]}
    with Dataset.create(tmp_path, schema) as writer:
        writer.append(rows)
    dataset = Dataset(tmp_path)
    assert_same(dataset[:], rows)
    assert_same(next(dataset.scan(4)), rows)
    assert_same(dataset[2], {name: column[2] for name, column in rows.items()})


def test_a_batch_takes_many_forms(tmp_path):
    wanted = batch(range(1, 5))
    forms = {
        "id": [range(1, 5), torch.arange(1, 5), list(wanted["id"]), wanted["id"].astype(">i8")],
        "x": [wanted["x"].tolist(), list(wanted["x"]), np.asfortranarray(wanted["x"])],
        "tokens": [[t.tolist() for t in wanted["tokens"]], np.array(wanted["tokens"], object)],
        "boxes": [[b.tolist() for b in wanted["boxes"]], tuple(map(torch.tensor, wanted["boxes"]))],
        "caption": [iter(wanted["caption"]), np.array(wanted["caption"], object)],
        "blob": [list(map(bytearray, wanted["blob"])), list(map(memoryview, wanted["blob"]))],
    }
    with Dataset.create(tmp_path, SCHEMA) as writer:
        writer.append({name: [] for name in SCHEMA})
        for name, values in forms.items():
            for value in values:
                writer.append({**wanted, name: value})
    assert_same(Dataset(tmp_path)[:], batch([1, 2, 3, 4] * sum(map(len, forms.values()))))


def test_plain_numbers_are_kept_exactly(tmp_path):
    with Dataset.create(tmp_path, {"n": "u64", "flag": bool, "word": str}) as writer:
        writer.append({"n": [2**64 - 1, 1], "flag": [True, 0], "word": np.array(["a", "bc"])})
    assert_same(
        Dataset(tmp_path)[:],
        {"n": np.array([2**64 - 1, 1], "u8"), "flag": np.array([True, False]), "word": ["a", "bc"]},
    )


@pytest.mark.parametrize(
    ("name", "rows", "error"),
    [
        ("x", np.zeros((2, 3)), TypeError),
        ("x", np.zeros((2, 4), "f4"), ValueError),
        ("x", np.zeros((3, 3), "f4"), ValueError),
        ("x", [[1, 2, 3], [4, 5]], ValueError),
        ("x", [[1, 2, 3], [4, 5, None]], TypeError),
        ("x", None, TypeError),
        ("id", [1, 2.5], ValueError),
        ("id", [1, 2**63], ValueError),
        ("id", [1, "2"], TypeError),
        ("id", [1, None], ValueError),
        ("tokens", [[1], [65536]], ValueError),
        ("tokens", [[1], [-1]], ValueError),
        ("tokens", [np.zeros(1, "u2"), np.zeros(1, "i8")], TypeError),
        ("tokens", [1, 2], ValueError),
        ("caption", "ab", TypeError),
        ("caption", ["a", b"b"], TypeError),
        ("caption", ["a", "\ud800"], ValueError),
        ("blob", [b"a", 3], TypeError),
        ("extra", [1, 2], KeyError),
    ],
)
def test_a_bad_batch_is_refused_whole_and_names_its_column(tmp_path, name, rows, error):
    with Dataset.create(tmp_path, SCHEMA) as writer:
        with pytest.raises(error, match=name):
            writer.append({**batch([7, 8]), name: rows})
        writer.append(batch([1]))
    assert_same(Dataset(tmp_path)[:], batch([1]))


def test_a_batch_needs_every_column(tmp_path):
    writer = Dataset.create(tmp_path, {"a": "u8", "missed": "u8"})
    with writer, pytest.raises(ValueError, match="missed"):
        writer.append({"a": [1]})


@pytest.mark.parametrize(
    "described", [("f32", (3, None)), ("f32", (-1,)), ("f32", 3), ("f33", ()), ("f32",), object]
)
def test_a_bad_schema_names_its_column_and_creates_nothing(tmp_path, described):
    with pytest.raises((TypeError, ValueError), match="column 'odd'"):
        Dataset.create(tmp_path / "d", {"odd": described})
    assert not os.listdir(tmp_path)


def test_names_stay_inside_the_folder(tmp_path):
    with Dataset.create(tmp_path / "d", {"../up": "u8"}) as writer:
        writer.append({"../up": [5]})
    with pytest.raises(ValueError, match="part"):
        Dataset.create(tmp_path / "e", {"n": "u8"}, part="../up")
    assert os.listdir(tmp_path) == ["d"]
    assert Dataset(tmp_path / "d")[0] == {"../up": 5}


def test_opening_fails_with_the_errors_that_people_catch(tmp_path):
    with pytest.raises(FileNotFoundError):
        Dataset.appender(tmp_path / "absent")
    with Dataset.create(tmp_path, SCHEMA) as writer:
        with pytest.raises(BlockingIOError, match="another appender"):
            Dataset.appender(tmp_path)
        with pytest.raises(TypeError, match="part of its own"):
            pickle.dumps(writer)
    with pytest.raises(ValueError, match="closed"):
        writer.append(batch([1]))
    manifest = json.loads((tmp_path / "dataset.json").read_text())
    with pytest.raises(FileExistsError):
        Dataset.create(tmp_path, SCHEMA)
    with pytest.raises(ValueError, match="should have the columns"):
        Dataset.appender(tmp_path, schema={"id": "i64"})
    assert json.loads((tmp_path / "dataset.json").read_text()) == manifest


def test_threads_share_an_appender(tmp_path):
    def work(start):
        for number in range(start, 200, 4):
            writer.append(batch([number]))

    with Dataset.create(tmp_path, SCHEMA) as writer:
        threads = [threading.Thread(target=work, args=(start,)) for start in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    dataset = Dataset(tmp_path)
    assert_same(dataset[np.argsort(dataset[:]["id"])], batch(range(200)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_neither_commits_nor_discards_its_parents_rows(tmp_path, python):
    said = python("""
        import os, sys, tensorfile
        with tensorfile.Dataset.create("d", {"n": "u8"}) as writer:
            writer.append({"n": [1] * 3_000_000})
            if os.fork() == 0:
                try:
                    writer.commit()
                except ValueError as error:
                    print(error)
                writer.close()
                sys.exit()
            os.wait()
            assert len(tensorfile.Dataset("d")) == 0
    """)
    assert "forked child" in said
    assert tensorfile.Dataset(tmp_path / "d", verify=True)[:]["n"].sum() == 3_000_000
