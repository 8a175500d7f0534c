"""Finding a checkpoint's files, on disk or on Hugging Face. Only safetensors and JSON are read."""

import errno
import json
import os
import re
from pathlib import Path
from typing import Any

from fp4tune.errors import Fp4tuneError
from fp4tune.paths import user_path

Location = str | os.PathLike[str]
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def parse_json(text: str | bytes, where: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise ValueError(f"{where} must hold a JSON object")
    return value or {}


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as an empty object."""
    return parse_json(path.read_bytes(), path) if path.is_file() else {}


def read_index(folder: Path, name: str = INDEX) -> dict[str, str]:
    """The file that holds each tensor, if the folder has an index."""
    if not (folder / name).exists():
        return {}
    index = read_json(folder / name).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) and "/" not in file for file in index.values()):
        raise ValueError(f"{folder / name} must have a weight_map from tensors to files in the same folder")
    return index


def weight_files(folder: Path) -> tuple[list[Path], dict[str, str]]:
    """A folder's safetensors files, and the index that lists them, which is empty if none does."""
    index, names = _listed(folder)
    if not names:
        names = {each.name for each in folder.glob("[!.]*.safetensors")}
        for shard in [re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", name) for name in names]:
            if shard:
                names |= {f"{shard[1]}-{i:05}-of-{shard[2]}.safetensors" for i in range(1, int(shard[2]) + 1)}
    if not names:
        raise ValueError(f"{folder} has no .safetensors file, and fp4tune reads no other kind")
    if missing := [name for name in sorted(names) if not (folder / name).is_file()]:
        raise ValueError(f"the shard {missing[0]} is missing from {folder}: download it again")
    return [folder / name for name in sorted(names)], index


def _listed(folder: Path) -> tuple[dict[str, str], set[str]]:
    """The index that holds, and the names of the files that transformers would read. Both may be empty."""
    if chosen := _chosen_file(folder):
        index = read_index(folder, chosen) if chosen.endswith(".json") else {}
        return index, set(index.values()) or {chosen}
    index = read_index(folder)
    listed = set(index.values())
    present = {name for name in listed if (folder / name).is_file()}
    # Quantizers often copy the index of the 16-bit model, so one that lists other files is passed over.
    if not (folder / SINGLE).is_file():
        return (index, listed) if present or not any(folder.glob("[!.]*.safetensors")) else ({}, set())
    if SINGLE in listed and len(listed) > 1:
        return index, listed
    if SINGLE not in listed and listed and present == listed:
        raise ValueError(
            f"{folder} holds two models, {SINGLE} and the shards that {INDEX} lists. transformers would read the "
            "first and vLLM the second: remove whichever is out of date"
        )
    return {}, {SINGLE}


def _chosen_file(folder: Path) -> str:
    """The file or the index that config.json tells transformers to read, if it names one."""
    return str(read_json(folder / "config.json").get("transformers_weights") or "")


def locate(source: Location, subfolder: str | None = None, **hub: Any) -> Path:
    """A local file or folder. An id is downloaded, and `hub` holds arguments for `snapshot_download`."""
    path = user_path(source)
    if os.fspath(source) and path.exists():
        if subfolder and not (path := path / subfolder).is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such folder", os.fspath(path))
        return path
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and path.suffix != ".safetensors"
    if not is_id:
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", os.fspath(source))
    return _download(str(source), f"{subfolder.strip('/')}/" if subfolder else "", hub)


def _download(model_id: str, prefix: str, hub: dict[str, Any]) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise Fp4tuneError(f"{model_id} is no folder here. To download it, install 'fp4tune[transformers]'") from None

    def fetch(*patterns: str) -> Path:
        wanted = [prefix + pattern for pattern in patterns]
        try:
            root = snapshot_download(model_id, allow_patterns=wanted, ignore_patterns=[f"{prefix}*/*"], **hub)
        except Exception as error:  # the client's classes, and those of its HTTP library, differ between releases
            cause = str(error).strip().partition("\n")[0]
            raise Fp4tuneError(f"{model_id} is no folder here, and Hugging Face did not supply it: {cause}") from error
        return Path(root) / prefix

    # The index is followed where its files exist, because some repositories hold a second copy under other names.
    folder = fetch("*config.json", "*.safetensors.index.json", SINGLE)
    chosen = _chosen_file(folder)
    listed = {chosen} if chosen.endswith(".safetensors") else set(read_index(folder, chosen or INDEX).values())
    if not chosen and SINGLE not in listed and (folder / SINGLE).is_file():
        return folder
    if listed:
        folder = fetch(*listed)
    return folder if listed and all((folder / name).is_file() for name in listed) else fetch("*.safetensors")
