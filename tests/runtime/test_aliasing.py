"""An `out` may lie anywhere, as long as it shares no byte with an input or with itself."""

import itertools
import random

import pytest
import torch
from calls import SMALL, Call
from tensors import normal

import fp4tune
from fp4tune.runtime.aliasing import Footprint


def test_footprints_agree_with_a_list_of_every_byte():
    rng, verdicts = random.Random(0), set()

    def drawn():
        rank, dtype = rng.randrange(4), rng.choice([torch.uint8, torch.float16, torch.float32])
        shape, strides = ([rng.randrange(limit) for _ in range(rank)] for limit in (5, 13))
        tensor, start = torch.empty_strided(shape, strides, dtype=dtype), 4096 + dtype.itemsize * rng.randrange(12)
        offsets = (sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, shape)))
        covered = [start + dtype.itemsize * offset + byte for offset in offsets for byte in range(dtype.itemsize)]
        return Footprint.of(tensor), start, covered

    for _ in range(1500):
        (a, a_start, a_bytes), (b, b_start, b_bytes) = drawn(), drawn()
        verdict = (a.aliases(a_start, b, b_start), a.aliases_itself())
        assert verdict == (bool(set(a_bytes) & set(b_bytes)), len(set(a_bytes)) < len(a_bytes))
        verdicts.add(verdict)
    assert len(verdicts) == 4


@pytest.mark.parametrize(("family", "shape"), SMALL.items())
def test_out_may_touch_each_input_but_not_share_a_byte(family, shape, device):
    call = Call.of(family, shape, device)
    wanted = call()
    for index, tensor in enumerate(call.arguments.inputs):
        if tensor is None:
            continue
        memory = torch.zeros(2**15, dtype=torch.uint8, device=device)

        def placed(like, start, memory=memory):
            return memory[start:].view(like.dtype).as_strided(like.shape, like.stride())

        moved = call.replacing(index, lambda t: placed(t, 1024).copy_(t))
        end, size = 1024 + tensor.nbytes, wanted.element_size()
        for start in (1024 - wanted.nbytes, end):
            assert torch.equal(moved(placed(wanted, start)), wanted)
        before = memory.clone()
        for start in (1024 - wanted.nbytes + size, 1024, end - size):
            with pytest.raises(ValueError, match="out shares memory with"):
                moved(placed(wanted, start))
        assert torch.equal(memory, before)


def test_x_itself_is_refused_by_name_even_when_warm(device):
    weight, x = fp4tune.quantize(normal(64, 64), "nvfp4").to(device), normal(4, 64).to(device, torch.bfloat16)
    fp4tune.linear(x, weight, out=torch.empty_like(x))
    for out in (x, x.view(4, 64), x.view(64, 4).T):
        with pytest.raises(ValueError, match="out shares memory with x"):
            fp4tune.linear(x, weight, out=out)


def test_an_input_may_lie_between_the_rows_of_out(device):
    weight, memory = fp4tune.quantize(normal(16, 64), "nvfp4").to(device), normal(4, 32).to(device, torch.bfloat16)
    x, bias = normal(4, 64).to(device, torch.bfloat16), memory[1, 16:]
    wanted = fp4tune.linear(x, weight, bias)
    assert torch.equal(fp4tune.linear(x, weight, bias, out=memory[:, :16]), wanted)
    with pytest.raises(ValueError, match="out shares memory with bias"):
        fp4tune.linear(x, weight, bias, out=memory[:, 1:17])


def test_x_and_out_may_be_interleaved_or_side_by_side(device):
    weight, memory = fp4tune.quantize(normal(64, 64), "nvfp4").to(device), normal(4, 128).to(device, torch.bfloat16)
    for x, out in ((memory[:, ::2], memory[:, 1::2]), memory.chunk(2, 1), memory.view(2, 4, 64)):
        wanted = fp4tune.linear(x.clone(), weight)
        assert torch.equal(fp4tune.linear(x, weight, out=out), wanted)


def test_an_out_that_aliases_itself_is_refused(device):
    call = Call.of("linear", SMALL["linear"], device)
    memory = torch.zeros(256, dtype=torch.bfloat16, device=device)
    for strides in ((15, 1), (1, 3), (6, 4)):
        with pytest.raises(ValueError, match="its elements share memory"):
            call(memory.as_strided((4, 16), strides))
    call.check(call(memory.as_strided((4, 16), (3, 4))))  # the rows interleave, but never meet
