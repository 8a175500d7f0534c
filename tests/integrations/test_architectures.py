"""Each architecture's checkpoints against transformers' own model of the same values."""

import collections

import pytest
import torch

import fp4tune
from fp4tune.integrations.transformers.planning import workload
from fp4tune.runtime import dispatch

pytest.importorskip("transformers")
from tiny_models import ARCHITECTURES, IDS, tiny, write_checkpoint

CASES = [(kind, writer) for kind in ARCHITECTURES for writer in ("int4", "nvfp4", "mxfp4")]
CASES += [("mixtral", "gptq"), ("gpt_oss", "openai")]
WITH_EXPERTS = {"qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "qwen3_5_moe"}


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(("kind", "writer"), CASES)
def test_logits_in_float32(tmp_path, kind, writer, caplog):
    folder, reference = write_checkpoint(tmp_path, tiny(kind), writer)
    model = fp4tune.load_model(folder, dtype=torch.float32)
    assert type(model) is type(reference) and not caplog.records
    assert bool(count(model, fp4tune.nn.Experts)) == (kind in WITH_EXPERTS)
    assert bool(count(model, fp4tune.nn.Linear)) == (writer != "openai")
    assert not any(name.endswith(("down_proj", "down_proj.weight")) for name, _ in model.named_parameters())
    torch.testing.assert_close(model(IDS).logits, reference(IDS).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "writer", "dtype"),
    [
        ("qwen3_moe", "int4", torch.bfloat16),
        ("qwen3_moe", "nvfp4", torch.float16),
        ("mixtral", "gptq", torch.float16),
        ("deepseek_v3", "int4", torch.bfloat16),
        ("gpt_oss", "openai", torch.bfloat16),
        ("qwen3_5", "nvfp4", torch.bfloat16),
        ("qwen3_5_moe", "mxfp4", torch.bfloat16),
        ("gemma3", "int4", torch.bfloat16),
        ("qwen3_vl", "nvfp4", torch.float16),
    ],
)
def test_logits_in_16_bits_and_the_launches_that_tune_lists(tmp_path, monkeypatch, device, kind, writer, dtype):
    folder, reference = write_checkpoint(tmp_path, tiny(kind), writer)
    model = fp4tune.load_model(folder, device=device, dtype=dtype, precompile_tokens=0)
    launched = collections.Counter()

    def spy(family, inputs, out, factors, layout):
        launched[dispatch.get_family(family).bind(dispatch.Arguments(inputs, factors, layout), out).problem] += 1
        return dispatch.dispatch(family, inputs, out, factors, layout)

    for module in ("ops", "moe"):
        monkeypatch.setattr(f"fp4tune.runtime.{module}.dispatch", spy)
    logits, wanted = model(IDS.to(device)).logits[0], reference(IDS).logits[0]
    # Rounding may send a token that is near a tie to another expert, so two tokens of the ten may be further off.
    errors = ((logits.float().cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).sort().values
    assert logits.dtype == dtype and errors[-3] < (0.04 if dtype == torch.bfloat16 else 0.006) and errors[-1] < 1
    listed = workload(folder, [IDS.numel()], dtype=str(dtype).removeprefix("torch."))
    assert {use.problem: use.calls for use in listed} == launched


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_compile_into_one_graph_and_generate(tmp_path, device, kind):
    folder, _ = write_checkpoint(tmp_path, tiny(kind), "int4")
    model, ids = fp4tune.load_model(folder, device=device, precompile_tokens=0), IDS.to(device)
    compiled = torch.compile(model.model.layers[0].mlp, fullgraph=True, backend="aot_eager")
    x = torch.randn(1, 10, 64, device=device, dtype=model.dtype)
    torch.testing.assert_close(compiled(x), model.model.layers[0].mlp(x))
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 12)
