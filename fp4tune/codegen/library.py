"""The CUDA helpers of templates/lib, and which of them a kernel needs.

Kernels include no headers. Each paragraph of a library file is pasted into those that use a name that it defines.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from fp4tune.codegen.jinja import environment, read_template

# In the order that they are pasted. A definition may use those before it.
TYPES = ("types.cuh",)
PTX = ("ptx.cuh", "ptx_hopper.cuh", "ptx_wgmma.cuh.j2")
HELPERS = ("numbers.cuh", "pipeline.cuh", "cluster.cuh", "aliases.cuh")
# The names that the library has had since fp4tune 0.1.0. A template may overload these.
_ORIGINAL = re.compile(
    r"INLINE|CONSTANT|LOAD_WITH|COPY_WITH|u8|u16|u32|u64|i64|f16|bf16|Bytes|Same|ceil_div|gcd|load|prefetch_to_l2|prmt"
    r"|and_xor|dp4a|high_half|both_halves|fma2|f16_to_float|round2|cvt_e4m3x2|cvt_e2m1x2|mma|shared_address|opaque"
    r"|dynamic_shared|ldmatrix|TensorMap|stmatrix_transposed|wgmma_(fence|commit|wait|b?f16_n(16|32|64|128|192|256))"
    r"|load_weights|silu|load_scales|half_of|to_float|round_to|e4m3x2_to_f16x2|load_factor|mul2|scales_x128|ClusterSums"
)
_DEFINED = re.compile(
    r"^(?:template <.*> )?(?:(?:INLINE|CONSTANT) [^(]*?(\w+)\(|(?:struct(?: alignas\(.*?\))?|using|#define) (\w+))",
    re.M,
)
_COMMENT_OR_STRING = r'//[^\n]*|/\*(?s:.*?)\*/|"(?:[^"\\\n]|\\.)*"'
# A name after a keyword such as `struct`, or after a type and before what can follow a declarator.
_DECLARED = re.compile(
    r"\b(?:struct|class|union|enum|using|namespace|define)\s+(?=(\w+))"
    r"|\b(?!(?:return|else|do|case)\b)[A-Za-z_]\w*\s+(?=([A-Za-z_]\w*)\s*[(=;,)\[{])"
)


class Paragraph(NamedTuple):
    text: str
    defines: frozenset[str]
    mentions: frozenset[str]


class Pasted(NamedTuple):
    """The paragraphs that a kernel needs, from each group of files."""

    types: list[str]
    ptx: list[str]
    helpers: list[str]


def without_comments(code: str) -> str:
    return re.sub(_COMMENT_OR_STRING, lambda match: match[0] if match[0].startswith('"') else " ", code)


def identifiers(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Za-z_]\w*", re.sub(_COMMENT_OR_STRING, " ", code)))


@cache
def paragraphs(files: tuple[str, ...]) -> list[Paragraph]:
    found = []
    for name in (f"lib/{file}" for file in files):
        text = environment().get_template(name).render() if name.endswith(".j2") else read_template(name)
        for part in re.split(r"\n\n(?=\S)", text.strip()):
            found.append(Paragraph(part, frozenset(a or b for a, b in _DEFINED.findall(part)), identifiers(part)))
    return found


@cache
def aliases() -> Mapping[str, str]:
    """Each older name of a helper, with today's."""
    return dict(re.findall(r"^#define (\w+) (\w+)$", read_template("lib/aliases.cuh"), re.M))


def needed_by(code: str, renamed: Mapping[str, str]) -> Pasted:
    """The paragraphs that code needs, and no others. The helpers in `renamed` are pasted under other names."""
    needed = set(identifiers(code) - renamed.keys())

    def used(files: tuple[str, ...]) -> list[str]:
        kept: list[str] = []
        for paragraph in reversed(paragraphs(files)):
            if paragraph.defines & needed:
                needed.update(paragraph.mentions)
                if paragraph.defines.isdisjoint(renamed.values()):  # a helper under its older name needs no alias
                    kept.insert(0, _rename(paragraph.text, renamed) if renamed else paragraph.text)
        return kept

    helpers, ptx, types = used(HELPERS), used(PTX), used(TYPES)
    return Pasted(types, ptx, helpers)


def names_to_avoid(code: str) -> dict[str, str]:
    """Other names for the helpers whose own would collide with what a template from outside the package declares.

    Such a template cannot know which names the library will gain, so one that it declares itself is its own.
    """
    code = re.sub(_COMMENT_OR_STRING, " ", code)
    anywhere, at_file_scope, mentioned = _declared(code), _declared(_file_scope(code)), identifiers(code)
    ours = {name for paragraph in paragraphs((*TYPES, *PTX, *HELPERS)) for name in paragraph.defines}
    newer = {name for name in ours - aliases().keys() if not _ORIGINAL.fullmatch(name)}
    renamed = {name: f"fp4tune_{name}" for name in newer & at_file_scope}
    for old, new in aliases().items():
        if old in at_file_scope and new in mentioned - anywhere:
            renamed[old] = f"fp4tune_{old}"  # it calls the helper by today's name, so the old one is its own
        elif old in at_file_scope or (old in mentioned and new in anywhere):
            # The macro would rename the template's overload, or expand to its variable. The old name needs none.
            renamed[new] = old
    return renamed


def _rename(text: str, renamed: Mapping[str, str]) -> str:
    return re.sub(_COMMENT_OR_STRING + r"|\w+", lambda match: renamed.get(match[0], match[0]), text)


def _declared(code: str) -> set[str]:
    return {after_keyword or after_type for after_keyword, after_type in _DECLARED.findall(code)}


def _file_scope(code: str) -> str:
    """Roughly the declarations at file scope: no bodies, parameters or initialisers, and a plain word for each type."""
    code = re.sub(r"\b(?:namespace(?:\s+\w+)?|extern)\s*\{", ";", code)
    code = re.sub(r"(\benum\s*(?!\s|class|struct)[\w\s:]*)\{([^}]*)\}", r"\1;,\2;", code)  # its values are in scope
    code = re.sub(r"(?m)^(\s*#\s*define\s+\w+)(?:\\\n|.)*", r"\1;", code)
    count = 1  # from the inside out, braces become `;` and brackets `@`
    while count:
        code, count = re.subn(r"\{[^{}]*\}|\([^()]*\)", lambda match: ";" if match[0][0] == "{" else "@", code)
    code = re.sub(r"\b(?:alignas|__\w+__)\s*@|\btemplate\s*<[^;]*?>", " ", code)
    code = re.sub(r"=[^,;]*", ";", code)
    return re.sub(r"[*&>,]", " type ", code.replace(",", ";,")).replace("@", "(")
