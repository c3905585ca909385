"""`load_into`, against what torch's own `load_state_dict` gives."""

import collections
import copy
import dataclasses
import os
import signal

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import tensorfile
import torch
import torch.distributed.checkpoint as dcp
from helpers import PLAIN, SMALL_FLOATS, raw
from tensorfile import _transfer
from tensorfile.distributed import Writer
from tensorfile.torch import load_into
from torch import nn


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 5))
    if not model[0].weight.is_meta:
        model(torch.randn(2, 3, 4, 4))
    return model


def tied(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4), "head": nn.Linear(4, 6)})
    model.head.weight = model.embed.weight
    return model


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture
def saved(tmp_path):
    def save(state, name="model.safetensors", **options):
        state = state.state_dict() if isinstance(state, nn.Module) else state
        tensorfile.save(tmp_path / name, state, **options)
        return tmp_path / name

    return save


def test_every_kind_of_source(saved, tmp_path):
    expected = network(0)
    path = saved(expected)
    torch.save(expected.state_dict(), tmp_path / "model.pt")
    np.savez_compressed(tmp_path / "model.npz", **expected.state_dict())
    (tmp_path / "shards").mkdir()
    saved(expected, "shards/model.safetensors", max_shard_size=400)
    files = [path, tmp_path / "model.pt", tmp_path / "model.npz", tmp_path / "shards"]
    stores = [tensorfile.open(path), tensorfile.open(path, "c"), tensorfile.open(path, mmap=False)]
    for source in [*files, path.read_bytes(), *stores]:
        model = network(1)
        weight = model[0].weight
        assert load_into(model, source) == ([], [])
        assert_same(model, expected)
        assert model[0].weight is weight
    assert not any(store.closed for store in stores)
    with pytest.raises(TypeError, match="verify"):
        load_into(model, stores[0], verify=True)


def test_all_problems_are_reported_and_nothing_is_written(saved):
    ones = torch.ones(2, 3)
    stored = dict.fromkeys(["fine", "shape", "expanded", "freed", "extra"], ones)
    path = saved(stored | {"complex": ones.to(torch.complex64), "wide": ones.long() * 300})
    target = {name: torch.zeros(2, 3) for name in ["fine", "complex", "freed", "absent"]}
    target["shape"], target["expanded"] = torch.zeros(3, 2), torch.zeros(3).expand(2, 3)
    target["wide"] = torch.zeros(2, 3, dtype=torch.uint8)
    target["freed"].untyped_storage().resize_(0)
    with pytest.raises(tensorfile.MismatchError) as caught:
        load_into(target, path)
    for words in ["missing: absent", "unexpected: extra", "(3, 2)", "imaginary", "expand()", "300"]:
        assert words in str(caught.value)
    assert "freed: the destination's storage" in str(caught.value)
    assert not target["fine"].any() and target["fine"]._version == 0

    target = {"fine": torch.zeros(2, 3), "absent": torch.zeros(1)}
    missing, unexpected = load_into(target, path, strict=False)
    assert missing == ["absent"] and len(unexpected) == 6 and target["fine"].all()


def test_options_go_to_open(saved):
    path = saved({"a": torch.ones(4), "b": torch.ones(4) * 2})
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    target = {"a": torch.zeros(4), "b": torch.zeros(4)}
    with pytest.raises(tensorfile.DamagedError):
        load_into(target, path, verify=True)
    assert not target["a"].any()


def test_renaming(saved):
    path = saved({"model.w": torch.ones(2), "model.old": torch.ones(1)})
    for rename in [
        {"model.w": "w", "model.old": None},
        lambda name: None if "old" in name else name.removeprefix("model."),
    ]:
        target = {"w": torch.zeros(2)}
        assert load_into(target, path, rename=rename) == ([], []) and target["w"].all()
    with pytest.raises(tensorfile.MismatchError, match="get this name"):
        load_into(target, path, rename=lambda _: "w")


@pytest.mark.filterwarnings("ignore:the dtype is an integer type")
@pytest.mark.parametrize("name", PLAIN + SMALL_FLOATS)
def test_each_dtype_converts_as_torch_does(saved, name):
    values = 2.0 ** torch.arange(6).reshape(2, 3)
    dtype, path = getattr(torch, name), saved({"a": values, "b": values.clone()})
    target = {"a": torch.empty(2, 3, dtype=dtype), "b": torch.empty(3, 2, dtype=dtype).T}
    load_into(target, path)
    assert raw(target["a"]) == raw(target["b"]) == raw(values.to(dtype))


