"""What every op owes its callers: any stream, thread and context, graph capture, torch.compile and `out`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import SHAPES, Call

import fp4tune
from fp4tune.families import get_family
from fp4tune.runtime import choice, devices, dispatch, serving

every_op = pytest.mark.parametrize(("family", "shape"), SHAPES)


def overwrite(call, other):
    for mine, theirs in zip(call.arguments.inputs, other.arguments.inputs, strict=True):
        if mine is not None:
            mine.copy_(theirs)


@every_op
def test_out_may_have_any_strides(family, shape, device):
    call = Call.of(family, shape, device)
    plain = call()
    call.check(plain)
    frame = torch.full([2 * size + 1 for size in plain.shape], 7.0, dtype=plain.dtype, device=device)
    out = frame[(slice(1, None, 2),) * plain.dim()]
    assert call(out) is out
    assert torch.equal(out, plain)
    out.fill_(7.0)
    assert (frame == 7.0).all()


@every_op
def test_compiles_as_one_graph(family, shape, device):
    torch.compiler.reset()
    call = Call.of(family, shape, device)
    plain = call()
    out = torch.zeros_like(plain)
    compiled = torch.compile(lambda: (call(), call(out)), fullgraph=True, backend="aot_eager")
    assert all(torch.equal(result, plain) for result in (*compiled(), out))


@pytest.mark.gpu
def test_inductor_keeps_the_strides_that_the_kernel_needs():
    call = Call.of("nvfp4-gemv", "130x576x2", "cuda")
    compiled = torch.compile(lambda: 2 * call.replacing(0, lambda a: a ^ 0x88)(), fullgraph=True)
    assert torch.equal(compiled(), -2 * call())


@pytest.mark.gpu
@every_op
def test_first_call_under_capture_then_replay_on_new_inputs(family, shape):
    serving._loaded.clear()
    call, graph = Call.of(family, shape, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    overwrite(call, Call.of(family, shape, "cuda", seed=1))
    graph.replay()
    call.check(result)


@pytest.mark.gpu
@every_op
def test_runs_in_order_on_a_side_stream(family, shape):
    call, other = Call.of(family, shape, "cuda"), Call.of(family, shape, "cuda", seed=1)
    call.check(call())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a launch on any other stream would see the old inputs
        overwrite(call, other)
        result = call()
    other.check(result)


@pytest.mark.gpu
@every_op
def test_new_threads_on_their_own_streams(family, shape):
    calls = [Call.of(family, shape, "cuda", seed) for seed in range(4)]
    outs = [torch.zeros_like(call()) for call in calls]
    torch.cuda.synchronize()
    choice.look_again()
    serving._loaded.clear()

    def work(call, out):
        first = call(out).clone()  # nothing has given this thread a context yet
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(first, result) for result in [call() for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, calls, outs))
    for call, out in zip(calls, outs, strict=True):
        call.check(out)


@pytest.mark.gpu
def test_another_context_is_current_and_stays_so():
    """This is what a call sees when its tensors are on a device that is not the current one."""
    call, driver = Call.of("int4-gemv", "64x256", "cuda"), devices.driver()
    out = torch.zeros(64, device="cuda")
    torch.cuda.synchronize()
    parameters = [None] if devices.driver_version() >= (13, 0) else []
    other = devices.checked(driver.cuCtxCreate(*parameters, 0, devices.device_handle(0)))
    try:
        call(out)
        assert int(devices.checked(driver.cuCtxGetCurrent())) == int(other)
    finally:
        driver.cuCtxDestroy(other)
    call.check(out)


@pytest.mark.gpu
@pytest.mark.skipif(devices.device_count() < 2, reason="needs two GPUs")
@every_op
def test_tensors_on_a_device_that_is_not_current(family, shape):
    call = Call.of(family, shape, "cuda:1")
    result = call()
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    call.check(result)


@pytest.mark.gpu
@every_op
def test_a_call_allocates_only_its_output_and_workspace(family, shape):
    call, target = Call.of(family, shape, "cuda"), devices.local_target()
    problem = get_family(family).problem(shape)
    config = choice.choose(problem, target).config
    workspace = get_family(family).kernel(config).schedule(problem, target, config).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    assert torch.cuda.max_memory_allocated() - before < result.nbytes + workspace + 1024  # each rounds up to 512


@every_op
def test_a_warm_call_does_not_choose_or_check_again(family, shape, device, monkeypatch):
    call = Call.of(family, shape, device)
    first = call()
    monkeypatch.setattr(dispatch, "_prepare", lambda *_: pytest.fail("the call was prepared twice"))
    assert torch.equal(call(), first)


@every_op
def test_mixed_devices_are_refused(family, shape, device):
    call = Call.of(family, shape, device)
    elsewhere = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"is on {elsewhere}, but . ?\\w* is on {device}"):
        call.replacing(1, lambda t: t.to(elsewhere))()
    with pytest.raises(ValueError, match=f"out is on {elsewhere}"):
        call(call().to(elsewhere))


@every_op
def test_a_wrong_out_is_refused(family, shape):
    call = Call.of(family, shape, "cpu")
    good = call()
    with pytest.raises(TypeError, match="out must be"):
        call(good.double())
    with pytest.raises(ValueError, match="out must have shape"):
        call(good[1:])
    with pytest.raises(ValueError, match="share memory"):
        call(good[:1].expand_as(good))
    with pytest.raises(TypeError, match="out must be a tensor"):
        call([])


def test_a_compiled_gemv_takes_another_shape_and_another_alpha(device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *inputs, alpha: fp4tune.nvfp4_gemv(*inputs, alpha=alpha), fullgraph=True, backend="aot_eager"
    )
    for shape in ("16x256", "130x576x2", "16x256x2"):
        call = Call.of("nvfp4-gemv", shape, device)
        call.check(compiled(*call.arguments.inputs[:4], alpha=call.arguments.factors[0]))
