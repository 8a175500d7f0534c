"""What the writer makes is read back by fp4tune, and by compressed-tensors itself."""

import json

import pytest
import torch
from golden import LAYER, golden

import fp4tune
from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.plan import plan_checkpoint
from fp4tune.checkpoints.writer import compressed_tensors_config, to_compressed_tensors

CASES = {
    "nvfp4": ("nvfp4", (20, 96), {}),
    "mxfp4": ("mxfp4", (20, 96), {}),
    "int4": ("int4", (20, 256), {}),
    "zero points": ("int4", (20, 128), {"group_size": 32, "zero_points": True}),
    "a short last group": ("int4", (8, 576), {"zero_points": True}),
    "whole rows": ("int4", (12, 72), {"group_size": -1, "zero_points": True}),
    "one short group": ("int4", (12, 72), {}),
}


def quantized(format, shape, options):
    return fp4tune.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), format, **options)


def written(weights, ignore=()):
    tensors, schemes = {}, {}
    for name, arguments in weights.items():
        parts, schemes[name] = to_compressed_tensors(*arguments)
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors, json.loads(json.dumps(compressed_tensors_config(schemes, ignore)))


def read_back(weights):
    plan = plan_checkpoint(Checkpoint.of(*written(weights)))
    return {name: layer.load().dequantize().cpu() for name, layer in plan.layers.items()}


def test_a_model_of_every_variant_reads_back_exactly(device, caplog):
    weights = {f"fc{i}": quantized(*case) for i, case in enumerate(CASES.values())}
    weights["ordered"] = fp4tune.read_weights(golden("gptq_v1_asym_actorder"))[LAYER]
    found = read_back({name: (weight.to(device),) for name, weight in weights.items()})
    torch.testing.assert_close(found, {name: each.dequantize() for name, each in weights.items()}, rtol=0, atol=0)
    assert not caplog.text


def test_each_expert_keeps_the_last_bit_of_its_global_scale():
    factors = torch.linspace(1.5, 2, 24)
    state = quantized("nvfp4", (24, 8, 32), {}).state_dict()
    stack = fp4tune.QuantizedWeight.from_state_dict(state | {"global_scale": factors})
    assert (1 / (1 / factors) != factors).any()
    found = read_back({f"experts.{i}.up_proj": (stack._expert(i),) for i in range(24)})
    assert torch.equal(torch.stack(list(found.values())), stack.dequantize())


@pytest.mark.parametrize("size", [64, -1])
def test_a_permutation_survives_regrouping(size):
    state = quantized("int4", (8, 160), {"group_size": size, "zero_points": True}).state_dict()
    order = torch.randperm(160, generator=torch.Generator().manual_seed(0))
    weight = fp4tune.QuantizedWeight.from_state_dict(state | {"permutation": order})
    assert torch.equal(read_back({"fc": (weight,)})["fc"], weight.dequantize())


def test_what_the_layout_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="last group of 128 is short"):
        to_compressed_tensors(quantized("int4", (8, 136), {}))
    with pytest.raises(ValueError, match="one expert at a time"):
        to_compressed_tensors(quantized("int4", (2, 8, 128), {}))


def test_compressed_tensors_reads_a_model_of_every_variant():
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    weights = {f"fc{i}": quantized(*case) for i, case in enumerate(CASES.values())}
    tensors, config = written({name: (weight,) for name, weight in weights.items()}, ["head"])
    model = torch.nn.ModuleDict({name: torch.nn.Linear(*reversed(each.shape)) for name, each in weights.items()})
    model["head"] = torch.nn.Linear(32, 8)
    apply_quantization_config(model, QuantizationConfig.model_validate(config))
    assert not hasattr(model["head"], "quantization_scheme")
    for name, weight in weights.items():
        scheme = model[name].quantization_scheme
        parts = {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
        compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
        found = compressor.decompress(parts, scheme)["weight"]
        torch.testing.assert_close(found.float(), weight.dequantize(), rtol=2**-7, atol=0)  # it computes in 16 bits


@pytest.mark.parametrize(
    ("format", "grid", "weights"),
    [
        ("float-quantized", (3, 2), {"type": "float", "strategy": "block", "block_structure": [16, 64]}),
        ("float-quantized", (48, 1), {"type": "float", "strategy": "channel"}),
        ("int-quantized", (48, 1), {"strategy": "channel", "symmetric": False}),
        ("int-quantized", (48, 4), {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("int-quantized", (48, 1), {"num_bits": 4, "strategy": "channel"}),
        ("pack-quantized", (48, 4), {"group_size": 32, "symmetric": False}),
        ("pack-quantized", (48, 4), {"num_bits": 2, "group_size": 32}),
    ],
)
def test_other_layers_expand_to_the_values_that_compressed_tensors_gives(format, grid, weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["odd"], weights=weights, format=format)
    plain = {"weight": torch.randn(48, 128), "weight_scale": (1 + torch.rand(grid)) / 64}
    if not scheme.weights.symmetric:
        plain["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(plain, scheme)
    tensors, config = written({"fc": (quantized(*CASES["int4"]),)})
    config["config_groups"]["odd"] = scheme.model_dump(mode="json")
    plan = plan_checkpoint(Checkpoint.of(tensors | {f"odd.{part}": each for part, each in parts.items()}, config))
    layer = (plan.layers if scheme.weights.num_bits == 4 else plan.expanded)["odd"]
    torch.testing.assert_close(layer.expand(torch.float32), compressor.decompress(parts, scheme)["weight"])
    if scheme.weights.num_bits == 4:
        parts["weight"][-1, -1] = 8
        with pytest.raises(ValueError, match="values outside -8 to 7"):
            layer.load()
