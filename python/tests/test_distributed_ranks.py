"""`tensorfile.distributed` on several gloo ranks, some of which are killed."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import safetensors.torch
import tensorfile
import torch
import torch._dynamo  # Optimizers import it, which each rank would otherwise do for itself.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Launcher
from tensorfile.distributed import Reader, Writer
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MANIFEST = "tensorfile-checkpoint.json"
SHAPES = {"uneven": (7, 5), "short": (1, 3), "tall": (4, 1), "none": (0, 2), "thin": (3, 0)}


@pytest.fixture(scope="module")
def ranks():
    launcher = Launcher()
    yield launcher
    launcher.close()


def shard_names(count):
    return [f"shard-{rank + 1:05}-model-00001-of-00001.safetensors" for rank in range(count)]


def whole(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def sharded(seed, mesh_shape=None, placements=None):
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),))
    return {
        name: distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)
        for name, tensor in whole(seed).items()
    } | {"seed": seed}


def assert_holds(folder, seed):
    state = whole(0) | {"seed": None}
    dcp.load(state, storage_reader=Reader(folder), no_dist=True)
    assert state.pop("seed") == seed
    torch.testing.assert_close(state, whole(seed), rtol=0, atol=0)


def save(folder, seed, *layout):
    dcp.save(sharded(seed, *layout), storage_writer=Writer(folder))


def save_with_torch(folder, seed):
    dcp.save(sharded(seed), checkpoint_id=folder)


def load(folder, seed, *layout):
    state, expected = sharded(0, *layout), sharded(seed, *layout)
    dcp.load(state, storage_reader=Reader(folder))
    assert state["seed"] == seed
    for name in SHAPES:
        assert torch.equal(state[name].to_local(), expected[name].to_local()), name


class Killer(Writer):
    """Kills one rank at one step of a save."""

    def __init__(self, path, victim, step):
        super().__init__(path)
        self.doom = victim, step

    def reach(self, step):
        if (dist.get_rank(), step) == self.doom:
            os.kill(os.getpid(), signal.SIGKILL)

    def write_data(self, plan, planner):
        resolve, calls = planner.resolve_data, iter(range(1000))
        planner.resolve_data = lambda item: self.reach(f"chunk {next(calls)}") or resolve(item)
        results = super().write_data(plan, planner)
        self.reach("written")
        return results

    def finish(self, metadata, results):
        self.reach("gathered")
        super().finish(metadata, results)
        self.reach("committed")


class Training:
    """A model whose shards are uneven on two and three ranks, and some of them empty."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (self.model[0], self.model[2], self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05, betas=(0.8, 0.9))
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)

    def step(self):
        generator = torch.Generator().manual_seed(self.scheduler.last_epoch)
        inputs = torch.randn(12, 5, generator=generator).chunk(dist.get_world_size())
        inputs = inputs[dist.get_rank()]
        loss = (self.model(inputs)[:, 0] - inputs.sum(1).sin()).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        total = loss.detach()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.scheduler.load_state_dict(state["scheduler"])


def train_unbroken():
    training = Training()
    return [training.step() for _ in range(9)]


def train_until_killed(folder):
    training = Training()
    for writer in (Writer(folder), Killer(folder, 1, "chunk 3")):
        for _ in range(3):
            training.step()
        dcp.save({"training": training}, storage_writer=writer)


def resume(folder):
    training = Training()
    dcp.load({"training": training}, storage_reader=Reader(folder))
    assert training.optimizer.param_groups[0]["betas"] == (0.8, 0.9)
    losses = [training.step() for _ in range(6)]
    dcp.save({"training": training}, storage_writer=Writer(folder))
    return losses


def test_fsdp_is_killed_during_a_save_and_resumes_on_fewer_ranks(ranks, tmp_path):
    unbroken = ranks(3, train_unbroken)[0]
    statuses, errors = ranks.statuses(3, train_until_killed, tmp_path)
    assert statuses == [1, -signal.SIGKILL, 1], errors
    assert ranks(2, resume, tmp_path)[0] == pytest.approx(unbroken[3:], rel=1e-5)
    assert sorted(os.listdir(tmp_path)) == [*shard_names(2), MANIFEST]


def save_until_killed(folder, victim, step):
    dcp.save(sharded(2), storage_writer=Killer(folder, victim, step))


@pytest.mark.parametrize(
    ("older", "victim", "step"),
    [
        (save, 0, "chunk 1"),
        (save, 1, "written"),
        (save, 0, "gathered"),
        (save, 0, "committed"),
        (save_with_torch, 0, "gathered"),
        (save_with_torch, 0, "committed"),
    ],
)
def test_a_killed_save_leaves_one_whole_checkpoint(ranks, tmp_path, older, victim, step):
    (tmp_path / "notes.txt").write_text("mine")
    ranks(3, older, tmp_path, 1)
    before = sorted(os.listdir(tmp_path))
    statuses, errors = ranks.statuses(2, save_until_killed, tmp_path, victim, step)
    assert statuses[victim] == -signal.SIGKILL, errors

    seed, names = (
        (2, ["notes.txt", *shard_names(2), MANIFEST]) if step == "committed" else (1, before)
    )
    assert_holds(tmp_path, seed)
    tensorfile.repair(tmp_path)
    assert_holds(tmp_path, seed)
    assert sorted(os.listdir(tmp_path)) == names


