"""The built-in operations, one folder each, with a file for each kernel. What several share lies beside the folders."""

from fp4tune.codegen.registry import all_families, get_family, register_family
from fp4tune.families.int4_gemv.family import Int4Gemv
from fp4tune.families.linear.family import Linear, Swiglu
from fp4tune.families.moe.family import Moe
from fp4tune.families.moe.shared import MoeShared
from fp4tune.families.nvfp4_dual_gemm.family import Nvfp4DualGemm
from fp4tune.families.nvfp4_gemv.family import Nvfp4Gemv
from fp4tune.families.step.linear8 import Linear8
from fp4tune.families.step.linear16 import Linear16
from fp4tune.families.step.norm import RmsNorm
from fp4tune.families.step.rope import Rope
from fp4tune.families.step.route import Route
from fp4tune.families.step.shared_expert import SharedExpert

__all__ = ["BUILT_IN", "DEFAULT_FAMILY", "STEP", "all_families", "get_family", "register_family"]

DEFAULT_FAMILY = Nvfp4Gemv.name

STEP = (RmsNorm(), Route(), Linear16(), Linear8(), SharedExpert(), Rope())
BUILT_IN = (Nvfp4Gemv(), Int4Gemv(), Nvfp4DualGemm(), Linear(), Swiglu(), Moe(), MoeShared(), *STEP)

for _family in BUILT_IN:
    register_family(_family)
