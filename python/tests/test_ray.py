"""Against a real Ray cluster of two nodes, which talks to nothing beyond the loopback address."""

import copyreg
import os
import secrets
import signal
import sys
import tempfile

import numpy as np
import pytest
import torch
from helpers import PLAIN, SMALL_FLOATS, address, mapped_file, raw, sample
from manual import PAGES, blocks, needs_ray, run_python
from sample_dataset import SCHEMA, assert_same, batch, write
from tensorfile import Dataset

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Ray runs several nodes only on Linux"),
    pytest.mark.filterwarnings("ignore::tensorfile.ReadOnlyWarning"),
]

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by connecting a socket to a public one, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        # Ray reads these as it is imported. Without a token it would save one in the home folder.
        assert "ray" not in sys.modules
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for name, value in (ENVIRONMENT | own).items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        # Even with the dashboard and usage statistics off, this server asks the clouds' metadata
        # services where it is running, and reports that statistics are off. Nothing here needs it.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        # Importing `tensorfile.ray` changes how this process pickles, which other tests look at.
        patch.setitem(copyreg.dispatch_table, torch.Tensor, None)
        import tensorfile.ray

        tensorfile.ray.register()
        cluster = Cluster()
        try:
            node = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "num_cpus": 1}
            cluster.add_node(**node, resources={"near": 1}, no_monitor=True)
            cluster.add_node(**node, resources={"far": 1})
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
            ray.data.DataContext.get_current().execution_options.preserve_order = True
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def ours(ray):
    import tensorfile.ray

    return tensorfile.ray


def test_importing_the_module_registers_the_reducer(python):
    said = python("""
        import pickle, torch, tensorfile.ray
        tensor, buffers = torch.ones(9), []
        pickled = pickle.dumps(tensor, 5, buffer_callback=buffers.append)
        print(pickle.loads(pickled, buffers=buffers).data_ptr() == tensor.data_ptr())
    """)
    assert said == "True"


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn"])
def test_tensors_leave_the_object_store_with_no_copy(ray, name):
    tensor = torch.rand(512, 512).to(getattr(torch, name))
    reference = ray.put({"weight": tensor})
    first, second = ray.get(reference)["weight"], ray.get(reference)["weight"]
    assert address(first) == address(second) != address(tensor)
    assert "plasma" in mapped_file(first)
    assert (first.dtype, first.shape, raw(first)) == (tensor.dtype, tensor.shape, raw(tensor))


def test_tensors_cross_nodes_both_ways(ray):
    @ray.remote(resources={"far": 1})
    def double(references):
        import tensorfile.ray  # noqa: F401

        first, second = ray.get(references[0]), ray.get(references[0])
        shared = first.data_ptr() == second.data_ptr()
        return shared, ray.get_runtime_context().get_node_id(), first * 2

    tensor = torch.rand(512, 512).bfloat16()
    reference = double.remote([ray.put(tensor)])
    shared, node, doubled = ray.get(reference)
    assert shared and node != ray.get_runtime_context().get_node_id()
    assert address(doubled) == address(ray.get(reference)[2])
    assert torch.equal(doubled, tensor * 2)


def test_the_source_gives_each_part_a_task_and_keeps_to_the_rows_it_saw(ours, tmp_path):
    for part, numbers in enumerate([range(10), range(0), range(10, 14), range(14, 20)]):
        write(tmp_path, numbers, part)
    sources = [ours.DatasetSource(each, ["id"]) for each in (tmp_path, Dataset(tmp_path))]
    write(tmp_path, [99], 0)
    for source in sources:
        for parallelism, lengths in ((1, [10, 4, 6]), (4, [5, 5, 4, 6])):
            tasks = source.get_read_tasks(parallelism)
            assert [task.metadata.num_rows for task in tasks] == lengths
            found = [n for task in tasks for block in task() for n in block["id"].to_pylist()]
            assert found == list(range(20))
    [task] = ours.DatasetSource(Dataset(tmp_path).windows("id", 8)).get_read_tasks(1)
    assert [len(block) for block in task()] == [2]


