"""A real `vllm serve`, timed by a client that streams its answers."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp

from fp4tune.integrations.vllm.timed_engine import PROMPT, WORKER, TimedEngine

Stream = list[tuple[float, int]]  # the time at which each part of an answer arrived, and its tokens
_NEW = 240  # tokens for each sequence: requests reach the engine one by one, and all must run together for a while


@contextmanager
def served(arguments: dict[str, Any], batches: Sequence[int], prefill: int) -> Iterator["ServedEngine"]:
    """The server has vLLM's endpoints for development, so the argument `uds` must name a socket that is private."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *flags(arguments | {"worker_cls": WORKER})]
    with subprocess.Popen(command, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"}) as server:
        try:
            while not asyncio.run(_is_up(arguments["uds"])):
                with suppress(subprocess.TimeoutExpired):
                    raise RuntimeError(f"vllm serve ended with the status {server.wait(0.2)}: its log says why")
            yield ServedEngine(arguments["uds"], batches, prefill)
        finally:
            server.terminate()


def flags(arguments: dict[str, Any]) -> list[str]:
    """The command line for arguments of vllm.LLM."""
    words = [str(arguments["model"])]
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name != "model" and value is not None:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(each if isinstance(each, str) else json.dumps(each) for each in values)]
    return words


class ServedEngine(TimedEngine):
    def __init__(self, socket: str, batches: Sequence[int], prefill: int) -> None:
        self.socket = socket
        self.streams: list[Stream] = []  # of the last batch
        super().__init__(batches, prefill)

    def ask(self, method: str, *arguments: str) -> Any:
        async def call() -> Any:
            request = {"method": method, "args": arguments}
            async with _client(self.socket) as client, client.post("/collective_rpc", json=request) as reply:
                return (await reply.json())["results"][0]

        return asyncio.run(call())

    def generate(self, prompts: list[list[int]], new: int) -> list[int]:
        async def call() -> list[Stream]:
            async with _client(self.socket) as client:
                return await asyncio.gather(*(_streamed(client, prompt, new) for prompt in prompts))

        self.streams = asyncio.run(call())
        return [sum(tokens for _, tokens in stream) for stream in self.streams]

    def decoding_speed(self, batch: int) -> float:
        self.seconds_for(batch, PROMPT, _NEW)
        return speed_of_all(self.streams)


def speed_of_all(streams: Sequence[Stream]) -> float:
    """Tokens a second while all sequences run: from the first token of the last to begin, until one ends."""
    start, end = max(stream[0][0] for stream in streams), min(stream[-1][0] for stream in streams)
    if end <= start:
        raise ValueError(f"the server never ran all {len(streams)} sequences together")
    return sum(tokens for stream in streams for at, tokens in stream if start < at <= end) / (end - start)


def _client(socket: str) -> aiohttp.ClientSession:
    async def require_success(reply: aiohttp.ClientResponse) -> None:
        if not reply.ok:
            raise RuntimeError(f"the server answered {reply.status}: {await reply.text()}")

    connector, unlimited = aiohttp.UnixConnector(socket, limit=0), aiohttp.ClientTimeout()
    return aiohttp.ClientSession(
        "http://localhost", connector=connector, timeout=unlimited, raise_for_status=require_success
    )


async def _is_up(socket: str) -> bool:
    with suppress(aiohttp.ClientConnectionError):
        async with _client(socket) as client, client.get("/health"):
            return True
    return False


async def _streamed(client: aiohttp.ClientSession, prompt: list[int], new: int) -> Stream:
    request = {"prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": True, "stream": True}
    stream, total = [], 0
    counting = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    async with client.post("/v1/completions", json=request | counting) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                if "error" in (part := json.loads(line.removeprefix(b"data: "))):
                    raise RuntimeError(f"the server answered: {part['error']}")
                if tokens := part["usage"]["completion_tokens"] - total:
                    stream.append((time.perf_counter(), tokens))
                    total += tokens
    return stream
