"""The preprocessor test by which an export refuses an architecture that lacks what its kernel needs."""

import re
from typing import NamedTuple

from fp4tune.codegen.kernel import Schedule
from fp4tune.codegen.render import Source


class BuildGuard(NamedTuple):
    needs: str  # in words
    condition: str  # holds in nvcc's device pass for the architectures that have it


_SM_80, _SM_90 = "__CUDA_ARCH__ >= 800", "__CUDA_ARCH__ >= 900"
# nvcc defines the last of these from CUDA 12.9 on, for every `a` and `f` target from sm_100 on.
_BLACKWELL = "(__CUDA_ARCH_FEAT_SM100_ALL || __CUDA_ARCH_FEAT_SM120_ALL || __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000)"
# Patterns of PTX instructions, the most demanding first.
_INSTRUCTIONS = (
    (r"wgmma\.|setmaxnreg\.", BuildGuard("wgmma", "defined(__CUDA_ARCH_FEAT_SM90_ALL)")),
    (r"\.e2m1x2", BuildGuard("the E2M1 conversion", _BLACKWELL)),
    (r"cp\.async\.bulk", BuildGuard("TMA", _SM_90)),
    (r"\.cluster|::cluster", BuildGuard("clusters", _SM_90)),
    (r"mbarrier\.(try_wait|expect_tx|arrive\.expect_tx)|stmatrix|fence\.proxy", BuildGuard("sm_90 or later", _SM_90)),
    (r"cp\.async|mbarrier\.|\.bf16|\.m16n8k16|\.L2::256B|\.f16x2\.f32", BuildGuard("sm_80 or later", _SM_80)),
)


def build_guard(source: Source, schedule: Schedule) -> BuildGuard | None:
    """What the library's PTX wrappers in a source, and its launches, need. None if any architecture will do."""
    text = source.code if "library.cuh" in source.includes else source.text
    ptx = " ".join(re.findall(r'"(.*)"', re.sub("//.*", "", text)))
    guard = next((guard for pattern, guard in _INSTRUCTIONS if re.search(pattern, ptx)), None)
    if guard is not None and guard.condition != _SM_80:
        return guard
    if any(launch.cluster > 1 for launch in schedule.launches):
        return BuildGuard("clusters", _SM_90)
    if any(launch.overlap for launch in schedule.launches):
        # Such a kernel would compile without its wait. As PTX it could then run on a newer card, and read too early.
        return BuildGuard("programmatic dependent launch", _SM_90)
    return guard
