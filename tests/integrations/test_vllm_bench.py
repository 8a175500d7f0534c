"""`fp4tune bench --vllm`, and the checkpoints that the manual's figures are measured on."""

import json
from unittest import mock

import pages
import pytest
import torch
from engines import path_with_plugin
from served_checkpoints import write
from vllm_ranks import Rank, engine_config

from fp4tune.cli import bench_vllm, run
from fp4tune.integrations.vllm import benchmark
from fp4tune.integrations.vllm.benchmark import Workload, engine_arguments


@pytest.fixture
def weights(monkeypatch):
    monkeypatch.syspath_prepend(pages.ROOT / "benchmarks")
    import vllm_weights

    return vllm_weights


@pytest.mark.parametrize(
    "text",
    [
        "load_format=dummy enforce_eager=true compilation_config.mode=0 compilation_config.sizes=[1,2]",
        '--load-format=dummy --enforce-eager=True compilation_config={"mode": 0, "sizes": [1, 2]}',
        """ load_format = "dummy", enforce_eager=true,\r\ncompilation_config='{"mode": 0, "sizes": [1, 2]}', """,
    ],
)
def test_arguments_are_read_as_people_type_them(text):
    graphs = {"mode": 0, "sizes": [1, 2]}
    assert engine_arguments(text) == {"load_format": "dummy", "enforce_eager": True, "compilation_config": graphs}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vllm", "m", "--stock", "linear_backend humming"], "cannot read 'linear_backend humming'"),
        (["--vllm", "m", "--stock", "seed=1,dtype=half"], "seed needs one value"),
        (["--vllm", "m", "--engine", "hf_overrides={a: 1}"], "hf_overrides is not JSON"),
        (["--vllm", "m", "--engine", "quantization=fp8"], "give it to --stock"),
        (["--vllm", "m", "--engine", "quantization=fp4tune"], "to --ours"),
        (["--vllm", "m", "--ours", "additional_config.fp4tune_quantise=int4"], "has fp4tune_quantise"),
        (["--vllm", "m", "--batches", "1,0"], "bad batch sizes"),
        (["--vllm", "./absent"], "no model at ./absent"),
        (["--vllm", "m", "--shape", "128x256x1"], "--shape does not go with --vllm"),
        (["--shape", "128x256x1", "--prefill", "0"], "--prefill needs --vllm"),
    ],
)
def test_a_mistake_is_named_before_an_engine_starts(capsys, arguments, message):
    assert run(["bench", *arguments]) == 2 and message in capsys.readouterr().err


def test_each_engine_gets_its_arguments_and_ours_are_set_against_the_best_stock_one(vllm, monkeypatch, capsys):
    def compare(engines, workload, _):
        assert workload == Workload((1, 16), 0, True, True)
        assert engines == [
            {"model": "m", "seed": 1},
            {"model": "fp8", "seed": 2},
            {"model": "m", "seed": 1, "linear_backend": "marlin"},
            {"model": "m", "seed": 1, "quantization": "fp4tune"},
        ]
        costs = {"start_s": 9, "weights_bytes": 2**30, "loading_peak_bytes": 2**31, "kv_cache_bytes": None}
        yield from enumerate([costs, costs, {"error": "no Marlin"}, costs])
        for place, one, many in ((0, 100, 2000), (1, 200, 1000), (3, 300, 2500)):
            yield place, {"tokens_per_s": {"batch 1": one, "batch 16": many}}
        yield 3, {"busy_us": {"batch 1": 3000, "batch 16": 5000}, "floor_us": 2000}

    monkeypatch.setattr(bench_vllm, "compare", compare)
    rivals = ["--stock", "", "--stock", "model=fp8 seed=2", "--stock", "linear_backend=marlin"]
    options = ["--engine", "seed=1", "--batches", "16, 1", "--prefill", "0", "--side-by-side", "--serve"]
    assert run(["bench", "--vllm", "m", *rivals, *options]) == 1
    out, err = capsys.readouterr()
    assert "over the best stock 1.50 1.25" in " ".join(out.split()) and "linear_backend=marlin: no Marlin" in err
    assert "GPU busy / floor fp4tune 2,000 1.67 1.50" in " ".join(out.split())


def test_an_engine_that_is_late_is_stopped_and_named():
    late = {"error": "no answer in 0.01 s"}
    assert list(benchmark.compare([{"model": "m"}] * 2, Workload((1,), 0), 0.01)) == [(0, late), (1, late)]


def test_the_prompts_and_the_last_steps_are_not_decoding_time(vllm):
    from fp4tune.integrations.vllm.timed_engine import steady_speed

    steps = [(0.0, 0), (5.0, 4), (5.5, 4), (6.0, 8), (6.5, 4), (9.0, 4)]  # one has accepted drafts
    assert steady_speed(steps, 8, 18) == 12 / 1.0