def test_a_dataset_is_copied_through_ray_data_and_added_to(ray, ours, tmp_path):
    for part, numbers in enumerate([range(1), range(1, 12), range(12, 30)]):
        write(tmp_path / "in", numbers, part)
    rows = ray.data.read_datasource(ours.DatasetSource(tmp_path / "in"), override_num_blocks=3)
    sink = ours.DatasetSink(tmp_path / "out", SCHEMA, append=True)
    rows.write_datasink(sink)
    rows.materialize().write_datasink(sink)
    assert_same(Dataset(tmp_path / "out", verify=True)[:], batch([*range(30)] * 2))
    with pytest.raises(FileExistsError, match="append=True"):
        ours.DatasetSink(tmp_path / "out", SCHEMA)


def test_every_dtype_survives_ray_data(ray, ours, tmp_path):
    schema, rows = {}, {}
    for name in PLAIN + SMALL_FLOATS:
        values = sample(name, (4, 3))
        schema |= {name: name, f"{name} fixed": (name, (3,)), f"{name} ragged": (name, (None,))}
        ragged = [values[0, :length] for length in range(4)]
        rows |= {name: values[:, 1], f"{name} fixed": values, f"{name} ragged": ragged}
    with Dataset.create(tmp_path / "in", schema) as writer:
        writer.append(rows)
    read = ray.data.read_datasource(ours.DatasetSource(tmp_path / "in"), override_num_blocks=1)
    read.materialize().write_datasink(ours.DatasetSink(tmp_path / "out", schema))
    assert_same(Dataset(tmp_path / "out")[:], rows)


def test_the_sink_casts_what_fits_and_refuses_what_does_not(ray, ours, tmp_path):
    schema = {"score": "f16", "tokens": ("u16", (None,)), "boxes": ("i8", (None, 2))}
    good = {"score": 0.5, "tokens": [1, 2], "boxes": [[3, 4]]}
    items = [good, {"score": 2.0, "tokens": [], "boxes": []}]
    sink = ours.DatasetSink(tmp_path / "good", schema, min_rows_per_part=2)
    ray.data.from_items(items).write_datasink(sink)
    dataset = Dataset(tmp_path / "good")
    assert len(dataset.parts) == 1
    assert [{name: value.tolist() for name, value in row.items()} for row in dataset] == items
    for name, value in (("tokens", [70000]), ("score", None)):
        rows = ray.data.from_items([good, good | {name: value}], override_num_blocks=1)
        with pytest.raises(ValueError, match=f"column '{name}'"):
            rows.write_datasink(ours.DatasetSink(tmp_path / name, schema))
        assert len(Dataset(tmp_path / name)) == 0


def test_no_rows_make_an_empty_dataset(ray, ours, tmp_path):
    Dataset.create(tmp_path / "in", SCHEMA).close()
    rows = ray.data.read_datasource(ours.DatasetSource(tmp_path / "in"))
    rows.write_datasink(ours.DatasetSink(tmp_path / "out", SCHEMA))
    assert (len(Dataset(tmp_path / "out")), Dataset(tmp_path / "out").schema) == (0, SCHEMA)


def test_tasks_killed_before_and_after_their_commit_add_no_rows_twice(ray, ours, tmp_path):
    def die_once(moment):
        if not (tmp_path / moment).exists():
            (tmp_path / moment).write_text(str(Dataset(tmp_path / "out").parts[-1].state))
            os.kill(os.getpid(), signal.SIGKILL)

    class Unlucky(ours.DatasetSink):
        def write(self, blocks, ctx):
            def then_die():
                yield from blocks
                die_once("before")

            super().write(then_die() if ctx.task_idx == 0 else blocks, ctx)
            if ctx.task_idx == 1:
                die_once("after")

    # Enough that the first victim leaves rows in its files.
    rows = ray.data.range(900_000, override_num_blocks=3)
    rows.write_datasink(Unlucky(tmp_path / "out", {"id": "i64"}), concurrency=1)
    assert (tmp_path / "before").read_text() == "None"
    assert (tmp_path / "after").read_text() == "{'complete': True}"
    dataset = Dataset(tmp_path / "out", verify=True)
    assert len(dataset.parts) == 3
    assert_same(dataset[:]["id"], np.arange(900_000))


def test_the_manuals_examples_run(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = [(page, block) for page in PAGES for block in blocks(page) if needs_ray(block)]
    assert examples
    for page, block in examples:
        run_python(page, block, {})
