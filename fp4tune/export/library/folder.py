"""Writing generated files into a folder that may hold other people's: all of them or none, and only over our own."""

import contextlib
import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

Parts = Sequence[bytes | memoryview]
Content = str | Parts  # a file whose name ends in .bin is given in parts, as it may be too large to copy
RECORD = "fp4tune.sha256"  # what the last export wrote, as sha256sum prints it
_PROJECT = "CMakeLists.txt"
_HEADING = "# fp4tune wrote these files. It replaces or removes one only while its contents are as listed here."


def require_folder(folder: Path) -> None:
    """Check what can be checked before the work that is to fill the folder."""
    existing = next(each for each in (folder, *folder.parents) if each.exists() or each.is_symlink())
    if not existing.is_dir():
        raise ValueError(f"{existing} is not a folder: a library is written into one")


def write_folder(folder: Path, contents: Mapping[str, Content]) -> None:
    """Files that would not change are not touched, so that a build after a new export compiles only what is new."""
    require_folder(folder)
    record = _read_record(folder)
    files = {name: [each.encode()] if isinstance(each, str) else each for name, each in contents.items()}
    digests = {name: _digest(name, parts) for name, parts in files.items()}
    found = {name: _found(folder, name) for name in (*files, *record)}
    changed = {name: parts for name, parts in files.items() if found[name] != digests[name]}
    if foreign := [name for name in changed if found[name] not in (None, record.get(name))]:
        name, others = foreign[0], f" (as are {len(foreign) - 1} more)" if len(foreign) > 1 else ""
        cause = "has been changed since fp4tune wrote it" if name in record else "is not a file that fp4tune wrote"
        raise ValueError(
            f"{_obstacle(folder, name) or folder / name} {cause}, and is in the way{others}: "
            "move it, or name another folder"
        )
    stale = [name for name, digest in record.items() if name not in files and found[name] == digest]
    lines = [_HEADING, *(f"{digest}  {name}" for name, digest in sorted(digests.items()))]
    _replace(folder, changed | {RECORD: [f"{line}\n".encode() for line in lines]}, stale)


def _digest(name: str, parts: Iterable[bytes | memoryview]) -> str:
    """A checkout that has turned a text's line endings into CRLF is no edit."""
    digest = hashlib.sha256()
    for part in parts if name.endswith(".bin") else [b"".join(parts).replace(b"\r\n", b"\n")]:
        digest.update(part)
    return digest.hexdigest()


def _obstacle(folder: Path, name: str) -> Path | None:
    """A link, or something of the wrong kind, on the way to a file. Writing through a link would leave the folder."""
    path = folder / name
    for each in (*(folder / parent for parent in reversed(PurePosixPath(name).parents[:-1])), path):
        if each.is_symlink() or (each.exists() and not (each.is_file() if each == path else each.is_dir())):
            return each
    return None


def _found(folder: Path, name: str) -> str | None:
    """The digest of the file that is there, None if its place is free, or an empty string if it is blocked."""
    if _obstacle(folder, name):
        return ""
    if not (folder / name).exists():
        return None
    with (folder / name).open("rb") as file:
        return _digest(name, iter(lambda: file.read(1 << 24), b""))


def _read_record(folder: Path) -> dict[str, str]:
    if (found := _found(folder, RECORD)) is None:
        return {}
    text = (folder / RECORD).read_text(encoding="utf-8-sig", errors="replace") if found else ""
    if _HEADING not in text:
        raise ValueError(f"{folder / RECORD} is not a file that fp4tune wrote: move it, or name another folder")
    # No part of a name starts with a dot, so none leads out of the folder.
    return {name: digest for digest, name in re.findall(r"(?m)^([0-9a-f]{64})  ((?:\w[\w.-]*/)*\w[\w.-]*)$", text)}


def _replace(folder: Path, files: Mapping[str, Parts], stale: list[str]) -> None:
    """Write drafts, and then only rename. Whatever goes wrong, even Ctrl-C, each step so far is undone."""
    with contextlib.ExitStack() as undo:

        def make_folder(path: Path) -> None:
            for each in reversed((path, *path.parents)):
                if not each.exists():
                    each.mkdir()
                    undo.callback(each.rmdir)

        def move(source: Path, destination: Path) -> None:
            undo.callback(lambda: source.exists() or destination.rename(source))
            source.rename(destination)

        make_folder(folder)
        scratch = tempfile.TemporaryDirectory(prefix=".fp4tune-", dir=folder)
        undo.callback(scratch.cleanup)
        drafts = {name: Path(scratch.name, f"new{number}") for number, name in enumerate(files)}
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.writelines(files[name])
            if (folder / name).exists():
                shutil.copymode(folder / name, draft)
        # A kill cannot be undone, and would leave old launchers beside new kernels. So until all the other files are in
        # place, the project file is away and nothing builds.
        if (folder / _PROJECT).exists():
            move(folder / _PROJECT, aside := Path(scratch.name, _PROJECT))
            drafts.setdefault(_PROJECT, aside)
        for number, name in enumerate((*stale, *sorted(drafts, key=lambda name: name == _PROJECT))):
            if (folder / name).exists():
                move(folder / name, Path(scratch.name, f"old{number}"))
            if name in drafts:
                make_folder((folder / name).parent)
                move(drafts[name], folder / name)
        undo.pop_all()
    scratch.cleanup()
    for name in stale:
        with contextlib.suppress(OSError):  # at the first folder that is not empty
            for parent in PurePosixPath(name).parents[:-1]:
                (folder / parent).rmdir()
