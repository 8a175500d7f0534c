"""The device code under templates/include, and which of its headers a source needs."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fp4tune.codegen.jinja import TEMPLATES

FOLDER = TEMPLATES / "include"
INCLUDE = re.compile(r'^#include "(.+)"\n', re.M)
_FRAME = re.compile(r'^(#pragma once|#include ".+"|namespace fp4tune \{|\}  // namespace fp4tune)\n+', re.M)


@cache
def needed_by(name: str) -> dict[str, str]:
    """A header's text, after those of all that it includes. One at an absolute path goes by its file's name."""
    text = (FOLDER / name).read_text(encoding="utf-8")
    return gather(INCLUDE.findall(text)) | {short_name(name): text}


def gather(names: Iterable[str]) -> dict[str, str]:
    """The text of these headers and of those that they include, each after all that it needs."""
    return {header: text for name in names for header, text in needed_by(name).items()}


def short_name(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def heading(title: str) -> str:
    return f"// ===== {title} ".ljust(120, "=")


@cache
def inlined(name: str, text: str) -> str:
    """A header as one section of a single file, which opens the namespace once for all of them."""
    return f"{heading(name)}\n{_FRAME.sub('', text).strip()}"
