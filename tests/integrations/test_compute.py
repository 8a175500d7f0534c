"""`compute` in the modules and the loaders: which launches allow FP8. On the CPU, all of them compute exactly."""

import copy
import pickle

import pytest
import torch
from golden import DATA
from tensors import normal

import fp4tune
from fp4tune.runtime import dispatch

pytest.importorskip("transformers")
from tiny_models import tiny, write_checkpoint

IDS = torch.arange(64)[None]
X = normal(64, 64).bfloat16()


@pytest.fixture
def computes(monkeypatch):
    """Makes a call, and gives the `compute` of each of its launches."""
    found = []

    def spy(family, inputs, out, factors, layout):
        found.append(dispatch.get_family(family).bind(dispatch.Arguments(inputs, factors, layout), out).problem.compute)
        return dispatch.dispatch(family, inputs, out, factors, layout)

    def of(module, x):
        found.clear(), module(x)
        return list(found)

    for module in ("ops", "moe"):
        monkeypatch.setattr(f"fp4tune.runtime.{module}.dispatch", spy)
    return of


def layer(fits=True, **options):
    values = normal(64, 64)
    values[0] *= 1 if fits else 2**-16
    return fp4tune.nn.Linear(fp4tune.quantize(values, "nvfp4"), **options)


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mixtral", {}), ("mixtral", {"hidden_act": "tanh"})])
def test_the_loaders_give_it_to_every_launch_and_only_pickles_keep_it(tmp_path, computes, kind, changes):
    folder, floats = write_checkpoint(tmp_path, tiny(kind, num_experts_per_tok=4, **changes), "int4")
    loaded = fp4tune.load_model(folder, dtype="bfloat16", compute="fp8")
    rounded = fp4tune.quantize_model(floats.bfloat16(), "mxfp4", compute="fp8")
    for model in (loaded, rounded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(rounded))):
        assert set(computes(model, IDS)) == {"fp8"}
    loaded.save_pretrained(tmp_path / "again")
    assert set(computes(fp4tune.load_model(tmp_path / "again"), IDS)) == {"exact"}


def test_layers_that_differ_in_it_are_not_one_launch(computes):
    model = fp4tune.quantize_model(tiny("llama").bfloat16(), "int4", ignore=["k_proj", "up_proj"])
    fp4tune.quantize_model(model, "int4", compute="fp8")
    assert computes(model, IDS) == ["exact", "fp8", "exact", "exact", "exact", "exact"]


def test_a_swiglu_leaves_its_layers_as_they_are(computes):
    gate, up = layer(), layer()
    assert computes(fp4tune.nn.SwiGLU(gate, up, compute="fp8"), X) == ["fp8"]
    assert computes(fp4tune.nn.SwiGLU(gate, up), X) == computes(gate, X) == ["exact"]
    assert computes(fp4tune.nn.SwiGLU(gate, layer(fits=False), compute="fp8"), X) == ["exact"]


@pytest.mark.parametrize("compute", ["exact", "fp8"])
@pytest.mark.parametrize("kind", ["linear", "swiglu", "qkv"])
def test_a_weight_that_does_not_fit_is_never_loaded_where_a_graph_reads_it_in_fp8(computes, kind, compute):
    def made(fits):
        if kind == "qkv":
            model = tiny("llama").bfloat16()
            model.model.layers[0].self_attn.v_proj.weight[0] *= 1 if fits else 2**-16
            model = fp4tune.quantize_model(model, "nvfp4", compute=compute)
            return model, IDS, lambda: model.model.layers[0].self_attn.q_proj._shared.weights[0]
        first = layer(fits, compute=compute if kind == "linear" else "exact")
        return (
            first if kind == "linear" else fp4tune.nn.SwiGLU(first, layer(), compute=compute),
            X,
            lambda: first.weight,
        )

    module, x, weight = made(True)
    memory = weight()._data
    before = memory.clone()
    assert computes(module, x)[0] == compute
    module.load_state_dict(made(False)[0].state_dict())
    assert computes(module, x)[0] == "exact" and torch.equal(module(x)[0], made(False)[0](x)[0])
    assert torch.equal(memory, before) == (compute == "fp8")


def test_an_older_pickle_is_exact_and_can_be_changed():
    model = torch.load(DATA / "fused_model_v1.pt", weights_only=False)["model"]
    modules = [each for each in model.modules() if isinstance(each, fp4tune.nn.Linear | fp4tune.nn.SwiGLU)]
    assert {each.compute for each in modules} == {"exact"}
    for each in modules:
        each.compute = "fp8"
    assert {each.compute for each in modules} == {"fp8"}


def test_a_bad_value_is_refused_before_anything_changes():
    model = tiny("llama")
    for call in (
        lambda: layer(compute="FP8"),
        lambda: fp4tune.nn.SwiGLU(layer(), layer(), compute=None),
        lambda: fp4tune.quantize_model(model, "nvfp4", compute=8),
        lambda: fp4tune.load_model("nowhere", compute="int8"),
    ):
        with pytest.raises(ValueError, match='"exact" or "fp8"'):
            call()
    assert not any(isinstance(each, fp4tune.nn.Linear) for each in model.modules())


def test_a_compiled_model_allows_it_too():
    model, graphs = fp4tune.quantize_model(tiny("llama").bfloat16(), "nvfp4", compute="fp8"), []
    torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(IDS, use_cache=False)
    layouts = [node.args[3] for node in graphs[0].graph.nodes if "fp4tune.run" in str(node.target)]
    assert len(layouts) == 4 and all(" fp8 " in each for each in layouts)
