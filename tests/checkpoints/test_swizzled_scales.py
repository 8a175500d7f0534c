"""ModelOpt's swizzled scales carry no flag, and are told by their values."""

import pytest
import torch
from safetensors.torch import save_file

import fp4tune
from fp4tune.checkpoints.swizzled import require_plain_scales

CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def noise(n, k, seed):
    return torch.randn(n, k, generator=torch.Generator().manual_seed(seed))


def trained(n, k, seed):
    """Like a model's weights, these have larger and smaller rows and columns."""
    return noise(n, k, seed) * (0.4 * noise(n, 1, seed + 100)).exp() * (0.3 * noise(1, k, seed + 200)).exp()


def scales_of(matrix, swizzled=False):
    scales = fp4tune.quantize_nvfp4(matrix)[1]
    return fp4tune.swizzle_scales(scales).reshape(scales.shape) if swizzled else scales


def saved(folder, matrices, swizzled):
    tensors = {}
    for index, matrix in enumerate(matrices):
        codes, _, factor = fp4tune.quantize_nvfp4(matrix)
        parts = {"weight": codes, "weight_scale": scales_of(matrix, swizzled), "weight_scale_2": factor}
        tensors |= {f"layers.{index}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, path := folder / "model.safetensors")
    return path


@pytest.mark.parametrize(("shape", "layers"), [((128, 256), 1), ((256, 576), 3), ((128, 512), 20)])
def test_swizzled_scales_are_refused_until_the_config_says_so(tmp_path, shape, layers):
    matrices = [trained(*shape, seed) for seed in range(layers)]
    wanted = fp4tune.quantize(matrices[0], "nvfp4").dequantize()
    assert torch.equal(fp4tune.read_weights(saved(tmp_path, matrices, False), CONFIG)["layers.0"].dequantize(), wanted)
    path = saved(tmp_path, matrices, True)
    for config in (CONFIG, None):
        with pytest.raises(ValueError, match="look swizzled"):
            fp4tune.read_weights(path, config)
    stated = (CONFIG | {"scale_layout": layout} for layout in ("swizzled", "linear"))
    found = [fp4tune.read_weights(path, config)["layers.0"].dequantize() for config in stated]
    assert [torch.equal(each, wanted) for each in found] == [True, False]


def test_a_model_is_judged_by_most_of_the_layers_that_can_tell():
    plain, swizzled = ([scales_of(trained(128, 256, seed), flag) for seed in range(3)] for flag in (False, True))
    silent = [scales_of(trained(*shape, 0)) for shape in ((64, 256), (128, 64), (128, 96))] + [plain[0].to("meta")]
    require_plain_scales([*plain, swizzled[0]], "a model")
    require_plain_scales(silent, "a model")
    with pytest.raises(ValueError, match="cannot read a model"):
        require_plain_scales(iter([*swizzled, plain[0], *3 * silent]), "a model")


@pytest.mark.parametrize("shape", [(128, 128), (128, 256), (512, 512)])
def test_random_sparse_and_periodic_matrices_pass(shape):
    rows, columns = torch.arange(shape[0])[:, None], torch.arange(shape[1])
    matrices = [noise(*shape, seed) for seed in range(100 if shape[0] == 128 else 3)]
    matrices += [torch.eye(*shape), torch.ones(shape), torch.zeros(shape), noise(*shape, 0).tril()]
    matrices += [noise(*shape, 0) * (rows // 32 == columns // 32), (rows + columns // 16) % 8 + 1.0]
    for matrix in matrices:
        require_plain_scales([scales_of(matrix)], "a model")
