"""The balanced kernel's passes, and where it is the default."""

import pytest
from backends import target_for
from cases import example

from fp4tune.codegen.target import Target
from fp4tune.families import get_family

LINEAR, H100 = get_family("linear"), Target.for_arch("sm_90a")
CONFIG = {"kernel": "balanced", "tokens": 64, "split": 2, "stages": 3, "weight_stages": 2, "overlap": 1}


@pytest.mark.parametrize(
    ("shape", "weights", "groups", "k_groups"), [("64x570x608", "int4", 3, 1), ("64x130x608", "nvfp4", 1, 2)]
)
def test_passes_that_reuse_the_inboxes(backend, shape, weights, groups, k_groups):
    """The parts of k differ in length, and the clusters in their rows. With three groups, the passes differ too."""
    problem, config = LINEAR.problem(shape, weights=weights), CONFIG | {"groups": groups, "k_groups": k_groups}
    division = LINEAR.kernel(config).divide(problem, target_for("sm_90a"), config)
    assert (division.clusters, division.passes) == (2, 2)
    backend.check("sm_90a", config, example(problem), "linear")


def test_warpgroups_do_not_divide_k_without_a_cluster():
    """On a card, st.async is then an illegal instruction."""
    config = CONFIG | {"groups": 1, "k_groups": 2, "split": 1}
    assert "cluster" in LINEAR.illegal(LINEAR.problem("64x6144x4096"), H100, config)


@pytest.mark.parametrize("weights", ["int4", "nvfp4"])
@pytest.mark.parametrize("shape", ["64x4096x4096", "64x28672x4096", "64x4096x14336", "64x5120x17408", "64x14336x5120"])
def test_it_is_the_default_on_layers_where_it_was_fastest_on_an_h100(shape, weights):
    assert LINEAR.default(LINEAR.problem(shape, weights=weights), H100)["kernel"] == "balanced"


@pytest.mark.parametrize("shape", ["64x512x32768", "256x4096x14336"])
def test_few_rows_and_many_tokens_have_another_default(shape):
    assert LINEAR.default(LINEAR.problem(shape), H100)["kernel"] != "balanced"
