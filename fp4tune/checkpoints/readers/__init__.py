"""The registry of readers, one for each library that writes checkpoints. docs/checkpoints.md lists them.

A reader serves files and transformers. With a `storage`, it also serves a server that loads the tensors itself.
"""

from fp4tune.checkpoints.parsed import CheckpointReader
from fp4tune.checkpoints.readers import auto_round, awq, compressed, fp8, gpt_oss, gptq, modelopt, own, quark, torchao

READERS: tuple[CheckpointReader, ...] = (
    compressed.READER,
    gptq.READER,
    awq.READER,
    auto_round.READER,
    modelopt.READER,
    fp8.READER,
    quark.READER,
    torchao.READER,
    gpt_oss.READER,
    own.READER,
)
