"""Named tensors, with the quantization config and header metadata that describe them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4tune.checkpoints.locating import Location, locate, parse_json, read_json, weight_files
from fp4tune.checkpoints.settings import setting_names
from fp4tune.checks import dtype_name

T = TypeVar("T")
# Files that hold the quantization's settings where config.json does not, and the method that each implies.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
_HEADER_SETTINGS = ("quantization_config", "hf_quant_config")
FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
_HEADER_DTYPES = {name: short for short, name in FLOATS.items()} | {
    **{f"{kind}int{bits}": f"{letter}{bits}" for kind, letter in (("", "I"), ("u", "U")) for bits in (8, 16, 32, 64)},
    "float64": "F64",
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}


class Header(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Undo a caller's `torch.device(...)`, which model loaders set. That slows every op, so only where it is needed."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


class Checkpoint:
    """A folder, a safetensors file, a list of shards or a Hugging Face id. `Checkpoint.of` takes tensors in memory.

    `config` replaces the checkpoint's own quantization config. `ignore_settings` names unknown settings that the caller
    knows to be harmless. `hub` is for ids: `revision`, `token`, `subfolder` and `snapshot_download`'s other arguments.
    """

    def __init__(
        self,
        source: Location | Sequence[Location],
        config: Mapping[str, Any] | None = None,
        *,
        ignore_settings: Iterable[str] | None = None,
        **hub: Any,
    ) -> None:
        self.ignored_settings = setting_names(ignore_settings)
        if config is not None and not isinstance(config, Mapping):
            raise TypeError(f"config must be a dict such as a quantization_config, not {type(config).__name__}")
        index: dict[str, str] = {}
        if isinstance(source, list | tuple) and source:
            files = [locate(each) for each in source]
            self._start(str(files[0].parent), files[0].parent, files)
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"a checkpoint is a folder, a safetensors file or a Hugging Face id, not {source!r}")
        elif (path := locate(source, **hub)).is_dir():
            files, index = weight_files(path)
            self._start(os.fspath(source), path, files)
        else:
            self._start(os.fspath(source), path.parent, [path])
        opened: dict[str, Any] = {}
        for file in self.files:
            self._open(file, opened)
        self._read: Callable[[str], Tensor] = lambda name: opened[name].get_tensor(name)
        if absent := next((name for name in index if name not in self.headers), None):
            raise ValueError(f"{self.folder / index[absent]} lacks {absent}, which the index lists: download it again")
        self.config = read_json(self.folder / "config.json")
        self.quantization = self._own_settings() if config is None else _settings_in(config)

    @classmethod
    def of(
        cls,
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        name: str = "the checkpoint",
        *,
        ignore_settings: Iterable[str] | None = None,
    ) -> "Checkpoint":
        """Tensors on any device, which are not copied. Those on the meta device are enough to plan with."""
        self = cls.__new__(cls)
        self.ignored_settings = setting_names(ignore_settings)
        self._start(name, Path(), [])
        for key, tensor in tensors.items():
            dtype = dtype_name(tensor.dtype)
            self.headers[key] = Header(_HEADER_DTYPES.get(dtype, dtype), tuple(tensor.shape))
        self._read = lambda key: tensors[key].detach()
        self.metadata, self.config = dict(metadata or {}), {}
        self.quantization = self._settings_in_header() if config is None else _settings_in(config)
        return self

    def _start(self, name: str, folder: Path, files: list[Path]) -> None:
        self.name, self.folder, self.files = name, folder, files
        self.headers: dict[str, Header] = {}
        self.metadata: dict[str, str] = {}
        self.ignored: dict[str, object] = {}  # the settings that `ignore_settings` has let pass, by dotted path
        self._derived: dict[object, Any] = {}

    def tensor(self, name: str) -> Tensor:
        """A file's tensor is on the CPU and may be mapped from the file, so it must not be written to."""
        with cpu_by_default():
            return self._read(name)

    def setting(self, name: str) -> Any:
        """A value from the config of the language model, or None."""
        return (self.config.get("text_config") or {}).get(name) or self.config.get(name)

    def derived(self, derive: Callable[[dict[str, Any]], T]) -> T:
        """`derive(self.quantization)`, computed once, since a config may list tens of thousands of layers."""
        if derive not in self._derived:
            self._derived[derive] = derive(self.quantization)
        value: T = self._derived[derive]
        return value

    @cpu_by_default()
    def _open(self, path: Path, opened: dict[str, Any]) -> None:
        if path.suffix in (".bin", ".pt", ".pth", ".gguf"):
            raise ValueError(f"{path} is not read: fp4tune reads only safetensors files")
        with path.open("rb") as start:
            if start.read(23) == b"version https://git-lfs":
                raise ValueError(f"{path} is only a Git LFS pointer: run git lfs pull")
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or is no safetensors file ({error}): download it again") from None
        metadata = file.metadata() or {}
        for key in _HEADER_SETTINGS:
            if key in metadata and metadata[key] != self.metadata.get(key, metadata[key]):
                raise ValueError(f"{key} in the header of {path} differs from another file's: they are not one model")
        self.metadata |= metadata
        for name in file.keys():  # noqa: SIM118
            if name in self.headers:
                raise ValueError(f"{name} is in {path.name} and in another file of {self.folder}: remove one of them")
            part = file.get_slice(name)
            self.headers[name], opened[name] = Header(part.get_dtype(), tuple(part.get_shape())), file

    def _own_settings(self) -> dict[str, Any]:
        """Those of the header, and those of the JSON files beside it unless they are about another method."""
        header, beside = self._settings_in_header(), self._settings_beside()
        return beside | header if not header or header.get("quant_method") == beside.get("quant_method") else header

    def _settings_in_header(self) -> dict[str, Any]:
        for key in _HEADER_SETTINGS:
            if found := parse_json(self.metadata.get(key) or "{}", f"{key} in the header of {self.name}"):
                return _settings_in(found)
        return {}

    def _settings_beside(self) -> dict[str, Any]:
        main = self.config.get("quantization_config") or self.config.get("compression_config")
        found = _settings_in(main or self.setting("quantization_config") or {})
        for name, method in SIDE_FILES.items():
            side = _settings_in(read_json(self.folder / name))
            if not side or found.get("quant_method", method) != side.get("quant_method", method):
                continue
            for key in ("checkpoint_format", "format", "bits"):
                if side.get(key) and found.get(key) and side[key] != found[key]:
                    raise ValueError(f"{key} is {side[key]} in {self.folder / name}, but {found[key]} in config.json")
            found = {"quant_method": method} | side | found
        return found


def _settings_in(config: object) -> dict[str, Any]:
    """The flat settings that are not null, given those, a whole config.json or ModelOpt's hf_quant_config.json."""
    if not isinstance(config, Mapping):
        raise ValueError(f"a quantization_config must be a JSON object, not {config!r}")
    if config.get("quantization_config"):
        return _settings_in(config["quantization_config"])
    settings = {key: value for key, value in config.items() if value is not None}
    if "producer" in config and "quantization" in config:
        inner = _settings_in(settings.pop("quantization", None))
        return settings | {"quant_method": "modelopt"} | inner
    if "quant_method" in settings:  # transformers holds it as an enum
        settings["quant_method"] = str(getattr(settings["quant_method"], "value", settings["quant_method"])).lower()
    return settings
