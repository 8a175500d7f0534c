import json
import shutil
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import fakes
import pytest
from golden import DATA, edited_model

from fp4tune import cli
from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime.choice import store_path
from fp4tune.tuner import api, budget
from fp4tune.tuner.measure.recording import ReplayMeasurer, find_recording

NVFP4, INT4 = (str(DATA / name) for name in ("tiny_modelopt_nvfp4", "tiny_ct_w4a16"))


@pytest.fixture
def tune(capsys):
    def tune(model, line, status=0):
        code = cli.run(["tune", str(model), *line.split()])
        printed = capsys.readouterr()
        assert code == status, printed.err
        return json.loads(printed.out) if "--json" in line else printed

    return tune


def shapes(rows):
    return {", ".join(row["layers"]): (row["family"], *row["shape"].values()) for row in rows}


def test_a_dry_run_lists_the_fused_shapes_and_reads_no_weights(tune, monkeypatch):
    read, tensor = [], Checkpoint.tensor
    monkeypatch.setattr(Checkpoint, "tensor", lambda self, name: read.append(name) or tensor(self, name))
    rows = tune(NVFP4, "--dry-run --tokens 13,16 --json")
    assert shapes(rows) == {
        "gate_proj+up_proj": ("swiglu", 16, 256, 128),
        "down_proj": ("linear", 16, 128, 256),
        "q_proj+k_proj+v_proj": ("linear", 16, 256, 128),
        "o_proj": ("linear", 16, 128, 128),
    }
    assert [row["calls"] for row in rows] == [1] * 4 and sum(row["share"] for row in rows) == pytest.approx(1)
    assert {name.rpartition(".")[2] for name in read} == {"weight_scale_2", "weight_scale"}  # and no codes
    assert tune(INT4, "--dry-run --dtype fp16").out.count("group 128, bfloat16 scales, float16") == 8
    assert not store_path().exists()


@pytest.mark.parametrize(
    ("tokens", "buckets"),
    [("1-64", [1, 2, 4, 8, 16, 32, 64]), ("3..9,2048", [4, 8, 16, 2048]), ("100\u2013400", [128, 192, 256, 384, 512])],
)
def test_a_range_of_tokens_is_every_bucket_in_it(tune, tokens, buckets):
    assert sorted({row["shape"]["m"] for row in tune(NVFP4, f"--dry-run --tokens {tokens} --json")}) == buckets


@pytest.mark.parametrize(
    "command", ["tune --dry-run", "tune --dry-run --vllm", "export --format library --arch sm_80 --tokens 1 -o out"]
)
def test_an_unknown_setting_stops_a_command_unless_it_is_ignored(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    config = json.loads((shutil.copytree(INT4, tmp_path / "model") / "config.json").read_text())
    config["quantization_config"] |= {"novel": 1, "other": "yes"}
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    words = [*command.split(), "model"]
    assert cli.run([*words, "--ignore-setting", "novel"]) == cli.run(words) == 2
    advice = capsys.readouterr().err.rpartition(" pass ")[2].split()
    assert len(advice) == 4 and cli.run([*words, *advice]) == 0


def test_tensor_parallel_shapes(tune):
    assert shapes(tune(NVFP4, "--dry-run --tokens 1 --tp 4 --json")) == {
        "gate_proj+up_proj": ("swiglu", 1, 64, 128),
        "down_proj": ("linear", 1, 128, 64),
        "q_proj+k_proj+v_proj": ("linear", 1, 96, 128),  # two heads of keys and of values, copied to four ranks
        "o_proj": ("linear", 1, 128, 32),
    }


def test_experts_and_linear_attention_under_tensor_parallelism(tune, tmp_path):
    pytest.importorskip("transformers")
    from tiny_models import tiny, write_checkpoint

    folder, _ = write_checkpoint(tmp_path, tiny("qwen3_5_moe"), "int4")
    assert shapes(tune(folder, "--dry-run --tokens 1 --tp 2 --json")) == {
        "in_proj_qkv, o_proj": ("linear", 1, 64, 64),
        "in_proj_z": ("linear", 1, 32, 64),
        "out_proj, down_proj": ("linear", 1, 64, 32),
        "experts": ("moe", 1, 32, 64, 4, 2),
        "gate_proj+up_proj": ("swiglu", 1, 32, 64),
        "q_proj+k_proj+v_proj": ("linear", 1, 192, 64),  # q_proj also holds a gate for each head
    }
    assert "2 of 4 experts" in tune(folder, "--dry-run").out


def test_the_models_code_decides_the_fusing_and_names_only_where_it_is_unknown(tune, tmp_path, caplog):
    def families(folder):
        return sorted(row["family"] for row in tune(folder, "--dry-run --tokens 1 --json"))

    path = edited_model(tmp_path, "tiny_ct_w4a16")
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps({key: each for key, each in config.items() if key != "hidden_act"}))
    assert families(path) == ["linear"] * 3 + ["swiglu"] and not caplog.messages
    (path / "config.json").write_text(json.dumps(config | {"model_type": "theirs"}))
    assert families(path) == ["linear"] * 3 + ["swiglu"] and "names alone" in caplog.text
    assert families(DATA / "gptq_v2_asym_a.safetensors") == ["linear"]


