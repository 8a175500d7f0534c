"""A checkpoint's files: where they are, what their headers say, and its configs. Only safetensors and JSON are read."""

import errno
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4tune.errors import Fp4tuneError
from fp4tune.paths import user_path

Source = str | os.PathLike[str]
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
# Files that hold the quantization's settings where config.json does not, and the method that each implies.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


class Header(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class Checkpoint:
    def __init__(self, source: Source, config: Mapping[str, Any] | None = None) -> None:
        if config is not None and not isinstance(config, Mapping):
            raise TypeError(f"config must be a dict such as a quantization_config, not {type(config).__name__}")
        self.name, path = os.fspath(source), _locate(source)
        self.folder = path if path.is_dir() else path.parent
        self.headers: dict[str, Header] = {}
        self.metadata: dict[str, str] = {}
        self._files: dict[str, Any] = {}  # by tensor
        index = _read_index(path) if path.is_dir() else {}
        for file in _weight_files(path, index) if path.is_dir() else [path]:
            self._open(file)
        if absent := next((name for name in index if name not in self.headers), None):
            raise ValueError(f"{self.folder / index[absent]} lacks {absent}, which {_INDEX} lists: download it again")
        self.config = _read_json(self.folder / "config.json")
        self.quantization = self._quantization(config)

    def tensor(self, name: str) -> Tensor:
        """On the CPU. It may be mapped from the file."""
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def setting(self, name: str) -> Any:
        """From the config of the language model, or None."""
        return (self.config.get("text_config") or {}).get(name) or self.config.get(name)

    def _open(self, path: Path) -> None:
        if path.suffix in (".bin", ".pt", ".pth", ".gguf"):
            raise ValueError(f"{path} is not read: fp4tune reads only safetensors files")
        with path.open("rb") as start:
            if start.read(23) == b"version https://git-lfs":
                raise ValueError(f"{path} is only a Git LFS pointer: run git lfs pull")
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or is no safetensors file ({error}): download it again") from None
        self.metadata |= file.metadata() or {}
        for name in file.keys():  # noqa: SIM118
            if name in self.headers:
                raise ValueError(f"{name} is in {path.name} and in another file of {self.folder}: remove one of them")
            part = file.get_slice(name)
            self.headers[name], self._files[name] = Header(part.get_dtype(), tuple(part.get_shape())), file

    def _quantization(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        if given is None and "quantization_config" in self.metadata:
            given = parse_json(self.metadata["quantization_config"], f"the header of {self.name}") or None
        if given is not None:
            return _settings_in(given)
        main = self.config.get("quantization_config") or self.config.get("compression_config")
        found = _settings_in(main or self.setting("quantization_config") or {})
        for name, method in _SIDE_FILES.items():
            side = _settings_in(_read_json(self.folder / name))
            if not side or found.get("quant_method", method) != side.get("quant_method", method):
                continue
            for key in ("checkpoint_format", "format", "bits"):
                if side.get(key) and found.get(key) and side[key] != found[key]:
                    raise ValueError(f"{key} is {side[key]} in {self.folder / name}, but {found[key]} in config.json")
            found = {"quant_method": method} | side | found
        return found


def _settings_in(config: object) -> dict[str, Any]:
    """The flat settings, from themselves, from a whole config.json or from ModelOpt's own file."""
    if not isinstance(config, Mapping):
        raise ValueError(f"a quantization_config must be a JSON object, not {config!r}")
    if config.get("quantization_config"):
        return _settings_in(config["quantization_config"])
    if "producer" in config and "quantization" in config:
        return {"quant_method": "modelopt"} | _settings_in(config["quantization"])
    settings = {key: value for key, value in config.items() if value is not None}
    return settings | ({"quant_method": str(settings["quant_method"]).lower()} if "quant_method" in settings else {})


def parse_json(text: str | bytes, where: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise ValueError(f"{where} must hold a JSON object")
    return value or {}


def _read_json(path: Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path) if path.is_file() else {}


def _read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor."""
    if not (folder / _INDEX).exists():
        return {}
    index = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) and "/" not in file for file in index.values()):
        raise ValueError(f"{folder / _INDEX} must have a weight_map from tensors to files in the same folder")
    return index


def _weight_files(folder: Path, index: dict[str, str]) -> list[Path]:
    names = set(index.values())
    if not names:
        names = {_SINGLE} if (folder / _SINGLE).exists() else {each.name for each in folder.glob("[!.]*.safetensors")}
        for shard in [re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", name) for name in names]:
            if shard:
                names |= {f"{shard[1]}-{i:05}-of-{shard[2]}.safetensors" for i in range(1, int(shard[2]) + 1)}
    if not names:
        raise ValueError(f"{folder} has no .safetensors file, and fp4tune reads no other kind")
    if missing := [name for name in sorted(names) if not (folder / name).is_file()]:
        raise ValueError(f"the shard {missing[0]} is missing from {folder}: download it again")
    return [folder / name for name in sorted(names)]


def _locate(source: Source) -> Path:
    path = user_path(source)
    if os.fspath(source) and path.exists():
        return path
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and path.suffix != ".safetensors"
    if not is_id:
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", os.fspath(source))
    return _download(str(source))


def _download(model_id: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise Fp4tuneError(f"{model_id} is no folder here. To download it, install 'fp4tune[transformers]'") from None

    def fetch(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(model_id, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
        except Exception as error:  # the client's classes, and those of its HTTP library, differ between releases
            cause = str(error).strip().partition("\n")[0]
            raise Fp4tuneError(f"{model_id} is no folder here, and Hugging Face did not supply it: {cause}") from error

    index = _read_index(fetch("*config.json", _INDEX))
    return fetch(*(set(index.values()) or ["*.safetensors"]))
