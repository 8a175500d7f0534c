"""Where each tensor of a checkpoint goes in a model, and who loads it. A checkpoint that does not fit is refused."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Expanded, Layer
from fp4tune.checkpoints.plan import CheckpointPlan
from fp4tune.integrations.torch import stacked_experts
from fp4tune.integrations.torch.replaceable import is_conv1d, is_linear, is_weight_read, matrix_of
from fp4tune.integrations.transformers.names import Names
from fp4tune.integrations.transformers.sources import ALL_EXPERTS, ONE_EXPERT, ROLES, ExpertSources, Plain, StoredMatrix

_FLOATS = ("F16", "BF16", "F32", "F64")


class Floats(NamedTuple):
    """Float tensors of the model that fp4tune makes, since transformers could not from what is stored."""

    keys: list[str]
    sources: list[StoredMatrix]  # those that are expanded
    make: Callable[[torch.dtype, torch.device], dict[str, Tensor]]


class Placement:
    """It is made from a model on the meta device and from headers. Only biases that have no place are read."""

    def __init__(self, model: Any, conversions: list[Any], checkpoint: Checkpoint, plan: CheckpointPlan) -> None:
        self.layers: dict[str, Layer] = {}  # that stay packed, by module name
        self.experts: dict[str, ExpertSources] = {}  # that stay packed, by module name
        self.floats: list[Floats] = []
        self.skipped = set(plan.unused)  # the checkpoint's tensors that transformers must not load
        self.unloaded: list[str | Layer | Expanded] = []  # what the architecture says that it does not load
        self._model, self._checkpoint = model, checkpoint
        self._names = Names(model, conversions, model.state_dict(keep_vars=True))
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._origins: dict[str, str] = {}  # the checkpoint's name for each tensor of the model that has one
        self._gathered: dict[str, ExpertSources] = {}

        quantized: list[Layer | Expanded] = [*plan.layers.values(), *plan.expanded.values()]
        self.skipped.update(key for layer in quantized for key in layer.keys)
        single = {self._key_of(layer): layer for layer in quantized if not self._gather(layer)}
        plain = [key for key in plan.others if not self._gather_plain(key)]
        for name, sources in self._gathered.items():
            self._place_experts(name, sources)
        plain += [layer.bias_key for layer in single.values() if layer.bias_key and self._has_bias(layer)]
        groups: dict[str, list[str]] = defaultdict(list)
        for key in (*single, *(key for key in plain if key not in self.skipped)):
            if (target := self._names.target(key).key) in self._names.wanted:
                groups[target].append(key)
            else:
                self._pass_over(key, target, single.get(key))
        # The quantized layers come first, and then the rest in the model's order.
        order = [target for target, keys in groups.items() if keys[0] in single] + list(self._names.wanted)
        for keys in filter(None, map(groups.get, dict.fromkeys(order))):
            self._place(keys, {key: single[key] for key in keys if key in single})
        self._require_complete()

    @property
    def packed_keys(self) -> dict[str, int]:
        """The parameters that packed weights replace, with the bytes that those will take."""
        sizes = {f"{name}.weight": layer.planned_layout.nbytes for name, layer in self.layers.items()}
        for name, sources in self.experts.items():
            for role, (parameter, _) in sources.parts.items():
                size = sum(layer.planned_layout.nbytes for layer in sources.in_order(role) if isinstance(layer, Layer))
                sizes[f"{name}.{parameter}"] = sizes.get(f"{name}.{parameter}", 0) + size
        return sizes

    def _refuse(self, name: str, reason: str) -> NoReturn:
        raise ValueError(f"cannot load {name} of {self._checkpoint.name}: {reason}")

    def _provide(self, key: str, origin: str) -> None:
        if self._origins.setdefault(key, origin) != origin:
            self._refuse(origin, f"{self._origins[key]} holds the same weight")

    def _key_of(self, layer: Layer | Expanded) -> str:
        """The name that the layer's weight would have in an unquantized checkpoint."""
        is_parameter = layer.experts and self._names.target(layer.name).key in self._names.wanted
        return layer.name if is_parameter else f"{layer.name}.weight"

    def _experts_for(self, keys: Iterable[str], pattern: re.Pattern[str]) -> tuple[ExpertSources, Any] | None:
        """The experts that a tensor belongs to, and the match of its name."""
        for match in filter(None, (pattern.fullmatch(each) for key in keys for each in self._names.renamed(key))):
            name, module = match["module"], self._modules.get(match["module"])
            if name in self._gathered or (module is not None and stacked_experts.is_stacked(module)):
                sources = self._gathered.get(name) or ExpertSources(module)
                if match["leaf"] in ROLES and set(ROLES[match["leaf"]]) <= set(sources.parts):
                    return sources, match
        return None

    def _gather(self, layer: Layer | Expanded) -> bool:
        """Add a layer to the module of experts that it belongs to, if any."""
        if layer.experts:
            found = self._experts_for([layer.name, f"{layer.name}.weight"], ALL_EXPERTS)
            # What is stored in another order than [experts, n, k] must go through transformers' converter, as floats.
            operations = getattr(self._names.target(self._key_of(layer)).converter, "operations", ())
            if not found or isinstance(layer, Expanded) or any(type(op).__name__ != "Transpose" for op in operations):
                return False
            shape = found[0].shape(ROLES[found[1]["leaf"]])
            if layer.shape[1:] == shape[::-1] != shape:
                return False
        elif not (found := self._experts_for([f"{layer.name}.weight"], ONE_EXPERT)):
            return False
        self._add(layer, *found)
        return True

    def _gather_plain(self, key: str) -> bool:
        """Do the same for one expert's float matrix, unless transformers can stack it with the others."""
        if not (found := self._experts_for([key], ONE_EXPERT)):
            return False
        if found[1]["module"] not in self._gathered and self._names.target(key).converter:
            return False
        self.skipped.add(key)
        self._add(Plain(self._checkpoint, key), *found)
        return True

    def _add(self, source: StoredMatrix, sources: ExpertSources, match: re.Match[str]) -> None:
        self._gathered[match["module"]] = sources
        is_stack = isinstance(source, Layer) and source.experts
        matrices = dict(enumerate(cast("Layer", source).matrices())) if is_stack else {int(match["expert"]): source}
        if reason := sources.add(source, ROLES[match["leaf"]], matrices):
            self._refuse(source.name, reason)

    def _place_experts(self, name: str, sources: ExpertSources) -> None:
        module, has_bias = sources.module, stacked_experts.flag(sources.module, "has_bias")
        for source in sources.stored:
            self._check_bias(source, has_bias)
        self.skipped.update(source.bias_key for source in sources.stored if source.bias_key)
        is_packed = all(isinstance(each, Layer) for each in sources.stored) and len(sources.matrices) == len(
            sources.parts
        )
        for parameter in stacked_experts.parameters_of(module):
            roles, key = sources.roles_in(parameter), f"{name}.{parameter}"
            if not any(sources.matrices.get(role) for role in roles):
                continue  # it may be there as a float stack
            for role in roles:
                if missing := set(range(sources.count)) - set(sources.matrices.get(role, ())):
                    self._refuse(name, f"the {role} matrix of expert {min(missing)} is missing")
            self._provide(key, sources.matrices[roles[0]][0].name)
            if has_bias:
                self._provide(f"{key}_bias", self._origins[key])
                self.floats.append(_one_float(f"{key}_bias", [], partial(sources.bias, parameter)))
            if not is_packed:
                stored = [each for role in roles for each in sources.in_order(role) if not isinstance(each, Plain)]
                self.floats.append(_one_float(key, list(stored), partial(sources.dense, parameter)))
        if is_packed:
            self.experts[name] = sources

    def _check_bias(self, source: StoredMatrix, wanted: bool) -> None:
        if wanted and source.bias_key is None:
            self._refuse(source.name, "its bias is missing")
        if not wanted and (bias := source.bias()) is not None and bias.any():  # AutoGPTQ gave every layer one, of zeros
            self._refuse(source.name, "it has a bias, but config.json implies none")

    def _has_bias(self, layer: Layer | Expanded) -> bool:
        """Whether the model has a place for a layer's stored bias. If not, it must change nothing."""
        assert layer.bias_key
        if self._names.target(layer.bias_key).key in self._names.wanted:
            return True
        if self._names.target(self._key_of(layer)).key in self._names.wanted:
            self._check_bias(layer, wanted=False)
        self.skipped.add(layer.bias_key)
        return False

    def _pass_over(self, key: str, target: str, layer: Layer | Expanded | None) -> None:
        """Skip a tensor that has no place in the model, if it cannot matter."""
        kind, (parent, _, attribute) = type(self._model).__name__, target.rpartition(".")
        is_buffer = attribute in getattr(self._modules.get(parent), "_buffers", ())
        if layer and not self._names.is_unwanted(key):
            self._refuse(layer.name, f"{kind} has no such module")
        if not is_buffer and not self._names.is_unwanted(key):
            self._refuse(key, f"{kind} has no place for it, and it may change the result")
        self.skipped.add(key)
        self.unloaded += [] if is_buffer else [layer or key]

    def _place(self, keys: list[str], layers: dict[str, Layer | Expanded]) -> None:
        """Place the tensors that have one target. `layers` are those of them that are quantized."""
        target, layer = self._names.target(keys[0]), next(iter(layers.values()), None)
        origin = layer.name if layer else keys[0]
        if len(keys) > 1 and not target.converter:
            self._refuse(keys[1], f"{keys[0]} holds the same weight")
        for key in target.keys:
            self._provide(key, origin)
        module = self._modules.get(target.key.rpartition(".")[0])
        if layer and not target.converter and module is not None and is_linear(module):
            return self._place_linear(target.key.rpartition(".")[0], layer)
        shapes = {key: layers[key].shape if key in layers else self._checkpoint.headers[key].shape for key in keys}
        self._check_shapes(origin, shapes)
        for key in set(keys) - set(layers):
            if (
                self._names.wanted[target.key].is_floating_point()
                and self._checkpoint.headers[key].dtype not in _FLOATS
            ):
                self._refuse(key, f"it is {self._checkpoint.headers[key].dtype}, not a float of 16 bits or more")
        if not layer or (isinstance(layer, Layer) and len(keys) == 1 and self._place_rows(keys[0], layer)):
            return None
        sources = {key: layers.get(key) or Plain(self._checkpoint, key) for key in keys}
        self.skipped.update(keys)

        def make(dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
            return self._names.converted({key: partial(each.expand, dtype, device) for key, each in sources.items()})

        return self.floats.append(Floats(target.keys, list(layers.values()), make))

    def _place_linear(self, name: str, layer: Layer | Expanded) -> None:
        module = self._modules[name]
        if list(layer.shape) != (implied := list(matrix_of(module).shape)):
            self._refuse(
                layer.name, f"the shapes disagree: it is {list(layer.shape)}, but config.json implies {implied}"
            )
        if module.bias is not None:
            self._check_bias(layer, wanted=True)
        if isinstance(layer, Layer) and not (is_conv1d(module) and is_weight_read(self._model, name)):
            self.layers[name] = layer
            return

        def make(dtype: torch.dtype, device: torch.device) -> Tensor:
            return layer.expand(dtype, device).T.contiguous() if is_conv1d(module) else layer.expand(dtype, device)

        self.floats.append(_one_float(f"{name}.weight", [layer], make))

    def _place_rows(self, key: str, layer: Layer) -> bool:
        """Keep a layer packed if its converter only deals out its rows, as when it splits a fused q, k and v."""
        if layer.experts:
            return False
        numbers = torch.arange(layer.shape[0], dtype=torch.float64, device="cpu")[:, None].repeat(1, 2)
        try:
            results = self._names.converted({key: lambda: numbers})
        except Exception:  # it does more than that
            return False
        parts = {}
        for result, rows in results.items():
            name, chosen = result.removesuffix(".weight"), [int(each) for each in rows.reshape(len(rows), -1)[:, 0]]
            evenly = slice(chosen[0], chosen[-1] + 1, max(1, chosen[1] - chosen[0]) if len(chosen) > 1 else 1)
            if name not in self._modules or not is_linear(self._modules[name]) or not rows.equal(numbers[evenly]):
                return False
            parts[name] = layer.rows(evenly)
        for name, part in parts.items():
            self._place_linear(name, part)
        return True

    def _check_shapes(self, origin: str, shapes: dict[str, tuple[int, ...]]) -> None:
        """transformers checks no shape when a quantizer is at work."""
        try:
            results = self._names.converted({key: partial(torch.empty, s, device="meta") for key, s in shapes.items()})
        except NotImplementedError:  # the converter needs values
            return
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            self._refuse(origin, f"transformers cannot convert it, so a tensor is missing or misshapen ({error})")
        for key, result in results.items():
            if key in self._names.wanted and (shape := list(result.shape)) != list(self._names.wanted[key].shape):
                implied = list(self._names.wanted[key].shape)
                self._refuse(origin, f"the shapes disagree: it is {shape}, but config.json implies {implied}")

    def _require_complete(self) -> None:
        packed, tied = self.packed_keys, self._model.all_tied_weights_keys
        floats = {tied.get(key, key) for key in self._origins if key not in packed}
        for key in self._names.wanted:
            is_optional = any(re.search(each, key) for each in self._model._keys_to_ignore_on_load_missing or ())
            if key not in self._origins and tied.get(key, key) not in floats and not is_optional:
                self._refuse(key, "it is missing")


def _one_float(key: str, sources: list[StoredMatrix], make: Callable[[torch.dtype, torch.device], Tensor]) -> Floats:
    return Floats([key], sources, lambda dtype, device: {key: make(dtype, device)})
