"""`fp4tune bench`. Without a GPU, the baselines' operands and checks run on the CPU, under a scripted clock."""

import json
from types import SimpleNamespace

import pytest
import torch
import toy
from fakes import GPU

from fp4tune import cli
from fp4tune.bench import baselines, comparison, peers
from fp4tune.bench.matmuls import matmuls
from fp4tune.codegen.target import Target
from fp4tune.families import all_families, get_family
from fp4tune.formats.nibbles import nvfp4_values, unpack_nibbles
from fp4tune.formats.swizzle import unswizzle_scales
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime import devices
from fp4tune.tuner.measure import timing
from fp4tune.tuner.measure.measurer import Time

SIZES = {"m": 16, "n": 32, "k": 256, "l": 2}
NAMES = ("fp4tune", "read floor", "cuBLAS", "torch INT4")


def example(problem):
    return get_family(problem.family).example(problem, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "family", [each for each in all_families() if each.name != "moe"], ids=lambda family: family.name
)
def test_the_baselines_get_the_product_that_the_family_computes(family):
    weights = {"weights": "int4"} if any(option.name == "weights" for option in family.options) else {}
    problem = family.problem({name: SIZES[name] for name in family.dimensions}, **weights)
    arguments = example(problem)
    inputs = zip(family.signature(problem).inputs, arguments.inputs, strict=True)
    bare = arguments._replace(
        inputs=tuple(None if operand.optional else tensor for operand, tensor in inputs),
        factors=(1.0,) * len(arguments.factors),
    )
    batch, exact = matmuls(problem, arguments), family.reference(bare)
    result = torch.stack([peers.exact_product(each.x, each.values) for each in batch], -1)
    if result.numel() > exact.numel():
        gate, up = result.chunk(2, 1)
        result = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(result.reshape(exact.shape), exact, rtol=1e-4, atol=1e-4)
    assert all(torch.equal(QuantizedWeight.from_state_dict(each.state).dequantize(), each.values) for each in batch)


class CpuBench:
    cold_l2, wrong = True, None

    def __init__(self, problem):
        self.problem, self.family, self.arguments = problem, get_family(problem.family), example(problem)

    def mismatch(self, plan):
        return self.wrong

    def replay(self, plan):
        return 10.0

    def floor(self):
        return 8.0


def convert_to_int4pack(codes, tiles):
    """CUDA's takes the high nibble first, and the CPU's takes whole codes."""
    return torch._convert_weight_to_int4pack_for_cpu(torch.stack((codes >> 4, codes & 15), -1).flatten(1).int(), tiles)


