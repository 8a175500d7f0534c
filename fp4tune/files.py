"""Writing the files that users ask for."""

import tempfile
from pathlib import Path

_SQLITE = b"SQLite format 3\0"


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new, and never a part."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content)
        draft.replace(path)


def require_output(path: Path) -> None:
    """Fail before the work that is to fill a file, and never take a store's place."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file to write")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SQLITE)) == _SQLITE:
                raise ValueError(f"{path} is a database, and would be overwritten: name another file")


def write_atomically(path: Path, content: str | bytes) -> None:
    require_output(path)
    data = content.encode() if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # a pipe or a terminal
        path.write_bytes(data)
        return
    replace_file(path.resolve(), data)
