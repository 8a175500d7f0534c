"""Which of vLLM's layers allow FP8. A CPU computes exactly even so, and test_vllm_engine.py runs the kernels."""

import copy

import pytest
import torch
from served_checkpoints import KINDS, OTHER_KINDS, Kind, edit_config, flat_mxfp4, write
from tiny_models import PROJECTIONS
from vllm_ranks import CLOSE, Rank, edit_tensors, error_of, methods, ranks_of

from fp4tune.layers.planning import workload
from fp4tune.runtime.devices import local_target

pytestmark = pytest.mark.usefixtures("vllm")
FP8 = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "dynamic": "local"}
MODELOPT_MXFP4 = KINDS["modelopt"].config | {"quant_algo": "W4A8_MXFP4_FP8", "group_size": 32}


@pytest.fixture(autouse=True)
def _card_with_fp8():
    if torch.cuda.is_available() and not local_target(0).has("wgmma"):
        pytest.skip("every layer is exact on this card")


def calibrated(name, inputs=None, **settings):
    """A kind of checkpoint, with these settings for its activations, and their scales if those are static."""
    pack, config = (KINDS | OTHER_KINDS)[name]
    config, more = copy.deepcopy(config) | settings, {}
    if inputs and "config_groups" in config:
        config["config_groups"]["group_0"]["input_activations"] = inputs
    elif inputs:
        config["global_quant_config"]["input_tensors"] = inputs
    if inputs and inputs.get("dynamic", inputs.get("is_dynamic")) is False:
        more = {"input_scale": torch.tensor([0.5]), "input_zero_point": torch.zeros(1, dtype=torch.int8)}

    def with_scales(weight):
        parts, values = pack(weight)
        return parts | copy.deepcopy(more), values

    return Kind(with_scales, config)


def launches(rank):
    return [launch for method in methods(rank) for launch in method.launches]


def computes(rank):
    return {launch.problem(512, "float16").compute for launch in launches(rank)}


def asking(compute, **more):
    return {"additional_config": {"fp4tune_compute": compute, **more}}


def shrink_a_scale(folder, layer):
    """To E4M3's smallest value, in a block that has weights."""
    edit_tensors(
        folder, lambda tensors: tensors[f"model.layers.0.{layer}.weight_scale"].view(torch.uint8)[0, 0].fill_(1)
    )


CALIBRATIONS = {
    "int4": (calibrated("int4"), "exact"),
    "int4 with fp8": (calibrated("int4", FP8), "fp8"),
    "int4 with zero points and static fp8": (calibrated("int4-zero-points", STATIC), "fp8"),
    "int4 with int8": (calibrated("int4-by-row", FP8 | {"type": "int"}), "fp8"),
    "int4 in bytes with fp8": (calibrated("w4a8", FP8), "fp8"),
    "mxfp4 with fp8": (calibrated("mxfp4", FP8), "fp8"),
    "nvfp4": (calibrated("nvfp4"), "exact"),
    "nvfp4 with fp4": (calibrated("nvfp4", FP4), "fp8"),
    "modelopt": (calibrated("modelopt"), "fp8"),
    "modelopt without activations": (calibrated("modelopt", quant_algo="W4A16_NVFP4"), "exact"),
    "modelopt's mxfp4 with fp8": (Kind(flat_mxfp4, MODELOPT_MXFP4), "fp8"),
    "auto-round's nvfp4, which is converted": (calibrated("auto-round-nvfp4"), "fp8"),
    "auto-round with fp4": (calibrated("auto-round-mxfp4"), "fp8"),
    "auto-round with int8": (calibrated("auto-round", act_bits=8), "fp8"),
    "quark with static fp8": (calibrated("quark-mxfp4", {"dtype": "fp8_e4m3", "is_dynamic": False}), "fp8"),
    "quark with bfloat16": (calibrated("quark-int4", {"dtype": "bfloat16", "is_dynamic": True}), "exact"),
}


@pytest.mark.parametrize(("kind", "compute"), CALIBRATIONS.values(), ids=CALIBRATIONS)
def test_fp8_is_allowed_where_the_calibration_is_for_8_bits_or_fewer(tmp_path, kind, compute):
    folder, reference = write(tmp_path, "qwen3_moe", kind, dtype="float16", moe_intermediate_size=128)
    rank = Rank(folder)
    assert len(methods(rank)) == 3 and computes(rank) == {compute} and error_of([rank], reference) < CLOSE
    allowed = {launch.problem(512, "float16") for launch in launches(rank)}
    assert {use.problem for use in workload(folder, [512])} == allowed | {problem.exact for problem in allowed}


def test_the_option_overrides_either_way_and_reaches_the_kernels_and_the_caches_key(tmp_path, monkeypatch, vllm_log):
    from fp4tune.layers import dense

    for kind, compute in (("int4", "fp8"), ("modelopt", "exact")):
        folder, _ = write(tmp_path / kind, "llama", kind, dtype="float16")
        default, rank = Rank(folder), Rank(folder, **asking(compute.upper()))
        assert computes(rank) == {compute} != computes(default)
        assert ("FP8 allowed" in vllm_log[-1]) == (compute == "fp8") != ("FP8 allowed" in vllm_log[-2])
        assert rank.config.additional_config["fp4tune_layers"] != default.config.additional_config["fp4tune_layers"]
        with monkeypatch.context() as patch:
            texts, real = [], dense.dispatch
            patch.setattr(dense, "dispatch", lambda *a, texts=texts, real=real: texts.append(a[4]) or real(*a))
            rank.forward(torch.ones(2, 256))
        assert {" fp8 " in text for text in texts} == {compute == "fp8"}
    with pytest.raises(ValueError, match=r"fp4tune_compute .* must be fp8 or exact, not True"):
        Rank(folder, **asking(True))


