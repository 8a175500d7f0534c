"""A new epilogue is one functor, which every kernel of a dense family and its export then run."""

import os
import subprocess
from dataclasses import replace

import host_exports
import pytest
from backends import target_for
from cases import example

from fp4tune.codegen import registry
from fp4tune.codegen.operands import Operand
from fp4tune.families.linear.family import DenseFamily, Epilogue
from fp4tune.formats.nibbles import random_normal

FUNCTOR = """
#pragma once
#include "epilogue/epilogue.cuh"
namespace fp4tune {
template <class Product> struct AddResidual {
  struct Column {};
  const typename Product::Operands& op;
  int expert;

  INLINE Column load_column(int) const { return {}; }
  INLINE float operator()(int token, int column, Sum product, Sum, Column) const {
    return product.plus(to_float(op.residual[token * Product::N + column]));
  }
};
}  // namespace fp4tune
"""
SELF_CHECK = """%% extends "export/packed.cu.j2"
%% block case
struct Case {
  static constexpr int64_t ROWS = M, COLUMNS = N;
  Matrix plain{N, K};
  std::vector<uint8_t> weight = packed(plain);
  std::vector<Output::Bits> x = random_activations(M * K), residual = random_activations(M * N);
  std::vector<double> x_values = decoded(x);

  Expected expected(int64_t, int64_t m, int64_t n) const {
    const Expected product = plain.times(&x_values[m * K], n);
    return {product.exact + Output::decode(residual[m * N + n]), product.slack};
  }
};
%% endblock
"""


class Residual(DenseFamily):
    name = "residual"
    summary = "out = x weight^T + residual"
    matrices, vectors = ("weight",), ("residual",)

    def signature(self, problem):
        plain = super().signature(problem)
        residual = Operand("residual", plain.output.element, "[tokens][N]", plain.output.nbytes, 2)
        return replace(plain, inputs=(*plain.inputs, residual))

    def example(self, problem, generator):
        plain = super().example(problem, generator)
        residual = random_normal(generator, problem["m"], problem["n"]).to(plain.inputs[0].dtype)
        return plain._replace(inputs=(*plain.inputs, residual))

    def _combine(self, products, arguments):
        return replace(products[0], exact=products[0].exact + arguments.inputs[2])


@pytest.fixture
def family(tmp_path, monkeypatch):
    (tmp_path / "residual.cuh").write_text(FUNCTOR)
    (tmp_path / "residual.cu.j2").write_text(SELF_CHECK)
    family = Residual()
    family.epilogue, family.export_folder = Epilogue("AddResidual", str(tmp_path / "residual.cuh")), str(tmp_path)
    monkeypatch.setitem(registry._FAMILIES, family.name, family)
    return family


@pytest.mark.parametrize(
    ("tokens", "knobs"),
    [
        (3, {"kernel": "even"}),
        (13, {"kernel": "mma", "split": 16}),  # two blocks of tokens, whose results a second launch stores
        (21, {"kernel": "wgmma"}),
        (21, {"kernel": "gemm"}),
    ],
    ids=lambda value: value["kernel"] if isinstance(value, dict) else "",
)
def test_a_kernel_runs_it_with_each_results_own_token_and_column(backend, family, tokens, knobs):
    """The tiles reach past the last token and the last column, where the residual has nothing to read."""
    problem = family.problem((tokens, 70, 2048))
    x, weight, residual = (arguments := example(problem)).inputs
    config = {knob.name: knob.values[0] for knob in family.kernel(knobs).knobs} | knobs
    arguments = arguments._replace(inputs=(x[:tokens], weight, 100 * residual[:tokens]))
    backend.check("sm_90a", config, arguments, family.name)


def test_its_export_passes_its_self_check(family):
    problem = family.problem("4x21x160")
    program = host_exports.program((problem, "sm_80", family.default(problem, target_for("sm_80"))))
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "MOCK_FAULT": ""}
    done = subprocess.run([program], capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0 and "PASSED: all 84 outputs" in done.stdout, done.stdout + done.stderr
