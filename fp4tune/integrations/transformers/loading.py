"""`load_model`: transformers' `from_pretrained`, with fp4tune as the quantizer whichever library wrote the files."""

import copy
import glob
import os
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.locating import INDEX, SINGLE, Location, locate, read_index, read_json
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.formats.layout import FEW_TOKENS, require_compute
from fp4tune.integrations.torch.converting import set_compute
from fp4tune.integrations.torch.packed import PackedModule
from fp4tune.integrations.torch.precompiling import precompile
from fp4tune.layers.planning import activation_dtype

_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def load_model(
    path: Location,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    precompile_tokens: int = FEW_TOKENS,
    ignore_settings: Iterable[str] | None = None,
    compute: str = "exact",
    **options: Any,
) -> Any:
    """A model of transformers whose 4-bit layers stay packed, in eval mode.

    `path` is a folder or a Hugging Face id. `device` is the CPU by default. `dtype` is that of the activations and the
    other weights: by default the checkpoint's, except that a GPU gets bfloat16 in the place of float32. On a GPU, the
    kernels for up to `precompile_tokens` tokens are compiled now; 0 leaves each to its first call. `ignore_settings`
    names unknown quantization settings that are known to be harmless. `compute="fp8"` allows FP8 tensor cores where
    they are faster. The other options, such as `device_map`, `revision` and `attn_implementation`, go to
    `from_pretrained`.
    """
    require_compute(compute)
    if "quantization_config" in options:
        raise ValueError("load_model reads the checkpoint's own quantization_config: leave that argument out")
    if type(precompile_tokens) is not int or precompile_tokens < 0:
        raise ValueError(f"precompile_tokens must be a whole number that is not negative, not {precompile_tokens!r}")
    device_map, dtype = options.get("device_map"), options.pop("torch_dtype", None) or dtype
    if device is not None and device_map is not None:
        raise ValueError("pass device or device_map, not both")
    if not isinstance(device_map, dict) and device_map not in ("auto", "balanced", "balanced_low_0", "sequential"):
        options.pop("device_map", None)  # for one device, transformers would ask for accelerate
        device = _checked(next(each for each in (device, device_map, "cpu") if each is not None))
    on_gpu = _uses_gpu(device or device_map)
    hub = {name: options[name] for name in _HUB if name in options}
    checkpoint = _open(path, hub, options, ignore_settings)
    options.pop("force_download", None)  # it has just been downloaded
    chosen = getattr(torch, activation_dtype(checkpoint, dtype, on_gpu=on_gpu))
    source = os.fspath(path) if isinstance(path, str) and not os.path.exists(os.path.expanduser(path)) else None
    if source is None:
        source, options = str(checkpoint.folder), {name: each for name, each in options.items() if name != "subfolder"}
    # Kernels from the Hub would replace the code of modules whose float weights they expect to find.
    options = {"trust_remote_code": False, "use_kernels": False} | options
    config, options = read_config(checkpoint, source, options)

    from fp4tune.integrations.transformers.quantizer import Fp4tuneConfig

    options["quantization_config"] = Fp4tuneConfig(checkpoint, device)  # type: ignore[arg-type]
    loader = _loader(checkpoint, config)
    if options.get("variant") or not _has_usual_files(checkpoint):
        empty = empty_model(checkpoint, config, options["trust_remote_code"])  # an auto class needs a path to load
        loader, config, source, options = type(empty), empty.config, None, _from_tensors(checkpoint) | options
    with torch.device("cpu"):  # transformers would take a caller's default device for a device_map
        result = loader.from_pretrained(source, config=config, dtype=chosen, **options)
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    set_compute([model], compute)
    if on_gpu and precompile_tokens and any(isinstance(each, PackedModule) for each in model.modules()):
        precompile(model, max_tokens=precompile_tokens, dtype=chosen)
    return result


def _open(path: Location, hub: dict[str, Any], options: dict[str, Any], ignored: Iterable[str] | None) -> Checkpoint:
    """The files that `variant` and `use_safetensors` choose. Pickles are read only for `use_safetensors=False`."""
    variant, is_pickled = options.get("variant"), options.get("use_safetensors") is False
    if not variant and not is_pickled:
        return Checkpoint(path, ignore_settings=ignored, **hub)
    stem, suffix = ("pytorch_model", "bin") if is_pickled else ("model", "safetensors")
    stem, folder = f"{stem}.{variant}" if variant else stem, locate(path, **hub)
    files = [*folder.glob(f"{glob.escape(stem)}.{suffix}"), *sorted(folder.glob(f"{glob.escape(stem)}-*.{suffix}"))]
    if not (files := [file for file in files if file.exists()]):  # a killed save may leave links that lead nowhere
        raise ValueError(f"{folder} has no {stem}.{suffix}, whole or in shards")
    if not is_pickled:
        return Checkpoint(files, ignore_settings=ignored)
    tensors, config = dict[str, torch.Tensor](), read_json(folder / "config.json")
    for file in files:
        tensors |= torch.load(file, "cpu", weights_only=options.get("weights_only", True), mmap=True)
    checkpoint = Checkpoint.of(tensors, config.get("quantization_config"), name=str(folder), ignore_settings=ignored)
    checkpoint.folder, checkpoint.config = folder, config
    return checkpoint


