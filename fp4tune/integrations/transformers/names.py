"""transformers' rules for turning the tensors of a checkpoint into those of a model, applied to one name at a time."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

_SKIPPED = "fp4tune_skipped"  # the one name under which transformers sees all the tensors that it is not to load


class Destination(NamedTuple):
    """Where a checkpoint's tensor goes."""

    key: str  # in the model. Of a converter with several results, the first.
    converter: Any = None  # which merges, splits or reorders it on the way
    pattern: str | None = None  # the converter's source pattern that matched

    @property
    def keys(self) -> list[str]:
        patterns = self.converter.target_patterns if self.converter else [""]
        return [self.key.replace(patterns[0], pattern) for pattern in patterns]


class Names:
    def __init__(self, model: Any, conversions: list[Any], wanted: dict[str, Tensor]) -> None:
        self.model, self.wanted = model, wanted  # the model's tensors
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        # transformers itself passes over old copies of these two buffers.
        unwanted = [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
        self._unwanted = re.compile("|".join(f"(?:{each})" for each in unwanted))

    def target(self, key: str) -> Destination:
        prefix = self.model.base_model_prefix
        renamed, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.wanted)
        if renamed not in self.wanted and key in self.wanted:
            return Destination(key)
        converter = next((each for each in reversed(self._converters) if pattern in each.source_patterns), None)
        return Destination(renamed, converter, pattern)

    def renamed(self, key: str) -> list[str]:
        """The names that a tensor may have in the model if it is not converted, likeliest first."""
        renamed, prefix = rename_source_key(key, self._renamings, [])[0], f"{self.model.base_model_prefix}."
        return [renamed, prefix + renamed, renamed.removeprefix(prefix), key]

    def is_unwanted(self, key: str) -> bool:
        """Whether the model says that it does not need a tensor, such as those that predict a second token."""
        return any(map(self._unwanted.search, (key, self.target(key).key)))

    def converted(self, tensors: Mapping[str, Callable[[], Tensor]]) -> dict[str, Tensor]:
        """The model's tensors that come from some of a checkpoint's, which all have one target."""
        keys = sorted(tensors, key=dot_natural_key)
        first = self.target(keys[0])
        if first.converter is None:
            return {first.key: tensors[keys[0]]()}
        converter = copy.deepcopy(first.converter)
        for key in keys:
            converter.add_tensor(first.key, key, self.target(key).pattern, tensors[key])
        results = converter.convert(first.key, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def conversions_of(model: Any) -> list[Any]:
    """The steps between the stored names and the model's: those that loaded it, or else the architecture's own."""
    # In older pickles of a model that had been saved, its quantizer holds them.
    used = getattr(getattr(model, "hf_quantizer", None), "conversions", None)
    if (used := used or getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    return [
        each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
    ]


def skipping(model: Any, keys: Collection[str]) -> Any:
    """A renaming that keeps transformers from loading or reporting some tensors. It must be the first."""
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _SKIPPED}
    renaming = _Skipping(_SKIPPED, _SKIPPED)
    renaming.keys = keys
    return renaming


class _Skipping(WeightRenaming):
    """It looks names up in a set: a pattern for each would take time in the square of the number of experts."""

    keys: Collection[str]

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return _SKIPPED if source_key in self.keys else source_key, None
