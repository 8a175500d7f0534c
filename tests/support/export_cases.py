"""The problems and configs with which every template is exported and run."""

from dataclasses import replace

from exports import VARIANTS, elaborate_configs, problem_of, templates_of

from fp4tune.families import get_family

LARGE = {"m": 512, "n": 3072, "k": 4096, "l": 2}
RAGGED = {"m": 77, "n": 232, "k": 11520, "l": 2}
BALANCED = {"kernel": "balanced", "tokens": 64, "groups": 2, "k_groups": 1, "split": 3, "stages": 4}
BALANCED |= {"weight_stages": 3, "overlap": 1}
# The expert layer's kernels each serve other token counts.
EXPERT_TOKENS = {"direct": 1, "bulk": 13, "ring": 13, "wgmma": RAGGED["m"], "gemm": RAGGED["m"], "fp8": 150}
EXPERT_TOKENS["even"] = 1


def ragged_of(family, tokens=RAGGED["m"], kernel=None):
    variant = VARIANTS.get(family, {}) | ({"compute": "fp8"} if kernel == "fp8" else {})
    return problem_of(family, variant, **RAGGED | {"m": tokens})


def ragged_cases(family, target):
    """A token count and a config for each template that can run."""
    if "experts" not in get_family(family).dimensions or family == "route":
        # A search tries `even` only on few tokens or many rows, and `gemm` only without wgmma, though Hopper runs it.
        older = replace(target, arch="sm_80")
        cases = {}
        for tokens, card in ((RAGGED["m"], target), (13, target), (LARGE["m"], target), (RAGGED["m"], older)):
            if len(cases) < len(templates_of(family)):
                for config in elaborate_configs(ragged_of(family, tokens), card):
                    cases.setdefault(config["kernel"], (tokens, config))
        # A search tries `balanced` only on a matrix that fills the SMs.
        if "balanced" in templates_of(family) and target.has("wgmma"):
            cases["balanced"] = 50, BALANCED
        if "fp8" in templates_of(family) and target.has("wgmma"):
            cases["fp8"] = 150, elaborate_configs(ragged_of(family, 150, "fp8"), target)[0]
        return [cases[name] for name in templates_of(family) if name in cases]
    moe, cases = get_family(family), []
    for kernel in moe.kernels:
        problem = ragged_of(family, tokens := EXPERT_TOKENS[kernel.name], kernel.name)
        if not moe.illegal(problem, target, config := kernel.default(problem, target)):
            cases.append((tokens, config))
    return cases
