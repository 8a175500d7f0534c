"""The registry of families."""

from fp4tune.codegen.families.int4_gemv import Int4Gemv
from fp4tune.codegen.families.linear import Linear, Swiglu
from fp4tune.codegen.families.nvfp4_dual_gemm import Nvfp4DualGemm
from fp4tune.codegen.families.nvfp4_gemv import Nvfp4Gemv
from fp4tune.codegen.family import Family

DEFAULT_FAMILY = Nvfp4Gemv.name
_FAMILIES: dict[str, Family] = {
    family.name: family for family in (Nvfp4Gemv(), Int4Gemv(), Nvfp4DualGemm(), Linear(), Swiglu())
}


def register_family(family: Family) -> None:
    """Make a family from outside the package known to this process. Provisional."""
    if type(_FAMILIES.setdefault(family.name, family)) is not type(family):
        raise ValueError(f"another family is already named {family.name!r}")


def all_families() -> list[Family]:
    return list(_FAMILIES.values())


def get_family(name: str) -> Family:
    family = _FAMILIES.get(name) or _FAMILIES.get(str(name).strip().lower().replace("_", "-"))
    if family is None:
        raise ValueError(f"unknown family {name!r}: choose from {', '.join(_FAMILIES)}")
    return family
