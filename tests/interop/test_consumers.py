"""What we write, its consumer loads: tiny random models through transformers, peft and diffusers."""

import importlib
import json
import re
from pathlib import Path

import huggingface_hub.constants
import pytest
import tensorfile
import torch
from safetensors import safe_open

pytestmark = pytest.mark.filterwarnings("error::tensorfile.TensorfileWarning")

TOKENS = torch.tensor([[1, 5, 9, 30, 2]])
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """peft looks for things on the Hub, from its import on."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def quietly(cli):
    """Runs the command, which must succeed with no warning."""

    def run(*arguments):
        result = cli.run(*arguments)
        assert (result.returncode, result.stderr.decode()) == (0, "")

    return run


def library(name):
    return importlib.import_module(name)


def llama(**changes):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = library("transformers").LlamaConfig(
        vocab_size=32, num_hidden_layers=2, tie_word_embeddings=True, **sizes | changes
    )
    return library("transformers").LlamaForCausalLM(config).eval()


def loaded(folder, **options):
    auto = library("transformers").AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_same_logits(found, wanted, tokens=TOKENS):
    torch.testing.assert_close(found(tokens).logits, wanted(tokens).logits)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def recipe(function):
    """A function of the manual's."""
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    (source,) = re.findall(rf"```python\n(def {function}.*?)```", page, re.DOTALL)
    variables = {"json": json, "Path": Path, "tensorfile": tensorfile}
    exec(source, variables)  # noqa: S102
    return variables[function]


def test_a_cached_checkpoint_is_converted_and_resharded(quietly, tmp_path):
    model, repository, out = llama(), tmp_path / "models--us--tiny", tmp_path / "out"
    blobs, snapshot = repository / "blobs", repository / "snapshots/abc"
    model.config.dtype = torch.float32
    model.config.save_pretrained(blobs)
    # The output layer comes first, and is still not the name that is stored.
    torch.save(dict(reversed(model.state_dict().items())), blobs / "pytorch_model.bin")
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")

    quietly("convert", repository, f"{out}/")
    assert names(out) == ["config.json", "model.safetensors"]
    assert not (out / "config.json").is_symlink()
    with safe_open(out / "model.safetensors", "pt") as file:
        assert set(file.keys()) == set(model.state_dict()) - {"lm_head.weight"}
    assert_same_logits(loaded(out), model)

    for size in ("4KB", "6KB"):
        quietly("convert", out, out, "--dtype", "bf16", "--max-shard-size", size)
    assert loaded(out).dtype == torch.bfloat16
    model.load_state_dict({name: w.bfloat16() for name, w in model.state_dict().items()})
    assert_same_logits(loaded(out, dtype=torch.float32), model)


def test_repeated_edits_leave_the_usual_shards(quietly, tmp_path):
    model, folder = llama(), tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="6KB")
    before = names(folder)
    for step in range(3):
        with tensorfile.edit(folder) as edit:
            for name in (EMBEDDING, "model.norm.weight"):
                edit[name] = model.get_parameter(name).mul_(1.5).clone()
        quietly("edit", folder, "--meta", f"step={step}")
        assert names(folder) == before
        assert_same_logits(loaded(folder), model)
    quietly("verify", folder)


@pytest.mark.parametrize("duplicate_tied", [False, True])
@pytest.mark.parametrize("way", ["replace", "in place", "output", "shards"])
def test_a_resized_embedding_stays_tied(tmp_path, way, duplicate_tied):
    model, folder = llama(), tmp_path / "model"
    model.config.save_pretrained(folder)
    size = "6KB" if way == "shards" else None
    weights = folder / "model.safetensors"
    tensorfile.save(weights, model.state_dict(), duplicate_tied=duplicate_tied, max_shard_size=size)

    model.resize_token_embeddings(40, mean_resizing=False)
    output = f"{tmp_path}/out/" if way == "output" else None
    with tensorfile.edit(folder, way == "in place", output=output) as edit:
        edit.append(EMBEDDING, model.get_parameter(EMBEDDING)[32:].clone())

    found = loaded(output or folder)
    assert found.lm_head.weight is found.get_parameter(EMBEDDING)
    assert_same_logits(found, model, torch.tensor([[1, 39, 33]]))


