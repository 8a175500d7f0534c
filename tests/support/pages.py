"""The code blocks of the manual, and the installing of packages into a scratch folder.

A comment on the line above a block says what else it is: `<!-- needs a GPU -->`, `<!-- needs a checkpoint -->`, or
`<!-- save as NAME -->` for a file, which is written and not run.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^(?: *<!-- (.*?) -->\n\s*?)??^( *)```(\w*).*\n((?:.*\n)*?)\2```$", re.M)


class Block(NamedTuple):
    mark: str
    language: str
    code: str
    line: int  # of the page, on which the code starts


def blocks(page):
    text = page.read_text(encoding="utf-8")
    found = [
        Block(match[1] or "", match[3], textwrap.dedent(match[4]), text.count("\n", 0, match.start(4)) + 1)
        for match in _BLOCK.finditer(text)
    ]
    for block in found:
        assert re.fullmatch(r"|needs a (GPU|checkpoint)|save as [\w.-]+", block.mark), f"{page}: {block.mark}"
    return found


def save_files(page, folder):
    for block in blocks(page):
        if block.mark.startswith("save as "):
            (folder / block.mark.removeprefix("save as ")).write_text(block.code)


def run_python(page):
    """Run a page's Python blocks in order, in one namespace. Those that cannot run here must at least parse."""
    namespace = {"__name__": "__page__"}
    for block in blocks(page):
        if block.language in ("python", "py"):
            code = compile("\n" * (block.line - 1) + block.code, str(page), "exec")
            if not block.mark:
                exec(code, namespace)


def succeed(*command, **options):
    done = subprocess.run(list(map(os.fspath, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(action, *arguments):
    """With this environment's build backend and dependencies, and no index."""
    pytest.importorskip("hatchling")
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    succeed(sys.executable, "-m", "pip", action, *offline, *arguments, env=environment)
