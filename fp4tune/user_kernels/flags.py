"""The compiler flags that a user's file declares.

Only those that shape device code are taken. A store may come from anyone, and others could make nvcc run a program.
"""

import re
import shlex
from dataclasses import dataclass, field

PLAIN_FOLDER = r"/[\w./+@~ -]*"  # nvcc passes its flags on through a shell
_WITH_VALUE = ("D", "U", "I", "std", "maxrregcount", "ftz", "fmad", "prec-div", "prec-sqrt", "Xptxas", "ptxas-options")
_OPTIONS = re.compile(
    r"std=c\+\+(17|20)|use_fast_math|restrict|extra-device-vectorization|maxrregcount=\d+"
    r"|(ftz|fmad|prec-div|prec-sqrt)=(true|false)"
)
_PTXAS = re.compile(
    r"-O[0-3]|-v|-(d|f)(l|s)cm=\w+|--(def|force)-(load|store)-cache=\w+|--(opt-level|register-usage-level)=\d+"
    r"|--allow-expensive-optimizations=(true|false)|-{1,2}warn-(on-)?(spills|local-memory-usage|lmem-usage)"
)
_IMPLIED = re.compile(r"O[0-3]|expt-relaxed-constexpr|(expt-)?extended-lambda")
_KNOWN = (
    "-D, -U, -std=c++17, -std=c++20, --use_fast_math, --ftz, --fmad, --prec-div, --prec-sqrt, --maxrregcount, "
    "--restrict, --extra-device-vectorization, -lineinfo, and -Xptxas with an optimization level or a cache policy"
)


@dataclass
class Flags:
    macros: dict[str, str | None] = field(default_factory=dict)  # None undefines one
    options: dict[str, str] = field(default_factory=dict)  # by name, as both compilers spell them
    cutlass: str | None = None  # a folder in which to look for CuTe's headers first

    @property
    def preamble(self) -> str:
        """The macros as lines of source, so that an export needs no flag for them."""
        lines = (f"#undef {name}" if text is None else f"#define {name} {text}" for name, text in self.macros.items())
        return "".join(f"{line}\n" for line in lines)

    def add(self, text: str) -> None:
        """Raises ValueError for a flag that is not taken."""
        words = [word.rstrip(",;") for word in reversed(shlex.split(text))]  # as in a list that was pasted from Python
        while words:
            word = words.pop()
            name = word.lstrip("-") if word.startswith("-") else ""
            if name in _WITH_VALUE and words:
                name += ("=" if len(name) > 1 else "") + words.pop()
            key, _, value = name.partition("=")
            if match := re.fullmatch(r"([DU])([A-Za-z_]\w*(?:\([\w,]*\))?)(?:=(.*[^\\]|))?", name):
                self.macros[match[2]] = None if match[1] == "U" else "1" if match[3] is None else match[3]
            elif re.fullmatch(f"I{PLAIN_FOLDER}", name):
                self.cutlass = name[1:]
            elif _OPTIONS.fullmatch(name):
                self.options[key] = f"-{name}" if key == "std" else f"--{name}"
            elif name in ("lineinfo", "generate-line-info"):
                self.options["lineinfo"] = "-lineinfo"
            elif key in ("Xptxas", "ptxas-options") and all(map(_PTXAS.fullmatch, value.split(","))):
                self.options |= {each: f"-Xptxas={each}" for each in value.split(",")}
            elif not _IMPLIED.fullmatch(name):
                cure = "Name a folder with --include" if name.startswith("I") else f"These are: {_KNOWN}"
                raise ValueError(f"`{word}` is not a flag that fp4tune passes on. {cure}")
