"""`fp4tune bench`. Other libraries' kernels run only on a GPU. Without one, the tests check what they are given."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import toy
from fakes import GPU
from scaled_mm import scaled_mm

from fp4tune import cli
from fp4tune.bench import comparison
from fp4tune.bench.baselines import BASELINES, Cublas, CublasFp8, ScaledMm, TorchInt4, exact_product, require_close
from fp4tune.bench.comparison import Comparison, Entry
from fp4tune.bench.matmuls import matmuls
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.formats import FORMATS
from fp4tune.formats.nibbles import nvfp4_values, unpack_nibbles
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime import devices
from fp4tune.runtime.explain import Explanation

B200 = Target("B200", "sm_100a", 148)


def example(line):
    """The problem of `family shape option=value ...`, with random operands on the CPU."""
    name, shape, *options = line.split()
    family = get_family(name)
    problem = family.problem(shape, **dict(option.split("=") for option in options))
    return family, problem, family.example(problem, torch.Generator().manual_seed(0))


def batch_of(line):
    _, problem, arguments = example(line)
    return matmuls(problem, arguments)


@pytest.mark.parametrize(
    "line",
    [
        "nvfp4-gemv 16x256x2",
        "nvfp4-dual-gemm 16x32x256x2",
        "int4-gemv 16x256",
        "int4-gemv 30x200",
        *(f"linear 16x32x256 weights={name}" for name in FORMATS),
        "swiglu 16x32x256 weights=int4 group_size=row zero_points=yes",
        "swiglu 16x32x256 weights=mxfp4",
    ],
)
def test_the_baselines_get_the_product_that_the_family_computes(line):
    family, problem, arguments = example(line)
    inputs = zip(family.signature(problem).inputs, arguments.inputs, strict=True)
    bare = arguments._replace(
        inputs=tuple(None if operand.optional else tensor for operand, tensor in inputs),
        factors=(1.0,) * len(arguments.factors),
    )
    batch, exact = matmuls(problem, arguments), family.reference(bare)
    result = torch.stack([each.x.double() @ each.values.double().T for each in batch], -1)
    if result.numel() > exact.numel():
        gate, up = result.chunk(2, 1)
        result = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(result.reshape(exact.shape), exact, rtol=1e-4, atol=1e-4)
    for each in (each for each in batch if each.state):
        weight = QuantizedWeight.from_state_dict(each.state)
        assert (weight.format, weight._layout.group_size) == (each.format, each.group_size)
        assert torch.equal(weight.dequantize(), each.values)


@pytest.mark.parametrize(
    ("line", "target", "takers"),
    [
        ("nvfp4-gemv 32x256x2", GPU, "cuBLAS, Humming, GemLite"),
        ("nvfp4-gemv 32x256x2", B200, "cuBLAS, Humming, GemLite, torch._scaled_mm"),
        ("nvfp4-dual-gemm 8x16x48", B200, "cuBLAS, Humming"),
        ("int4-gemv 32x256", GPU, "cuBLAS, torch INT4, Humming, GemLite"),
        ("int4-gemv 30x200", GPU, "cuBLAS"),
        ("swiglu 4x32x256", B200, "cuBLAS, Humming, GemLite"),
        ("linear 4x32x256 weights=mxfp4", B200, "cuBLAS, Humming"),
        ("linear 4x32x192 weights=int4 group_size=64 zero_points=yes", GPU, "cuBLAS, torch INT4, GemLite"),
        ("linear 4x32x256 weights=int4 group_size=row", GPU, "cuBLAS, GemLite"),
    ],
)
def test_which_baselines_take_a_problem(line, target, takers):
    reasons = {each.name: each.refusal(batch_of(line)[0], target) for each in BASELINES}
    assert ", ".join(name for name, why in reasons.items() if not why or "pip install" in why) == takers


@pytest.mark.parametrize("line", ["nvfp4-gemv 32x256x2", "linear 4x32x256 weights=mxfp4"])
def test_a_baseline_is_checked_on_its_first_and_last_copy_of_the_weights(line):
    class LastCopyIsWrong(Cublas):
        def _batch_call(self, batch, copies):
            right = super()._batch_call(batch, copies)
            wrong = super()._batch_call([replace(each, values=1.03 * each.values) for each in batch], copies)
            return lambda i: (wrong if i == copies - 1 else right)(i)

    batch = batch_of(line)
    assert len(Cublas().checked_call(batch, 3)(1)) == len(batch)
    with pytest.raises(RuntimeError, match=r"cuBLAS's result is off by 0\.03"):
        LastCopyIsWrong().checked_call(batch, 3)


def test_a_result_with_a_nan_is_not_close():
    with pytest.raises(RuntimeError, match="off by nan"):
        require_close("theirs", torch.tensor([1.0, float("nan")]), torch.ones(2))


@pytest.mark.parametrize("zero_points", ["no", "yes"])
def test_torchs_int4_kernel_for_the_cpu_agrees_with_the_scales_and_offsets(zero_points):
    (matmul,) = batch_of(f"linear 4x32x256 weights=int4 group_size=64 zero_points={zero_points}")
    packed = torch._convert_weight_to_int4pack_for_cpu(unpack_nibbles(matmul.state["codes"]).int(), 1)
    result = torch._weight_int4pack_mm_for_cpu(matmul.x, packed, 64, TorchInt4.scales_and_offsets(matmul.state))
    require_close("torch", result, exact_product(matmul.x, matmul.values))


def test_scaled_mm_gets_the_same_values_without_negative_scales(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    (matmul,) = batch_of("nvfp4-gemv 32x256")
    assert matmul.state["scales"].float().min() < 0
    x = nvfp4_values(*matmul.x_quantized).float()
    torch.testing.assert_close(ScaledMm()._call(matmul, x, matmul.state, 1)(0), x @ matmul.values.T)


def field(line):
    """Who would be timed for a problem on a Hopper card, with each one's note."""
    family, problem, arguments = example(line)
    data = SimpleNamespace(family=family, arguments=arguments, floor=object())
    chosen = Explanation(problem, GPU, {"overlap": 0}, "default", "", None)
    return {entry.name: (bool(make), entry.note) for entry, make in comparison.contestants(data, chosen, 0)}


