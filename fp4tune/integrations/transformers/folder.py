"""Replacing the model in a folder so that, whenever the process dies, loaders find the old one or the new one, whole.

A model is several files, and a file system changes only one name at a time. So the new files are written to `new` in
a hidden folder, and the old ones get hard links in `old`. Each name in the model's folder then becomes a symbolic link
through `current`, which points to `old`. Pointing `current` to `new` changes all of them at once. Last, each link is
replaced by the file that it leads to. That step also undoes a save that failed, and finishes one that was killed.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fp4tune.checkpoints.checkpoint import SIDE_FILES
from fp4tune.checkpoints.locating import INDEX, SINGLE, read_json

# It is in the safetensors format, but has another suffix: loaders would refuse these tensors in a weight-only model.
CALIBRATION_FILE = "calibration.tensors"
_WORK = ".fp4tune-saving"
# Without an index, vLLM opens every *.safetensors, even a link that leads nowhere. So a model that has no index gets
# one for as long as there are links. It is this file, to which the index's usual name is a link.
_TEMPORARY_INDEX = "temporary-index"
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


@contextmanager
def replacing_model(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """An empty folder to save a model in. If that succeeds, its files take the place of the model in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _settle(folder)
        try:
            (new := folder / _WORK / "new").mkdir(parents=True)
            yield new
            _switch(folder, new, variant)
        finally:
            _settle(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make two saves take turns, on the systems that can lock a folder."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _switch(folder: Path, new: Path, variant: str | None) -> None:
    weights = {each.name for pattern in ("[!.]*.safetensors", "pytorch_model*.bin") for each in folder.glob(pattern)}
    obsolete = _files_of_model(folder, variant)
    others = weights - obsolete
    if variant and others and _settings(folder) != _settings(new):
        raise ValueError(f"a variant would share config.json with {folder / min(others)}: save it to another folder")
    if not variant and not (new / INDEX).exists() and any(name.endswith(".safetensors") for name in others):
        _write_index(new / INDEX, [new / SINGLE])  # or vLLM would load the user's other files too
    written = sorted(each.name for each in new.iterdir())
    for name in written:
        with (new / name).open("r+b") as file:
            os.fsync(file.fileno())  # some file systems report a full disk only now
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(folder / name, new / name)
    if weights:
        return _switch_by_links(folder, new, {*written, *obsolete}, needs_index=not variant)
    # There is no model to lose. The file that loaders start from comes last.
    for name in obsolete:
        (folder / name).unlink()
    for name in sorted(written, key=lambda name: ("-of-" not in name, name.startswith("model."))):
        (new / name).replace(folder / name)
    return None


def _switch_by_links(folder: Path, new: Path, names: set[str], needs_index: bool) -> None:
    old, current = new.with_name("old"), new.with_name("current")
    old.mkdir()
    try:
        current.symlink_to(old.name)
        for path in (folder / name for name in names if (folder / name).exists()):
            if path.is_symlink():  # as in Hugging Face's cache
                (old / path.name).symlink_to(path.resolve())
            else:
                (old / path.name).hardlink_to(path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        reason = f"the model in it can be replaced safely only through links, which failed ({error.strerror})"
        raise OSError(error.errno, f"cannot save to {folder}: {reason}. Save to another folder") from None
    for side, place in ((old, folder), (new, new)) if needs_index else ():
        files = [place / SINGLE] if (place / SINGLE).exists() else sorted(place.glob("[!.]*.safetensors"))
        if files and not (side / INDEX).exists():
            with suppress(SafetensorError):  # a damaged model needs no index
                _write_index(side / _TEMPORARY_INDEX, files)
                (side / INDEX).symlink_to(_TEMPORARY_INDEX)
    for name in [INDEX] * needs_index + sorted(names - {INDEX}):
        _point(folder / name, f"{_WORK}/{current.name}/{name}", new.with_name("link"))
    _point(current, new.name, new.with_name("link"))


def _point(path: Path, target: str, draft: Path) -> None:
    draft.symlink_to(target)
    draft.replace(path)


def _settle(folder: Path) -> None:
    """Replace each link through `current` by its file, or remove it if it has none. No loader sees a change."""
    current = folder / _WORK / "current"
    links = [each for each in folder.iterdir() if each.is_symlink() and each.readlink().parts[:1] == (_WORK,)]
    for link in sorted(links, key=lambda each: each.name == INDEX):
        if link.exists() and not (link.name == INDEX and (current / _TEMPORARY_INDEX).exists()):
            (current / link.name).replace(link)
        else:
            link.unlink()
    if (folder / _WORK).exists():
        shutil.rmtree(folder / _WORK)


def _files_of_model(folder: Path, variant: str | None) -> set[str]:
    """The weights in a folder that a save replaces, with their index and the files that describe their format."""
    stem, index = (f"model.{variant}", INDEX.replace(".json", f".{variant}.json")) if variant else ("model", INDEX)
    names = {index, *(() if variant else (*SIDE_FILES, CALIBRATION_FILE))}
    with suppress(ValueError, KeyError, AttributeError):  # a damaged index lists nothing
        names |= {name for name in read_json(folder / index)["weight_map"].values() if name.endswith(".safetensors")}
    usual = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?\.safetensors")
    return {each.name for each in folder.iterdir() if each.name in names or usual.fullmatch(each.name)}


def _settings(folder: Path) -> object:
    return read_json(folder / "config.json").get("quantization_config")


def _write_index(path: Path, files: Iterable[Path]) -> None:
    weight_map = {key: file.name for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