def test_pairs_of_4_bit_floats(saved):
    codes = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    target = {"w": torch.zeros_like(codes).view(torch.float4_e2m1fn_x2)}
    path = saved({"w": codes.view(torch.float4_e2m1fn_x2)})
    load_into(target, path)
    assert torch.equal(target["w"].view(torch.uint8), codes)
    assert tensorfile.load(path, "torch", device="meta")["w"].shape == (2, 3)


def test_any_layout_in_small_steps(saved, monkeypatch):
    monkeypatch.setattr(_transfer, "BUFFER_BYTES", 64)
    monkeypatch.setattr(_transfer, "BATCH_BYTES", 256)
    fused, values = torch.zeros(7, 10), torch.arange(420.0)
    with torch.inference_mode():
        inference = torch.zeros(3, 2).T
    target = {
        "plain": torch.zeros(420),
        "channels_last": torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "left": fused[:, :4],
        "right": fused[:, 4:9],
        "stepped": torch.zeros(100)[::2],
        "conjugate": torch.zeros(3, dtype=torch.complex64).conj(),
        "scalar": torch.zeros(()),
        "empty": torch.zeros(0, 3),
        "inference": inference,
    }
    stored = {name: values[: it.numel()].reshape(it.shape) + 1 for name, it in target.items()}
    stored["conjugate"] = stored["conjugate"] * 1j
    reports = []
    load_into(target, saved(stored), progress=lambda *report: reports.append(report))
    torch.testing.assert_close(target, stored)
    assert not fused[:, 9].any()
    assert len(reports) > 10 and reports == sorted(reports)
    assert reports[-1] == (sum(it.nbytes for it in target.values()),) * 2


def test_a_signal_stops_it_between_batches(saved, monkeypatch):
    monkeypatch.setattr(_transfer, "BATCH_BYTES", 16)
    target = {"w": torch.zeros(100)}
    with pytest.raises(KeyboardInterrupt):
        interrupt = lambda *_: signal.raise_signal(signal.SIGINT)
        load_into(target, saved({"w": torch.ones(100)}), progress=interrupt)
    assert 0 < target["w"].sum() < 100


def test_ties_are_read_once_and_are_not_missing(saved, tmp_path):
    expected = tied(0)
    safetensors.torch.save_model(expected, tmp_path / "one name.safetensors")
    for path in (tmp_path / "one name.safetensors", saved(expected, duplicate_tied=True)):
        model, reports = tied(1), {}
        assert load_into(model, path, progress=reports.__setitem__) == ([], [])
        assert_same(model, expected)
        assert model.head.weight is model.embed.weight and list(reports) == [(24 + 6) * 4]

    whole = torch.zeros(6)
    assert load_into({"all": whole, "part": whole[2:]}, saved({"all": torch.ones(6)})) == ([], [])
    path = saved({"part": torch.ones(4)})
    assert load_into({"all": whole, "part": whole[2:]}, path, strict=False) == (["all"], [])


def test_a_nested_state_dict_gets_its_plain_values_too(saved):
    def state(seed):
        model = network(seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (seed + 1))
        model(torch.randn(2, 3, 4, 4)).sum().backward()
        optimizer.step()
        extras = [np.full(2, seed), (torch.full((2,), seed), "text")]
        return {"model": model, "optimizer": optimizer.state_dict(), "epoch": seed, "x": extras}

    expected, target = state(0), state(1)
    path = saved(expected | {"model": expected["model"].state_dict()})
    assert load_into(target, path) == ([], [])
    assert_same(target.pop("model"), expected.pop("model"))
    assert tensorfile.tree.equal(target, expected)


def test_meta_tensors_get_memory_and_keep_the_rest(saved):
    with torch.device("meta"):
        model = tied(1).to(torch.bfloat16)
        model.register_buffer("table", torch.ones(3), persistent=False)
        model.head.bias.requires_grad_(False)
        weight = model.head.weight
        weight.note = "kept"
        with pytest.warns(tensorfile.TensorfileWarning, match="meta device.*table"):
            load_into(model, saved(on_cpu(tied, 0)))
    assert_same(model, tied(0).to(torch.bfloat16))
    assert model.head.weight is model.embed.weight is weight and weight.note == "kept"
    assert type(weight) is nn.Parameter and weight.requires_grad and model.table.is_meta
    assert not model.head.bias.requires_grad


