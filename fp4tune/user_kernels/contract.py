"""What a user's kernel is passed, and which calls it cannot take. Both follow from its declarations."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fp4tune.codegen.operands import ELEMENTS, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.families import STEP
from fp4tune.families.packed import format_of, layout_of
from fp4tune.integers import ceil_div

SWIZZLED = "_swizzled"  # ends the name of scales in the layout that Blackwell's tensor cores read
_NVFP4_ROWS: dict[str, dict[str, str | None]] = {
    "nvfp4-gemv": {"sfa": "m", "sfb": None},
    "nvfp4-dual-gemm": {"sfa": "m", "sfb1": "n", "sfb2": "n"},
}


@dataclass(frozen=True)
class Contract:
    signature: Signature  # of a call. The size of a packed input depends on the config, and is 0 here
    sources: tuple[Operand, ...] = ()  # the weights that the packing launches read
    packed: tuple[str, ...] = ()  # the inputs that they write
    absent: tuple[str, ...] = ()  # the optional inputs that must be null, and the factors that must be 1
    unsigned: tuple[str, ...] = ()  # the scales that may not be negative
    unserved: str | None = None  # what it takes that the operation's calls do not have


def plain_signature(problem: Problem) -> Signature:
    """The family's signature or, for `linear`, one with the plain weight. Raises ValueError if there is none."""
    family = get_family(problem.family)
    signature = family.signature(problem)
    if not family.packed_weights and family not in STEP:
        return signature
    if family.name != "linear" or problem.compute != "exact":
        raise ValueError(
            f"{problem} takes no kernel of yours. These do: linear with exact compute, nvfp4-gemv, int4-gemv, "
            "nvfp4-dual-gemm, and a family of your own on plain tensors"
        )
    layout, out, format = layout_of(problem), signature.output, format_of(problem)
    groups, count = f"[N][{layout.groups}]", layout.n * layout.groups
    scale = ELEMENTS[layout.scale_dtype][0] if layout.scale_dtype in ELEMENTS else "u8"
    weight = [
        ("codes", "u8", f"[N][K / 2] {format.label} codes, low nibble first", layout.n * layout.k // 2),
        ("scales", scale, f"{groups} {layout.scale_dtype}, one for each group", count * layout.scale_bytes),
        *[("zero_points", "u8", f"{groups}, from 0 to 15", count)] * layout.zero_points,
        *((name, "float", "one factor on all weights", 4) for name in format.numbers),
    ]
    inputs = (
        Operand("x", out.element, "[M][K]", 2 * problem["m"] * layout.k, 16),
        *(Operand(*each, alignment=1, cold=True) for each in weight),
        Operand("bias", out.element, "[N], or null", 2 * layout.n, 2, optional=True),
    )
    return Signature(inputs, replace(out, doc="[M][N]"), {})


def swizzled_scales(problem: Problem) -> dict[str, Operand]:
    """What a kernel may take in the place of plain scales, by their name."""
    plain, found = {each.name: each for each in plain_signature(problem).inputs}, {}
    for name, rows in _NVFP4_ROWS.get(problem.family, {}).items():
        tiles = ceil_div(problem[rows] if rows else 1, 128), ceil_div(problem["k"], 64)
        doc = f"[L][{tiles[0]}][{tiles[1]}][32][4][4]: {name} as fp4tune.swizzle_scales lays it out"
        found[name] = replace(
            plain[name], name=name + SWIZZLED, doc=doc, nbytes=512 * problem["l"] * tiles[0] * tiles[1]
        )
    return found


def signed_scales(problem: Problem) -> tuple[str, ...]:
    if problem.family == "linear":
        return () if "e8m0" in layout_of(problem).scale_dtype else ("scales",)
    return ("scales",) if problem.family == "int4-gemv" else tuple(_NVFP4_ROWS.get(problem.family, ()))


def contract_of(
    problem: Problem, launched: Collection[str], packing: Collection[str], packed: tuple[str, ...], unsigned: bool
) -> Contract:
    """`launched` and `packing` are the names that the launches of a call, and those that pack, are passed."""
    plain, swizzled = plain_signature(problem), swizzled_scales(problem)
    offered = (*plain.inputs, *swizzled.values())
    inputs = [each for each in offered if each.name in launched or each.optional]
    inputs += [Operand(name, "u8", "the weights as the kernel packs them", 0, 32, cold=True) for name in packed]
    optional = (*(each.name for each in plain.inputs if each.optional), *plain.factors)
    scales = signed_scales(problem) if unsigned else ()
    causes = {
        "weights that it packs itself": packed,
        "plain weights": get_family(problem.family).packed_weights,
        "swizzled scales": any(each in inputs for each in swizzled.values()),
        "only unsigned scales": scales,
    }
    return Contract(
        replace(plain, inputs=tuple(inputs)),
        tuple(each for each in offered if each.name in packing),
        packed,
        tuple(name for name in optional if name not in launched),
        scales,
        next((f"it takes {cause}" for cause, applies in causes.items() if applies), None),
    )
