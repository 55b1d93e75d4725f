"""Branches and loops become higher-order operators that give XLA's results."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

from .oracle import assert_same, check, check_text, normal, operators, run

X, W = normal(3, 3), normal(3, 3, seed=1)


@pytest.mark.parametrize("flag", [False, True])
def test_cond_captures_values_and_constants(flag):
    program = check(lambda p, x: lax.cond(p, lambda: (x.T, x @ W), lambda: (x, jnp.ones_like(x))), np.bool_(flag), X)
    assert "cond" in operators(program)


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 3])
def test_case_takes_its_last_branch_when_out_of_range(tmp_path, index):
    text = """
    func.func @main(%i: tensor<i32>, %p: tensor<i1>, %x: tensor<f32>) -> tensor<f32> {
      %r = "stablehlo.case"(%i) ({ stablehlo.return %x : tensor<f32> }, {
        %n = stablehlo.negate %x : tensor<f32>
        stablehlo.return %n : tensor<f32>
      }, {
        %s = "stablehlo.if"(%p) ({
          %e = stablehlo.exponential %x : tensor<f32>
          stablehlo.return %e : tensor<f32>
        }, { stablehlo.return %x : tensor<f32> }) : (tensor<i1>) -> tensor<f32>
        stablehlo.return %s : tensor<f32>
      }) : (tensor<i32>) -> tensor<f32>
      return %r : tensor<f32>
    }"""
    check_text(tmp_path, text, np.int32(index), np.bool_(True), np.float32(2))


def test_a_known_condition_leaves_no_branch():
    assert operators(check(lambda x: lax.cond(jnp.arange(3).sum() > 1, jnp.sin, jnp.cos, x), X)) == ["sin"]


def nested(n, x):
    def step(i, state):
        a, b = state
        return b.T, lax.cond(i % 2 == 0, lambda: jnp.tanh(a @ W), lambda: lax.fori_loop(0, i, lambda _, c: c + x, a))

    return lax.fori_loop(0, n, step, (x, jnp.zeros_like(x)))


@pytest.mark.parametrize("trips", [0, 4])
def test_loops_and_branches_nest(trips):
    check(nested, np.int32(trips), X)


def test_a_scan_does_not_carry_its_weights():
    program = check(lambda x, ws: lax.scan(lambda h, w: (jnp.tanh(h @ w), h.sum()), x, ws), X, normal(4, 3, 3))
    (loop,) = program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop)
    assert (4, 3, 3) not in [node.meta["val"].shape for node in loop.args[2]]


def test_the_program_survives_decomposing_and_saving():
    program = check(nested, np.int32(3), X)
    torch.export.save(program, file := io.BytesIO())
    for copy in (program.run_decompositions(), torch.export.load(file)):
        assert_same(run(copy, np.int32(3), X), nested(3, X))
