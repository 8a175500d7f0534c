"""DeepSeek V4's files: FP8, with 4-bit experts."""

import pytest
import torch
from large_models import write_large

import fp4tune

OTHERS = {
    "layers.0.attn.wq_a.weight": torch.ones(128, 256).to(torch.float8_e4m3fn),
    "layers.0.attn.wq_a.scale": torch.tensor([[0.5, 2.0]]).to(torch.float8_e8m0fnu),
    "layers.0.ffn.gate.weight": torch.ones(4, 256),
    "layers.0.ffn.gate.tid2eid": torch.ones(128, 2, dtype=torch.int32),
    "layers.0.hc_attn_scale": torch.ones(3),
}


@pytest.mark.parametrize("kind", ["deepseek-v4", "deepseek-v4-nvfp4"])
def test_the_experts_are_read_and_the_rest_is_left_out(tmp_path, caplog, kind):
    stacks = write_large(tmp_path, kind, **OTHERS)
    weights, experts = fp4tune.read_weights(tmp_path), fp4tune.read_experts(tmp_path)["layers.0.ffn.experts"]
    assert len(weights) == 12 and "The first is layers.0.attn.wq_a" in caplog.text
    torch.testing.assert_close(weights["layers.0.ffn.experts.3.w2"].dequantize(), stacks[2][3], rtol=1e-6, atol=0)
    for stack, values in zip(experts[:3], stacks, strict=True):
        torch.testing.assert_close(stack.dequantize(), values, rtol=1e-6, atol=0)


def test_an_int8_weight_is_not_taken_for_pairs_of_codes(tmp_path):
    odd = {"head.weight": torch.ones(8, 256, dtype=torch.int8), "head.scale": torch.ones(8, 8, dtype=torch.uint8)}
    write_large(tmp_path, "deepseek-v4", **odd)
    with pytest.raises(ValueError, match=r"cannot read head .*scale is \[8, 8\], not \[8, 16\]"):
        fp4tune.read_weights(tmp_path)