def on_cpu(make, seed):
    with torch.device("cpu"):
        return make(seed)


def test_a_meta_state_dict_and_a_parameter_that_has_a_view(saved):
    with torch.device("meta"):
        model, convolutions = tied(1), network(1).to(memory_format=torch.channels_last)
    state, _view = model.state_dict(), model.embed.weight[0]
    load_into(state, saved(tied(0)))
    torch.testing.assert_close(state, tied(0).state_dict())
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    load_into(model, saved(tied(0)))
    assert_same(model, tied(0))
    assert model.head.weight is model.embed.weight

    old = {name: it for name, it in network(0).state_dict().items() if "tracked" not in name}
    load_into(convolutions, saved(old))
    assert convolutions[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert convolutions[1].num_batches_tracked == 0


def test_autograd_notices(saved):
    model = nn.Linear(3, 3)
    loss = model(torch.ones(3, requires_grad=True)).sum()
    load_into(model, saved(nn.Linear(3, 3)))
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


class Stateful(nn.Linear):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("state", [torch.arange(3), {"n": 4, "t": [torch.ones(2)]}, "text", None])
def test_extra_state(saved, state):
    expected, model = nn.Sequential(Stateful(2, 2)), nn.Sequential(Stateful(2, 2))
    expected[0].state, model[0].state = state, "old"
    assert load_into(model, saved(expected)) == ([], [])
    assert tensorfile.tree.equal(model[0].state, state)
    plain = saved(nn.Sequential(nn.Linear(2, 2)))
    assert load_into(model, plain, strict=False) == (["0._extra_state"], [])


def test_extra_state_and_plain_values_of_a_pytorch_checkpoint(tmp_path):
    expected, target = Stateful(2, 2), {"model": Stateful(2, 2), "epoch": 0}
    expected.state = {"t": [torch.ones(2), {"n": 4}]}
    torch.save({"model": expected.state_dict(), "epoch": 3}, tmp_path / "run.pt")
    assert load_into(target, tmp_path / "run.pt") == ([], [])
    torch.testing.assert_close(target["model"].state, expected.state)
    assert target["epoch"] == 3


one_process = pytest.mark.filterwarnings("ignore:torch.distributed is")


@one_process
@pytest.mark.parametrize("source", ["native", "ours", "merged.safetensors", "run.pt"])
def test_an_optimizer_and_a_scheduler_get_their_plain_values(tmp_path, source):
    def state(lr, milestones):
        optimizer = torch.optim.Adam(nn.Linear(2, 2).parameters(), lr, (lr, lr))
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones, lr)
        groups = optimizer.state_dict()["param_groups"]
        return {"w": torch.ones(1), "groups": groups, "scheduler": scheduler.state_dict()}

    # A PyTorch file does not list what is in a `Counter`.
    expected, target = state(0.1, [3, 5]), state(0.2, [3, 5] if source == "run.pt" else [3, 4])
    torch.save(expected, tmp_path / "run.pt")
    dcp.save(expected, checkpoint_id=tmp_path / "native")
    dcp.save(expected, storage_writer=Writer(tmp_path / "ours"))
    tensorfile.convert(tmp_path / "native", tmp_path / "merged.safetensors")
    assert load_into(target, tmp_path / source) == ([], [])
    assert target == expected and type(target["scheduler"]["milestones"]) is collections.Counter


@dataclasses.dataclass
class Settings:
    width: int


@one_process
@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, Writer])
def test_a_flat_checkpoint_gives_its_plain_values_with_their_types(tmp_path, writer):
    values = {"step": 7, "seen": {1, 2}, "best": None, "span": range(2, 9), "own": Settings(3)}
    model, target = Stateful(2, 2), dict.fromkeys(values, 0) | {"own": Settings(0)}
    model.state = (1, "text")
    dcp.save(model.state_dict() | values, storage_writer=writer(tmp_path))
    load_into(target, tmp_path, strict=False)
    assert target == values
    model.state = None
    assert load_into(model, tmp_path) == ([], []) and model.state == (1, "text")