def test_gate_and_up_are_apart_without_silu(tune, tmp_path):
    rows = tune(edited_model(tmp_path, "tiny_ct_w4a16", hidden_act="gelu"), "--dry-run --tokens 1 --json")
    assert {row["family"] for row in rows} == {"linear"} and sum(row["calls"] for row in rows) == 5


@pytest.mark.parametrize(
    ("model", "line", "cause"),
    [
        ("./nowhere", "", "No such file"),
        (NVFP4, "--tokens 0", "bad token counts"),
        (NVFP4, "--tokens 1,024", "bad token counts"),
        (NVFP4, "--tokens 64-1", "bad token counts"),
        (NVFP4, "--budget soon", "bad budget"),
        (NVFP4, "--dtype float32", "dtype"),
        (NVFP4, "--compute int8", "compute must be"),
        (NVFP4, "--tp 0", "--tp"),
        (NVFP4, "--tp 8", "4 heads"),
        (INT4, "--tp 2", "o_proj (128x128) among 2 ranks"),
        (DATA / "torchao_int4_unpacked_a.safetensors", "", "IntxUnpackedToInt8Tensor"),
    ],
)
def test_a_mistake_gets_one_line(tune, model, line, cause):
    (error,) = tune(model, line, 1 if model == "./nowhere" else 2).err.splitlines()
    assert cause in error


