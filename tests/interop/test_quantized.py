"""Scaled and packed weights, each held against a library that decodes them."""

import importlib.util
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors import BaseCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints import convert as converters
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    torch.manual_seed(0)
    # bitsandbytes looks for a kernel on the Hub.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # It would also spend most of a minute on compiling its own.
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def auto_round():
    """Its layers, without its packages' `__init__`, which patch transformers and logging."""
    for package in ("", ".utils", ".export", ".export.export_to_awq"):
        spec = importlib.util.find_spec(f"auto_round{package}")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules["auto_round.utils"].get_packing_device = lambda _: torch.device("cpu")
    from auto_round.export.export_to_awq import utils as awq
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    return SimpleNamespace(awq=awq, gptq=qlinear_torch_zp, gptq_v2=qlinear_torch)


@pytest.fixture
def check(cli, tmp_path):
    """Saves a model, and checks that it dequantizes to just the `wanted` tensors."""

    def check(scheme, stored, wanted, name, rtol=0.0):
        folder, out = tmp_path / "model", tmp_path / "out.safetensors"
        write_model(folder, scheme, stored)
        assert cli.listing(folder)["quantization"] == name
        for dtype, flags in [(torch.float32, ["f32"]), (torch.bfloat16, ["bf16", "--no-mmap"])]:
            cli("convert", folder, out, "--dequantize", "--dtype", *flags)
            if dtype == torch.float32:
                exact = load_file(out)
                floats = {key: tensor.float() for key, tensor in wanted.items()}
                torch.testing.assert_close(exact, floats, rtol=rtol, atol=0)
                exact = {key: tensor.clone() for key, tensor in exact.items()}
            else:
                rounded = {key: tensor.to(dtype) for key, tensor in exact.items()}
                torch.testing.assert_close(load_file(out), rounded, rtol=0, atol=0)
        key = max(exact, key=lambda key: exact[key].numel())
        part = cli("cat", folder, key, "--dequantize", "--slice", "...,3:-2,5:-9")
        assert part == exact[key][..., 3:-2, 5:-9].numpy().tobytes()

    return check


def write_model(folder, scheme, stored):
    folder.mkdir(exist_ok=True)
    save_file({key: t.contiguous() for key, t in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))


def within(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def compress(weight, format, **options):
    """What compressed-tensors stores for a weight, what it decodes that to, and the config group."""
    args = ct.QuantizationArgs(**options)
    rows, columns = weight.shape
    height, width = args.block_structure or {
        "tensor": (rows, columns),
        "channel": (1, columns),
    }.get(args.strategy, (1, args.group_size))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low.flatten(), high.flatten()
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    group = ct.QuantizationScheme(targets=["Linear"], weights=args, format=format)
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, group)
    return stored, compressor.decompress(stored, group)["weight"], group


