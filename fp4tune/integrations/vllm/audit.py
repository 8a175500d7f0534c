"""What is refused of a whole checkpoint, before vLLM reads its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.locating import INDEX, SINGLE, read_index
from fp4tune.checkpoints.plan import audit_config
from fp4tune.integrations.vllm.methods import ModelState
from fp4tune.integrations.vllm.options import read_options


@contextmanager
def naming_the_flag() -> Iterator[None]:
    """The readers tell how to accept an unknown setting in Python, and this how to do so in vLLM."""
    try:
        yield
    except ValueError as error:
        flag = "--additional-config with the key fp4tune_ignore_settings and the value "
        raise ValueError(str(error).replace("ignore_settings=", flag)) from None


def audit(settings: dict[str, Any], state: ModelState, config: Any) -> None:
    """This waits for the first layer, because `from_config` cannot see --additional-config."""
    ignored = read_options(config.additional_config).ignore_settings
    with naming_the_flag():
        audit_config(checkpoint := Checkpoint.of({}, settings, name="the model", ignore_settings=ignored))
    stated = {key: str(checkpoint.quantization.get(key)).lower() for key in ("scale_layout", "nibble_order")}
    if odd := next((f"{key} {text}" for key, text in stated.items() if text in ("swizzled", "high_first")), None):
        raise ValueError(f"vLLM cannot load a checkpoint with the {odd}: read and save it with fp4tune.load_model")
    if stated["scale_layout"] != "linear":
        state.scales = {}
    folder = Path(config.model_config.model)
    if (folder / SINGLE).is_file() and (index := read_index(folder)) and SINGLE not in index.values():
        raise ValueError(
            f"{folder} has both {SINGLE}, which transformers reads, and {INDEX}, which vLLM follows: "
            "remove whichever is out of date"
        )
