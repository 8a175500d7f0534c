"""`fp4tune doctor`: checks what fp4tune needs on this machine, and says how to get what is missing."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from typer import Exit

from fp4tune.cli import options as o
from fp4tune.cli.printing import print_json
from fp4tune.codegen.compile import compiler_version
from fp4tune.db.reader import Reader
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.runtime import devices
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.cubin_cache import cache_directory


def doctor(db: o.Db = None, json: o.Json = False) -> None:
    """Check the GPU, driver, compiler, store and cache."""
    store = partial(_store, store_path(db))
    checks: dict[str, Callable[[], str]]
    checks = {"gpu": _gpu, "driver": _driver, "nvrtc": _nvrtc, "torch": _torch, "store": store, "cache": _cache}
    findings = [(part, *_examined(check)) for part, check in checks.items()]
    if json:
        print_json([{"part": part, "ok": ok, "detail": detail} for part, ok, detail in findings])
    else:
        for part, ok, detail in findings:
            print(f"{part:8}{'ok' if ok else 'problem':9}{detail}")
    raise Exit(int(not all(ok for _, ok, _ in findings)))


def _examined(check: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, check()
    except Fp4tuneError as error:
        return False, str(error)


def _gpu() -> str:
    if not (count := devices.device_count()):
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        cure = "check CUDA_VISIBLE_DEVICES, which is set" if hidden else "tuning and running need an NVIDIA card"
        raise Fp4tuneError(f"none found: {cure}. `export` and `search --replay` work without one")
    cards = [(devices.local_target(index), devices.memory_bytes(index) / 2**30) for index in range(count)]
    return "; ".join(f"{i}: {t.name}, {t.arch}, {t.sms} SMs, {gib:.0f} GiB" for i, (t, gib) in enumerate(cards))


def _driver() -> str:
    try:
        return "supports CUDA {}.{}".format(*devices.driver_version())
    except NoGpuError as error:
        cure = "install NVIDIA's driver, and in a container pass --gpus all"
        raise Fp4tuneError(f"{str(error).removeprefix('no GPU: ')}: {cure}") from None


def _nvrtc() -> str:
    version = compiler_version()
    if devices.device_count():
        devices.require_matching_compiler()
    return version


def _torch() -> str:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise Fp4tuneError(f"it does not import ({error}): install it again") from None
    version = torch.__version__
    if torch.version.cuda is None:
        raise Fp4tuneError(f"{version} is built without CUDA: to use a GPU, install a CUDA build of torch")
    if devices.device_count() and not torch.cuda.is_available():
        raise Fp4tuneError(f"{version}, for CUDA {torch.version.cuda}, cannot use the GPU: match it to the driver")
    return f"{version}, for CUDA {torch.version.cuda}"


def _can_create_in(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())):
            return True
    except OSError:
        return False


def _store(path: Path) -> str:
    with Reader(path) as store:
        if damage := store.damage():
            raise Fp4tuneError(f"{path} is damaged ({' '.join(damage.split())}): move it aside and search again")
        counts = ", ".join(f"{table}: {count}" for table, count in store.counts().items())
    if not _can_create_in(path.absolute().parent) or (path.exists() and not os.access(path, os.W_OK)):
        raise Fp4tuneError(f"{path} is read-only ({counts}): its winners serve, but to search set FP4TUNE_DB")
    return f"{path} ({counts if path.exists() else 'the first search creates it'})"


def _cache() -> str:
    folder = cache_directory().absolute()
    if not _can_create_in(folder):
        raise Fp4tuneError(f"{folder} cannot be written, so each process compiles anew: set FP4TUNE_CACHE")
    sizes = [path.stat().st_size for path in folder.glob("*.cubin")]
    return f"{folder} (cubins: {len(sizes)}, {sum(sizes) / 1e6:.1f} MB; safe to delete)"
