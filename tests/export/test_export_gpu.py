"""Every family's exports on the real card."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from export_cases import LARGE, ragged_cases, ragged_of
from exports import (
    CONTESTS,
    FAMILIES,
    Launcher,
    build,
    contest_data,
    default_of,
    elaborate_configs,
    load_submission,
    needs_nvcc,
    problem_of,
    run,
    templates_of,
)

from fp4tune.runtime.devices import local_target

pytestmark = pytest.mark.gpu


def built(folder, cases, *instead):
    """What `build` makes of each problem and config. They are compiled side by side."""
    target = local_target()
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(build, folder / str(i), problem, target, config, *instead)
            for i, (problem, config) in enumerate(cases)
        ]
    return [future.result() for future in futures]


@needs_nvcc
@pytest.mark.parametrize("family", FAMILIES)
def test_the_launcher_runs_on_a_new_thread_and_a_side_stream_and_in_a_graph(family, tmp_path):
    cases = ragged_cases(family, local_target())
    exported = [(ragged_of(family, count, config["kernel"]), config) for count, config in cases]
    libraries = built(tmp_path, exported, "-shared", "-Xcompiler=-fPIC")
    for (count, _), (problem, _), library in zip(cases, exported, libraries, strict=True):
        launcher = Launcher(library, problem, local_target(), "cuda")
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        tokens = launcher.most_tokens and count  # fewer than the export's M, unless that is 1
        torch.cuda.synchronize()
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(launcher, stream=side.cuda_stream, tokens=tokens).result() == 0
        side.synchronize()
        assert launcher.mismatch(tokens) is None

        launcher.out.fill_(float("nan"))
        with torch.cuda.graph(graph):
            status = launcher(stream=torch.cuda.current_stream().cuda_stream)
        torch.cuda.synchronize()
        assert status == 0 and launcher.out.isnan().all()
        launcher.arguments.inputs[0].copy_(launcher.arguments.inputs[0].flip(0))
        graph.replay()
        assert launcher.mismatch() is None


@pytest.mark.filterwarnings("error:using plain torch")
@pytest.mark.parametrize(("family", "template"), [(name, each) for name in CONTESTS for each in templates_of(name)])
def test_the_submission_is_right(family, template, tmp_path):
    target, ragged, plain = local_target(), ragged_of(family), problem_of(family, m=128, n=256, k=512, l=1)
    config = next((config for config in elaborate_configs(ragged, target) if config["kernel"] == template), None)
    if not config:
        pytest.skip(f"{target.name} cannot run {template}")
    others = [(plain, default_of(plain, target), "a test")]
    submission = load_submission(tmp_path / "submission.py", ragged, target, config, others)
    for problem in (plain, ragged):
        data, expected = contest_data(problem, "cuda")
        assert expected.mismatch(submission["custom_kernel"](data)) is None

    data, expected = contest_data(problem_of(family, m=130, n=24, k=272, l=3), "cuda")
    with pytest.warns(UserWarning, match="plain torch"):
        assert expected.mismatch(submission["custom_kernel"](data)) is None


@needs_nvcc
@pytest.mark.parametrize("family", FAMILIES)
def test_the_self_check_passes(family, tmp_path):
    """They run one at a time, since each takes up to 2 GB for its copies of the weights."""
    large, target = problem_of(family, **LARGE), local_target()
    cases = [(ragged_of(family, tokens, config["kernel"]), config) for tokens, config in ragged_cases(family, target)]
    for program in built(tmp_path, [(large, default_of(large, target)), *cases]):
        printed = run([program]).stdout
        assert "PASSED" in printed and float(re.search(r"([\d.]+) us", printed)[1]) > 0
