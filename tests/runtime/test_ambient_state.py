"""Whatever is made or called under one of torch's ambient settings gives the same bits, by the same fast host path."""

import contextlib
import copy
import io
from functools import cache, partial

import pytest
import torch
from blocks import Attention, Mlp, block
from calls import SMALL, Call
from golden import LAYER, golden
from moe_layers import Layer
from tensors import normal
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fp4tune
from fp4tune.formats import FORMATS
from fp4tune.runtime import dispatch

FILES = ["awq_gemm", "ct_int4_gidx", "ct_nvfp4", "gptq_v1_asym_actorder", "modelopt_nvfp4", "torchao_nvfp4_swizzled"]


@contextlib.contextmanager
def changed(get, set, value):
    before = get()
    set(value)
    try:
        yield
    finally:
        set(before)


@contextlib.contextmanager
def autocast():
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("cuda", torch.bfloat16, torch.cuda.is_available()):
        yield


default_dtype = partial(changed, torch.get_default_dtype, torch.set_default_dtype)
SETTINGS = {
    "default float16": partial(default_dtype, torch.float16),
    "default bfloat16": partial(default_dtype, torch.bfloat16),
    "default float64": partial(default_dtype, torch.float64),
    "another default device": lambda: torch.device("cuda" if torch.cuda.is_available() else "meta"),
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": autocast,
    # This one also fills new tensors with NaN.
    "deterministic": partial(
        changed,
        torch.are_deterministic_algorithms_enabled,
        partial(torch._C._set_deterministic_algorithms, warn_only=True),
        True,
    ),
}
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def written_to_out(call, like):
    return call(torch.empty_like(like))


@cache
def calls_on(device):
    calls = [Call.of(family, shape, device) for family, shape in SMALL.items()]
    model, x = block().to(device, torch.bfloat16), normal(4, 64).to(device, torch.bfloat16)
    into_out = [partial(written_to_out, call, call()) for call in calls]
    return [*calls, *into_out, Layer.of((4, 96, 160, 6, 3), device), partial(model, x)]


def assert_same(found, wanted):
    """Tensors or nested collections of them, with the same dtypes, devices and bits."""
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def seen_from_outside(weight, x):
    """A weight's tensors, and its product with more tokens than the kernels for few take."""
    return weight._data, weight.dequantize(), fp4tune.linear(x[:, : weight.shape[1]], weight)


@every_setting
def test_ops_and_modules(setting, device, monkeypatch):
    calls = calls_on(device)
    with setting():
        first = [call() for call in calls]
    wanted = [call() for call in calls]
    assert_same(first, wanted)
    monkeypatch.setattr(dispatch, "_look_up", lambda *_: pytest.fail("a warm call left the fast path"))
    with setting():
        assert_same([call() for call in calls], wanted)
    assert_same([call() for call in calls], wanted)


def test_under_a_dispatch_mode(device):
    wanted = [call() for call in calls_on(device)]
    with FlopCounterMode(display=False):
        assert_same([call() for call in calls_on(device)], wanted)


@every_setting
def test_gradients_through_a_model_that_was_made_under_it(setting, device):
    model, x = block().to(device, torch.bfloat16), normal(4, 64).to(device, torch.bfloat16).requires_grad_()
    with setting():
        made = copy.deepcopy(model)
        result = made(x)
        inside = torch.autograd.grad(result.sum(), x) if result.requires_grad else None
    wanted = torch.autograd.grad(model(x).sum(), x)
    assert_same(torch.autograd.grad(made(x).sum(), x), wanted)
    assert_same(inside or wanted, wanted)


@every_setting
def test_quantizing(setting, device):
    matrix, x = normal(24, 256) / 1024, normal(70, 256).to(device, torch.float16)

    def make():
        weights = [fp4tune.quantize(matrix, format) for format in FORMATS]
        weights.append(fp4tune.quantize(matrix.half(), "int4", group_size=32, zero_points=True))
        codes, scales, global_scale = fp4tune.quantize_nvfp4(matrix)
        stack, swizzled = fp4tune.quantize(matrix.view(3, 8, 256), "nvfp4"), fp4tune.swizzle_scales(scales)
        plain = (codes, swizzled.view(torch.uint8), fp4tune.unswizzle_scales(swizzled, 24, 16).float(), global_scale)
        return [seen_from_outside(weight.to(device), x) for weight in weights], stack.dequantize(), plain

    with setting():
        found = make()
    assert_same(found, make())


@every_setting
def test_reading_checkpoints(setting):
    x = normal(70, 1024).half()
    with setting():
        found = [fp4tune.read_weights(golden(name))[LAYER] for name in FILES]
    for name, weight in zip(FILES, found, strict=True):
        assert_same(seen_from_outside(weight, x), seen_from_outside(fp4tune.read_weights(golden(name))[LAYER], x))


@every_setting
@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_converting_saving_and_loading_a_model(setting, format):
    plain, other, x = nn.Sequential(Attention(), Mlp()), block(format), normal(4, 64)
    wanted = fp4tune.quantize_model(copy.deepcopy(plain), format)
    with setting():
        torch.save(model := fp4tune.quantize_model(plain, format), file := io.BytesIO())
        other.load_state_dict(model.state_dict())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        in_float32 = model(x)
    assert_same([each(x) for each in (model, other, loaded)], [wanted(x)] * 3)
    assert_same(in_float32, wanted(x.bfloat16() if setting is autocast else x))
