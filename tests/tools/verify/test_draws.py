"""verify on a model that draws random numbers."""

import pytest
import torch
from harness import export, partitioner

import pomona
from pomona.backends.mlx.table import TABLE
from pomona.backends.table import Lowering
from pomona.tools.verify.oracle import Oracle

X = torch.linspace(0.1, 0.9, 6)


def noisy(x):
    return (x + torch.randn_like(x)).tanh() * torch.bernoulli(x), x.exp()


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_work_on_a_draw_is_compared_with_eager(monkeypatch, is_broken):
    if is_broken:
        monkeypatch.setitem(TABLE.lowerings, torch.ops.aten.tanh.default, Lowering(lambda g, x: g.sin(x)))
    report = pomona.verify(export(noisy, [X]), partitioner("mlx"))
    assert (report.culprit.operator if is_broken else report.ok) == ("aten.tanh.default" if is_broken else True)


def test_a_files_own_draws_excuse_only_the_results_that_depend_on_them():
    oracle = Oracle(export(noisy, [X]))
    oracle.expect([X])
    drawn, exact = noisy(X)
    assert oracle.judge([drawn, exact]).ok
    assert not oracle.judge([drawn, exact * 1.1]).ok
    assert not oracle.judge([drawn * torch.nan, exact]).ok