def test_an_adapter_keeps_its_name_and_merges(quietly, tmp_path):
    peft, base, lora = library("peft"), tmp_path / "base", tmp_path / "lora"
    model = llama()
    model.save_pretrained(base, max_shard_size="6KB")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.copy_(weight.bfloat16())
    adapted.save_pretrained(lora)
    before = names(lora)
    assert not torch.allclose(adapted(TOKENS).logits, loaded(base)(TOKENS).logits, atol=1e-3)

    quietly("convert", lora, lora, "--dtype", "bf16")
    assert names(lora) == before
    assert {w.dtype for w in tensorfile.load(lora, "torch").values()} == {torch.bfloat16}
    assert_same_logits(peft.PeftModel.from_pretrained(loaded(base), lora), adapted)

    recipe("merge_lora")(base, lora, tmp_path / "merged")
    assert_same_logits(loaded(tmp_path / "merged"), adapted)

    shards, config = names(base), (base / "config.json").read_text()
    quietly("convert", lora / "adapter_model.safetensors", base, "--dtype", "f16")
    assert names(base) == sorted([*shards, "adapter_model.safetensors"])
    assert (base / "config.json").read_text() == config


def test_a_variant_keeps_its_name_in_shards(quietly, tmp_path):
    model, source, out = llama(), tmp_path / "source", tmp_path / "out"
    llama().save_pretrained(source)
    model.save_pretrained(source, variant="tuned", max_shard_size="4KB")
    quietly("convert", source, out, "--variant", "tuned", "--max-shard-size", "12KB")
    quietly("edit", out, "--variant", "tuned", "--meta", "a=b")
    assert [name for name in names(out) if name.startswith("model")] == [
        "model.safetensors.index.tuned.json",
        "model.tuned-00001-of-00002.safetensors",
        "model.tuned-00002-of-00002.safetensors",
    ]
    assert_same_logits(loaded(out, variant="tuned"), model)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline_is_converted_component_by_component(cli, quietly, tmp_path, variant):
    diffusers, source, out = library("diffusers"), tmp_path / "source", tmp_path / "out"
    blocks = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    kinds = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(sample_size=4, **blocks, **kinds)
    pipeline = diffusers.LDMPipeline(diffusers.VQModel(**blocks), unet, diffusers.DDIMScheduler())
    pipeline.save_pretrained(source, variant=variant)
    flags = ["--variant", variant] if variant else []
    assert list(json.loads(cli("ls", source, "--json", *flags))["components"]) == ["unet", "vqvae"]

    quietly("convert", source, f"{out}/", "--dtype", "bf16", "--max-shard-size", "8KB", *flags)
    assert {t["dtype"] for t in cli.listing(out / "vqvae")["tensors"].values()} == {"bf16"}

    def image(pipeline):
        seed = torch.Generator().manual_seed(0)
        return pipeline(generator=seed, num_inference_steps=2, output_type="np").images

    found = diffusers.DiffusionPipeline.from_pretrained(out, variant=variant, dtype=torch.float32)
    for part in (pipeline.unet, pipeline.vqvae):
        part.load_state_dict({name: w.bfloat16() for name, w in part.state_dict().items()})
        part.eval()
    torch.testing.assert_close(image(found), image(pipeline))


def test_huggingface_hub_takes_files_with_metadata(quietly, tmp_path):
    weights = torch.nn.Linear(2, 2).state_dict()
    saved, ours, stock = (tmp_path / f"{name}.safetensors" for name in "abc")
    tensorfile.save(saved, weights, {"a": "b"}, checksums=False)
    tensorfile.save(ours, weights)
    library("safetensors.torch").save_file(weights, stock)
    quietly("edit", ours, "--meta", "a=b", "--in-place")
    quietly("edit", stock, "--meta", "a=b")
    for path in (saved, ours, stock):
        assert huggingface_hub.load_state_dict_from_file(path).keys() == weights.keys()
        assert tensorfile.open(path).metadata == {"a": "b"}
