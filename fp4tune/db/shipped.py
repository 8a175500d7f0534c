"""The winners that come with the package: a file for each GPU, with a line of JSON for each winner."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from fp4tune.codegen.compatibility import decode_config, encode_config, stored_problem
from fp4tune.codegen.problem import Problem, by_distance
from fp4tune.codegen.target import Target
from fp4tune.db.records import Key, Winner
from fp4tune.errors import Fp4tuneError

FOLDER = Path(__file__).parent / "winners"
_TIMES = ("us", "spread_us", "floor_us", "default_us")
_FACTS = ("cold_l2", "source_hash", "compiler", "driver")


def path_of(target: Target) -> Path:
    words = re.findall(r"[a-z0-9]+", f"{target.name} {target.arch.replace('_', '')} {target.sms}".lower())
    return FOLDER / f"{'-'.join(words)}.jsonl"


def targets() -> list[Target]:
    return [_read(path)[0] for path in sorted(FOLDER.glob("*.jsonl"))]


def winners(target: Target) -> list[Winner]:
    return _decoded(target, "")


def similar(key: Key) -> list[Winner]:
    """The winners with a key's family, variant and GPU. Only that family's lines are parsed."""
    if key.origin != "measured":
        return []
    of_family = _decoded(key.target, json.dumps({"family": key.problem.family})[:-1])
    return [each for each in of_family if each.key.problem.variant == key.problem.variant]


def winner(key: Key) -> Winner | None:
    return next((each for each in similar(key) if each.key == key), None)


def nearest_first(problem: Problem, candidates: Iterable[Winner], within: float = math.inf) -> list[Winner]:
    """The winners of other shapes, nearest first, but for those with a dimension more than `within` times off."""
    return by_distance(problem, candidates, lambda each: each.key.problem.sizes, within)


def file_text(target: Target, chosen: Iterable[Winner]) -> str:
    """The text of a GPU's file: a line that names the GPU, and then its winners in a fixed order."""
    ordered = sorted(chosen, key=lambda each: ((p := stored_problem(each.key.problem)).family, p.variant, p.dims))
    return "".join(json.dumps(line) + "\n" for line in (vars(target), *map(_encode, ordered)))


def forget() -> None:
    _read.cache_clear()


def _encode(each: Winner) -> dict[str, Any]:
    return (
        encode_config(each.key.problem, each.config)
        | {name: (us := getattr(each, name)) and round(us, 3) for name in _TIMES}
        | {name: getattr(each, name) for name in _FACTS}
        | {"date": datetime.fromtimestamp(each.at, UTC).date().isoformat()}
    )


def _decode(target: Target, line: str) -> Winner:
    data = json.loads(line)
    problem, config = decode_config(data)
    at = datetime.fromisoformat(data["date"]).replace(tzinfo=UTC).timestamp()
    return Winner(Key(problem, target), config, at=at, **{name: data[name] for name in _TIMES + _FACTS})


def _decoded(target: Target, prefix: str) -> list[Winner]:
    if not (path := path_of(target)).exists():
        return []
    gpu, lines = _read(path)
    with _explained(path):
        return [_decode(gpu, line) for line in lines if gpu == target and line.startswith(prefix)]


@cache
def _read(path: Path) -> tuple[Target, list[str]]:
    with _explained(path):
        head, *lines = path.read_text(encoding="utf-8").splitlines()
        return Target(**json.loads(head)), lines


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Fp4tuneError(f"{path} is damaged ({error}): install fp4tune again") from error
