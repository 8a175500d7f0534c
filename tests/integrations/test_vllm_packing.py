"""Sharding, fusing and packing for vLLM, without vLLM. test_vllm_models.py checks the same against its own loaders."""

import gc
import json
import logging
import sys
import tomllib
import weakref
from dataclasses import replace
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pages
import pytest
import torch
from golden import DATA
from served_checkpoints import DENSE_KINDS, EXPERT_KINDS, KINDS

from fp4tune import cli
from fp4tune.families.moe.activations import activate
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.layers import slabs
from fp4tune.layers.act_order import share_of
from fp4tune.layers.dense import Handle, pack_dense
from fp4tune.layers.experts import Arrangement, experts_product, local_ids, pack_experts
from fp4tune.layers.planning import workload
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns
from fp4tune.layers.workload import LayerLaunch, compile_for

SCHEMES = {
    "int4": Scheme("compressed-tensors", "int4", 128),
    "int4-zero-points": Scheme("compressed-tensors", "int4", 64, symmetric=False),
    "int4-by-row": Scheme("compressed-tensors", "int4"),
    "nvfp4": Scheme("compressed-tensors", "nvfp4"),
    "mxfp4": Scheme("compressed-tensors", "mxfp4"),
    "modelopt": Scheme("modelopt", "nvfp4"),
    "gptq": Scheme("gptq", "int4", 128),
    "awq": Scheme("awq", "int4", 128, symmetric=False),
    "int4-act-order": Scheme("compressed-tensors", "int4", 128, act_order=True),
    "gptq-act-order": Scheme("gptq", "int4", 128, symmetric=False, act_order=True),
}
K, SIZES = 384, (16, 8, 8)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 8