def _checked(given: Any) -> torch.device:
    device = torch.device(f"cuda:{given}" if isinstance(given, int) else given)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be a CUDA device or the CPU, not {device}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise NoGpuError(f"no GPU: torch does not see {device}. Pass device='cpu' to run without one")
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def _uses_gpu(place: Any) -> bool:
    if isinstance(place, dict):
        return any([_checked(each).type == "cuda" for each in place.values() if each != "disk"])  # noqa: C419
    return place.type == "cuda" if isinstance(place, torch.device) else torch.cuda.is_available()


def _transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise Fp4tuneError("load_model needs transformers: pip install 'fp4tune[transformers]'") from None
    return transformers


def read_config(checkpoint: Checkpoint, source: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config without its quantization settings, and the options that did not go to override its values."""
    transformers = _transformers()
    if (config := options.get("config")) is not None and not isinstance(config, str | os.PathLike):
        config, rest = copy.deepcopy(config), options
    else:
        if not checkpoint.config and config is None:
            raise ValueError(f"{checkpoint.folder} has no config.json. read_weights reads weights without one")
        kind = checkpoint.config.get("model_type")
        if kind not in transformers.CONFIG_MAPPING and not options.get("trust_remote_code") and config is None:
            raise ValueError(
                f"transformers {transformers.__version__} does not know the model_type {kind!r} of {checkpoint.name}. "
                "A checkpoint's own code runs only with trust_remote_code=True"
            )
        given = {name: each for name, each in options.items() if name != "config"}
        config, rest = transformers.AutoConfig.from_pretrained(config or source, return_unused_kwargs=True, **given)
        passed_on = (*_HUB, "trust_remote_code", "attn_implementation", "code_revision")
        rest = {name: each for name, each in given.items() if name in rest or name in passed_on}
    for each in (config, config.get_text_config()):
        for name in ("quantization_config", "compression_config", "transformers_weights"):
            vars(each).pop(name, None)
    return config, {name: each for name, each in rest.items() if name != "config"}


def empty_model(checkpoint: Checkpoint, config: Any, trust_remote_code: bool = False) -> Any:
    """The checkpoint's model on the meta device."""
    loader = _loader(checkpoint, config)
    with torch.device("meta"):
        if issubclass(loader, torch.nn.Module):
            return loader._from_config(config)
        return loader.from_config(config, trust_remote_code=trust_remote_code)


def _loader(checkpoint: Checkpoint, config: Any) -> Any:
    """The class that the config names, such as a classifier, or for a language model an auto class.

    A language model that has both a text class and a multimodal one gets the latter if the checkpoint has its towers.
    """
    classes = [getattr(_transformers(), name) for name in _AUTO_CLASSES]
    named = getattr(_transformers(), (config.architectures or ["_"])[0], None)
    is_language_model = any(
        getattr(named, "__name__", None) in each._model_mapping._model_mapping.values() for each in classes
    )
    if getattr(named, "config_class", None) is type(config) and not is_language_model:
        return named
    able = [each for each in classes if type(config) in each._model_mapping]
    able = able or [each for each in classes if each.__name__ in getattr(config, "auto_map", ())]
    if not able:
        kind = config.model_type
        raise ValueError(
            f"{checkpoint.name} is a {kind}, and its config names no class of transformers under architectures"
        )
    has_towers = any(re.search(r"vision|visual|audio|vqmodel", key) for key in checkpoint.headers)
    return able[1] if len(able) > 1 and has_towers else able[0]


def _has_usual_files(checkpoint: Checkpoint) -> bool:
    """Whether transformers would find the files that the checkpoint has opened."""
    folder, names = checkpoint.folder, {file.name for file in checkpoint.files}
    if (folder / SINGLE).is_file():
        return names == {SINGLE}
    return "metadata" in read_json(folder / INDEX) and names == set(read_index(folder).values())


def _from_tensors(checkpoint: Checkpoint) -> dict[str, Any]:
    """The options of `from_pretrained` that stand in for a folder. The tensors are mapped from the files, not read."""
    options: dict[str, Any] = {"state_dict": {key: checkpoint.tensor(key) for key in checkpoint.headers}}
    if (checkpoint.folder / "generation_config.json").is_file():
        options["generation_config"] = _transformers().GenerationConfig.from_pretrained(checkpoint.folder)
    return options