def test_a_4_bit_head_follows_its_calibration(tmp_path):
    kind = calibrated("int4", FP8, ignore=[])
    kind.config["config_groups"]["group_0"]["targets"] = ["Linear", "re:.*lm_head"]
    folder, _ = write(tmp_path, "llama", kind, which=f"({PROJECTIONS}|lm_head)", tie_word_embeddings=False)
    rank = Rank(folder)
    assert len(methods(rank)) == 5 and computes(rank) == {"fp8"}
    assert ("lm_head",) in [use.layers for use in workload(folder, [512]) if use.problem.compute == "fp8"]


def test_rounded_layers_are_exact_unless_asked(tmp_path):
    folder, _ = write(tmp_path, "qwen3_moe", calibrated("int4", FP8), which=r"experts\.\d+\.\w+")
    edit_config(
        folder, quantization_config=calibrated("int4", FP8, ignore=["lm_head", "re:.*attn", "re:.*gate$"]).config
    )
    for compute, of_rounded in ((None, "exact"), ("fp8", "fp8")):
        expected = [("linear", of_rounded)] * 3 + [("moe", "fp8")]
        rank = Rank(folder, **asking(compute, fp4tune_quantize=True, fp4tune_quantize_lm_head=True))
        assert sorted((each.family, each.compute) for each in launches(rank)) == expected


@pytest.mark.parametrize(("model_type", "layer"), [("llama", "mlp.up_proj"), ("qwen3_moe", "mlp.experts.2.down_proj")])
def test_weights_that_do_not_fit_never_meet_fp8_kernels(tmp_path, vllm_log, model_type, layer):
    fit, reference = write(tmp_path / "fit", model_type, "modelopt", dtype="float16")
    unfit, _ = write(tmp_path / "unfit", model_type, "modelopt", dtype="float16", seed=1)
    shrink_a_scale(unfit, layer)
    rank = Rank(unfit)
    assert [each.family for each in launches(rank) if each.compute == "exact"] in (["swiglu"], ["moe"])
    assert vllm_log[-1].count("nvfp4, exact for its scales' range") == 1
    before = launches(rank)
    rank.reload(fit)
    assert launches(rank) == before and error_of([rank], reference) < CLOSE
    Rank(fit, **asking("exact")).reload(unfit)
    with pytest.raises(
        ValueError, match=r"weights of model.layers.0.mlp.\w+ .* more than FP8 can hold.*fp4tune_compute"
    ):
        Rank(fit).reload(unfit)


@pytest.mark.parametrize(
    ("kind", "compute"),
    [(calibrated("w4a8"), "fp8"), (calibrated("int4-zero-points", FP8), "exact"), (KINDS["modelopt"], "exact")],
)
def test_dummy_layers_allow_fp8_by_default_only_if_any_weights_fit(tmp_path, kind, compute):
    folder, _ = write(tmp_path, "qwen3_moe", kind, dtype="float16")
    if kind is KINDS["modelopt"]:
        shrink_a_scale(folder, "mlp.experts.0.up_proj")
    rank = Rank(folder, load_format="dummy")
    rank.reload(folder)
    assert computes(rank) == {compute}


def test_dummy_experts_whose_groups_are_cut_stay_exact(tmp_path):
    folder, _ = write(tmp_path, "qwen3_moe", calibrated("int4", FP8))
    (rank, _) = ranks_of(folder, 2, load_format="dummy")
    assert [each.compute for each in launches(rank)] == ["fp8", "fp8", "exact"]


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "int4-zero-points"])
def test_dummy_layers_allow_fp8_when_asked(tmp_path, kind):
    folder, reference = write(tmp_path, "qwen3_moe", kind, dtype="float16")
    rank = Rank(folder, load_format="dummy", **asking("fp8"))
    rank.reload(folder)
    assert computes(rank) == {"fp8"} and error_of([rank], reference) < CLOSE


@pytest.mark.parametrize("kind", [KINDS["modelopt"], calibrated("int4-zero-points", FP8), calibrated("w4a8")])
def test_the_self_test_passes_for_layers_that_allow_fp8(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    folder, _ = write(tmp_path, "qwen3_moe", kind)
    (rank := Rank(folder)).reload(folder)
    assert len(rank.config.quant_config.tested) == 2 and computes(rank) == {"fp8"}


def test_a_second_scale_for_each_row_is_refused(tmp_path):
    """Early W4A8 checkpoints had E4M3 scales for the groups, and these beside them."""
    folder, _ = write(tmp_path, "qwen3_moe", calibrated("int4", FP8))
    name = "model.layers.0.mlp.experts.0.up_proj.weight_chan_scale"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(384, 1)}))
    with pytest.raises(ValueError, match="weight_chan_scale is a second scale"):
        Rank(folder)
