"""GGUF files: opening one with a vocabulary, and dequantizing."""

from pathlib import Path

import gguf
import numpy as np
import tensorfile
from gguf import GGMLQuantizationType as Quantization
from race import Peer, crc, race

VOCABULARY = 50_000
# A feed-forward matrix of a model with seven billion parameters.
ROWS, COLUMNS = 11008, 4096
# How many f16 scales begin each block.
SCALES = {Quantization.Q4_K: 2, Quantization.Q8_0: 1, Quantization.IQ3_S: 1}


def run(folder: Path) -> None:
    path = folder / "model.gguf"
    write_model(path)
    race(
        "open a GGUF file with 50,000 tokens, list its tensors",
        lambda: list(tensorfile.open(path)),
        Peer({"gguf-py": lambda: [tensor.name for tensor in gguf.GGUFReader(path).tensors]}, 100),
        rounds=3,
    )
    store = tensorfile.open(path)
    for theirs in gguf.GGUFReader(path).tensors[: len(SCALES)]:
        dequantize(store[theirs.name], theirs)


def dequantize(ours: tensorfile.Tensor, theirs: gguf.ReaderTensor) -> None:
    target = 20 if theirs.tensor_type == Quantization.IQ3_S else 10
    race(
        f"{theirs.tensor_type.name} to f32 in Python",
        lambda: ours.to("f32").numpy(),
        Peer({"gguf-py": lambda: gguf.dequantize(theirs.data, theirs.tensor_type)}, target),
        rounds=7,
        answer=crc,
    )


def random_blocks(kind: Quantization) -> np.ndarray:
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (ROWS * COLUMNS // elements, size), np.uint8)
    scales = random.uniform(0.001, 0.01, (len(blocks), SCALES[kind])).astype(np.float16)
    blocks[:, : 2 * SCALES[kind]] = scales.view(np.uint8)
    return blocks.reshape(ROWS, -1)


def write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(VOCABULARY)])
    writer.add_token_scores([-float(number) for number in range(VOCABULARY)])
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    for kind in SCALES:
        writer.add_tensor(kind.name, random_blocks(kind), raw_dtype=kind)
    for layer in range(290):
        writer.add_tensor(f"blk.{layer}.norm.weight", np.ones(COLUMNS, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
