"""The keywords for models in folders. The library's own tests have the rules."""

import os
import pickle

import numpy as np
import pytest
import tensorfile
from tensorfile import LossWarning, ReplaceWarning

pytestmark = pytest.mark.filterwarnings("error::tensorfile.TensorfileWarning")


@pytest.fixture
def source(tmp_path):
    folder, tied = tmp_path / "source", np.ones(2, np.float32)
    folder.mkdir()
    (folder / "config.json").write_text('{"dtype": "float32"}')
    tensorfile.save(folder / "model.safetensors", {"w": np.zeros(2, np.float32)})
    tensorfile.save(folder / "model.ema.safetensors", {"w": tied, "v": tied})
    return folder


def edit_to(source, target, **options):
    tensorfile.edit(source, output=target, **options).commit()


@pytest.mark.parametrize("write", [tensorfile.convert, edit_to])
def test_side_files_and_replacement(source, tmp_path, write):
    out = f"{tmp_path}/out/"
    write(source, out, weights_only=True, no_clobber=True)
    with pytest.raises(FileExistsError):
        write(source, out, no_clobber=True)
    assert os.listdir(out) == ["model.safetensors"]
    with pytest.warns(ReplaceWarning) as caught:
        write(source, out)
    assert len(caught) == 1
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]


def test_save_does_not_clobber(source):
    with pytest.raises(FileExistsError):
        tensorfile.save(source / "model.safetensors", {}, no_clobber=True)
    assert list(tensorfile.load(source)) == ["w"]


def test_a_variant_is_read_converted_and_edited(source, tmp_path):
    store = pickle.loads(pickle.dumps(tensorfile.open(source, variant="ema")))
    assert set(store) == {"w", "v"}
    tensorfile.convert(source, tmp_path / "out", variant="ema", duplicate_tied=True)
    assert (tmp_path / "out/model.ema.safetensors").exists()

    with tensorfile.edit(source, variant="ema", keep_ties=True) as edit:
        edit["w"] = np.full(2, 5.0)
    with (
        pytest.warns(LossWarning, match="keep_ties"),
        tensorfile.edit(source, variant="ema") as edit,
    ):
        edit["w"] = np.full(2, 6.0)
    assert tensorfile.load(source, variant="ema")["v"][0] == 5


def test_an_edit_makes_shards(source, tmp_path):
    with tensorfile.edit(source, output=tmp_path / "out", max_shard_size=8) as edit:
        edit["more"] = np.ones(2)
    assert (tmp_path / "out/model-00002-of-00002.safetensors").exists()
    with pytest.raises(ValueError, match="need an output"):
        tensorfile.edit(source, max_shard_size=8)


@pytest.mark.parametrize("rewrite", [tensorfile.convert, edit_to])
def test_unread_bytes_are_dropped_only_if_asked(tmp_path, rewrite):
    path = tmp_path / "a.npy"
    np.save(path, np.ones(2))
    path.write_bytes(path.read_bytes() + b"notes")
    with pytest.raises(ValueError, match="drop_unread"):
        rewrite(path, path)
    with pytest.warns(LossWarning, match="5 unread bytes"):
        rewrite(path, path, drop_unread=True)
    assert b"notes" not in path.read_bytes()


def test_lossy_casts_are_loss_warnings(tmp_path):
    path = tmp_path / "a.safetensors"
    for dtype, value, words in [("f16", 1e6, "infinite"), ("i8", 1.5, "truncates")]:
        with pytest.warns(LossWarning, match=f'{words}.*"w"'):
            tensorfile.save(path, {"w": np.array([value])}, dtype=dtype)
        tensorfile.save(path, {"fits": np.array([1.0]), "w": np.array([value])})
        with pytest.warns(LossWarning, match=f'{words}.*"w"'):
            tensorfile.load(path, dtype=dtype)
    tensorfile.save(path, {"mask": np.array([-np.inf, 1])})
    assert tensorfile.load(path, dtype="f16")["mask"].tolist() == [-np.inf, 1]


def test_a_file_is_never_left_out_in_silence_for_its_size(source, tmp_path):
    for name in ["training_args.bin", "projector.bin"]:
        (source / name).write_bytes(bytes(5000))
    with pytest.warns(LossWarning, match='not copied.*: "projector.bin"$'):
        tensorfile.convert(source, f"{tmp_path}/out/")
    assert (tmp_path / "out/training_args.bin").exists()
