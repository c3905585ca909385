"""GGUF files that we edit, copy and convert, run by llama.cpp.

`scripts/setup-llama` installs it. `llama-simple` decodes greedily, and has no network code.
"""

import json
import os
import subprocess
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import pytest
import safetensors
import tensorfile
from huggingface_hub import hf_hub_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
TOKEN_TYPES = "tokenizer.ggml.token_type"


@pytest.fixture(scope="module")
def generate(cli):
    program = cli.path.parents[1] / "llama.cpp/bin/llama-simple"
    if not program.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("llama.cpp is missing; install micromamba and run scripts/setup-llama")

    def run(path):
        command = [program, "-m", path, "-n", "8", "-ngl", "0", PROMPT]
        # It would start four threads that spin, however few cores there are.
        settings = {"GGML_DISABLE_VULKAN": "1", "OMP_THREAD_LIMIT": "1", "MKL_NUM_THREADS": "1"}
        # Or else it starts a debugger when it aborts.
        settings["GGML_NO_BACKTRACE"] = "1"
        done = subprocess.run(command, env=settings, capture_output=True, check=False, timeout=300)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout.decode(errors="replace")

    return run


def add_vocabulary(writer):
    tokenizer = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer.json")).read_bytes())
    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])


def add_weights(writer, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    with safetensors.safe_open(hf_hub_download(SMOLLM, "model.safetensors"), "np") as file:
        for name in file.offset_keys():
            weight, new_name = file.get_tensor(name).astype("f4"), names.get_name(name, [".weight"])
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head.
                halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
                weight = halves.swapaxes(1, 2).reshape(weight.shape)
            if weight.ndim == 1:
                writer.add_tensor(new_name, weight)
            else:
                writer.add_tensor(new_name, gguf.quantize(weight, q8_0), raw_dtype=q8_0)


@pytest.fixture(scope="module")
def model(generate, tmp_path_factory):
    """The model in Q8_0, as gguf-py writes it."""
    path = tmp_path_factory.mktemp("llama") / "smollm.gguf"
    config = json.loads(Path(hf_hub_download(SMOLLM, "config.json")).read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    add_vocabulary(writer)
    add_weights(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def text(generate, model):
    text = generate(model)
    assert text.startswith(f"{PROMPT} Paris")
    return text


@pytest.fixture
def result(tmp_path):
    """A path that is removed afterwards, since pytest keeps its folders."""
    yield (path := tmp_path / "result.gguf")
    path.unlink(missing_ok=True)


def test_the_text_is_the_same_after_edits_of_the_metadata(cli, generate, model, text, result):
    with tensorfile.edit(model, output=result) as edit:
        kinds = edit.metadata[TOKEN_TYPES]
        kinds[-1] = int(gguf.TokenType.UNUSED)
        edit.metadata[TOKEN_TYPES] = kinds
        edit.metadata["llama.context_length"] = 4096
        edit.metadata["llama.rope.dimension_count"] = 64
        edit.metadata["llama.rope.scaling.factor"] = 1
        edit.metadata["tokenizer.ggml.scores"] = np.zeros(len(kinds))
    template = result.with_name("template.jinja")
    template.write_text("{{ messages }}\n")
    changes = ["--meta-file", f"tokenizer.chat_template={template}"]
    changes += ["--meta", "tokenizer.ggml.padding_token_id=2"]
    changes += ["--meta", "tokenizer.ggml.add_bos_token=false"]
    cli("edit", result, *changes)
    assert generate(result) == text
    assert (
        len(json.loads(cli.run("diff", model, result, "--metadata", "--json").stdout)["metadata"])
        == 8
    )


def test_the_text_is_the_same_after_saving_with_a_plain_dict(generate, model, text, result):
    with tensorfile.open(model) as store:
        tensorfile.save(result, dict(store), {**store.metadata, "general.name": "copy"})
    assert generate(result) == text


def test_the_text_is_sensible_after_dequantizing_to_f16(cli, generate, model, result):
    cli("convert", model, result, "--dtype", "f16")
    assert generate(result).startswith(f"{PROMPT} Paris")
    listing = cli.listing(result)
    assert listing["metadata"]["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    kinds = {(len(tensor["shape"]), tensor["dtype"]) for tensor in listing["tensors"].values()}
    assert kinds == {(1, "f32"), (2, "f16")}
