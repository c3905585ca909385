"""Renaming many tensors at once, and the figures of `diff`, in Python and through the command."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tensorfile
from tensorfile import _native, tree

A, B, C = (np.full(3, value, np.float32) for value in (1, 2, 3))
SWAP = [(r"^q\.", "k."), (r"^k\.", "q.")]


def command(*arguments):
    return _native.run_command(["tensorfile", *map(str, arguments)])


def flags(strip_prefix=None, rename_regex=()):
    prefix = ["--strip-prefix", strip_prefix] if strip_prefix else []
    return prefix + [word for pair in rename_regex for word in ("--rename-regex", *pair)]


def by_convert(path, **rules):
    tensorfile.convert(path, path, **rules)


def by_edit(path, **rules):
    tensorfile.edit(path, **rules).commit()


def by_edit_in_place(path, **rules):
    tensorfile.edit(path, in_place=True, **rules).commit()


def by_convert_command(path, **rules):
    assert command("convert", path, path, *flags(**rules)) == 0


def by_edit_command(path, **rules):
    assert command("edit", path, *flags(**rules)) == 0


WAYS = [by_convert, by_edit, by_edit_in_place, by_convert_command, by_edit_command]


@pytest.mark.filterwarnings("ignore::tensorfile.LossWarning")
@pytest.mark.parametrize("rename", WAYS)
def test_names_swap_and_ties_stay(tmp_path, rename):
    path = tmp_path / "a.safetensors"
    tensorfile.save(path, {"m.q.w": A, "m.k.w": B, "m.tied": A, "other": C})
    rename(path, strip_prefix="m.", rename_regex=SWAP)
    loaded = tensorfile.load(path)
    assert list(loaded) == ["k.w", "q.w", "tied", "other"]
    assert tree.equal(loaded, {"k.w": A, "q.w": B, "tied": A, "other": C})
    assert tree.equal(safetensors.numpy.load_file(path), {"k.w": A, "q.w": B, "other": C})
    assert tensorfile.verify(path)


SAVED = {"model": {"layers": [A, (B, 7)], "depth": 2}, "state": {0: {"m": C}}, "step": 5}
TREES = [
    ({"strip_prefix": "model."}, {**SAVED["model"], "state": SAVED["state"], "step": 5}),
    (
        {"rename_regex": [("^model", "a.net"), ("layers", "blk"), (r"\.0\.m", ".1.v")]},
        {"a": {"net.blk": [A, (B, 7)], "depth": 2}, "state": {1: {"v": C}}, "step": 5},
    ),
    (
        {"rename_regex": [("^model", "state"), ("^state", "model")]},
        {"state": SAVED["model"], "model": SAVED["state"], "step": 5},
    ),
    (
        {"rename_regex": [(r"^model\.layers\.0$", "first")]},
        SAVED | {"model": {"layers": [None, (B, 7)], "depth": 2}, "first": A},
    ),
]


@pytest.mark.parametrize("rename", WAYS[:3])
@pytest.mark.parametrize(("rules", "wanted"), TREES)
def test_a_saved_tree_follows_its_tensors(tmp_path, rename, rules, wanted):
    tensorfile.save(path := tmp_path / "a.safetensors", SAVED)
    rename(path, **rules)
    assert tree.equal(tensorfile.load(path), wanted)


def test_the_tree_of_a_sharded_model_follows_tensors_of_other_shards(tmp_path):
    tensorfile.save(tmp_path, SAVED, max_shard_size=12)
    by_edit(tmp_path, rename_regex=("^state", "optimizer"))
    wanted = {"model": SAVED["model"], "optimizer": SAVED["state"], "step": 5}
    assert tree.equal(tensorfile.load(tmp_path), wanted)
    assert tensorfile.verify(tmp_path)


@pytest.mark.parametrize("rename", WAYS[:3])
@pytest.mark.parametrize(
    ("rules", "error", "complaint"),
    [
        ({"strip_prefix": "module."}, KeyError, "starts with"),
        ({"rename_regex": {"z": "y"}}, KeyError, "matches `z`"),
        ({"rename_regex": ("a", "b")}, ValueError, "both"),
        ({"rename_regex": ("(a", "b")}, ValueError, "regular expression"),
        ({"rename_regex": ("a", "step")}, ValueError, "saved tree"),
        ({"rename_regex": "ab"}, TypeError, "pairs"),
    ],
)
def test_a_mistake_changes_nothing(tmp_path, rename, rules, error, complaint):
    tensorfile.save(path := tmp_path / "a.safetensors", {"a": A, "b": B, "step": 5})
    before = path.read_bytes()
    with pytest.raises(error, match=complaint):
        rename(path, **rules)
    tensorfile.edit(path, in_place=True).abort()
    assert path.read_bytes() == before


def test_an_edit_goes_on_under_the_new_names(tmp_path):
    tensorfile.save(path := tmp_path / "a.safetensors", {"q.w": A, "k.w": B})
    with tensorfile.edit(path) as edit:
        edit["q.b"] = C
        edit.rename_all(rename_regex=SWAP)
        assert tree.equal([edit[name].numpy() for name in ("k.w", "q.w", "k.b")], [A, B, C])
        del edit["q.w"]
    (template := tmp_path / "template").write_bytes("é {{ x }}\r\n".encode())
    changes = ["--remove", "k.b", "--strip-prefix", "k.", "--rename", "w=x"]
    assert command("edit", path, *changes, "--meta-file", f"chat={template}") == 0
    assert tree.equal(tensorfile.load(path), {"x": A})
    assert tensorfile.open(path).metadata["chat"] == "é {{ x }}\r\n"
    assert command("edit", path, "--meta-file", f"chat={tmp_path / 'absent'}") == 2


def test_diff_renames_the_first_side(tmp_path, capfd):
    a, b = tmp_path / "a.npz", tmp_path / "b.npz"
    np.savez(a, **{"m.q.w": A, "m.k.w": B})
    np.savez(b, **{"q.w": B, "k.w": -A})
    rules = {"strip_prefix": "m.", "rename_regex": SWAP}
    assert tensorfile.diff(a, b, **rules).different == ["k.w"]
    assert command("diff", a, b, *flags(**rules), "--json") == 1
    found = json.loads(capfd.readouterr().out)["tensors"]
    figures = [(each["name"], each["rmse"], each["cosine"]) for each in found]
    assert figures == [("k.w", 2, -1), ("q.w", 0, 1)]
    command("diff", a, b, *flags(**rules))
    assert capfd.readouterr().out.splitlines()[1].endswith("; RMSE 2, cosine -1.00000000")
    command("diff", a, b, *flags(**rules), "--similarity")
    assert capfd.readouterr().out.splitlines()[1].split()[:5] == [
        "k.w",
        "2",
        "2",
        "2",
        "-1.00000000",
    ]


def test_rmse_and_cosine_are_numpys(tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 300_000))
    # Most of the long tensor is the same on both sides.
    pairs = {"long": (x, np.concatenate([x[:-999], 9 * y[:999]])), "holes": (x[:9], y[:9].copy())}
    pairs["holes"][1][:2] = np.nan, np.inf
    pairs["integers"] = (np.arange(9), x[:9])
    pairs["complex"] = (x[:9] + 1j * y[:9], y[:9] + 1j)
    scales = {"huge": 1e200, "tiny": 1e-200}
    pairs |= {name: (x[:9] * scale, y[:9] * scale) for name, scale in scales.items()}
    for side, name in enumerate(["a.npz", "b.npz"]):
        arrays = {name: pair[side] for name, pair in pairs.items()}
        np.savez(tmp_path / name, **arrays, zeros=np.full(2, side))
    found = tensorfile.diff(tmp_path / "a.npz", tmp_path / "b.npz").tensors
    for name, (a, b) in pairs.items():
        scale = scales.get(name, 1)
        a, b = a[np.isfinite(b)] / scale, b[np.isfinite(b)] / scale
        cosine = np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b)
        rmse = np.sqrt(np.mean(abs(a - b) ** 2))
        assert (found[name].rmse / scale, found[name].cosine) == pytest.approx((rmse, cosine)), name
    assert (found["zeros"].rmse, found["zeros"].cosine) == (1, None)
