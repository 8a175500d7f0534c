"""Paths as users write them."""

import os
from pathlib import Path

from fp4tune.errors import Fp4tuneError


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path, with a leading `~` or `~name` replaced by that home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise Fp4tuneError(f"cannot find the home folder in {os.fspath(path)}: give the full path") from None
