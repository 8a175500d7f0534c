import pytest
import torch
from golden import DATA

import fp4tune
from fp4tune.codegen import compile as compiler
from fp4tune.runtime import dispatch, serving

pytest.importorskip("transformers")
from tiny_models import tiny, write_checkpoint


@pytest.fixture
def asked(monkeypatch):
    """The problems for which precompile asks, as if there were a GPU."""
    problems = []
    monkeypatch.setattr("fp4tune.integrations.torch.precompiling._current_gpu", lambda: 0)
    monkeypatch.setattr(serving, "plan_for", lambda problem, device: problems.append(problem))
    return problems


@pytest.mark.parametrize(("kind", "compute"), [("deepseek_v3", "exact"), ("qwen3_5_moe", "fp8")])
def test_it_asks_for_exactly_what_the_model_launches(asked, monkeypatch, kind, compute):
    model = tiny(kind).half()
    if compute == "fp8":  # of two layers of one shape, only one fits FP8
        model.model.language_model.layers[0].mlp.experts.down_proj[0, 0] *= 2**-15
    fp4tune.quantize_model(model, "nvfp4", compute=compute)
    fp4tune.precompile(model, max_tokens=130)
    launched = set()

    def spy(family, inputs, out, factors, layout):
        binding = dispatch.get_family(family).bind(dispatch.Arguments(inputs, factors, layout), out)
        launched.add(binding.problem)
        return inputs[0].new_zeros(binding.out_shape)

    for module in ("ops", "moe"):
        monkeypatch.setattr(f"fp4tune.runtime.{module}.dispatch", spy)
    for tokens in (1, 2, 3, 5, 9, 17, 33, 65, 130):
        model(torch.ones(1, tokens, dtype=torch.long))
    assert {each.family for each in launched} == {"linear", "swiglu", "moe"}
    assert len(asked) == len(launched) and set(asked) == launched
    assert {each.compute for each in launched} == {"exact", compute}


def test_weights_alone(asked):
    gate, up, down = (fp4tune.quantize(torch.ones(shape), "int4") for shape in ((64, 32), (64, 32), (32, 64)))
    fp4tune.precompile({"gate": gate, "others": [up, down]}, max_tokens=1, dtype=torch.float16)
    found = {(each.family, each["n"], each.option("dtype")) for each in asked}
    assert found == {("linear", 64, "float16"), ("swiglu", 64, "float16"), ("linear", 32, "float16")}


def test_weights_alone_allow_fp8_on_request(asked):
    fp4tune.precompile(fp4tune.quantize(torch.ones(64, 32), "int4"), max_tokens=64, compute="fp8")
    assert {each["m"] for each in asked if each.compute == "fp8"} == {64}


def test_experts_alone_need_top(asked):
    stack = fp4tune.quantize(torch.ones(4, 32, 32), "nvfp4")
    experts = fp4tune.nn.Experts(None, stack, stack, activation="relu2")
    with pytest.raises(ValueError, match="pass top="):
        fp4tune.precompile(experts, max_tokens=1)
    fp4tune.precompile(experts, max_tokens=1, top=3)
    assert [(each["top"], each.option("gated"), each.option("activation")) for each in asked] == [(3, "no", "relu2")]


@pytest.mark.parametrize(
    ("given", "options", "reason"),
    [
        (None, {"max_tokens": 0}, "max_tokens"),
        (None, {"max_tokens": 1.5}, "max_tokens"),
        (None, {"max_tokens": 2**40}, "max_tokens"),
        (None, {"compute": "fp4"}, "compute"),
        (None, {"dtype": torch.float32}, "dtype"),
        (torch.nn.Linear(2, 2), {}, "no 4-bit weight"),
        (torch.ones(2, 2), {}, "not Tensor"),
        ("model", {}, "not str"),
    ],
)
def test_bad_arguments(asked, given, options, reason):
    given = fp4tune.quantize(torch.ones(8, 16), "nvfp4") if given is None else given
    with pytest.raises((ValueError, TypeError), match=reason):
        fp4tune.precompile(given, **{"max_tokens": 1} | options)
    assert not asked


@pytest.fixture
def forbid_compiling(monkeypatch):
    """After it is called, neither NVRTC nor the loading of a cubin may run."""

    def forbid():
        monkeypatch.setattr(compiler, "compile_source", lambda *_, **__: pytest.fail("a call compiled"))
        monkeypatch.setattr(serving, "load_plan", lambda problem, *_: pytest.fail(f"a call loaded {problem}"))

    return forbid


@pytest.mark.gpu
def test_after_precompile_no_call_compiles(tmp_path, forbid_compiling):
    folder, _ = write_checkpoint(tmp_path, tiny("deepseek_v3"), "int4")
    model = fp4tune.load_model(folder, device="cuda", precompile_tokens=0)
    fp4tune.precompile(model, max_tokens=130)
    forbid_compiling()
    for tokens in (1, 2, 3, 7, 16, 17, 64, 65, 130):
        assert model(torch.ones(1, tokens, dtype=torch.long, device="cuda")).logits.isfinite().all()


@pytest.mark.gpu
def test_load_model_sees_to_the_decode_buckets(forbid_compiling):
    model = fp4tune.load_model(DATA / "tiny_ct_w4a16", device="cuda")
    forbid_compiling()
    for batch in (1, 3, 16):
        ids = torch.ones(batch, 4, dtype=torch.long, device="cuda")
        assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (batch, 6)