def compressed_config(*groups, **more):
    formats = {group.format for group in groups}
    return ct.QuantizationConfig(
        config_groups={f"group_{number}": group for number, group in enumerate(groups)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        **more,
    ).model_dump(mode="json")


FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
FP8_BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": E4M3, "zp_dtype": E4M3}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
# Where a library computes in bf16, its scale and its product are each rounded.
BF16_TWICE = 2.0**-7


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_blocks_that_transformers_packed(check, scale_fmt):
    config = transformers.FineGrainedFP8Config(weight_block_size=(64, 128), scale_fmt=scale_fmt)
    packer = finegrained_fp8.Fp8Quantize(SimpleNamespace(quantization_config=config))
    weights = {"a.weight": torch.randn(192, 256), "experts.up_proj": torch.randn(3, 128, 384)}
    stored = packer.convert(weights)
    decode = packer.reverse_op._dequantize_one
    wanted = {k: decode(stored[k], stored[f"{k}_scale_inv"], torch.float32) for k in weights}
    plain = {"norm.weight": torch.randn(7), "norm.scale": torch.randn(7)}
    stored |= plain | {"a.activation_scale": torch.tensor(2.0)}
    check(config.to_dict(), stored, wanted | plain, "fp8")


def test_partial_fp8_blocks_have_the_size_that_the_config_gives(check):
    # The shapes divide, and would suggest blocks of 125 x 100.
    stored, wanted, _ = compress(torch.randn(1000, 300), "float-quantized", **FP8_BLOCKS)
    stored = {"a.weight": stored["weight"], "a.weight_scale_inv": stored["weight_scale"]}
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    check(scheme, stored, {"a.weight": wanted}, "fp8")


def test_the_other_scales_of_fp8_models(check):
    def codes():
        return torch.randn(256, 128).to(E4M3)

    powers = random_bytes(40, 4, low=120, high=130).view(torch.float8_e8m0fnu)
    modules = {
        "scalar": (codes(), "weight_scale_inv", torch.tensor(0.3)),
        "bytes": (codes(), "weight_scale_inv", random_bytes(2, 1, low=120, high=130)),
        "mistral": (codes(), "qscale_weight", torch.rand(2, 1).bfloat16()),
        "experts.0": (random_bytes(40, 64).view(torch.int8), "scale", powers),
    }
    decode, stored, wanted = finegrained_fp8.Fp8Dequantize(None)._dequantize_one, {}, {}
    for module, (weight, key, scale) in modules.items():
        stored |= within(module, {"weight": weight, key: scale})
        wanted[f"{module}.weight"] = decode(weight, scale, torch.float32)
    check({"quant_method": "fp8", "weight_block_size": [128, 128]}, stored, wanted, "fp8")


def test_fbgemm_scales_rows_or_the_columns_of_experts(check):
    stored, wanted, _ = compress(torch.randn(50, 70), "float-quantized", **FP8, strategy="channel")
    experts, scales = torch.randn(2, 48, 48).to(E4M3), torch.rand(2, 1, 48)
    stored |= {"gate_up_proj": experts, "gate_up_proj_scale": scales}
    decoded = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(experts, scales)
    wanted = within("a", {"weight": wanted, "gate_up_proj": decoded})
    check(transformers.FbgemmFp8Config().to_dict(), within("a", stored), wanted, "fbgemm_fp8")


def test_mxfp4_experts_are_transposed(check):
    blocks, scales = random_bytes(3, 50, 5, 16), random_bytes(3, 50, 5, low=110, high=135)
    bias = {"e.down_proj_bias": torch.randn(3, 50)}
    stored = {"e.down_proj_blocks": blocks, "e.down_proj_scales": scales}
    wanted = {"e.down_proj": mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)}
    check(transformers.Mxfp4Config().to_dict(), stored | bias, wanted | bias, "mxfp4")


