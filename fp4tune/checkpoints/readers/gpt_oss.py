"""gpt-oss's stacks of MXFP4 experts, under transformers' names (`down_proj_blocks`) or OpenAI's (`mlp2_weight.blocks`).

The rows of the first stack alternate between gate and up. They are read in that order, and stacks.py parts them.
"""

from functools import partial

from fp4tune.checkpoints.parsed import CheckpointReader, mxfp4

_parse = partial(mxfp4, codes="blocks", scales="scales", blocked=True)
READER = CheckpointReader(("mxfp4",), ("blocks",), {}, _parse, without_config=("blocks",))
