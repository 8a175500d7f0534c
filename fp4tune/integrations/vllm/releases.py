"""The releases of vLLM that the tests have run on. vLLM changes its layers and loaders with nearly every release."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import vllm

TESTED = ("0.35.0", "0.36.0")  # any other must pass self_test.py


def _series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_tested() -> bool:
    return vllm.__version__.partition("+")[0] in TESTED


def is_of_tested_series() -> bool:
    return _series(vllm.__version__) in map(_series, TESTED)


def knows_step() -> bool:
    """Whether the routers, norms and blocks of experts are those that step/ was written against."""
    return _series(vllm.__version__) == (0, 36)


def can_keep_experts_from_lora() -> bool:
    """0.35 wraps every layer of experts for LoRA, and that needs one of its own kernels."""
    return _series(vllm.__version__) >= (0, 36)


def refusal(cause: str) -> ValueError:
    return ValueError(
        f"--quantization fp4tune does not work with vLLM {vllm.__version__}: {cause}. "
        f"Upgrade fp4tune, install 'vllm=={TESTED[-1]}', or leave the flag out"
    )


@contextmanager
def importing() -> Iterator[None]:
    """Around an import of modules that use vLLM's own, which another release may lack."""
    require_recent()
    try:
        yield
    except ImportError as error:
        raise refusal(str(error)) from error


def require_recent() -> None:
    """A build from source may have any number, so that is left to the self-test."""
    if _series(vllm.__version__) < _series(TESTED[0]) and "dev" not in vllm.__version__:
        raise refusal(f"it needs {TESTED[0]} or later")
