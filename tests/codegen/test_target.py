"""The table of architectures, cards that are not in it, and compilers that are older than the card."""

import pytest

from fp4tune.codegen import compile as compiler
from fp4tune.codegen.render import with_headers
from fp4tune.codegen.target import ARCHITECTURES, FEATURES, Target
from fp4tune.errors import CompileError

# An instruction of each feature that has a wrapper.
USES = {
    "clusters": "cluster_arrive();",
    "pdl": 'asm volatile("griddepcontrol.wait;");',
    "tma": "tma_load_1d(&dynamic_shared<u32>(), p, 16, dynamic_shared<Mbarrier>());",
    "wgmma": "wgmma_fence();",
    "cvt_e2m1": "*p = cvt_e2m1x2(*p);",
}


def compiles(statement, arch):
    try:
        return bool(compiler.compile_source(with_headers(f"__global__ void f(u32* p) {{ {statement} }}").text, arch))
    except CompileError:
        return False


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_compiler_agrees_with_the_table(arch):
    target = Target.for_arch(arch)
    if target.capability not in compiler.supported_capabilities():
        pytest.skip(f"this NVRTC does not know {arch}")
    assert compiles("".join(use for name, use in USES.items() if target.has(name)), arch)
    assert not [name for name, use in USES.items() if not target.has(name) and compiles(use, arch)]


@pytest.mark.parametrize(
    ("text", "arch", "kib"),
    [("8.7", "sm_87", 163), ("sm103", "sm_103a", 227), ("11.0", "sm_110a", 227), ("SM_121a", "sm_121a", 99)],
)
def test_an_architecture_has_its_own_shared_memory(text, arch, kib):
    target = Target.for_arch(text)
    assert (target.arch, target.shared_bytes) == (arch, kib << 10)


@pytest.mark.parametrize(
    ("arch", "features"),
    [
        ("sm_88", ""),
        ("sm_90", "clusters pdl tma"),
        ("sm_101a", "clusters pdl tma cvt_e2m1 fp4_mma"),
        ("sm_130a", "clusters pdl tma"),
    ],
)
def test_a_card_that_is_not_in_the_table_gets_what_is_safe(arch, features):
    target = Target("new", arch, 100)
    assert [name for name in FEATURES if target.has(name)] == features.split()
    assert target.shared_bytes == 99 << 10


def test_a_misspelt_feature_is_refused():
    with pytest.raises(ValueError, match="unknown feature 'cluster': choose from clusters"):
        Target.for_arch("90").has("cluster")


def test_a_compiler_that_is_older_than_the_card(monkeypatch):
    monkeypatch.setattr(compiler, "supported_capabilities", lambda: (80, 90, 100, 101, 120))  # those of NVRTC 12.8
    plain = "__global__ void f(int* p) { *p = __CUDA_ARCH__; }"
    assert compiler.compile_source(plain, "sm_121a") == compiler.compile_source(plain, "sm_120")
    with pytest.raises(CompileError, match=r"sm_121a \(it knows only sm_120: .* CUDA 12.9 or later"):
        compiler.compile_source(with_headers(f"__global__ void f(u32* p) {{ {USES['cvt_e2m1']} }}").text, "sm_121a")
    with pytest.raises(CompileError, match=r"cannot compile for sm_110a: .* CUDA 13.0 or later"):
        compiler.compile_source(plain, "sm_110a")
