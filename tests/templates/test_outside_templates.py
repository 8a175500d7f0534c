"""Templates from outside the package: the library's older names, names of their own, and what Jinja shows them."""

import re
from pathlib import Path

import pytest
import toy

from fp4tune.codegen import library, registry
from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.kernel import Knob
from fp4tune.codegen.render import environment, link, render
from fp4tune.codegen.target import Target
from fp4tune.export.single_file import export

HOPPER = Target.for_arch("sm_90a")
FIRST_RELEASE = Path(__file__).with_name("first_release_helpers.cu.j2").read_text()
NAMES = {
    name
    for paragraph in library.paragraphs((*library.TYPES, *library.PTX, *library.HELPERS))
    for name in paragraph.defines
}
# A template for 0.1.0 was free to use these for things of its own.
NEWER = sorted(NAMES - library.identifiers(environment().from_string(FIRST_RELEASE).render()))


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


def test_every_name_of_the_first_release_still_compiles(outside):
    case = outside(FIRST_RELEASE)
    assert set(library.aliases()) <= library.identifiers(FIRST_RELEASE)
    assert b".text.warpgroup" in compile_source(render(*case).text, "sm_90a")
    assert "e2m1x2" in ptx_of(case, "compute_100a")


@pytest.mark.parametrize(
    "declaration",
    [
        "struct NAME { int mine; };",
        "template <class T, int COUNT = 2> INLINE T* NAME(T* a, T) { return a; }",
        "INLINE void NAME() {}",
        "constexpr int before_NAME = 1, NAME = 2;",
        "using NAME = int;",
        "enum { before_NAME, NAME = 4 };",
        "namespace { __device__ float NAME[2]; }",
        "#define NAME(a, b) mine",
    ],
)
def test_a_template_keeps_its_own_meaning_of_every_newer_name(outside, declaration):
    assert {"minimum", "maximum", "Pipeline", "Mbarrier", "pdl_wait", "load_coherent"} <= set(NEWER)
    own = "".join(declaration.replace("NAME", name) + "\n" for name in NEWER)
    case = outside(own + FIRST_RELEASE)
    assert library.names_to_avoid(own).keys() == set(NEWER)
    assert "mbarrier.try_wait" in ptx_of(case)


@pytest.mark.parametrize(
    ("before", "statement", "stored"),
    [
        ("CONSTANT int minimum(int, int) { return 70; }", "*p = minimum(1, 2) + lesser(5, 3);", 73),
        ("", "const int minimum = lesser(5, 3); *p = minimum;", 3),
        ("struct Own { INLINE int minimum() { return lesser(5, 4); } };", "*p = Own().minimum();", 4),
        ("struct Own { INLINE int arrive() { return 9; } };", "*p = Own().arrive();", 9),
        ("CONSTANT int gcd(int a, int b, int c) { return gcd(gcd(a, b), c); }", "*p = gcd(12, 18, 8);", 2),
        ("CONSTANT int lesser(int a, int b, int c) { return lesser(a, lesser(b, c)); }", "*p = lesser(9, 8, 7);", 7),
        ("CONSTANT int lesser(int, int) { return 70; }", "*p = minimum(1, 2) + lesser(5, 3);", 71),
        ("constexpr int BOTH = ceil_div(4, 2) * maximum(2, 3);", "*p = BOTH * minimum(2, 3) + lesser(1, 2);", 13),
        ("INLINE int own(int maximum) { return maximum; }", "*p = own(1) + maximum(2, 3);", 4),
        ("#ifndef lesser\n#define lesser(a, b) 70\n#endif", "*p = lesser(1, 2);", 70),
        ("/* int minimum(int, int); */", "*p = minimum(6, 7);", 6),
    ],
)
def test_each_name_means_what_its_author_meant(before, statement, stored):
    source = link("", f"{before}\n__global__ void f(int* p) {{ {statement} }}", outside=True)
    assert re.search(rf", {stored};", compile_source(source.text, "compute_90").decode())


def test_a_kernel_and_a_knob_may_be_named_like_helpers(outside):
    kernel = """extern "C" __global__ void reciprocal(Operands op) {
      __shared__ Ring<2> ring;
      if (PIPELINE == Pipeline::deep) ring.init(1, 1);
      *op.out = reciprocal(*op.x);
    }"""
    ptx = ptx_of(outside(kernel, Knob("pipeline", ("deep", "none"), "its own")))
    assert ".entry reciprocal(" in ptx and "rcp.approx" in ptx and "mbarrier.init" in ptx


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
