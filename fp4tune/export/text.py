"""Writing words, declarations and other people's text into generated source."""

import re
import shlex
import textwrap
from collections.abc import Sequence
from typing import Any

from fp4tune.codegen.headers import heading
from fp4tune.codegen.jinja import environment
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target

_WIDTH = 120


def comment(prefix: str, text: str, wrap: bool = True) -> str:
    """Any text as a line comment of C++ or Python, whose marker starts `prefix`. Nothing in it can become code."""
    marker, prefix = prefix.split()[0], prefix if prefix.endswith(" ") else f"{prefix} "
    text = "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)
    lines = textwrap.wrap(text, _WIDTH - len(" //") - len(prefix), break_on_hyphens=False) if wrap else [text.rstrip()]
    # In C++ a backslash at the end of a line, or its trigraph, would draw the next line into the comment.
    lines = [f"{line} {marker}" if line.endswith(("\\", "??/")) else line for line in lines or [""]]
    return (prefix + f"\n{marker:{len(prefix)}}".join(lines)).rstrip()


def declaration(head: str, parameters: Sequence[str], end: str = ";") -> str:
    """A C declaration or call, on as many lines as it needs."""
    if len(line := f"{head}({', '.join(parameters)}){end}") <= _WIDTH:
        return line
    indent = " " * (len(head) - len(head.lstrip()) + 3)
    lines = [indent]
    for word in [*(f" {each}," for each in parameters[:-1]), f" {parameters[-1]}){end}"]:
        lines += [lines.pop() + word] if len(lines[-1] + word) <= _WIDTH else [indent + word]
    return "\n".join([f"{head}(", *lines])


def c_string(text: str) -> str:
    """A C literal of any text, in UTF-8. Octal escapes end after three digits, and `?` could start a trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], text.encode(errors="surrogatepass"))
    return f'"{escaped.decode()}"'


def python_string(text: str) -> str:
    """A literal for text that ends in a newline, as readable as it can be."""
    return repr(text) if '"""' in text else f'r"""{text}"""'


def shell_word(filename: str) -> str:
    return shlex.quote(f"./{filename}" if filename.startswith("-") else filename)


def shape_text(problem: Problem) -> str:
    named = [(name.upper(), size) for name, size in problem.dims]
    return ", ".join(f"{name} = {value}" for name, value in (*named, *problem.shown_variant))


def gpu_text(target: Target) -> str:
    return f"{target.name or 'any'} ({target.arch}, {target.sms} SMs{'' if target.name else ' assumed'})"


def gencode_flag(target: Target) -> str:
    return f"-gencode=arch={target.arch.replace('sm_', 'compute_')},code={target.arch}"


WRITERS = {
    each.__name__: each
    for each in (comment, heading, declaration, c_string, python_string, shell_word, shape_text, gpu_text, gencode_flag)
}


def rendered(template: str, **values: Any) -> str:
    """A template's text. It can call the functions above."""
    return environment().get_template(template).render(WRITERS | values)
