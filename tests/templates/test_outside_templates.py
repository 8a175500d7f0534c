"""Templates from outside the package: the headers' names, names of their own, and what Jinja shows them."""

import re
from pathlib import Path

import pytest
import toy

from fp4tune.codegen import headers, registry
from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.kernel import Knob
from fp4tune.codegen.render import render, with_headers
from fp4tune.codegen.target import Target
from fp4tune.export.single_file import export

HOPPER = Target.for_arch("sm_90a")
LIBRARY = "".join(headers.gather(["library.cuh"]).values())
NAMES = set(re.findall(r"^(?:template <.*> )?(?:INLINE|CONSTANT) [^(]*?(\w+)\(", LIBRARY, re.M))
NAMES |= set(re.findall(r"^(?:template <.*> )?struct (\w+) ", LIBRARY, re.M))


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """Gives the toy family a template. Returns its problem, target and config."""

    def with_template(text, *knobs):
        family, kernel = toy.Toy(), toy.Adder()
        kernel.template = str(tmp_path / "kernel.cu.j2")
        kernel.knobs = (Knob("threads", (32,), "in a block"), Knob("cache", ("plain", "wide"), "hints"), *knobs)
        family.kernels, family.export_folder = (kernel,), str(tmp_path)
        Path(kernel.template).write_text(text)
        monkeypatch.setitem(registry._FAMILIES, family.name, family)
        return family.problem([64]), HOPPER, {"kernel": "add"} | {knob.name: knob.values[0] for knob in kernel.knobs}

    return with_template


def ptx_of(case, arch="compute_90a"):
    return compile_source(render(*case).text, arch).decode()


def test_a_template_gets_every_wrapper_unless_it_includes_what_it_needs(outside):
    kernel = 'extern "C" __global__ void f(Operands op) { *op.out = prmt(u32(*op.x), 0, 0x7777); }'
    assert {f"ptx/{path.name}" for path in (headers.FOLDER / "ptx").iterdir()} < render(*outside(kernel)).headers.keys()
    assert all("prmt" in ptx_of(outside(kernel), arch) for arch in ("compute_80", "compute_120a"))
    own_choice = with_headers(f'#include "ptx/arithmetic.cuh"\n{kernel}', outside=True)
    assert list(own_choice.headers) == ["types.cuh", "ptx/arithmetic.cuh"]


@pytest.mark.parametrize(
    ("declaration", "use"),
    [
        ("struct NAME { int mine; };", "*p += NAME{1}.mine;"),
        ("template <class T, int COUNT = 2> INLINE T* NAME(T* a, T) { return a; }", "p = NAME(p, 1);"),
        ("INLINE int NAME() { return 1; }", "*p += NAME();"),
        ("constexpr int before_NAME = 1, NAME = 2;", "*p += NAME;"),
        ("using NAME = int;", "*p += NAME(1);"),
        ("enum { before_NAME, NAME = 4 };", "*p += NAME;"),
        ("#define NAME(a, b) 3", "*p += NAME(1, 2);"),
    ],
)
def test_a_template_keeps_its_own_meaning_of_every_name_in_the_headers(outside, declaration, use):
    names = sorted(NAMES - {"f16", "bf16"})
    assert {"minimum", "maximum", "Pipeline", "Mbarrier", "pdl_wait", "load_coherent"} <= set(names)
    own, uses = ("".join(text.replace("NAME", name) + "\n" for name in names) for text in (declaration, use))
    assert ".entry f(" in ptx_of(outside(f'{own}extern "C" __global__ void f(int* p) {{ {uses} }}'))


@pytest.mark.parametrize(
    ("before", "statement", "stored"),
    [
        ("CONSTANT int minimum(int, int) { return 70; }", "*p = minimum(1, 2) + maximum(5, 3);", 75),
        ("", "const int minimum = maximum(5, 3); *p = minimum;", 5),
        ("struct Own { INLINE int minimum() { return maximum(5, 4); } };", "*p = Own().minimum();", 5),
        (
            "using fp4tune::gcd; CONSTANT int gcd(int a, int b, int c) { return gcd(gcd(a, b), c); }",
            "*p = gcd(12, 18, 8);",
            2,
        ),
        ("INLINE int own(int maximum) { return maximum; }", "*p = own(1) + maximum(2, 3);", 4),
        ("/* int minimum(int, int); */", "*p = minimum(6, 7);", 6),
    ],
)
def test_each_name_means_what_its_author_meant(before, statement, stored):
    source = with_headers(f"{before}\n__global__ void f(int* p) {{ {statement} }}", outside=True)
    assert re.search(rf", {stored};", compile_source(source.text, "compute_90").decode())


def test_a_kernel_and_a_knob_may_be_named_like_helpers(outside):
    kernel = """extern "C" __global__ void silu(Operands op) {
      if (PIPELINE == Pipeline::deep) mbarrier_init(dynamic_shared<Mbarrier>(), 1);
      *op.out = rcp_approx(*op.x);
    }"""
    ptx = ptx_of(outside(kernel, Knob("pipeline", ("deep", "none"), "its own")))
    assert ".entry silu(" in ptx and "rcp.approx" in ptx and "mbarrier.init" in ptx


SEEN = (
    '${ problem["n"] } ${ variant.faults } ${ config.threads } ${ signature.output.name } '
    "${ schedule.launches[0].grid }"
)


def test_a_template_sees_the_documented_values(outside):
    assert "// 64 no 32 out (2, 1, 1)\n" in render(*outside(f"// {SEEN}\n\nint x;")).code


def test_an_export_fills_every_documented_block_with_the_documented_values(outside, tmp_path):
    blocks = ("notes", "includes", "declarations", "host", "prepare", "arguments", "check")
    filled = (
        f"<% block {block} %>// {block}: ${{ name }} ${{ target.arch }} {SEEN}\n<% endblock %>" for block in blocks
    )
    (tmp_path / "toy.cu.j2").write_text('%% extends "export/standalone.cu.j2"\n' + "".join(filled))
    text = export(*outside("int x;"), provenance="")
    found = re.findall(r"// (\w+): toy_64_no_no_sm90a sm_90a 64 no 32 out \(2, 1, 1\)", text)
    assert tuple(found) == blocks
    assert '#error "This kernel needs' not in text  # it uses no instruction that any card lacks
