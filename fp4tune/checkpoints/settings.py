"""Accounting for every key of a quantization config or of a header, so that none changes a result unnoticed.

A table of keys maps each to a rule. `KNOWN` marks a key that is used or harmless, whatever it holds. A function
returns the reason to refuse a value, or None. A nested table checks an object, or each object of a list, and its key
`"*"` stands for names that the user chooses. A key that has no rule is refused, unless it is false or empty.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Rule = Callable[[Any], str | None]
Keys = Mapping[str, "Rule | Keys"]


class Finding(NamedTuple):
    key: str  # the dotted path
    value: object
    refusal: str | None  # None for an unknown key, which the caller may choose to ignore

    def is_named_by(self, names: frozenset[str]) -> bool:
        """A key is named by its whole path, or by any end of it."""
        return any(f".{self.key}".endswith(f".{name}") for name in names)


def setting_names(names: Iterable[str] | None) -> frozenset[str]:
    """The checked value of an `ignore_settings` argument."""
    listed = [] if names is None else [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"ignore_settings must be a list of the names of settings, not {names!r}")
    return frozenset(listed)


def KNOWN(_: object) -> None:
    return None


def known(names: str) -> dict[str, Rule]:
    """A table of the keys in a text, which spaces separate."""
    return dict.fromkeys(names.split(), KNOWN)


def refused(reason: str) -> Rule:
    """The rule for a setting that changes the result unless it is false or empty."""
    return lambda value: reason if value else None


def one_of(*allowed: str) -> Rule:
    def rule(value: object) -> str | None:
        if str(value).lower() in allowed:
            return None
        return f"is {value}, and only {' or '.join(allowed)} can be read"

    return rule


def audit(value: object, keys: Keys, path: str = "") -> Iterator[Finding]:
    if isinstance(value, list):
        for each in value:
            yield from audit(each, keys, path)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            label = key if key in keys or "*" not in keys else "*"
            rule = keys.get(label)
            if inner is None:
                continue
            if rule is None:
                if inner:
                    yield Finding(f"{path}{key}", inner, None)
            elif isinstance(rule, Mapping):
                yield from audit(inner, rule, f"{path}{label}.")
            elif reason := rule(inner):
                yield Finding(f"{path}{key}", inner, reason)
    elif value:
        yield Finding(path.removesuffix("."), value, f"is malformed: it is {value!r}, not an object")


ROTATES = "rotates activations at run time (a Hadamard transform), which is not supported"
_OFFLINE = ("weight_input", "weight_output")  # these transforms were multiplied into the weights before rounding
_TRANSFORM = known("type randomize requires_grad head_dim precision") | {
    "apply": known("targets inverse ignore")
    | {"location": lambda place: None if place in _OFFLINE else f"is {place}, so it {ROTATES}"}
}


def unplaced_transforms(transforms: Any) -> str | None:
    """The reason to refuse a transform_config that does not give every transform a location."""
    if not transforms:
        return None
    for group in transforms.get("config_groups", {"": {}}).values():
        if not isinstance(places := group.get("apply"), list) or not all(each.get("location") for each in places):
            return "its transform_config does not say where its transforms apply"
    return None


# Any method's config may have these.
COMMON: Keys = {
    **known("quant_method ignore modules_to_not_convert provider"),
    **known("dequantize run_compressed use_optimized_inference"),  # instructions to transformers' own loaders
    **dict.fromkeys(("rotation", "rotation_config", "rotation_configs"), refused(ROTATES)),
    **dict.fromkeys(("hadamard_config", "spinquant_config"), refused(ROTATES)),
    "adapter": refused("adds a low-rank branch, which is not supported"),
    "transform_config": {"config_groups": {"*": _TRANSFORM}},
}

HEADER: Keys = {
    **known("format quantization_config hf_quant_config tensor_names"),
    **known("author call date description library license source title total_size total_parameters"),
    **known("config model_version name tags url version created_by converted_by quantized_by producer"),
    **known("auto_gptq_version gptq_bits gptq_group_size gptq_desc_act gptq_damp_percent"),  # copies of the config
    "gptq_quant_method": one_of("gptq"),
    "gptq_checkpoint_format": one_of("gptq", "gptq_v2"),
    "gptq_is_marlin_format": lambda text: "says that it is packed for marlin" if text == "True" else None,
    "_quantization_metadata": KNOWN,  # ModelOpt's reader uses it
}
