"""fp4tune's keys in vLLM's --additional-config."""

from typing import Any, NamedTuple

from fp4tune.formats.layout import COMPUTES

CACHE_KEY = "fp4tune_layers"  # which the plug-in writes itself
FORMATS = ("nvfp4", "mxfp4", "int4")  # that layers can be rounded to. The first is the default.


class Options(NamedTuple):
    swiglu: bool = True  # whether the SiLU may join gate and up's launch
    ignore_settings: tuple[str, ...] = ()  # unknown keys of the checkpoint's config that the user knows to be harmless
    quantize: str | None = None  # the format that 16-bit layers are rounded to, or "" for none. None if unsaid.
    quantize_lm_head: str | None = None  # the same for the head
    whole_step: bool = True  # whether routing, norms, RoPE and few tokens on the other layers run on fp4tune too
    compute: str | None = None  # for all layers. None leaves it to each layer's calibration.


def read_options(additional_config: Any) -> Options:
    given = additional_config if isinstance(additional_config, dict) else {}
    names = {f"fp4tune_{name}": name for name in Options._fields}
    if unknown := [key for key in given if str(key).lower().startswith("fp4tune") and key not in (*names, CACHE_KEY)]:
        raise ValueError(f"--additional-config has {', '.join(unknown)}, but fp4tune knows only {', '.join(names)}")
    options = Options(**{name: given[key] for key, name in names.items() if key in given})
    for name in ("swiglu", "whole_step"):
        if not isinstance(value := getattr(options, name), bool):
            raise ValueError(f"fp4tune_{name} in --additional-config must be true or false, not {value!r}")
    ignored = (options.ignore_settings,) if isinstance(options.ignore_settings, str) else options.ignore_settings
    if not isinstance(ignored, list | tuple) or not all(isinstance(name, str) for name in ignored):
        raise ValueError(f"fp4tune_ignore_settings in --additional-config must be a list of names, not {ignored!r}")
    compute = None if options.compute is None else str(options.compute).lower()
    if compute not in (None, *COMPUTES):
        raise ValueError(f"fp4tune_compute in --additional-config must be fp8 or exact, not {options.compute!r}")
    quantize = _format("fp4tune_quantize", options.quantize, FORMATS[0])
    head = _format("fp4tune_quantize_lm_head", options.quantize_lm_head, quantize or FORMATS[0])
    return options._replace(ignore_settings=tuple(ignored), quantize=quantize, quantize_lm_head=head, compute=compute)


def _format(key: str, value: Any, if_true: str) -> str | None:
    if value is None or isinstance(value, bool):
        return {None: None, False: "", True: if_true}[value]
    if str(value).lower() not in FORMATS:
        raise ValueError(f"{key} in --additional-config must be {', '.join(FORMATS)}, true or false, not {value!r}")
    return str(value).lower()
