"""gpt-oss's stacks of MXFP4 experts, under transformers' names (`down_proj_blocks`) or OpenAI's (`mlp2_weight.blocks`).

The rows of the first stack alternate between gate and up. They are read in that order, and stacks.py parts them.
"""

from fp4tune.checkpoints.parsed import Parsed, mxfp4
from fp4tune.checkpoints.readers.reader import CheckpointReader
from fp4tune.checkpoints.tensors import LayerTensors


def _parse(stored: LayerTensors) -> Parsed:
    return mxfp4(stored, "blocks", "scales", blocked=True)


READER = CheckpointReader(("mxfp4",), ("blocks",), {}, _parse, without_config=("blocks",))