def fail_on_one_rank_and_save_again(folder):
    save(folder, 1)
    failed = Writer(folder)
    state = sharded(2) | ({"hook": lambda: None} if dist.get_rank() == 1 else {})
    with pytest.raises(dcp.CheckpointException, match="'hook' cannot be saved"):
        dcp.save(state, storage_writer=failed)
    load(folder, 1)
    save(folder, 3)


def test_a_failure_on_one_rank_fails_all_and_the_next_save_clears_up(ranks, tmp_path):
    ranks(2, fail_on_one_rank_and_save_again, tmp_path)
    assert_holds(tmp_path, 3)
    assert sorted(os.listdir(tmp_path)) == [*shard_names(2), MANIFEST]


def save_and_reshard(folder):
    grid, turned = [Shard(0), Shard(1)], [Shard(1), Shard(0)]
    for seed, placements in enumerate([[Replicate(), Shard(0)], [Shard(0), Shard(0)], grid], 1):
        save(folder, seed, (2, 2), placements)
        load(folder, seed, (2, 2), turned)
        load(folder, seed)


def test_a_two_by_two_mesh_is_read_by_us_and_by_torch(ranks, tmp_path):
    folder, merged = tmp_path / "checkpoint", tmp_path / "merged"
    ranks(4, save_and_reshard, folder)
    ranks(3, load, folder, 3)
    assert tensorfile.verify(folder)

    by_torch = whole(0)
    dcp.load(by_torch, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(by_torch, whole(3), rtol=0, atol=0)
    merged.mkdir()
    consolidate_safetensors_files(str(folder), str(merged), dict.fromkeys(SHAPES, 1))
    by_torch = safetensors.torch.load_file(merged / "model-00001-of-00001.safetensors")
    torch.testing.assert_close(by_torch, whole(3), rtol=0, atol=0)


def save_two_chunks_on_each_rank(folder):
    rank, values = dist.get_rank(), torch.arange(24.0).reshape(8, 3)

    def of(values):
        rows = [2 * rank, 2 * rank + 4]
        shards = [
            sharded_tensor.Shard.from_tensor_and_offsets(values[row : row + 2], [row, 0], rank)
            for row in rows
        ]
        return {"w": sharded_tensor.init_from_local_shards(shards, 8, 3)}

    state = of(values.clone())
    future = dcp.async_save(state, storage_writer=Writer(folder))
    state["w"].local_shards()[0].tensor.zero_()
    future.result()
    for reader in (Reader(folder), dcp.HuggingFaceStorageReader(str(folder))):
        state = of(torch.zeros(8, 3))
        dcp.load(state, storage_reader=reader)
        for shard in state["w"].local_shards():
            assert torch.equal(shard.tensor, values[shard.metadata.shard_offsets[0] :][:2])


def test_further_chunks_of_a_name_go_to_further_files(ranks, tmp_path):
    ranks(2, save_two_chunks_on_each_rank, tmp_path)
    assert len(list(tmp_path.glob("shard-0000[12]-model-0000[12]-of-00002.safetensors"))) == 4


def save_with_cached_plans(folder):
    writer = Writer()
    for seed in (1, 2, 3):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        target = folder / str(seed % 2)
        dcp.save(sharded(seed), checkpoint_id=target, storage_writer=writer, planner=planner)
        load(target, seed)


def test_one_writer_serves_several_saves_with_cached_plans(ranks, tmp_path):
    ranks(2, save_with_cached_plans, tmp_path)


def save_in_the_background(folder):
    writer = Writer(folder)
    for seed, kind in enumerate(AsyncCheckpointerType, 1):
        state = sharded(seed)
        future = dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind)
        for name in SHAPES:
            state[name].to_local().zero_()
        future.result()
        load(folder, seed)
    for child in multiprocessing.active_children():
        child.kill()


def test_async_save_works_on_a_thread_and_in_a_process(ranks, tmp_path):
    ranks(2, save_in_the_background, tmp_path)


def load_while_another_job_saves(folder, writer):
    class Late(Reader):
        def read_metadata(self):
            if dist.get_rank() == 0:
                metadata = super().read_metadata()
            dist.barrier()
            if dist.get_rank() == 1:
                dcp.save(whole(2) | {"seed": 2}, storage_writer=writer(folder), no_dist=True)
                metadata = super().read_metadata()
            return metadata

    dcp.save(sharded(1), storage_writer=writer(folder))
    state = sharded(0)
    with pytest.raises(dcp.CheckpointException, match="replaced while the ranks"):
        dcp.load(state, storage_reader=Late(folder))
    assert state["seed"] == 0


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_ranks_never_load_from_two_saves(ranks, tmp_path, writer):
    ranks(2, load_while_another_job_saves, tmp_path, writer)


def save_to_folders_that_differ(folder):
    own = Path(folder, str(dist.get_rank()))
    own.mkdir()
    with pytest.raises(dcp.CheckpointException, match="all ranks share the folder"):
        save(own, 1)


def test_ranks_that_share_no_folder_commit_nothing(ranks, tmp_path):
    ranks(2, save_to_folders_that_differ, tmp_path)
    assert os.listdir(tmp_path / "0") == []
