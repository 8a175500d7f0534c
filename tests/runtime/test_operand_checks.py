"""No route to a kernel takes operands that do not fit the call's description, even after a call that did fit."""

import pytest
import torch
from cases import example

from fp4tune import extend
from fp4tune.families import get_family
from fp4tune.formats.layout import Layout

PACKED = {"linear": ("4x64x256", [1]), "swiglu": ("4x64x256", [1, 2]), "moe": ("4x32x64x3x2", [1, 2, 3])}
SHAPES = {"nvfp4-gemv": "16x256", "int4-gemv": "16x256", "nvfp4-dual-gemm": "3x16x64"}
SHAPES |= {family: shape for family, (shape, _) in PACKED.items()}
ROUTES = {
    "call": lambda family, a: extend.call(family, *a.inputs, factors=a.factors, layout=a.layout),
    "operator": lambda family, a: torch.ops.fp4tune.run(family, list(a.inputs), list(a.factors), a.layout),
    "bind": lambda family, a: get_family(family).bind(a, None),
}
MISFITS = {
    "bytes, but is described": [lambda data: data[:10], lambda data: data[:-1], lambda data: torch.cat([data, data])],
    "must be uint8": [lambda data: data.view(torch.int8), lambda data: data.view(torch.int32)],
    "must be contiguous": [lambda data: data[:1].expand(len(data)), lambda data: data.repeat(2)[::2]],
    "tensor": [lambda _: None],
}


def good_call(family, route, device, **options):
    """Arguments that have just been served, so that the dispatcher remembers their kind."""
    arguments = example(get_family(family).problem(SHAPES[family], **options), 0, device)
    ROUTES[route](family, arguments)
    return arguments


def replaced(arguments, index, value):
    return arguments._replace(inputs=(*arguments.inputs[:index], value, *arguments.inputs[index + 1 :]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("family", PACKED)
def test_packed_bytes_must_fit_their_description(family, route, device):
    good = good_call(family, route, device)
    for index in PACKED[family][1]:
        for reason, changes in MISFITS.items():
            for change in changes:
                with pytest.raises((ValueError, TypeError), match=reason):
                    ROUTES[route](family, replaced(good, index, change(good.inputs[index])))


@pytest.mark.parametrize("route", ["call", "operator"])
@pytest.mark.parametrize("family", PACKED)
def test_a_description_must_fit_its_bytes(family, route, device):
    good = good_call(family, route, device)
    for old, new, reason in [
        ("nvfp4 16 no float8_e4m3fn", "mxfp4 32 no float8_e8m0fnu", "bytes, but is described"),
        ("nvfp4", "int4", "no such variant"),
        ("nvfp4", "fp3", "unknown format"),
        (" no ", " yes ", "no such variant"),
        (" no ", " maybe ", "does not describe"),
        ("v1", "v2", "version 2"),
    ]:
        with pytest.raises(ValueError, match=reason):
            ROUTES[route](family, good._replace(layout=good.layout.replace(old, new)))


@pytest.mark.parametrize("route", ["call", "operator"])
@pytest.mark.parametrize("family", SHAPES)
def test_every_input_and_factor_is_checked(family, route, device):
    good = good_call(family, route, device)
    signature = get_family(family).signature(get_family(family).bind(good, None).problem)
    bad = [good._replace(factors=(*good.factors, 1.0))]
    bad += [good._replace(inputs=inputs) for inputs in (good.inputs[:-1], (*good.inputs, good.inputs[0]))]
    for index, (operand, tensor) in enumerate(zip(signature.inputs, good.inputs, strict=True)):
        if tensor is not None:
            bad.append(replaced(good, index, tensor.flatten()[:3].clone()))
        if index > 1 and not operand.optional:
            bad.append(replaced(good, index, None))
    for arguments in bad:
        with pytest.raises((ValueError, TypeError)):
            ROUTES[route](family, arguments)


def test_experts_without_a_gate_take_none(device):
    good = good_call("moe", "call", device, gated="no")
    with pytest.raises(ValueError, match="gate is given"):
        ROUTES["call"]("moe", replaced(good, 2, good.inputs[1].clone()))


def test_a_tensor_whose_storage_was_freed_is_refused(device):
    good = good_call("linear", "call", device)
    good.inputs[2].untyped_storage().resize_(0)  # a kernel would take the null pointer for no bias
    with pytest.raises(ValueError, match="bias has no memory"):
        ROUTES["call"]("linear", good)


@pytest.mark.parametrize("route", ["call", "operator"])
def test_a_pending_negation_is_carried_out(route, device, monkeypatch):
    good, family = good_call("linear", route, device), type(get_family("linear"))
    x, reference = good.inputs[0], family.reference

    def from_memory(self, arguments):
        """As a kernel reads x."""
        given = arguments.inputs[0]
        return reference(self, replaced(arguments, 0, given._neg_view() if given.is_neg() else given))

    monkeypatch.setattr(family, "reference", from_memory)
    lazy, eager = (ROUTES[route]("linear", replaced(good, 0, each)) for each in (x._neg_view(), -x))
    assert torch.equal(lazy, eager)
    out = torch.empty_like(eager)._neg_view()
    extend.call("linear", -x, *good.inputs[1:], layout=good.layout, out=out)
    assert torch.equal(out, eager)


def test_the_float32_product_checks_its_operands():
    (x, data, _), _, layout = good_call("linear", "bind", "cpu")
    stack = Layout.parse("1x" + layout)
    for operands in ((x, data[:10], layout), (x[:, :128], data, layout), (x, data.new_zeros(stack.nbytes), str(stack))):
        with pytest.raises(ValueError, match="weight"):
            torch.ops.fp4tune.float32_linear(operands[0].float(), *operands[1:])
