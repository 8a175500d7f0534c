"""RoPE with the norms of q and k and the write to a KV cache: what it means, and what a kernel leaves in the caches."""

import pytest
import torch
from cases import example

import fp4tune
from fp4tune.families import get_family

ROPE, CONFIG = get_family("rope"), {"kernel": "heads", "threads": 64}
SLOTS = [7, -1, 0, 12, 11, 1 << 32]  # of 3 blocks of 4: the second, the fourth and the last are outside
# Each gives the keys and the values as [blocks, block_size, kv_heads, k].
LAYOUTS = {
    "apart": lambda memory, k: memory.view(2, 3, 4, 2, k).unbind(),
    "in one head, as in vLLM": lambda memory, k: memory.view(3, 2, 4, 2 * k).transpose(1, 2).split(k, -1),
}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def right_memory(result, layout):
    """Of caches that held ones."""
    k = result.shape[-1]
    keys, values = LAYOUTS[layout](memory := result.new_ones(48 * k), k)
    for token, slot in enumerate(SLOTS):
        if 0 <= slot < 12:
            keys[slot // 4, slot % 4], values[slot // 4, slot % 4] = result[token, -4:-2], result[token, -2:]
    return memory


@pytest.mark.parametrize("has_norms", [True, False])
def test_it_is_what_qwen3_does_in_transformers(device, has_norms):
    from transformers import Qwen3Config
    from transformers.models.qwen3 import modeling_qwen3 as qwen

    qkv, weights, positions = normal(5, 7, 64), normal(2, 64), torch.tensor([3, 0, 40, 41, 9])
    cos, sin = qwen.Qwen3RotaryEmbedding(Qwen3Config(head_dim=64))(qkv.float(), torch.arange(50)[None])
    q, k, v = qkv.float().split([3, 2, 2], 1)
    if has_norms:
        q, k = (qwen.Qwen3RMSNorm(64, 0.01)(x).detach() * weight for x, weight in zip((q, k), weights, strict=True))
    right = torch.cat((*qwen.apply_rotary_pos_emb(q, k, cos[0, positions], sin[0, positions]), v), 1).bfloat16()
    norms = dict(zip(("q_weight", "k_weight"), weights.to(device), strict=True)) if has_norms else {}
    for rows, more in (slice(None), {"positions": positions.to(device)}), (positions, {}):
        halves = (each[0, rows].to(device)[:, :32] for each in (cos, sin))
        torch.testing.assert_close(fp4tune.rope(qkv.to(device), *halves, 2, eps=0.01, **norms, **more).cpu(), right)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_writes_its_slots_and_no_others(device, layout, compiled):
    def attend(qkv, table, slots, memory):
        keys, values = LAYOUTS[layout](memory, 32)
        result = fp4tune.rope(qkv, *table.chunk(2, -1), 2, slots=slots, key_cache=keys, value_cache=values)
        return result, keys.float().sum()

    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    memory = torch.ones(48 * 32, dtype=torch.bfloat16, device=device)
    result, seen = attend(normal(6, 7, 32).to(device), normal(6, 32).to(device), torch.tensor(SLOTS).to(device), memory)
    assert torch.equal(memory, right_memory(result, layout)) and seen == LAYOUTS[layout](memory, 32)[0].float().sum()


@pytest.mark.parametrize("absent", [(), (4,), (3, 4, 5)], ids=["nothing", "q's norm", "norms and positions"])
def test_a_kernel_writes_the_caches_and_keeps_odd_tokens_to_themselves(backend, absent):
    call = example(ROPE.problem("8x80x3x2"))
    qkv, cos, sin, _, *weights = call.inputs[:6]
    qkv, table, positions = qkv[:6].clone(), torch.cat((cos, sin), -1), torch.tensor([8, 2, -1, 0, 5, 9])
    qkv[1] = torch.nan
    caches = [each.copy_(torch.ones(())) for each in (normal(3, 2, 4, 96).transpose(1, 2)[..., :80] for _ in "kv")]
    inputs = (qkv, *table.chunk(2, -1), positions, *weights, torch.tensor(SLOTS), *caches)
    inputs = tuple(None if i in absent else each for i, each in enumerate(inputs))
    result = backend.check("sm_90a", CONFIG, call._replace(inputs=inputs), "rope")
    assert result[:, :5].isnan().flatten(1).all(1).nonzero().flatten().tolist() == ([1] if 3 in absent else [1, 2, 5])
    assert result[[0, 3, 4]].isfinite().all()
    right = right_memory(result, "apart").view(2, 3, 4, 2, 80)
    torch.testing.assert_close(torch.stack(caches), right, rtol=0, atol=0, equal_nan=True)


QKV, COS, CACHE, TWO = normal(2, 4, 32), normal(2, 16), normal(3, 4, 1, 32), torch.arange(2)
PAGED = {"slots": TWO, "key_cache": CACHE, "value_cache": CACHE.clone()}


@pytest.mark.parametrize("paging", [{}, PAGED], ids=["alone", "with caches"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_refused_and_not_dropped(paging, compiled):
    rope = torch.compile(fp4tune.rope, fullgraph=True, backend="aot_eager") if compiled else fp4tune.rope
    qkv = QKV.clone().requires_grad_()
    with pytest.raises(fp4tune.Fp4tuneError, match="rope has no gradient"):
        (rope(qkv, COS, COS, 1, **paging) + qkv).sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_heads": 2}, "some heads of each kind"),
        ({"kv_heads": "1"}, "kv_heads must be an integer"),
        ({"qkv": QKV.flatten(1)}, r"qkv must have shape \[tokens, heads"),
        ({"qkv": QKV[..., :24], "cos": COS[:1, :12], "sin": COS[:1, :12], "positions": TWO}, "multiple of 16, not 24"),
        ({"cos": normal(2, 32)}, r"cos must have shape \[2, 16\]"),
        ({"sin": None}, "sin must be a tensor"),
        ({"sin": COS.float()}, "sin must be bfloat16"),
        ({"sin": normal(2, 32)[:, :16]}, "cos and sin must have the same strides"),
        ({"sin": normal(2, 20)[:, :16]}, "a multiple of 16 bytes apart"),
        ({"cos": COS[:1], "sin": COS[:1]}, "have 1 rows, which are too few"),
        ({"positions": TWO.int()}, "positions must be int64"),
        ({"slots": TWO}, "pass all or none"),
        (PAGED | {"slots": None}, "pass all or none"),
        (PAGED | {"value_cache": CACHE.half()}, "value_cache must be bfloat16"),
        (PAGED | {"key_cache": CACHE.transpose(1, 2)}, r"key_cache must have shape \[3, 1, 1, 32\]"),
        (PAGED | dict.fromkeys(("key_cache", "value_cache"), CACHE[:1].expand(3, -1, -1, -1)), "elements share memory"),
    ],
)
def test_a_bad_call_names_its_cause(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp4tune.rope(**{"qkv": QKV, "cos": COS, "sin": COS, "kv_heads": 1} | changes)