@one_process
def test_a_value_that_cannot_be_made_is_a_problem_only_if_it_is_wanted(tmp_path):
    state = {"w": torch.ones(1), "step": 1, "losses": collections.deque([1.0])}
    dcp.save(state, checkpoint_id=tmp_path)
    target = {"w": torch.zeros(1), "step": 0}
    with pytest.raises(tensorfile.MismatchError, match="losses"):
        load_into(target | {"losses": None}, tmp_path)
    assert target["w"] == 0
    load_into(target, tmp_path)
    assert target == {"w": 1, "step": 1}


def test_a_tuple_gets_the_plain_values_beside_its_tensors(saved):
    moments = collections.namedtuple("Moments", ["mean", "count"])
    target = {"a": moments(mean := torch.zeros(1), 0)}
    load_into(target, saved({"a": moments(torch.ones(1), 3)}))
    assert target["a"] == (1, 3) and target["a"].mean is mean


def test_hooks_see_tensors_and_run_in_order(saved):
    def before(module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "kernel").t() * 2
        state[prefix + "bias"].add_(1)

    model, seen = nn.Sequential(nn.Linear(2, 3)), []
    model[0].register_load_state_dict_pre_hook(before)
    model.register_load_state_dict_post_hook(lambda it, keys: seen.append(it[0].bias.tolist()))
    kernel = torch.randn(2, 3)
    assert load_into(model, saved({"0.kernel": kernel, "0.bias": torch.ones(3)})) == ([], [])
    assert torch.equal(model[0].weight, kernel.T * 2) and seen == [[2.0] * 3]

    lazy = nn.LazyLinear(3)
    load_into(lazy, saved(model[0]))
    assert_same(lazy, model[0])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_that_loads_itself(saved, device):
    class Caching(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)
            self.total = self.weight.sum()

    expected = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(nn.Linear(2, 2), Caching(2, 2)).to(device)
    path = saved(expected.state_dict() | {"1.more": torch.ones(1)})
    assert load_into(model, path, strict=False) == ([], ["1.more"])
    assert_same(model, expected)
    assert model[1].total == expected[1].weight.sum()


def test_wrappers_take_files_with_or_without_their_names(saved, monkeypatch):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    monkeypatch.setattr("tensorfile._load_into._read", lambda _: pytest.fail("read for a hook"))
    expected = network(0)
    for wrap in (
        lambda it: torch.compile(it, backend="eager"),
        nn.DataParallel,
        checkpoint_wrapper,
    ):
        for stored in (expected, wrap(copy.deepcopy(expected))):
            model = network(1)
            assert load_into(wrap(model), saved(stored)) == ([], [])
            assert_same(model, expected)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_destinations_in_the_sources_own_mapping(saved, mode):
    values = {name: torch.randn(64, 64) for name in "abcd"}
    with tensorfile.open(saved(values), mode) as store:
        target = {name: store[name].torch() for name in store}
        target["d"] = target["d"].T
        load_into(target, store, rename={"a": "b", "b": "a"})
    torch.testing.assert_close(target, values | {"a": values["b"], "b": values["a"]})


def test_casts_warn(saved):
    path = saved({"big": torch.tensor([1e9, 1.0]), "infinite": torch.tensor([float("inf")])})
    target = {"big": torch.zeros(2).half(), "infinite": torch.zeros(1).half()}
    with pytest.warns(tensorfile.LossWarning, match="too large.* in .big.$"):
        load_into(target, path)
    with pytest.warns(tensorfile.LossWarning, match="too large.* in .big.$"):
        tensorfile.load(path, "torch", "f16", device="meta")