COMPRESSED = {
    "fp8-tensor": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8-channel": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8-block": ("float-quantized", FP8_BLOCKS),
    "mxfp8": ("mxfp8-quantized", FP8 | MX),
    "mxfp4": ("mxfp4-pack-quantized", FP4 | MX),
    "nvfp4": ("nvfp4-pack-quantized", NVFP4),
    "int8": ("int-quantized", {"strategy": "channel"}),
    "int8-zeros": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "packed4": ("pack-quantized", {"num_bits": 4, "group_size": 32}),
    "packed4-tensor": ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
    **{
        f"packed{bits}-zeros": (
            "pack-quantized",
            {"num_bits": bits, "group_size": 20, "symmetric": False},
        )
        for bits in (2, 3, 4, 5, 8)
    },
    "packed7-channel": ("pack-quantized", {"num_bits": 7, "strategy": "channel"}),
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(check, case):
    format, options = COMPRESSED[case]
    # Neither rows nor columns fill their last word, or their last block.
    weight = torch.randn(139, 160 if options.get("group_size") in (16, 32) else 140)
    stored, wanted, group = compress(weight, format, **options)
    rtol = BF16_TWICE if case == "nvfp4" else 0.0
    name = f"compressed-tensors {format}"
    check(compressed_config(group), within("a", stored), {"a.weight": wanted}, name, rtol)


def test_each_module_takes_its_own_config_group(check):
    cases = {
        "l.0.attn.q": ("Linear", "fp8-channel"),
        "l.0.mlp.up": (r"re:.*mlp\.(up|down)$", "packed4"),
        "l.0.mlp.down": ("l.0.mlp.down", "packed3-zeros"),
        "embed_tokens": ("Embedding", "packed7-channel"),
    }
    stored, wanted, groups = {"l.0.attn.k_scale": torch.ones(1)}, {}, []
    for module, (target, case) in cases.items():
        format, options = COMPRESSED[case]
        own, wanted[f"{module}.weight"], group = compress(torch.randn(24, 160), format, **options)
        stored |= within(module, own | {"input_scale": torch.ones(1)})
        groups.append(group.model_copy(update={"targets": [target]}))
    scheme = compressed_config(*groups, kv_cache_scheme=ct.QuantizationArgs(**FP8))
    check(scheme, stored, wanted, "compressed-tensors mixed-precision")


def test_compressed_columns_in_the_order_of_their_activations(check):
    """The library has dropped `weight_g_idx`, so it decodes the columns in the groups' order."""
    options = {"num_bits": 4, "group_size": 32, "symmetric": False}
    stored, wanted, group = compress(torch.randn(24, 128), "pack-quantized", **options)
    order = torch.randperm(128)
    codes = unpack_from_int32(stored["weight_packed"], 4, wanted.shape)[:, order]
    stored |= {"weight_packed": pack_to_int32(codes, 4), "weight_g_idx": (order // 32).int()}
    name = "compressed-tensors pack-quantized"
    check(compressed_config(group), within("a", stored), {"a.weight": wanted[:, order]}, name)


def test_modelopt(check, cli, tmp_path):
    def fp8(*scales):
        return {"weight": torch.randn(200, 160).to(E4M3), "weight_scale": torch.rand(scales)}

    nvfp4 = {"weight": random_bytes(24, 32), "weight_scale": torch.rand(24, 4).to(E4M3)}
    modules = {
        "a": ("NVFP4", nvfp4 | {"weight_scale_2": torch.tensor(0.03)}),
        "b": ("FP8", fp8()),
        "c": ("FP8_PER_CHANNEL_PER_TOKEN", fp8(200, 1)),
        "d": ("FP8_PB_WO", fp8(2, 1, 2, 1)),
    }
    all_stored, all_wanted, layers = {}, {}, {}
    for module, (algorithm, own) in modules.items():
        stored = within(module, own | {"input_scale": torch.tensor(1.0)})
        scheme = {"quant_method": "modelopt", "quant_algo": algorithm}
        converter = converters.ModelOptConverter.from_modelopt_config(scheme)
        [group] = converter.update_config(None).config_groups.values()
        theirs = converter.process(dict(stored))
        theirs = {key[2:].removesuffix("_inv"): tensor for key, tensor in theirs.items()}
        decoded = BaseCompressor.get_value_from_registry(group.format).decompress(theirs, group)
        wanted = {f"{module}.weight": decoded["weight"]}
        rtol = BF16_TWICE if algorithm == "NVFP4" else 0.0
        check(scheme, stored, wanted, f"modelopt {algorithm.lower()}", rtol)
        all_stored, all_wanted = all_stored | stored, all_wanted | wanted
        layers[module] = {"quant_algo": algorithm}

    folder, out = tmp_path / "mixed", tmp_path / "out"
    write_model(folder, None, all_stored)
    scheme = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(scheme))
    cli("convert", folder, f"{out}/", "--dequantize")
    found = load_file(out / "model.safetensors")
    torch.testing.assert_close(found, all_wanted, rtol=BF16_TWICE, atol=0, check_dtype=False)
    assert "quantization" not in cli.listing(out)


def scales_and_zeros(linear, bits, group):
    groups = 1 if group == -1 else -(-linear.in_features // group)
    scales = (torch.rand(linear.out_features, groups) + 1) / 10 / 2**bits
    return scales.half(), torch.randint(1, 2**bits, scales.shape)


def weight_of(layer, inputs):
    """The weight that a layer multiplies by, in f32."""
    layer.scales = layer.scales.float()
    return layer(torch.eye(inputs)).T


@pytest.mark.parametrize(
    ("format", "bits", "group", "is_reordered"),
    [
        ("gptq", 4, 64, False),
        ("gptq", 4, 64, True),
        ("gptq", 2, 32, True),
        ("gptq", 3, 32, False),
        ("gptq", 8, -1, False),
        ("gptq_v2", 4, 32, False),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_gptq(check, auto_round, format, bits, group, is_reordered):
    linear = torch.nn.Linear(160, 96, bias=False)
    layer = getattr(auto_round, format).QuantLinear(bits, group, 160, 96, False)
    layer.device = "cpu"
    layer.pack(linear, *scales_and_zeros(linear, bits, group), device="cpu")
    # The library needs a g_idx for a last group that is partial.
    if is_reordered or 160 % group:
        columns = torch.randperm(160) if is_reordered else torch.arange(160)
        layer.register_buffer("g_idx", (columns // group).int())
    scheme = {"quant_method": "gptq", "bits": bits, "group_size": group}
    stored, wanted = within("a", layer.state_dict()), {"a.weight": weight_of(layer, 160)}
    name = "gptq" if format == "gptq" else "gptq gptq_v2"
    check(scheme | {"checkpoint_format": format}, stored, wanted, name)
    exceptions = {"-:b": {}, r"+:a$": {"bits": bits, "group_size": group}}
    if is_reordered:
        check(scheme | {"bits": 8, "dynamic": exceptions}, stored, wanted, name)


def test_awq(check, auto_round):
    linear = torch.nn.Linear(192, 72, bias=False)
    scales, zeros = (tensor.T for tensor in scales_and_zeros(linear, 4, 64))
    layer = auto_round.awq.WQLinear_GEMM.from_linear(linear, 4, 64, False, scales, zeros, "cpu")
    wanted = auto_round.awq.dequantize_gemm(layer.qweight, layer.qzeros, scales.float(), 4, 64).T
    scheme = transformers.AwqConfig(group_size=64).to_dict()
    check(scheme, within("a", layer.state_dict()), {"a.weight": wanted}, "awq gemm")


@pytest.mark.parametrize(
    ("kind", "is_nested", "storage", "shape"),
    [
        ("nf4", False, torch.uint8, (33, 75)),
        ("nf4", True, torch.uint8, (150, 130)),
        ("fp4", False, torch.bfloat16, (32, 128)),
        ("fp4", True, torch.uint8, (32, 128)),
    ],
)
def test_bitsandbytes(check, kind, is_nested, storage, shape):
    from bitsandbytes import functional

    options = {"quant_type": kind, "compress_statistics": is_nested, "quant_storage": storage}
    codes, state = functional.quantize_4bit(torch.randn(shape), **options)
    stored = {"a.weight": codes} | within("a.weight", state.as_dict(packed=True))
    wanted = {"a.weight": functional.dequantize_4bit(codes, state)}
    scheme = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind).to_dict()
    check(scheme, stored, wanted, f"bitsandbytes {kind}")


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_converted_folder_loads_in_transformers(cli, tmp_path, family):
    """GPT-2's weights are transposed on their way to being quantized."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=128)
    models = transformers.AutoModelForCausalLM
    models.from_config(config).save_pretrained(tmp_path / "plain")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = models.from_pretrained(
        tmp_path / "plain", quantization_config=nf4, device_map="cpu"
    )
    quantized.save_pretrained(tmp_path / "nf4", max_shard_size="20KB")
    assert "quantization: bitsandbytes nf4\n" in cli("ls", tmp_path / "nf4").decode()

    cli("convert", tmp_path / "nf4", f"{tmp_path}/out/", "--dequantize")
    before, after = (
        json.loads((tmp_path / at / "config.json").read_text()) for at in ("nf4", "out")
    )
    assert before.pop("quantization_config") and after == before
    ours, report = models.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
    tokens = torch.arange(10)[None]
    torch.testing.assert_close(ours(tokens).logits, quantized(tokens).logits, rtol=0, atol=1e-4)
