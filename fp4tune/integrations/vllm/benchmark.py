"""Starting vLLM's engines, each in a process of its own, and timing them in turn. This imports no vLLM itself."""

import json
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fp4tune.integrations.vllm.timed_engine import TimedEngine

Figures = dict[str, Any]
_ROUNDS = 3
_SECONDS_TO_END = 10
_KEY = re.compile(r"[\s,]*(?:--)?([A-Za-z_][\w.-]*)\s*=\s*")
_VALUE = re.compile(r"""'([^']*)'|(\S*?)(?=,?(\s|$))""")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class Workload(NamedTuple):
    batches: tuple[int, ...]
    prefill: int  # the tokens of a prompt, or 0 for no such timing
    side_by_side: bool = False
    serve: bool = False  # through `vllm serve`


def engine_arguments(*texts: str) -> dict[str, Any]:
    """Arguments of vllm.LLM, from words such as `dtype=float16 compilation_config.mode=0`. Later ones prevail."""
    arguments: dict[str, Any] = {}
    for text in texts:
        rest = text
        while rest.strip(" ,\t\r\n"):
            if not (key := _KEY.match(rest)):
                raise ValueError(f"cannot read {rest.strip()!r}: write vLLM's arguments as in 'dtype=float16 seed=1'")
            value, length = _value(key[1], rest[key.end() :])
            rest, (name, *inner) = rest[key.end() + length :], key[1].split(".")
            for part in reversed(inner):
                value = {part: value}
            arguments = merged(arguments, {name.replace("-", "_"): value})
    return arguments


def _value(key: str, text: str) -> tuple[Any, int]:
    """The value at the start of a text, and its length."""
    try:
        if text.startswith(("{", "[", '"')):
            return json.JSONDecoder().raw_decode(text)
        word = _VALUE.match(text)
        assert word, "the pattern matches any text"
        if word[1] is not None:
            return json.loads(word[1]) if word[1].startswith(("{", "[")) else word[1], word.end()
    except json.JSONDecodeError as error:
        raise ValueError(f"the value of {key} is not JSON: {error}") from None
    if not word[2] or "=" in word[2]:
        raise ValueError(f"{key} needs one value, and a space before the next argument")
    with suppress(ValueError):
        return json.loads(word[2]), word.end()
    return _WORDS.get(word[2].lower(), word[2]), word.end()


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in second if isinstance(first.get(key), dict) and isinstance(second[key], dict)}
    return {**first, **second, **{key: merged(first[key], second[key]) for key in both}}


def compare(engines: Sequence[dict[str, Any]], workload: Workload, limit: float) -> Iterator[tuple[int, Figures]]:
    """Figures as they come, each with its engine's place. An engine that fails gives an "error", and nothing more.

    An engine has `limit` seconds to start, and as many for each round of timing.
    """
    places = range(len(engines))
    for together in [places] if workload.side_by_side else [[place] for place in places]:
        running = {place: _Process(engines[place], workload, limit) for place in together}
        try:
            # The profile is last, because the profiler slows a process for good.
            for request in (None, *["time"] * _ROUNDS, "profile"):
                for place, each in list(running.items()):
                    if "error" in (figures := each.answer(request)):
                        running.pop(place).stop()
                    yield place, figures
            for each in running.values():
                each.pipe.close()  # which tells it to end
            for each in running.values():
                each.process.join(_SECONDS_TO_END)
        finally:
            for each in running.values():
                each.stop()


class _Process:
    def __init__(self, arguments: dict[str, Any], workload: Workload, limit: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.limit, self.deadline = limit, time.monotonic() + limit
        self.folder = TemporaryDirectory(prefix="fp4tune-")  # which only this user can open
        arguments = arguments | ({"uds": f"{self.folder.name}/socket"} if workload.serve else {})
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_answer_requests, args=(theirs, arguments, workload))
        self.process.start()
        theirs.close()

    def answer(self, request: str | None) -> Figures:
        """Without a request, what the engine sends once it has started."""
        try:
            if request:
                self.deadline = time.monotonic() + self.limit
                self.pipe.send(request)
            has_answered = self.pipe.poll(max(0, self.deadline - time.monotonic()))
            return dict(self.pipe.recv()) if has_answered else {"error": f"no answer in {self.limit:g} s"}
        except (EOFError, OSError):
            self.process.join(_SECONDS_TO_END)
            return {"error": f"its process ended with the status {self.process.exitcode}"}

    def stop(self) -> None:
        """vLLM's workers end with the process that started them. A server does not, and is in its process group."""
        assert self.process.pid
        self.process.kill()
        with suppress(ProcessLookupError):  # only a process that starts a server leads a group
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.folder.cleanup()


def _answer_requests(pipe: Connection, arguments: dict[str, Any], workload: Workload) -> None:
    started = time.monotonic()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to standard output, which is for the results
    # By default vLLM reports its usage, and connects a socket to a public address to learn its own.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    try:
        with _started(merged(defaults(workload), arguments), workload) as engine:
            figures = {"start_s": time.monotonic() - started, **engine.ask("memory_figures")}
            engine.warm_up()
            pipe.send(figures)
            for request in _requests(pipe):
                pipe.send(getattr(engine, request)())
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"})


def _started(arguments: dict[str, Any], workload: Workload) -> AbstractContextManager["TimedEngine"]:
    if workload.serve:
        from fp4tune.integrations.vllm.served_engine import served

        os.setsid()
        return served(arguments, workload.batches, workload.prefill)
    from fp4tune.integrations.vllm.timed_engine import LocalEngine

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that stopping this process stops the engine
    return nullcontext(LocalEngine(arguments, workload.batches, workload.prefill))


def _requests(pipe: Connection) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def defaults(workload: Workload) -> dict[str, Any]:
    length = max(workload.prefill, 256)
    tokens = max(length, 8 * max(workload.batches))  # so that all sequences of a batch begin in the same step
    arguments = {"skip_tokenizer_init": True, "language_model_only": True, "enable_prefix_caching": False}
    sizes = {"max_model_len": length + 8, "max_num_batched_tokens": tokens, "max_num_seqs": max(workload.batches)}
    graphs = {"compilation_config": {"cudagraph_capture_sizes": list(workload.batches)}}
    # Otherwise each engine would claim most of the card.
    shared = {"kv_cache_memory_bytes": 7 << 29, "gpu_memory_utilization": 0.05} if workload.side_by_side else {}
    return {**arguments, **sizes, **graphs, **shared, "disable_log_stats": True}