def test_a_server_is_timed_only_while_all_sequences_run(vllm):
    from fp4tune.integrations.vllm.served_engine import speed_of_all

    early, late = [(0.0, 1), (1.0, 1), (2.0, 1), (3.0, 2), (4.0, 1)], [(2.0, 1), (3.0, 1), (4.0, 3), (9.0, 1)]
    assert speed_of_all([early, late]) == 7 / 2.0
    with pytest.raises(ValueError, match="never ran all 2 sequences together"):
        speed_of_all([early[:3], late])


def test_a_server_gets_the_arguments_that_an_engine_would(vllm):
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from fp4tune.integrations.vllm.served_engine import flags

    typed = 'model=m additional_config.fp4tune_quantize=int4 dtype=float16 revision=none ignore_patterns=["a b","c"]'
    arguments = benchmark.merged(benchmark.defaults(Workload((1, 16), 2048, True)), engine_arguments(typed))
    found = vars(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", *flags(arguments)]))
    assert found["compilation_config"].cudagraph_capture_sizes == [1, 16]
    del arguments["compilation_config"]
    assert {name: found[name] for name in arguments} == arguments


@pytest.mark.parametrize(("model_type", "tied"), [("qwen3_moe", False), ("qwen3", True), ("llama", True)])
def test_a_token_reads_its_experts_and_the_head_but_not_the_embeddings(vllm, tmp_path, model_type, tied):
    from fp4tune.integrations.vllm.summary import bytes_of_a_token

    folder, reference = write(tmp_path, model_type, "int4", tie_word_embeddings=tied)
    expected = 0
    for name, parameter in reference.named_parameters(remove_duplicate=False):
        share = reference.config.num_experts_per_tok / len(parameter) if "experts" in name else "embed" not in name
        expected += share * parameter.numel() * (1 / 2 + 2 / 128 if "proj" in name else 2)
    assert bytes_of_a_token(Rank(folder).model) == pytest.approx(expected, rel=0.01)


def test_overlaps_and_waits_for_the_host_are_not_busy_time(vllm):
    from fp4tune.integrations.vllm.measuring_worker import busy_times

    launches = [(100, 110, "a"), (105, 120, "b"), (122, 130, "a"), (500, 507, "b")]
    assert busy_times(launches) == {"a": 10 + 10, "b": 10 + 7}


@pytest.mark.parametrize(("batch", "first", "count"), [(2, 2, 16), (1, 23, 2), (0, 0, 26), (3, None, 0)])
def test_a_trace_has_only_the_steps_in_which_the_whole_batch_decodes(vllm, monkeypatch, batch, first, count):
    from fp4tune.integrations.vllm.measuring_worker import Trace

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    trace, running = Trace(batch), []
    trace.profile = mock.Mock(events=list)
    for tokens in ([8], [1, 8], *[[1, 1]] * 21, [1], [1], []):
        trace.before_step(tokens)
        running.append(trace.profile.start.call_count - trace.profile.stop.call_count)
    assert trace.result()["steps"] == sum(running) == count and (not count or running.index(1) == first)
    assert trace.profile.start.call_count == trace.profile.stop.call_count == bool(count)


@pytest.mark.parametrize(("model", "format"), [("tiny", "nvfp4"), ("tiny", "bf16"), ("tiny-moe", "int4")])
def test_the_random_checkpoints_load_with_the_benchmarks_arguments(vllm, weights, tmp_path, model, format):
    weights.write(model, format, folder := tmp_path / "model")
    config = engine_config(folder, **benchmark.defaults(Workload((1, 16), 2048, True)))
    assert config.model_config.max_model_len > 2048 and config.scheduler_config.max_num_seqs == 16
    assert 0.5 < Rank(folder).forward(torch.eye(4, 256)).std() < 2


@pytest.mark.gpu
@pytest.mark.parametrize("serve", [[], ["--serve"]], ids=str)
def test_real_engines_are_timed(vllm, weights, tmp_path, capsys, monkeypatch, serve):
    monkeypatch.setenv("PYTHONPATH", path_with_plugin(tmp_path))
    weights.write("tiny", "bf16", folder := tmp_path / "model")
    common = "attention_backend=TRITON_ATTN kv_cache_memory_bytes=67108864 gpu_memory_utilization=0.02"
    common += " compilation_config.mode=0 compilation_config.cudagraph_mode=FULL_DECODE_ONLY"
    options = ["--engine", common, "--batches", "1,4", "--prefill", "64", "--side-by-side", "--json", *serve]
    assert run(["bench", "--vllm", str(folder), *options]) == 0
    stock, ours = json.loads(capsys.readouterr().out)
    assert ours["weights_bytes"] < min(stock["weights_bytes"], ours["loading_peak_bytes"])
    for each in (stock, ours):
        assert list(each["tokens_per_s"]) == list(each["busy_us"]) == ["batch 1", "batch 4", "prefill"]
        assert min(each["busy_us"].values()) > ours["floor_us"] > 0
