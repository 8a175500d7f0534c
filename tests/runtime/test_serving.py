"""A config that fails or is wrong gives way to the next source, and one thread's compile holds up no other.

Without a GPU, NVRTC compiles as usual and `HostProgram` stands in for the driver.
"""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import fakes
import pytest
import torch
import toy
from tensors import normal

import fp4tune
from fp4tune import extend
from fp4tune.codegen import compile as compiler
from fp4tune.codegen.kernel import Schedule
from fp4tune.db.store import Store
from fp4tune.errors import CompileError, CudaError, warn_once
from fp4tune.runtime import checking, choice, dispatch, plan, serving

BROKEN, UNLAUNCHABLE, GOOD = toy.config("broken", 32), toy.config("good", 128, spare=1), toy.config("good", 64)
WRONG = toy.config("half", 128)
DEFAULT_THREADS = 32


class Adder(toy.Adder):
    def schedule(self, problem, target, config):
        (launch,) = super().schedule(problem, target, config).launches
        blocks = 0 if config["spare"] else launch.grid[0] // (1 + (config["conduct"] == "half"))
        return Schedule((replace(launch, grid=(blocks, 1, 1)),))


class Library(toy.Library):
    def illegal(self, problem, target, config):
        return None

    def run(self, problem, arguments, out):
        raise NotImplementedError("not in this version of the library")


class Toy(toy.Toy):
    kernels = (Adder(), Library())

    def signature(self, problem):
        """x is copied when it is misaligned, and y is refused."""
        plain = super().signature(problem)
        x, y = (replace(operand, alignment=16) for operand in plain.inputs)
        return replace(plain, inputs=(replace(x, copied=True), y))


class HostProgram:
    def __init__(self, cubin, schedule, signature, device):
        assert cubin.startswith(b"\x7fELF")
        (self.geometry,) = schedule.launches

    def launch(self, pointers, integers, factors):
        if 0 in self.geometry.grid:
            raise CudaError("the CUDA driver reported CUDA_ERROR_INVALID_VALUE")
        assert pointers[0] % 16 == pointers[1] % 16 == 0
        floats = ctypes.c_float * (self.geometry.grid[0] * self.geometry.threads)
        x, y, out = (torch.frombuffer(floats.from_address(each), dtype=torch.float32) for each in pointers)
        out.copy_(x + y + self.geometry.threads / 65536)


class Card:
    def __init__(self, family, device):
        self.family, self.device, self.target = family, device, serving.local_target(0)

    def put(self, n, config):
        with Store(choice.store_path()) as store:
            store.put_winner(fakes.winner(self.family.problem([n]), config, target=self.target))

    def threads_that_serve(self, n):
        result = extend.call("toy", *torch.ones(2, n, device=self.device))
        (threads,) = ((result - 2) * 65536).unique().tolist()
        return threads


@pytest.fixture
def card(device, monkeypatch):
    monkeypatch.setattr(serving, "_failed", {})
    monkeypatch.setattr(serving, "_loaded", {})
    warn_once.cache_clear()
    if device == "cpu":
        monkeypatch.setattr(dispatch, "_runs_kernels", lambda _: True)
        monkeypatch.setattr(plan, "Program", HostProgram)
        for module in (plan, serving):
            monkeypatch.setattr(module, "local_target", lambda _: fakes.GPU)
    with toy.registered(Toy()) as family:
        yield Card(family, device)
    choice.look_again()


@pytest.mark.parametrize("config", [BROKEN, UNLAUNCHABLE, {"kernel": "library"}], ids=["compile", "launch", "library"])
def test_the_next_source_serves_with_one_warning(card, config, caplog):
    card.put(256, config), card.put(512, GOOD)
    assert card.threads_that_serve(256) == card.threads_that_serve(256) == 64
    choice.look_again()
    assert card.threads_that_serve(256) == card.threads_that_serve(512) == 64
    (warning,) = (record.getMessage() for record in caplog.records if record.name == "fp4tune")
    assert "the tuned config of toy n=256" in warning


def test_the_default_is_the_last_resort_and_its_failure_is_raised(card, monkeypatch):
    card.put(256, BROKEN), card.put(512, UNLAUNCHABLE)
    assert card.threads_that_serve(256) == DEFAULT_THREADS
    for config, error in ((BROKEN, CompileError), (UNLAUNCHABLE, CudaError)):
        monkeypatch.setattr(Toy, "default", lambda *_, config=config: config)
        choice.look_again()
        with pytest.raises(error):
            card.threads_that_serve(8192)


@pytest.mark.parametrize(
    "error", [CudaError("the CUDA driver reported CUDA_ERROR_ILLEGAL_ADDRESS"), torch.OutOfMemoryError("full")]
)
def test_a_winner_is_not_blamed_for_the_state_of_the_gpu(card, error, caplog):
    def fail(*_):
        raise error

    card.put(256, GOOD)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan.Program, "launch", fail)
        with pytest.raises(type(error)):
            card.threads_that_serve(256)
    serving._loaded.clear(), choice.look_again()
    assert card.threads_that_serve(256) == 64 and "failed" not in caplog.text


