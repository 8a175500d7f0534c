"""gpt-oss's stacks of MXFP4 experts, under transformers' names (`down_proj_blocks`) or OpenAI's (`mlp2_weight.blocks`).

The rows of the first stack alternate between gate and up. They are read in that order, and stacks.py parts them.
"""

from fp4tune.checkpoints.parsed import CheckpointReader, Parsed, mxfp4
from fp4tune.checkpoints.storage import E8M0_SCALES, FP4_CODES, Storage
from fp4tune.checkpoints.tensors import LayerTensors


def _parse(stored: LayerTensors) -> Parsed:
    """Servers flatten the blocks, and rename both tensors."""
    is_flat = "blocks" not in stored.parts
    return mxfp4(stored, "weight", "weight_scale") if is_flat else mxfp4(stored, "blocks", "scales", blocked=True)


READER = CheckpointReader(("mxfp4",), ("blocks",), {}, _parse, ("blocks",), {"mxfp4": Storage(FP4_CODES, E8M0_SCALES)})
