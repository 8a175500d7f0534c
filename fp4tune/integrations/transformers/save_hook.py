"""Importing this sends the `save_pretrained` of every model that has 4-bit weights to `saving.save`.

transformers' own hook for quantizers is too little: it gets neither the folder nor the `state_dict`, and a model has no
quantizer if its layers were placed by hand or only a part of it was quantized. Other models are saved as ever.
"""

import inspect
from functools import wraps
from typing import Any

from transformers.modeling_utils import PreTrainedModel

_theirs = PreTrainedModel.save_pretrained


@wraps(_theirs)
def _save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
    from fp4tune.integrations.torch.packed import PackedModule

    named = dict(inspect.signature(_theirs).bind(self, *arguments, **options).arguments)
    has_packed_state = any(key.endswith(".weight.codes") for key in named.get("state_dict") or ())
    if not has_packed_state and not any(isinstance(each, PackedModule) for each in self.modules()):
        return _theirs(self, *arguments, **options)
    from fp4tune.integrations.transformers.saving import save

    return save(_theirs, named.pop("self"), **named.pop("kwargs", {}), **named)


PreTrainedModel.save_pretrained = _save_pretrained
