"""A transformers model from a 4-bit checkpoint. It is built without storage, and filled one module at a time."""

import re
from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fp4tune.checkpoints.checkpoint import Checkpoint, Source
from fp4tune.checkpoints.reading import CALIBRATION, Layer, find_layers
from fp4tune.checks import dtype_name
from fp4tune.codegen.operands import ELEMENTS
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.integrations.torch.converting import by_parent, install
from fp4tune.integrations.torch.modules import Linear


def load_model(
    path: Source, *, device: torch.device | str | int = "cpu", dtype: torch.dtype | str | None = None
) -> Any:
    """A causal language model of transformers whose 4-bit layers stay packed, in eval mode.

    `path` is a folder or a Hugging Face id. `dtype` is that of the activations and the other weights: by default the
    checkpoint's, except that a GPU gets bfloat16 in the place of float32.
    """
    device = torch.device(device if not isinstance(device, int) else f"cuda:{device}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be a CUDA device or the CPU, not {device}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise NoGpuError(f"no GPU: torch does not see {device}. Pass device='cpu' to run without one")
    checkpoint = Checkpoint(path)
    layers = find_layers(checkpoint)
    chosen = getattr(torch, activation_dtype(checkpoint, dtype, on_gpu=device.type == "cuda"))
    model = _skeleton(checkpoint, chosen)
    _Filler(model, checkpoint, layers, device, chosen).fill()
    return model.eval()


def activation_dtype(checkpoint: Checkpoint, given: torch.dtype | str | None, *, on_gpu: bool) -> str:
    allowed = [name for name in ELEMENTS if name != "float32" or not on_gpu]
    if given in (None, "auto"):
        stated = checkpoint.setting("dtype") or checkpoint.setting("torch_dtype")
        return str(stated) if stated in allowed else "bfloat16"
    if (name := str(given).removeprefix("torch.")) not in allowed:
        raise ValueError(f"dtype must be {' or '.join(allowed)}{' on a GPU' * on_gpu}, not {given}")
    return name


def _skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    try:
        import transformers
    except ImportError:
        raise Fp4tuneError("load_model needs transformers: pip install 'fp4tune[transformers]'") from None
    if not checkpoint.config:
        raise ValueError(f"{checkpoint.folder} has no config.json. read_weights reads weights without one")
    if (kind := checkpoint.config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} does not know the model_type {kind!r} of {checkpoint.name}, and "
            "fp4tune never runs a checkpoint's own code"
        )
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    for name in ("quantization_config", "compression_config"):  # they would misdescribe what save_pretrained writes
        vars(config).pop(name, None)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{checkpoint.name} is a {kind}, not a causal language model. read_weights reads its weights")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    # Buffers that no checkpoint holds, such as rotary frequencies, get their values as in from_pretrained.
    for name, buffer in list(model.named_buffers()):
        _assign(model, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    if (checkpoint.folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    return model


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, tensor)


class _Filler:
    def __init__(
        self, model: Any, checkpoint: Checkpoint, layers: dict[str, Layer], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self.checkpoint, self.layers, self.device, self.dtype = model, checkpoint, layers, device, dtype
        self.wanted: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.tied: dict[int, list[str]] = defaultdict(list)  # the names of each tensor that stays unquantized
        for key, tensor in self.wanted.items():
            if key.rpartition(".")[0] not in layers:
                self.tied[id(tensor)].append(key)

    def _refuse(self, name: str, reason: str) -> NoReturn:
        raise ValueError(f"cannot load {name} of {self.checkpoint.name}: {reason}")

    def fill(self) -> None:
        modules = dict(self.model.named_modules())
        for name, layer in self.layers.items():
            self._check_layer(name, layer, modules.get(name))
        self._check_the_rest()
        for parent, children in by_parent(self.layers).items():
            install(self.model, parent, {child: self._linear(f"{parent}.{child}".lstrip(".")) for child in children})
        for keys in self.tied.values():
            self._load_tied(keys)
        for name, buffer in list(self.model.named_buffers()):
            _assign(self.model, name, buffer.to(self.device))
        head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        if head is not None and head.weight is not embedding.weight:
            self.model.config.tie_word_embeddings = False

    def _check_layer(self, name: str, layer: Layer, module: nn.Module | None) -> None:
        kind, shape, bias = type(self.model).__name__, [layer.layout.n, layer.layout.k], layer.bias()
        if module is None and ".experts." in name:
            self._refuse(name, f"{kind} keeps its experts in stacks, and quantized stacks of experts are not supported")
        if module is None:
            self._refuse(name, f"{kind} has no such module")
        if type(module) is not nn.Linear:
            self._refuse(name, f"it is a {type(module).__name__}, and only torch.nn.Linear layers can be 4-bit")
        if shape != (implied := list(module.weight.shape)):
            self._refuse(name, f"the shapes disagree: it is {shape}, but config.json implies {implied}")
        if module.bias is not None and bias is None:
            self._refuse(name, "its bias is missing")
        if module.bias is None and bias is not None and bias.any():  # AutoGPTQ gave every layer one, of zeros
            self._refuse(name, "it has a bias, but config.json implies none")

    def _check_the_rest(self) -> None:
        headers = self.checkpoint.headers
        for keys in self.tied.values():
            if not any(key in headers for key in keys):
                self._refuse(keys[0], "it is missing, or has another name or form, which fp4tune does not convert")
            for key in keys:
                if key in headers and (shape := list(headers[key].shape)) != list(self.wanted[key].shape):
                    implied = list(self.wanted[key].shape)
                    self._refuse(key, f"the shapes disagree: it is {shape}, but config.json implies {implied}")
        harmless = [r"rotary_emb\.inv_freq$", *(self.model._keys_to_ignore_on_load_unexpected or ())]
        packed = {key for layer in self.layers.values() for key in layer.keys}
        known = {*self.wanted, *dict(self.model.named_buffers()), *packed, *(f"{name}.bias" for name in self.layers)}
        for key in headers:
            unused = CALIBRATION.fullmatch(key.rpartition(".")[2]) or any(re.search(each, key) for each in harmless)
            if key not in known and not unused:
                self._refuse(key, f"{type(self.model).__name__} has no place for it, and it may change the result")

    def _linear(self, name: str) -> Linear:
        layer, bias = self.layers[name], f"{name}.bias"
        return Linear(layer.load(self.device), self._tensor(bias) if bias in self.wanted else None)

    def _tensor(self, key: str) -> Tensor:
        precise = list(self.model._keep_in_fp32_modules_strict or ())
        if dtype_name(self.dtype) == "float16":
            precise += self.model._keep_in_fp32_modules or ()
        dtype = torch.float32 if any(f".{name}." in f".{key}." for name in precise) else self.wanted[key].dtype
        return self.checkpoint.tensor(key).to(dtype).to(self.device, copy=True)

    def _load_tied(self, keys: list[str]) -> None:
        """Names that share a tensor in the model go on sharing it, unless their stored values differ."""

        def load(key: str) -> Tensor:
            tensor = self._tensor(key)
            return nn.Parameter(tensor, False) if isinstance(self.wanted[key], nn.Parameter) else tensor

        first, *others = (key for key in keys if key in self.checkpoint.headers)
        shared, stored = load(first), self.checkpoint.tensor
        for key in keys:
            _assign(self.model, key, load(key) if key in others and not stored(key).equal(stored(first)) else shared)
