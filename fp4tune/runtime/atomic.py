"""Replacing a file so that a reader sees the old content or the new, and never a part."""

import tempfile
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content)
        draft.replace(path)