def test_transformers_gives_identical_logits():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    huggingface_hub.hf_hub_download(name, "config.json")
    folder = os.path.dirname(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(reference.config).eval()
    with pytest.warns(tensorfile.TensorfileWarning, match="inv_freq"):
        assert load_into(model, folder) == ([], [])
    model.model.rotary_emb = reference.model.rotary_emb
    tokens = torch.tensor([[1, 4093, 198, 1780]])
    with torch.no_grad():
        expected = reference(tokens).logits
        assert torch.equal(model(tokens).logits, expected)
        for parameter in model.parameters():
            parameter.zero_()
        assert load_into(model, folder) == ([], [])
        assert torch.equal(model(tokens).logits, expected)


class LateStream:
    """Stands in for a GPU's: it copies only when the host waits for it, or for something later."""

    def __init__(self):
        self.queue, self.done, self.most_pending, self.buffers = [], 0, 0, set()

    def start_copies(self, copies):
        self.queue.append(copies)
        self.buffers |= {staged.untyped_storage().data_ptr() for _, staged in copies}
        self.most_pending = max(self.most_pending, len(self.queue) - self.done)
        return [LateEvent(self, len(self.queue))]


class LateEvent:
    def __init__(self, stream, position):
        self.stream, self.position = stream, position

    def synchronize(self):
        for copies in self.stream.queue[self.stream.done : self.position]:
            for destination, staged in copies:
                destination.copy_(staged)
        self.stream.done = max(self.stream.done, self.position)


@pytest.fixture
def late(monkeypatch):
    """Sends even the CPU's tensors through the ring, and on through a late stream."""
    stream = LateStream()
    monkeypatch.setattr(_transfer, "BUFFER_BYTES", 1024)
    monkeypatch.setattr(_transfer, "_is_direct", lambda _: False)
    monkeypatch.setattr(_transfer, "_start_copies", stream.start_copies)
    return stream


def of_many_sizes():
    torch.manual_seed(0)
    shapes = [(3,), (5, 700), (), (256,), (257,), (40, 9), (1,), (64,), (2000,)]
    return {str(shape): torch.randn(shape) for shape in shapes}


def test_the_ring_reuses_a_buffer_only_after_its_copies(saved, late):
    values = of_many_sizes()
    target = {name: torch.zeros_like(it, dtype=torch.float64) for name, it in values.items()}
    load_into(target, saved(values))
    torch.testing.assert_close(target, values, check_dtype=False)
    # Not "cpu" by name, so `load` treats it as a device.
    torch.testing.assert_close(tensorfile.load(saved(values), "torch", device="cpu:0"), values)
    assert late.most_pending == _transfer.RING_BUFFERS and len(late.queue) > 60
    assert len(late.buffers) == 2 * _transfer.RING_BUFFERS


def test_the_late_stream_catches_a_ring_that_does_not_wait(saved, late, monkeypatch):
    monkeypatch.setattr(_transfer._Ring, "_wait_for", lambda *_: None)
    values = of_many_sizes()
    loaded = tensorfile.load(saved(values), "torch", device="cpu:0")
    LateEvent(late, len(late.queue)).synchronize()
    assert not all(torch.equal(loaded[name], values[name]) for name in values)


def test_the_ring_drains_when_the_load_fails(saved, late):
    values = of_many_sizes()
    with pytest.raises(ZeroDivisionError):
        load_into(copy.deepcopy(values), saved(values), progress=lambda *_: 1 / 0)
    assert late.done == len(late.queue) > 0


@pytest.mark.parametrize("mmap", [True, False])
def test_a_file_that_is_written_meanwhile_is_an_error_and_a_replaced_one_is_not(tmp_path, mmap):
    path, target = tmp_path / "model.safetensors", {"w": torch.zeros(1000)}

    def load_after(change):
        tensorfile.save(path, {"w": torch.ones(1000)})
        os.utime(path, (0, 0))
        load_into(target, path, rename=lambda name: change() or name, mmap=mmap)

    def overwrite():
        with open(path, "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(bytes(4))

    load_after(lambda: tensorfile.save(path, {"w": torch.full((1000,), 2.0)}))
    assert target["w"].eq(1).all()
    with pytest.raises(OSError, match="changed|written"):
        load_after(overwrite)


@pytest.mark.parametrize("options", [{}, {"detect_changes": True}, {"mmap": False}])
def test_a_missing_shard_does_not_hide_a_write_to_another(tmp_path, options):
    ones, target = ({name: make(1000) for name in "ab"} for make in (torch.ones, torch.zeros))

    def change(name):
        if name == "a":
            first.unlink()
            with open(second, "r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(bytes(4))
        return name

    tensorfile.save(tmp_path, ones, max_shard_size=5000)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    os.utime(second, (0, 0))
    with pytest.raises(OSError, match="changed|written"):
        load_into(target, tmp_path, rename=change, **options)