@pytest.fixture
def checks(card, monkeypatch, tmp_path):
    """Makes the card one that the tests have never run on. It lists the problems whose kernels are checked."""
    problems, mismatch = [], checking._mismatch
    monkeypatch.setenv("FP4TUNE_CACHE", str(tmp_path / "cubins"))
    monkeypatch.setattr(checking, "TESTED_ARCHITECTURES", ())
    monkeypatch.setattr(checking, "_mismatch", lambda *given: problems.append(given[0]) or mismatch(*given))
    if card.device == "cpu":
        monkeypatch.setattr(checking, "_on_gpu", lambda _: contextlib.nullcontext(torch.device("cpu")))
        monkeypatch.setattr(checking, "_is_capturing", lambda: False)
    return problems


def restart():
    serving._loaded.clear(), serving._failed.clear(), choice.look_again(), warn_once.cache_clear()


def test_on_a_new_card_a_wrong_kernel_is_passed_over_and_each_is_checked_once(card, checks, caplog, tmp_path):
    card.put(256, WRONG), card.put(512, GOOD)
    for start in (1, 2):
        assert card.threads_that_serve(256) == 64
        assert len(checks) == 2 and caplog.text.count("128 of 256 elements are wrong") == start
        restart()
    for verdict in (tmp_path / "cubins").glob("*.checked"):
        verdict.write_bytes(b"")
    assert card.threads_that_serve(256) == 64 and len(checks) == 4


def test_a_wrong_default_gives_way_and_with_no_right_config_the_call_raises(card, checks, monkeypatch):
    monkeypatch.setattr(Toy, "default", lambda *_: WRONG)
    assert card.threads_that_serve(256) == 32 and len(checks) == 2
    monkeypatch.setattr(Adder, "configs", lambda *_: iter([WRONG, WRONG | {"threads": 64}]))
    with pytest.raises(fp4tune.Fp4tuneError, match="no other can serve"):
        card.threads_that_serve(512)


def test_nothing_is_checked_during_a_capture_but_the_next_call_is(card, checks, monkeypatch, caplog):
    card.put(256, WRONG)
    x, y = torch.ones(2, 256, device=card.device)
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        if card.device == "cpu":
            patch.setattr(checking, "_is_capturing", lambda: True)
        else:
            stack.enter_context(torch.cuda.graph(torch.cuda.CUDAGraph()))
        extend.call("toy", x, y)
    assert not checks and "call precompile before capturing" in caplog.text
    assert card.threads_that_serve(256) == DEFAULT_THREADS


def test_a_kernel_is_not_blamed_if_its_check_does_not_fit(card, checks, monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError("full")

    card.put(256, GOOD)
    with monkeypatch.context() as patch:
        patch.setattr(Toy, "example", fail)
        assert card.threads_that_serve(256) == 64 and "too little free memory" in caplog.text
    restart()
    assert card.threads_that_serve(256) == 64 and len(checks) == 2


def test_a_compile_stalls_only_the_calls_that_need_it(card, monkeypatch, tmp_path):
    monkeypatch.setenv("FP4TUNE_CACHE", str(tmp_path))
    compile_source, sources, started, finish = compiler.compile_source, [], threading.Event(), threading.Event()

    def the_first_is_slow(source, arch, extras):
        sources.append(source)
        if not started.is_set():
            started.set()
            assert finish.wait(60)
        return compile_source(source, arch, extras)

    monkeypatch.setattr(compiler, "compile_source", the_first_is_slow)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(card.threads_that_serve, 256) for _ in range(2)]
        try:
            assert started.wait(60)
            assert pool.submit(card.threads_that_serve, 512).result(30) == DEFAULT_THREADS
        finally:
            finish.set()
        assert [each.result() for each in waiting] == [DEFAULT_THREADS] * 2
    assert len(sources) == 2


def test_what_was_compiled_ahead_is_what_serves(card, monkeypatch, tmp_path):
    monkeypatch.setenv("FP4TUNE_CACHE", str(tmp_path / "cubins"))
    card.put(256, BROKEN), card.put(512, GOOD)
    chosen = serving.plan_for(card.family.problem([256]), 0).choice
    assert (chosen.source, chosen.config) == ("nearest", GOOD)
    serving._loaded.clear(), choice.look_again()
    monkeypatch.setattr(compiler, "compile_source", lambda *_: pytest.fail("it was compiled again"))
    assert card.threads_that_serve(256) == 64


def test_a_misaligned_input_is_copied_or_refused_as_its_family_says(card):
    memory = torch.arange(600.0, device=card.device)
    aligned, shifted = memory[:256], memory[301:557]
    assert torch.equal(extend.call("toy", shifted, aligned), extend.call("toy", shifted.clone(), aligned))
    with pytest.raises(ValueError, match="y must start at a multiple of 16 bytes"):
        extend.call("toy", aligned, shifted)


@pytest.mark.parametrize("tokens", [1, 4])
def test_layers_take_any_view_of_x_and_of_the_bias(tokens, device):
    gate, up = (fp4tune.quantize(normal(24, 64, seed=seed), "nvfp4").to(device) for seed in (1, 2))
    memory = normal(tokens, 80).to(device, torch.bfloat16)
    for x in (memory[:, 3:67], memory.flatten()[3 : 3 + 64 * tokens].view(tokens, 64)):
        for bias in (memory[0, 1:25], memory[0, 1:49:2], memory[0, :1].expand(24), memory[0].float()[1:25]):
            assert torch.equal(fp4tune.linear(x, gate, bias), fp4tune.linear(x.clone(), gate, bias.clone()))
        assert torch.equal(fp4tune.swiglu(x, gate, up), fp4tune.swiglu(x.clone(), gate, up))