def test_tuning_stores_winners_prints_a_table_and_resumes(tune, tmp_path, monkeypatch):
    listed = tune(NVFP4, "--dry-run --tokens 1 --json")
    problems = [get_family(row["family"]).problem(row["shape"], **row["variant"]) for row in listed]
    defaults = [get_family(problem.family).default(problem, fakes.GPU) for problem in problems]
    path = fakes.write_recording(tmp_path / "x100.json", problems, lambda config: 20.0 if config in defaults else 10.0)
    recording, begun = find_recording(path), []

    class Measurer(ReplayMeasurer):
        def space(self, problem):
            space = super().space(problem)
            return space[:: len(space) // 10]

        def begin(self, problem):
            begun.append(problem)
            if len(begun) == 3:
                raise KeyboardInterrupt
            super().begin(problem)

    monkeypatch.setattr(api, "GpuMeasurer", lambda *_: Measurer(recording))
    printed = tune(NVFP4, "--tokens 1 --budget 5m", 130)
    assert "2 of 4 shapes" in printed.err and printed.out.count("not tuned") == 3
    total = tune(NVFP4, "--tokens 1 --budget 5m").out.splitlines()[-1].split()
    assert set(begun[3:]) == set(problems) - set(begun[:2]) and len(begun) == 5
    with Store(store_path()) as store:
        before, after = (sum(getattr(each, name) for each in store.winners()) for name in ("default_us", "us"))
    assert after < before and total == ["1", "all", "4", f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}"]
    assert all(row["us"] <= row["default_us"] for row in tune(NVFP4, "--tokens 1 --json")) and len(begun) == 9


@pytest.mark.parametrize(
    ("model", "line", "fp8"),
    [
        (NVFP4, "", 0),
        (NVFP4, "--vllm", 4),
        (NVFP4, "--vllm --compute exact", 0),
        (INT4, "--vllm", 0),
        (INT4, "--compute FP8", 4),
    ],
)
def test_fp8_is_listed_beside_the_exact_problem_where_it_may_serve(tune, model, line, fp8):
    rows = tune(model, f"--dry-run --tokens 32,500,512 --json {line}")
    found = Counter((row["shape"]["m"], row["variant"].get("compute", "exact"), row["calls"]) for row in rows)
    assert found == Counter({(32, "exact", 1): 4, (512, "exact", 1): 4, (512, "fp8", 1): fp8})


@pytest.mark.parametrize(("arch", "searched", "us"), [("sm_90a", 8, 10 + 3 * 20), ("sm_80", 4, 4 * 20)])
def test_the_total_has_the_faster_compute_and_a_card_without_fp8_skips_it(tune, monkeypatch, arch, searched, us):
    def run_campaign(problems, *_):
        with Store(store_path()) as store:
            for problem in problems:
                time = 20 if problem.compute == "exact" else 10 if problem.family == "swiglu" else 30
                store.put_winner(fakes.winner(problem, us=time, target=card))
        seen.extend(problems)
        return []

    card, seen = replace(fakes.GPU, arch=arch), []
    monkeypatch.setattr(budget, "run_campaign", run_campaign)
    monkeypatch.setattr(api, "open_measurers", lambda _: nullcontext([SimpleNamespace(target=card, origin="measured")]))
    total = tune(NVFP4, "--tokens 512 --vllm").out.splitlines()[-1].split()
    assert len(seen) == searched and total[:3] == ["512", "all", "4"] and f"{us:.2f}" in total


@pytest.mark.parametrize(("seconds", "searched"), [(300, 8), (70, 8), (20, 2), (1, 1)])
def test_the_budget_goes_where_the_time_goes(monkeypatch, seconds, searched):
    sizes = [("linear", 6144, 4096), ("linear", 4096, 4096), ("swiglu", 14336, 4096), ("linear", 4096, 14336)]
    parts = budget.shares({get_family(name).problem((m, n, k)): 32 for m in (1, 2048) for name, n, k in sizes})
    assert sum(part for problem, part in parts.items() if problem["m"] == 1) == pytest.approx(0.5)
    given = {}

    def run_campaign(problems, measurers, settings, *_):
        given[problems[0]] = settings.budget
        with Store(store_path()) as store:
            store.put_winner(fakes.winner(problems[0]))
        return [problems[0]]

    monkeypatch.setattr(budget, "run_campaign", run_campaign)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: sum(given.values())))
    measurer = SimpleNamespace(target=fakes.GPU, origin="measured")
    first = budget.spend(parts, measurer, seconds, None, None, 0.0)
    assert len(first) == searched and sum(given.values()) == pytest.approx(seconds) and first[0].family == "swiglu"
    assert given[first[0]] == max(given.values())
    assert min(given.values()) >= min(seconds, budget.LEAST_SECONDS) - 1e-6
    if seconds == 300:
        assert given == pytest.approx({problem: 300 * part for problem, part in parts.items()})
    given.clear()
    again = budget.spend(parts, measurer, seconds, None, None, 0.0)
    assert again and (again == first if searched == 8 else not set(again) & set(first))