def scaled_mm(a, b, sfa, sfb, out_dtype):
    x, w = (nvfp4_values(t, unswizzle_scales(s, len(t), t.shape[1] // 8)) for t, s in ((a, sfa), (b.T, sfb)))
    return (x @ w.T).to(out_dtype)


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    machine = SimpleNamespace(target=GPU, runs=[])

    def time_together(replays, rounds):
        machine.runs.append(replays)
        return [Time(us, 0.1) for us in replays]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "local_target", lambda _: machine.target)
    monkeypatch.setattr(comparison, "use_device", lambda _: None)
    monkeypatch.setattr(comparison, "load_plan", lambda *_: None)
    monkeypatch.setattr(comparison, "ProblemData", CpuBench)
    monkeypatch.setattr(timing, "copies_needed", lambda _: 2)
    monkeypatch.setattr(timing, "Replay", lambda *_: 25.0)
    monkeypatch.setattr(timing, "time_together", time_together)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert_to_int4pack)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    for absent in (baselines.Humming, baselines.GemLite):
        monkeypatch.setattr(absent, "module", "no_such_module")

    def run(line, status=0):
        assert cli.run(["bench", *line.split()]) == status
        return capsys.readouterr()

    def kernels(line, status=0):
        (result,) = json.loads(run(f"{line} --json", status).out)
        return {each["name"]: each for each in result["kernels"]}

    machine.run, machine.kernels = run, kernels
    return machine


@pytest.mark.parametrize(
    ("line", "timed"),
    [
        ("--shape 32x256x2", {"cuBLAS"}),
        ("--family int4-gemv --shape 32x256", {"cuBLAS", "torch INT4"}),
        ("--family int4-gemv --shape 30x200", {"cuBLAS"}),
        ("--family swiglu --shape 4x32x256", {"cuBLAS"}),
        ("--family linear --shape 4x32x192 --weights int4 --group-size 64 --zero-points", {"cuBLAS", "torch INT4"}),
        ("--family linear --shape 4x32x256 --weights int4 --group-size row", {"cuBLAS"}),
        ("--family toy --shape 64", set()),
    ],
)
def test_each_baseline_is_timed_in_the_one_run_or_says_why_not(bench, line, timed):
    with toy.registered():
        kernels = bench.kernels(line)
    others = [each for each in kernels.values() if each["kind"] == "baseline"]
    assert {each["name"] for each in others if each["us"]} == timed and len(others) == len(baselines.BASELINES)
    assert all(each["us"] or (each["note"] and "failed" not in each["note"]) for each in others)
    assert bench.runs == [[each["us"] for each in kernels.values() if each["us"]]]


@pytest.mark.parametrize("line", ["--shape 32x256x2", "--family nvfp4-dual-gemm --shape 8x16x64"])
def test_scaled_mm_runs_only_where_there_are_fp4_tensor_cores(bench, line):
    assert "no FP4 tensor cores" in bench.kernels(line)["torch._scaled_mm"]["note"]
    bench.target = Target("B200", "sm_100a", 148)
    assert bench.kernels(line)["torch._scaled_mm"]["us"] == 25.0


def test_what_is_wrong_or_raises_gets_no_time(bench, monkeypatch):
    def noisy_failure(*_):
        print("compiling")
        raise KeyError("no kernel")

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", unswapped)
    monkeypatch.setattr(peers, "cublas_call", noisy_failure)
    monkeypatch.setattr(CpuBench, "wrong", "3 of 32 elements are wrong")
    kernels = bench.kernels("--family int4-gemv --shape 32x256", 1)
    assert [name for name, each in kernels.items() if each["us"]] == ["read floor"]
    assert "off by" in kernels["torch INT4"]["note"] and "no kernel" in kernels["cuBLAS"]["note"]
    assert "3 of 32" in kernels["fp4tune"]["note"] and "pip install gemlite" in kernels["GemLite"]["note"]


def unswapped(codes, tiles):
    return torch._convert_weight_to_int4pack_for_cpu(unpack_nibbles(codes).int(), tiles)


def test_the_table_and_the_plot(bench, tmp_path):
    pytest.importorskip("matplotlib")
    assert ".png" in bench.run("--shape 32x256 --plot times.txt", 2).err and not bench.runs
    table = bench.run("--family linear --shape 1x32x256 --shape 4x32x256 --plot times.svg").out
    assert [line.split()[:4] for line in table.splitlines() if "cuBLAS" in line] == [
        ["cuBLAS", "25.00", "0.10", "2.50"]
    ] * 2
    assert all(text in (tmp_path / "times.svg").read_text() for text in ("linear 4x32x256", "cuBLAS", "25.0"))


@pytest.mark.gpu
def test_on_a_gpu_no_kernel_fails(tmp_path, capsys):
    shapes = "nvfp4-gemv 1024x2048x2\nint4-gemv 2048x2048\nswiglu 16x1024x2048 weights=int4 zero_points=yes\n"
    (tmp_path / "shapes.txt").write_text(shapes)
    assert cli.run(["bench", "--shapes", str(tmp_path / "shapes.txt"), "--json"]) == 0
    kernels = [each for result in json.loads(capsys.readouterr().out) for each in result["kernels"]]
    assert [each for each in kernels if each["note"].startswith("failed")] == []
    assert [sum(each["name"] == name and bool(each["us"]) for each in kernels) for name in NAMES] == [3, 3, 3, 2]