def test_a_family_that_offers_no_products_is_timed_beside_the_floor_alone():
    with toy.registered():
        found = field("toy 64")
    assert [name for name, (runs, _) in found.items() if runs] == ["fp4tune", "read floor"]
    assert {found[each.name][1] for each in BASELINES} == {"it does not know this family"}


def test_an_expert_layer_is_timed_beside_its_own_peer_and_no_matrix_product():
    found = field("moe 1x32x128x4x2 weights=int4 group_size=32 zero_points=yes")
    assert list(found) == ["fp4tune", "read floor", "Humming"] and "without zero points" in found["Humming"][1]


def test_a_row_says_how_a_baseline_differs_or_why_it_cannot_run():
    found = field("int4-gemv 32x256")
    assert found["torch INT4"] == (True, "in bfloat16") and found["cuBLAS"] == (True, "on float16 weights")
    assert found["torch._scaled_mm"] == (False, "fp4tune gives it only NVFP4 weights")


@pytest.mark.parametrize("family", ["linear", "swiglu"])
def test_cublas_in_fp8_is_a_baseline_of_fp8_problems_and_multiplies_their_operands(family):
    assert "cuBLAS FP8" not in field(f"{family} 64x32x256")
    line = f"{family} 64x32x256 compute=fp8"
    assert field(line)["cuBLAS FP8"][0]
    assert field(f"{family} 64x36x256 compute=fp8")["cuBLAS FP8"] == (False, "it needs n and k to be multiples of 16")
    (matmul,) = batch = batch_of(line)
    (result,), exact = CublasFp8().checked_call(batch, 2)(1), exact_product(matmul.x, matmul.values)
    assert 0.02 < (result - exact).norm() / exact.norm() < 0.05


def test_each_time_goes_to_its_own_entry_and_a_failure_costs_no_other():
    def taking(us):
        return lambda: SimpleNamespace(samples=lambda count: [us] * count)

    makers = {"a": taking(1.0), "raises": lambda: {}["no kernel"], "refused": None, "b": taking(2.0)}
    entries = comparison.time_in_turns((Entry(name, "baseline", note="as is"), make) for name, make in makers.items())
    assert [(each.us, each.note) for each in entries] == [
        (1.0, "as is"),
        (None, "failed: KeyError 'no kernel'"),
        (None, "as is"),
        (2.0, "as is"),
    ]


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs the command on a comparison whose times are given, by a library that prints as it compiles."""

    def run(line, status=0, ours=10.0):
        def compare(chosen, device, rivals):
            print("compiling")
            first = Entry("fp4tune", "fp4tune", ours, ours and 0.1, "" if ours else "failed: 3 elements are wrong")
            return Comparison([first, Entry("cuBLAS", "baseline", 25.0, 0.2), Entry("Humming", "baseline")], True)

        monkeypatch.setattr(comparison, "compare", compare)
        assert cli.run(["bench", *line.split()]) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "local_target", lambda _: GPU)
    monkeypatch.setattr(comparison, "use_device", lambda _: None)
    return run


def test_the_table_and_the_plot(bench, tmp_path):
    pytest.importorskip("matplotlib")
    refused = bench("--shape 32x256 --plot times.txt", 2).err
    assert ".png" in refused and "compiling" not in refused
    table = bench("--family linear --shape 1x32x256 --shape 4x32x256 --plot times.svg").out
    rows = [line.split() for line in table.splitlines() if line.startswith(("cuBLAS", "Humming"))]
    assert rows == [["cuBLAS", "25.00", "0.20", "2.50"], ["Humming", "-", "-", "-"]] * 2
    picture = (tmp_path / "times.svg").read_text()
    assert all(text in picture for text in ("linear 4x32x256", "cuBLAS", "25.0"))
    assert "Humming" not in picture and "narrow" not in picture


def test_a_wrong_kernel_of_ours_fails_the_command_and_the_json_stays_clean(bench):
    printed = bench("--shape 32x256 --json", 1, ours=None)
    assert [each["us"] for each in json.loads(printed.out)[0]["kernels"]] == [None, 25.0, None]
    assert "3 elements are wrong" in printed.err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line", "timed"),
    [
        ("nvfp4-gemv 1024x2048x2", {"cuBLAS"}),
        ("int4-gemv 2048x2048", {"cuBLAS", "torch INT4"}),
        ("swiglu 16x1024x2048 weights=int4 zero_points=yes", {"cuBLAS", "torch INT4"}),
        ("linear 16x4096x4096 weights=mxfp4", {"cuBLAS"}),
        ("moe 1x768x2048x128x8", set()),
        ("linear 2048x4096x4096 compute=fp8", {"fp4tune, exact", "cuBLAS FP8", "cuBLAS"}),
    ],
)
def test_on_a_gpu_no_kernel_fails(tmp_path, capsys, line, timed):
    (tmp_path / "shapes.txt").write_text(line)
    assert cli.run(["bench", "--shapes", str(tmp_path / "shapes.txt"), "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert [each for each in result["kernels"] if each["note"].startswith("failed")] == []
    assert {each["name"] for each in result["kernels"] if each["us"]} >= {"fp4tune", "read floor", *timed}
