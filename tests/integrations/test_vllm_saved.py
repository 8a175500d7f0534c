"""vLLM serves the saved models that transformers cannot read from compressed-tensors' layout, and gpt-oss."""

import pytest
from served_checkpoints import write
from vllm_ranks import CLOSE, error_of, methods, ranks_of

import fp4tune

pytestmark = pytest.mark.usefixtures("vllm")
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("model_type", "changes", "steps"),
    [
        ("gpt_oss", {}, [("mxfp4", ["self_attn"])]),
        ("granitemoe", LOCAL, [("nvfp4", [])]),
        ("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 256}, [("int4", [])]),
        ("qwen3_moe", {"num_hidden_layers": 2}, [("int4", ["layers.0.mlp"]), ("mxfp4", [])]),
    ],
)
def test_a_saved_model_is_served(tmp_path, model_type, changes, steps):
    _, model = write(tmp_path, model_type, "int4", dtype="float16", which="nothing", **changes)
    for format, ignore in steps:
        fp4tune.quantize_model(model, format, ignore=ignore)
    model.save_pretrained(tmp_path / "saved")
    ranks = ranks_of(tmp_path / "saved", dtype="float16")
    assert error_of(ranks, model) < CLOSE
    assert sum("MoE" in type(each).__name__ for each in methods(ranks[0])) == len(model.model.layers)
