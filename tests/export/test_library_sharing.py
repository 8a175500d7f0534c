"""Kernels share headers, and each still has exactly the code that the dispatcher compiles."""

import itertools
import random
import re
from collections import Counter

import jinja2
import pytest
from backends import target_for
from exports import FAMILIES, problem_of, run, templates_of

from fp4tune.codegen import library
from fp4tune.codegen.cpp import tokens
from fp4tune.codegen.jinja import environment
from fp4tune.codegen.render import render
from fp4tune.export.library.functions import Function
from fp4tune.export.library.kernels import kernel_files, kernel_name
from fp4tune.export.library.outline import marked, outline
from fp4tune.export.library.sharing import SharedCode
from fp4tune.families import get_family
from fp4tune.runtime.explain import Explanation

LAYERS = [
    ("linear", "512x1024", {"weights": "int4", "zero_points": "yes", "dtype": "fp16"}),
    ("linear", "130x29568", {"weights": "nvfp4"}),
    ("swiglu", "4096x4096", {"weights": "mxfp4", "dtype": "fp16", "scale_range": "wide"}),
    ("swiglu", "72x200", {"weights": "int4", "group_size": "row", "scale_dtype": "float32"}),
    ("moe", "768x2048x128x8", {"weights": "int4"}),
    ("moe", "96x160x5x2", {"weights": "mxfp4", "activation": "gpt_oss"}),
    ("moe", "64x128x4x2", {"weights": "nvfp4", "activation": "relu2", "gated": "no", "dtype": "fp16"}),
]


def preprocessed(folder, texts):
    """The tokens of each of several sources. Macros and other files' includes do not pass from one to the next."""
    defined = set(
        re.findall(r"(?m)^#define (\w+)", "\n".join([*texts, *(p.read_text() for p in folder.rglob("*.cuh"))]))
    )
    between = "".join(f"#undef {name}\n" for name in defined) + "NEXT_SOURCE\n"
    whole = run(["g++", "-E", "-P", "-xc++", "-D__CUDA_ARCH__=900", "-I.", "-"], input=between.join(texts), cwd=folder)
    return [tokens(each) for each in whole.stdout.split("NEXT_SOURCE")]


def saved(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def random_configs(problem, target):
    family, generator = get_family(problem.family), random.Random(str(problem))
    for name in templates_of(family.name):
        knobs = family.kernel({"kernel": name}).knobs
        drawn = ({"kernel": name} | {knob.name: generator.choice(knob.values) for knob in knobs} for _ in range(1000))
        yield from itertools.islice((config for config in drawn if not family.illegal(problem, target, config)), 1)


@pytest.fixture(scope="module")
def functions():
    """A function for a random config of each template, and for the defaults of many layers, on two GPUs."""
    cases = []
    for target in map(target_for, ("sm_90a", "sm_80")):
        for problem in (problem_of(name, m=m, n=264, k=2048, l=2) for name in FAMILIES for m in (1, 40, 256)):
            cases += [(problem, target, config) for config in random_configs(problem, target)]
        for name, shape, variant in LAYERS:
            for problem in (get_family(name).problem(f"{m}x{shape}", **variant) for m in (1, 16, 64, 512)):
                cases.append((problem, target, get_family(name).default(problem, target)))
    return [Function(f"f{place}", (Explanation(*case, "default", "", None),)) for place, case in enumerate(cases)]


@pytest.fixture(scope="module")
def files(functions):
    return kernel_files(functions)


def test_each_kernel_has_the_tokens_that_the_dispatcher_compiles(functions, files, tmp_path):
    helpers, ours, theirs = files["common/helpers.cuh"], [], []
    known = [each.text for each in library.paragraphs((*library.TYPES, *library.PTX, *library.HELPERS))]
    for function in functions:
        (chosen,) = function.kernels
        text = render(chosen.problem, chosen.target, chosen.config).text
        ours.append(files[f"{function.name}/{kernel_name(function, chosen)}.cu"])
        for paragraph in (each for each in known if each in text):
            text = text.replace(paragraph, "")
            assert paragraph in helpers
            if guard := re.search(rf"#if (USES_\w+)\n{re.escape(paragraph)}", helpers):
                assert f"#define {guard[1]} 1\n" in ours[-1]
        theirs.append(text)
    folder = saved(tmp_path, files | {"common/helpers.cuh": ""})
    for function, got, wanted in zip(functions, preprocessed(folder, ours), preprocessed(folder, theirs), strict=True):
        assert got == wanted and "__global__" in got, function


def test_shared_code_stands_once(functions, files):
    covered = {(each.problem.family, each.kernels[0].config["kernel"]) for each in functions}
    assert covered == {(family, name) for family in FAMILIES for name in templates_of(family)}
    sources = [text for name, text in files.items() if name.endswith(".cu")]
    assert len(sources) == len(functions) and not any("INLINE" in text or "__global__" in text for text in sources)
    assert not any(name.endswith(".cuh") and "\x01" in text for name, text in files.items())
    for name in ("common/wgmma/mainloop.cuh", "common/linear/mma.cuh", "common/helpers.cuh"):
        repeats = Counter(line for line in files[name].splitlines() if line.startswith(("struct", "template <class")))
        assert all(count == 1 for line, count in repeats.items() if line.endswith("{")), name


TEMPLATES = {
    "main": """\
int IS_A = 0, MAIN_VALUE_1 = 0;
%% if a
%% include "part"
%% elif (b and
         c > 1)
long value = ${ c }${ "ll" if d else "" } <${ "=" if b else "" } 1.${ c }f;  // ${ "one" if d else "two" }
%% endif
%% for each in range(c)
%% if d
f(${ each }, "${ b }, (");
%% endif
%% endfor
%% set a = b
%% if a
#pragma unroll ${ c }
%% else
void<% if d %> attribute(1, 2)<% endif %> g();
%% endif
<% if d %>
%% include "part"
<% endif %>
%% include "left" if b else "part"
""",
    "part": "%% if not a\nstatic int x${ c };\n%% endif\nconst ${ 'int' if d else 'unsigned long' }* p;\n",
    "left": "%% set text\n%% if d\nword\n%% endif\n%% endset\nchar ${ text | trim or 'other' };\n",
}


@pytest.mark.parametrize("count", [1, 2, 3, 5, 24])
def test_any_renderings_of_awkward_templates_come_back_from_their_headers(count, tmp_path):
    every = [{"a": a, "b": b, "c": c, "d": d} for a in (0, 1) for b in (0, 1) for c in (1, 2, 3) for d in (0, 1)]
    templates = TEMPLATES | {"top": '%% include "main"\n'}
    plain, traced = (
        environment()
        .overlay(loader=jinja2.DictLoader({k: change(v) for k, v in templates.items()}))
        .get_template("top")
        for change in (str, marked)
    )
    for seed in range(4):
        contexts = dict(enumerate(random.Random(seed).sample(every, count)))
        shared = SharedCode({key: outline(traced.render(each)) for key, each in contexts.items()}, "common", ".cuh")
        folder = saved(tmp_path / str(seed), shared.headers)
        ours = preprocessed(folder, [shared.definitions(key) + shared.texts[key] for key in contexts])
        assert ours == preprocessed(folder, [plain.render(each) for each in contexts.values()])
