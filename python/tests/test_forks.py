"""A forked child works, whatever the parent's other threads were doing."""

import os

import numpy as np
import pytest
import tensorfile
from sample_dataset import write

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
    import io, os, pickle, signal, sys, threading, time, traceback
    import numpy as np, tensorfile

    def fork(work):
        # The child dies of SIGALRM if it hangs.
        if pid := os.fork():
            return pid
        signal.alarm(30)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def succeeds(pid):
        return os.waitpid(pid, 0)[1] == 0

    def keep_busy(work):
        def loop():
            try:
                while True:
                    work()
            finally:
                traceback.print_exc()
                os._exit(1)

        threading.Thread(target=loop, daemon=True).start()

    sys.setswitchinterval(1e-5)
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    arrays = {"w": np.ones((300, 300), np.float32)}
    for name in ("read", "updated"):
        tensorfile.save(tmp_path / f"{name}.safetensors", arrays, {"by": "me"})
    np.savez_compressed(tmp_path / "packed.npz", **arrays)
    write(tmp_path / "rows", range(20))


def test_a_thousand_forks_beside_busy_threads_in_every_mode(python):
    code = """
    def use(source):
        if isinstance(source, tensorfile.Dataset):
            assert source[[3, 1]]["x"].shape == (2, 3) and source.view(2)["x"].shape == (3,)
            return
        assert source["w"][7].copy().numpy()[7] == 1
        try:
            assert np.from_dlpack(source["w"])[7, 7] == source["w"][7].numpy()[7] == 1
        except io.UnsupportedOperation as error:
            assert source.mode == "r+" and "forked child" in str(error)

    def stress(opener, path, **keywords):
        signal.alarm(0)
        source = opener(path, **keywords)
        for _ in range(2):
            keep_busy(lambda: use(source))
        for _ in range(84):
            assert succeeds(fork(lambda: use(source)))

    for mmap in (True, False):
        for opener, path, keywords in [
            (tensorfile.open, "read.safetensors", {}),
            (tensorfile.open, "read.safetensors", {"verify": True}),
            (tensorfile.open, "read.safetensors", {"mode": "c"}),
            (tensorfile.open, "updated.safetensors", {"mode": "r+"}),
            (tensorfile.open, "packed.npz", {}),
            (tensorfile.Dataset, "rows", {"verify": True}),
        ]:
            # In a process of its own, which takes the busy threads with it when it ends.
            assert succeeds(fork(lambda: stress(opener, path, mmap=mmap, **keywords))), keywords
    """
    python(PRELUDE + code)


def test_forks_while_another_thread_makes_its_first_calls(python):
    code = """
    def first_calls():
        store = tensorfile.open("read.safetensors")
        assert store.metadata and store["w"][1:2:1].to("bf16").numpy().all()
        assert tensorfile.Dataset("rows")[tensorfile.Order(5)[:2]]
        assert pickle.loads(pickle.dumps(tensorfile.as_tensor(np.float32(1)))).item()
        assert tensorfile.unpack(tensorfile.pack({"a": store["w"]}))
        for refused in (lambda: tensorfile.as_tensor(object()), lambda: store["w"].split("", 0, 0)):
            try:
                refused()
            except TypeError:
                continue
            raise AssertionError

    thread, children = threading.Thread(target=first_calls), []
    thread.start()
    while thread.is_alive() and len(children) < 60:
        children.append(fork(first_calls))
        time.sleep(1e-4)
    assert children and all(map(succeeds, children))
    """
    python(PRELUDE + code)


def test_a_writer_that_was_in_use_refuses_in_the_child(python):
    code = """
    part = np.broadcast_to(np.uint8(1), (1 << 20,))
    writer = tensorfile.writer("big.npy", {"data": ("u8", (1 << 26,))})
    thread = threading.Thread(target=lambda: [writer.write("data", part) for _ in range(64)])

    def write_nothing():
        try:
            writer.write("data", part[:0])
        except ValueError as error:
            assert "forked" in str(error)
            print("refused", flush=True)

    thread.start()
    children = [(fork(write_nothing), time.sleep(1e-3))[0] for _ in range(10)]
    assert all(map(succeeds, children))
    thread.join()
    writer.abort()
    """
    assert "refused" in python(PRELUDE + code)


def test_torch_is_imported_and_a_data_loader_runs_beside_a_busy_thread(python):
    code = """
    store = tensorfile.open("read.safetensors")
    keep_busy(lambda: store["w"].torch())
    while "torch" not in sys.modules:
        time.sleep(0.01)
    assert succeeds(fork(lambda: store["w"].torch()))
    import torch

    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, row):
            return store["w"][row].torch()

    loader = torch.utils.data.DataLoader(
        Rows(), num_workers=2, multiprocessing_context="fork", timeout=60
    )
    print(sum(int(row.sum()) for _ in range(4) for row in loader), flush=True)
    os._exit(0)
    """
    assert python(PRELUDE + code) == "4800"


@pytest.mark.parametrize("module", ["dataset", "safetensors"])
def test_a_fork_in_the_middle_of_importing_one_of_our_modules(python, module):
    code = """
    class Slow:
        def find_spec(self, name, *_):
            if name == f"tensorfile.{sys.argv[1]}":
                begun.set()
                time.sleep(0.3)

    begun = threading.Event()
    sys.meta_path.insert(0, Slow())
    threading.Thread(target=__import__, args=[f"tensorfile.{sys.argv[1]}"]).start()
    begun.wait()
    print(succeeds(fork(lambda: getattr(tensorfile, sys.argv[1]))))
    """
    assert python(PRELUDE + code, module) == "True"