def ranks(size):
    return [Columns(first, K // size, K) for first in range(0, K, K // size)]


def loaded(kind, matrices, columns, device="cpu"):
    """The parameters of one rank, with the matrices side by side, and the values of the whole."""
    scheme, (files, values) = SCHEMES[kind], zip(*map(KINDS[kind].pack, matrices), strict=True)
    tensors = {}
    for part in scheme.parts:
        tensor = torch.cat([file[part.name].to(part.dtype) for file in files], part.row_axis)
        if part.columns:
            tensor = tensor.narrow(part.column_axis, columns.first // part.columns, columns.size // part.columns)
        assert tensor.shape == scheme.shape(part, sum(map(len, matrices)), columns)
        tensors[part.name] = tensor.contiguous()
    for name in {scheme.storage.global_scale, scheme.storage.g_idx} & set(files[0]):
        tensors[name] = torch.stack([file[name].squeeze() for file in files])
    return {name: tensor.to(device) for name, tensor in tensors.items()}, torch.cat(values)


def packed(kind, columns=ranks(1)[0], sizes=SIZES, seed=0, device="cpu", change=None, **options):  # noqa: B008
    tensors, values = loaded(kind, [random(n, K, seed=seed + i) for i, n in enumerate(sizes)], columns, device)
    if change:
        change(tensors)
    return pack_dense(
        SCHEMES[kind], "layer", tensors, sizes, columns, most_tokens=2, dtype=torch.half, **options
    ), values


def matrix_of(layer, k):
    """The values that a packed layer multiplies x's columns by."""
    runs = []
    for run, step in zip(layer.dense.runs, layer.dense.steps, strict=True):
        values = QuantizedWeight(layer.data[step.data], run.layout).dequantize()
        order = layer.order[step.order] if run.gathers else torch.arange(k)
        runs.append(torch.zeros(len(values), k).index_add_(1, order, values))
    return torch.cat(runs)


def product(layer, x, bias=None):
    with torch.inference_mode():
        return Handle(layer.dense, x.device).product(x, layer.data, layer.order, bias)


def assert_close(result, expected):
    assert result.shape == expected.shape and (result.cpu().float() - expected).norm() < 0.003 * expected.norm()


@pytest.mark.parametrize("size", [1, 2, 4])  # ranks of 192 and of 96 columns cut through groups of 128
@pytest.mark.parametrize("kind", DENSE_KINDS)
def test_the_ranks_have_exactly_their_columns_of_a_fused_layer(kind, size):
    assert SCHEMES[kind].refusal(SIZES, ranks(size)[0]) is None
    layers = [packed(kind, columns) for columns in ranks(size)]
    whole = torch.cat([matrix_of(layer, K // size) for layer, _ in layers], 1)
    torch.testing.assert_close(whole, layers[0][1], rtol=2e-7 if "nvfp4" in SCHEMES[kind].format else 0, atol=0)
    launches = {"modelopt": 3, "gptq-act-order": 3}.get(kind, 1)  # their parts differ in global scale, or in order
    assert all(len(layer.dense.runs) == launches for layer, _ in layers)


@pytest.mark.parametrize(("kind", "dtype"), [("int4", "bfloat16"), ("gptq", "float16")])
def test_scales_get_back_the_checkpoints_type(kind, dtype):
    ((layout, _),) = packed(kind)[0].dense.runs
    assert (layout.scale_dtype, layout.zero_points, layout.group_size) == (dtype, False, 128)


@pytest.mark.parametrize("kind", ["int4", "modelopt", "awq", "gptq-act-order"])
def test_the_loaded_tensors_are_freed_without_waiting_for_the_garbage_collector(kind):
    def watch(tensors):
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors.values())

    storages = []
    gc.disable()
    try:
        layer, _ = packed(kind, change=watch)
        assert layer.dense and storages and not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def test_neighbours_with_one_global_scale_share_a_launch():
    layer, _ = packed("nvfp4", change=lambda tensors: tensors["weight_global_scale"][0].mul_(1 + 2**-23))
    assert [run.layout.n for run in layer.dense.runs] == [16, 16]


@pytest.mark.parametrize("tokens", [(0,), (2,), (5,), (1, 3)])  # kernels are compiled for up to two
@pytest.mark.parametrize("kind", ["int4", "modelopt", "gptq-act-order"])
def test_the_operator_computes_a_ranks_share(kind, tokens, device):
    (layer, values), bias = packed(kind, ranks(2)[1], device=device), random(sum(SIZES)).half()
    x = random(*tokens, K).half()[..., K // 2 :]
    result = product(layer, x.to(device), bias.to(device))
    assert result.shape == (*tokens, sum(SIZES))
    if x.numel():
        assert_close(result, x.float() @ values[:, K // 2 :].T + bias)


@pytest.mark.parametrize(("kind", "fused"), [("modelopt", True), ("int4-act-order", True), ("gptq-act-order", False)])
def test_gate_and_up_are_activated_if_their_columns_agree(kind, fused, device):
    (layer, values), x = packed(kind, sizes=(16, 16), swiglu=True, device=device), random(3, K).half()
    gate, up = (both := x.float() @ values.T).chunk(2, 1)
    assert_close(product(layer, x.to(device)), activate("silu", gate, up) if fused else both)


def graph_of(layer, x):
    """As vLLM's compile cache keeps it: with no guards. It takes the tensors that it needs from a running layer."""

    def product(x, running):
        return running.handle.product(x, running.data, running.order, None)

    def running(layer):
        return SimpleNamespace(handle=Handle(layer.dense, "cpu"), data=layer.data, order=layer.order)

    def unguarded(guards):
        return [False] * len(guards)

    torch._dynamo.reset()
    graph = torch.compile(
        product, backend="aot_eager", fullgraph=True, dynamic=True, options={"guard_filter_fn": unguarded}
    )
    graph(x, running(layer))
    return lambda x, other: graph(x, running(other))


def test_a_cached_graph_follows_the_layout_of_the_running_weights():
    """Scales in bfloat16 and in float16 take the same bytes."""
    (first, _), (second, values), x = packed("int4"), packed("gptq", seed=5), random(2, K).half()
    assert first.data.shape == second.data.shape and first.dense != second.dense
    assert_close(graph_of(first, random(3, K).half())(x, second), x.float() @ values.T)


@pytest.mark.parametrize(("kind", "swiglu"), [("int4", True), ("int4-act-order", False)])
def test_a_cached_graph_of_another_form_never_runs(kind, swiglu):
    graph = graph_of(packed("int4", sizes=(16, 16))[0], random(2, K).half())
    with pytest.raises(ValueError, match="compile cache"):
        graph(random(2, K).half(), packed(kind, sizes=(16, 16), swiglu=swiglu)[0])


def test_act_order_among_ranks_costs_little_padding_and_few_widths():
    orders = [torch.randperm(14336, generator=torch.Generator().manual_seed(seed)) for seed in range(16)]
    widths = {len(share_of(order, 128, Columns(0, 7168, 14336)).stored) for order in orders}
    assert len(widths) <= 2 and max(widths) < 1.3 * 7168


def test_reloaded_weights_keep_the_layout_if_it_can_hold_them():
    def disagree(tensors):
        tensors["weight_global_scale"][0] *= 2

    apart, together = packed("nvfp4", change=disagree)[0], packed("nvfp4")[0]
    again, values = packed("nvfp4", seed=5, before=apart.dense)
    assert again.dense == apart.dense and again.data.shape == apart.data.shape
    torch.testing.assert_close(matrix_of(again, K), values, rtol=2e-7, atol=0)
    with pytest.raises(ValueError, match="need other kernels"):
        packed("nvfp4", change=disagree, before=together.dense)
    with_zeros = packed("awq")[0].dense
    assert packed("awq", change=lambda tensors: tensors["qzeros"].fill_(-0x77777778), before=with_zeros)[0].dense.runs
    with pytest.raises(ValueError, match="use of act-order"):
        before = packed("int4-act-order")[0].dense
        packed("int4-act-order", change=lambda t: t["weight_g_idx"].copy_(torch.arange(K) // 128), before=before)


@pytest.mark.parametrize(
    ("kind", "name", "value", "cause"),
    [
        ("nvfp4", "weight_global_scale", 0, "positive, finite"),
        ("int4", "weight_scale", float("nan"), "NaN"),
        ("gptq-act-order", "g_idx", -1, "does not divide the columns"),
    ],
)
def test_values_that_no_checkpoint_may_hold_are_refused(kind, name, value, cause):
    with pytest.raises(ValueError, match=f"layer.*{cause}"):
        packed(kind, change=lambda tensors: tensors[name][1].fill_(value))


@pytest.mark.parametrize(
    ("scheme", "rows", "columns", "cause"),
    [
        (replace(SCHEMES["gptq"], group_size=16), [8], Columns.all(64), "groups of 16"),
        (SCHEMES["int4"], [8], Columns(0, 48, 384), "pieces of under 32"),
        (SCHEMES["mxfp4"], [8], Columns(0, 48, 96), "multiple of 32"),
        (SCHEMES["awq"], [8, 4], Columns.all(128), "rows"),
    ],
)
def test_layers_that_the_kernels_cannot_take_are_told_before_loading(scheme, rows, columns, cause):
    assert cause in scheme.refusal(rows, columns)


def expert_layer(kind, experts, arrangement, device):
    """A rank's packed experts, and for each of all three the values of its gate, up and down."""
    hidden, (first, size, _), tensors, values = arrangement.hidden, arrangement.width, [], []
    for expert in range(3):
        gate, up, down = (
            random(*shape, seed=9 * expert + i) for i, shape in enumerate([(K, hidden)] * 2 + [(hidden, K)])
        )
        files = [KINDS[kind].pack(matrix) for matrix in (gate, up)]
        w13, _ = loaded(kind, [gate, up], Columns.all(hidden))
        for part in SCHEMES[kind].parts:  # the rank's rows of gate, and then of up
            halves = w13[part.name].chunk(2, part.row_axis)
            own = [half.narrow(part.row_axis, first // part.rows, size // part.rows) for half in halves]
            w13[part.name] = torch.cat(own, part.row_axis)
        w2, down = loaded(kind, [down], arrangement.width)
        w2 = {name: tensor[0] if tensor.dim() == 1 else tensor for name, tensor in w2.items()}
        tensors.append({f"w13_{name}": t for name, t in w13.items()} | {f"w2_{name}": t for name, t in w2.items()})
        values.append((files[0][1], files[1][1], down))
    stacked = {name: torch.stack([tensors[expert][name] for expert in experts]).to(device) for name in tensors[0]}
    return *pack_experts(SCHEMES[kind], "experts", stacked, arrangement, dtype=torch.half), values


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_the_ranks_experts_add_up_to_the_whole_layer(kind, by_expert, device):
    x, ids, weights = random(3, 128).half() * 8, torch.tensor([[0, 2], [2, 1], [-1, -1]]), random(3, 2).abs()
    inputs, total = [tensor.to(device) for tensor in (x, ids.int(), weights)], 0
    for experts, columns in (
        [([2], ranks(1)[0]), ([0, 1], ranks(1)[0])] if by_expert else [(range(3), c) for c in ranks(2)]
    ):
        description, layer, values = expert_layer(kind, experts, Arrangement(128, columns, 2), device)
        if by_expert:
            layer["local_ids"] = local_ids(
                torch.tensor([experts.index(e) if e in experts else -1 for e in range(3)])
            ).to(device)
        total = total + experts_product(*inputs, layer, str(description), 0.0, 2).float()
    each = torch.stack(
        [activate("silu", x.float() @ gate.T, x.float() @ up.T) @ down.T for gate, up, down in values], 1
    )
    assert_close(total, (each[torch.arange(3)[:, None], ids] * (weights * (ids >= 0))[..., None]).sum(1))


def test_gpt_oss_alternates_gate_and_up_in_its_rows_and_biases():
    (w13, first), (w2, second) = (KINDS["mxfp4"].pack(random(n, 32)) for n in (64, 32))
    tensors = {"w13_bias": random(1, 64).half(), "w2_bias": random(1, 32).half()}
    for stack, file in (("w13", w13), ("w2", w2)):
        tensors |= {f"{stack}_weight": file["weight_packed"][None], f"{stack}_weight_scale": file["weight_scale"][None]}
    arrangement = Arrangement(32, Columns.all(32), 1, "gpt_oss", 7.0, interleaved=True)
    description, layer = pack_experts(Scheme("mxfp4", "mxfp4"), "experts", tensors, arrangement, dtype=torch.half)
    x = random(2, 32).half() * 8
    both = x.float() @ first.T + tensors["w13_bias"]
    result = experts_product(x, torch.zeros(2, 1).int(), torch.ones(2, 1), layer, str(description), 7.0, 2)
    assert_close(result, activate("gpt_oss", both[:, ::2], both[:, 1::2]) @ second.T + tensors["w2_bias"])


def test_every_bucket_is_compiled_once(monkeypatch):
    batches, layout = [], packed("int4")[0].dense.runs[0].layout
    monkeypatch.setattr("fp4tune.layers.workload.load_plans", batches.append)
    monkeypatch.setattr("fp4tune.layers.workload._compiled", set())
    for device in ("cpu", "cuda:1", "cuda:1"):
        compile_for([LayerLaunch("linear", {"": layout}, torch.device(device))], 384, "float16")
    assert [[(problem["m"], index) for problem, index in batch] for batch in batches] == [
        [(m, 1) for m in (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384)]
    ]


def test_tune_lists_gate_and_up_as_one_launch(capsys):
    folder = DATA / "tiny_ct_w4a16"
    config = json.loads((folder / "config.json").read_text())
    assert cli.run(["tune", str(folder), "--vllm", "--tokens", "1", "--dry-run", "--json"]) == 0
    listed = {row["layers"][0]: row for row in json.loads(capsys.readouterr().out)}
    assert {row["family"] for row in listed.values()} == {"linear", "swiglu"}
    (use,) = (use for use in workload(folder, [1]) if use.layers == ("gate_proj+up_proj",))
    assert use.problem["n"] == config["intermediate_size"] and "gate_proj+up_proj" in listed


def test_slabs_keep_every_byte_and_hold_no_more_than_a_slab_in_waiting(monkeypatch, device):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 3000)
    values = [torch.randint(256, (size,), dtype=torch.uint8, device=device) for size in (1000, 2004, 4, 700, 512)]
    weights, moving = [torch.nn.Parameter(each, requires_grad=False) for each in values], slabs.Slabs()
    for _ in weights:
        moving.expect_layer()
    moved = []
    for weight in weights:
        moving.add_layer([weight])
        moved.append(sum(each.data_ptr() != old.data_ptr() for each, old in zip(weights, values, strict=True)))
    assert moved == [0, 2, 2, 2, 5] and all(map(torch.equal, weights, values))
    assert [each.data_ptr() - weights[2].data_ptr() for each in weights[2:]] == [0, 512, 1536]
    assert {each.storage_offset() for each in weights} == {0}


def test_a_slab_leaves_out_the_weights_that_would_make_torch_round_it_up(monkeypatch):
    """Four layers are 10.5 MiB, and would leave 1.5 MiB unused. Without two of the small weights they are 10."""
    monkeypatch.setattr(slabs, "SLAB_BYTES", 10 << 20)
    layers = [[torch.full((kib << 10,), i, dtype=torch.uint8) for kib in (256, 2432)] for i in range(7)]
    layers = [[torch.nn.Parameter(each, requires_grad=False) for each in layer] for layer in layers]
    moving, sizes, empty = slabs.Slabs(), [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, **options: sizes.append(size >> 10) or empty(size, **options))
    for _ in layers:
        moving.expect_layer()
    for layer in layers:
        moving.add_layer(layer)
    assert sizes == [10240, 7 * 2688 - 10240]
    assert all((weight == i).all() for i, layer in enumerate(layers) for weight in layer)


def test_the_entry_point_never_stops_a_vllm_that_it_does_not_fit(monkeypatch, caplog):
    points = tomllib.loads((pages.ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    register = EntryPoint("fp4tune", points["vllm.general_plugins"]["fp4tune"], "").load()
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization", None)
    monkeypatch.delitem(sys.modules, "fp4tune.integrations.vllm.plugin", raising=False)
    monkeypatch.delattr("fp4tune.integrations.vllm.plugin", raising=False)
    with caplog.at_level(logging.WARNING):
        register()
    assert "--quantization fp4tune is not available" in caplog.text
