"""A CUDA file and the user's own includes as one text, in which `#line` directives say where each part came from.

That text is all that is compiled, stored and exported, so nothing depends on the files afterwards.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fp4tune.codegen import cpp
from fp4tune.files import decoded
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.flags import PLAIN_FOLDER

MOST_BYTES = 4 << 20
_DEEPEST = 100


def read_whole(path: Path, include_dirs: Sequence[Path] = ()) -> str:
    for folder in include_dirs:
        if not folder.is_dir():
            raise ValueError(f"the include folder {folder} does not exist")
    if not path.is_file():
        raise ValueError(f"{path} is a folder: name a CUDA file" if path.is_dir() else f"there is no file {path}")
    if path.suffix.lower() in (".py", ".ipynb"):
        raise ValueError(
            f"{path} is Python, and --kernel takes a CUDA file: put the CUDA source into a .cu file, "
            "or check and time this one as it is with `fp4tune bench --against`"
        )
    cutlass = [folder for folder in include_dirs if headers.is_cutlass_folder(folder)]
    own = [folder for folder in include_dirs if folder not in cutlass and not headers.is_toolkit_folder(folder)]
    text = _IncludeExpander(path, own).expanded(path, conditional=False)
    if not cutlass or not headers.uses_cutlass(text):
        return text
    if not re.fullmatch(PLAIN_FOLDER, found := str(cutlass[0].resolve())):
        raise ValueError(f"the path {found} has characters that nvcc cannot be given safely: move or copy the folder")
    return f'{text}\n// fp4tune flags: "-I{found}"\n'  # its headers are too large to be stored


def plain_name(name: str) -> str:
    """A file's name as it can stand in a `#line` directive, a comment and a terminal."""
    return "".join(c if c.isprintable() and c not in '"\\' else "_" for c in name.replace(os.sep, "/"))


class _IncludeExpander:
    def __init__(self, main: Path, include_dirs: Sequence[Path]) -> None:
        self._main = main
        self._include_dirs = include_dirs
        self._open: list[Path] = []
        self._done: set[Path] = set()  # files with an include guard that have been included outside any #if
        self._numbers: dict[Path, int] = {}
        self._room = MOST_BYTES

    def _text(self, path: Path) -> str:
        with path.open("rb") as file:
            content = file.read(self._room + 1)
        self._room -= len(content)
        if self._room < 0:
            raise ValueError(f"{self._main} and its includes are larger than {MOST_BYTES >> 20} MiB, the limit")
        if "\0" in (text := decoded(content)):
            raise ValueError(f"{path} is not text: name a CUDA source file")
        return re.sub(r"\r\n?", "\n", text).rstrip() + "\n"

    def expanded(self, path: Path, conditional: bool) -> str:
        """A file's text with its includes. `conditional` says whether it is included inside an #if."""
        real = path.resolve()
        if real in self._open or real in self._done:
            return ""
        if len(self._open) > _DEEPEST:
            raise ValueError(f"the includes of {self._main} are nested more than {_DEEPEST} deep")
        self._open.append(real)
        text, name = self._text(path), plain_name(os.path.relpath(path, self._main.parent))
        code = cpp.masked(text)
        guarded, once = _has_guard(code), False
        parts, at, depth, moved = [f'#line 1 "{name}"\n'], 0, -guarded, False
        for directive in cpp.DIRECTIVE.finditer(code):
            word, line = directive[1], 1 + text.count("\n", 0, directive.end())
            # A comment that goes on into the next line must not swallow what is put behind the directive.
            own = text[directive.start() : directive.end()]
            opened = own[own.rindex("/*") :] if own.rfind("/*") > own.rfind("*/") else ""
            resumed = f'#line {line} "{name}"\n{opened}'
            depth += word.startswith("if") - (word == "endif")
            if word == "pragma" and directive[2].split() == ["once"]:
                once, replacement = True, opened
            elif word == "include" and (included := self._find(own, path, line)):
                moved, replacement = True, self.expanded(included, conditional or depth > 0) + resumed
            elif moved and word.startswith(("el", "endif")):  # a branch that is not taken loses its #line directives
                replacement = f"{directive[0].rstrip()}\n{resumed}"
            else:
                continue
            parts += [text[at : directive.start()], replacement]
            at = directive.end()
        self._open.pop()
        if (once or guarded) and not conditional:
            self._done.add(real)
        whole = "".join([*parts, text[at:]])
        return self._with_guard(real, whole) if once and (conditional or real in self._numbers) else whole

    def _with_guard(self, path: Path, text: str) -> str:
        """`#pragma once` for a file that is pasted more than once, as only the compiler knows which #if is taken."""
        macro = f"FP4TUNE_INCLUDED_{self._numbers.setdefault(path, len(self._numbers))}"
        return f"#ifndef {macro}\n#define {macro}\n{text}#endif\n"

    def _find(self, directive: str, path: Path, line: int) -> Path | None:
        """The user's file that an #include names. None leaves it to the compiler."""
        if not (match := headers.INCLUDE.search(cpp.masked(directive, literals=False))):
            raise ValueError(f'{path}:{line}: write the name of the file here, as in #include "name.cuh"')
        name = match["name"].replace("\\", "/")
        folders = [*([path.parent] if match["open"] == '"' or os.path.isabs(name) else []), *self._include_dirs]
        return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _has_guard(code: str) -> bool:
    """Whether all of a file is inside `#ifndef X`, `#define X` and `#endif`."""
    if not re.match(r"\s*#\s*ifndef\s+(\w+)\s+#\s*define\s+\1\b", code):
        return False
    depth = 0
    for directive in cpp.DIRECTIVE.finditer(code):
        depth += directive[1].startswith("if") - (directive[1] == "endif")
        if not depth or (depth == 1 and directive[1].startswith("el")):
            return not depth and not code[directive.end() :].strip()
    return False
