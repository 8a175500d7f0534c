"""A dense family from outside the package, whose epilogue adds a residual."""

from dataclasses import replace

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


def registered(tmp_path, monkeypatch):
    (tmp_path / "residual.cuh").write_text(FUNCTOR)
    (tmp_path / "residual.cu.j2").write_text(SELF_CHECK)
    family = Residual()
    family.epilogue, family.export_folder = Epilogue("AddResidual", str(tmp_path / "residual.cuh")), str(tmp_path)
    monkeypatch.setitem(registry._FAMILIES, family.name, family)
    return family
