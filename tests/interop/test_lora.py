"""The example that merges a LoRA adapter, against the same sum in NumPy."""

import numpy as np
from safetensors.numpy import load_file, save_file


def test_the_example_runs_by_itself(example):
    assert b"merging into proj.weight" in example("merge_lora")()


def test_a_merge_matches_numpy(example, tmp_path):
    # Small whole numbers make every order of summing give the same floats.
    random = np.random.default_rng(0)
    shapes = [(1200, 1000), (2, 1000), (1200, 2), (7,)]
    w, a, b, bias = (random.integers(-4, 5, shape).astype(np.float32) for shape in shapes)
    model, adapter = tmp_path / "model.safetensors", tmp_path / "adapter_model.safetensors"
    save_file({"q.weight": w, "q.bias": bias}, model)
    layer = "base_model.model.q"
    save_file({f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}, adapter)

    example("merge_lora")(model, adapter, 0.5)

    merged = load_file(model)
    np.testing.assert_array_equal(merged["q.weight"], w + 0.5 * b @ a)
    np.testing.assert_array_equal(merged["q.bias"], bias)
