"""fp4tune's keys in vLLM's --additional-config."""

from typing import Any, NamedTuple

CACHE_KEY = "fp4tune_layers"  # which the plug-in writes itself


class Options(NamedTuple):
    swiglu: bool = True  # whether the SiLU may join gate and up's launch
    ignore_settings: tuple[str, ...] = ()  # unknown keys of the checkpoint's config that the user knows to be harmless


def read_options(additional_config: Any) -> Options:
    given = additional_config if isinstance(additional_config, dict) else {}
    names = {f"fp4tune_{name}": name for name in Options._fields}
    if unknown := [key for key in given if str(key).lower().startswith("fp4tune") and key not in (*names, CACHE_KEY)]:
        raise ValueError(f"--additional-config has {', '.join(unknown)}, but fp4tune knows only {' and '.join(names)}")
    swiglu, ignored = Options(**{name: given[key] for key, name in names.items() if key in given})
    if not isinstance(swiglu, bool):
        raise ValueError(f"fp4tune_swiglu in --additional-config must be true or false, not {swiglu!r}")
    ignored = (ignored,) if isinstance(ignored, str) else ignored
    if not isinstance(ignored, list | tuple) or not all(isinstance(name, str) for name in ignored):
        raise ValueError(f"fp4tune_ignore_settings in --additional-config must be a list of names, not {ignored!r}")
    return Options(swiglu, tuple(ignored))
