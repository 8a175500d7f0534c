"""The Jinja environment of the CUDA templates."""

from functools import cache
from pathlib import Path

import jinja2

TEMPLATES = Path(__file__).parent.parent / "templates"


def read_template(name: str) -> str:
    """The text of a file under fp4tune/templates, or at an absolute path."""
    return (TEMPLATES / name).read_text(encoding="utf-8")


@cache
def environment() -> jinja2.Environment:
    """Values are written `${ value }` and statements start with `%%`, since Jinja's own delimiters occur in C++."""
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(read_template),
        variable_start_string="${",
        variable_end_string="}",
        block_start_string="<%",
        block_end_string="%>",
        comment_start_string="<#",
        comment_end_string="#>",
        line_statement_prefix="%%",
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
