"""The preprocessor test by which an export refuses an architecture that lacks what its kernel needs."""

import re
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.codegen.kernel import Schedule
from fp4tune.codegen.render import Source
from fp4tune.codegen.target import Feature, Target


class BuildGuard(NamedTuple):
    needs: str  # in words
    condition: str  # holds in nvcc's device pass for the architectures that have it


_SM_90 = "__CUDA_ARCH__ >= 900"
# nvcc defines the last of these from CUDA 12.9 on, for every `a` and `f` target from sm_100 on.
_BLACKWELL = "(__CUDA_ARCH_FEAT_SM100_ALL || __CUDA_ARCH_FEAT_SM120_ALL || __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000)"
# The most demanding first, each with the headers that wrap its instructions.
_FEATURES: tuple[tuple[Feature, set[str], BuildGuard], ...] = (
    ("wgmma", {"ptx/wgmma.cuh"}, BuildGuard("wgmma", "defined(__CUDA_ARCH_FEAT_SM90_ALL)")),
    ("cvt_e2m1", {"ptx/e2m1.cuh"}, BuildGuard("the E2M1 conversion", _BLACKWELL)),
    ("tma", {"ptx/tma.cuh", "ptx/tensor_map.cuh"}, BuildGuard("TMA", _SM_90)),
    ("clusters", set(), BuildGuard("clusters", _SM_90)),
    ("pdl", set(), BuildGuard("programmatic dependent launch", _SM_90)),
)
_SM_80_HEADERS = {"ptx/arithmetic.cuh", "ptx/cp_async.cuh", "ptx/mbarrier.cuh", "ptx/mma.cuh"}


def build_guard(source: Source, schedule: Schedule, target: Target) -> BuildGuard | None:
    """None if any architecture will do."""
    headers = _used_headers(source)
    launched_with = {
        "clusters": any(launch.cluster > 1 for launch in schedule.launches),
        # Such a kernel would compile without its wait. As PTX it could then run on a newer card, and read too early.
        "pdl": any(launch.overlap for launch in schedule.launches),
    }
    for feature, wrappers, guard in _FEATURES:
        # A kernel does not call what its own target lacks, even where it includes the header.
        if target.has(feature) and (headers & wrappers or launched_with.get(feature)):
            return guard
    return BuildGuard("sm_80 or later", "__CUDA_ARCH__ >= 800") if headers & _SM_80_HEADERS else None


def _used_headers(source: Source) -> set[str]:
    """A template that includes library.cuh has every header, and uses those whose functions it names."""
    if "library.cuh" not in source.headers:
        return set(source.headers)
    words = set(cpp.tokens(source.code))
    return {name for name, text in source.headers.items() if words & set(re.findall(r"INLINE .*?(\w+)\(", text))}
