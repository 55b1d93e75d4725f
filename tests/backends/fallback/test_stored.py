"""What depends on stored tensors alone needs no lowering."""

import pytest
import torch
from harness import Function, check, export, lower, on_both
from torch import randn

import pomona


@on_both
def test_constants_are_folded_whichever_operators_and_dtypes_they_need(backend):
    def forward(m, x):
        angles = torch.outer(torch.arange(4, dtype=torch.float64), 1e4**-m.steps)
        turned = x @ torch.matrix_exp(m.weight - m.weight.T) * angles.cos().float()
        return turned * torch.kaiser_window(4), torch.special.zeta(m.steps + 2, 1).float()

    check(
        backend, Function(forward, weight=torch.nn.Parameter(randn(4, 4)), steps=torch.rand(4).double()), [randn(4, 4)]
    )


def test_state_is_not_folded():
    model = Function(lambda m, x: torch.matrix_exp(m.total) + m.total.add_(x), total=randn(2, 2))
    with pytest.raises(pomona.PomonaError, match="matrix_exp"):
        lower("mlx", export(model, [randn(2, 2)]))


def test_folding_stops_before_a_constant_grows():
    model = Function(lambda m, x: (torch.special.zeta(m.row, 1) * m.row[:, None]) @ x, row=torch.rand(3000) + 2)
    assert len(check("mlx", model, [torch.rand(3000)]).program.buffer) < 10**5


@on_both
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_weights_stay_one_byte_each(backend, dtype):
    model = Function(lambda m, x: x @ m.weight.T.to(x.dtype), weight=randn(256, 512).to(dtype))
    assert len(check(backend, model, [randn(2, 512)]).program.buffer) < 1.3 * 256 * 512


@on_both
def test_sparse_buffers(backend):
    def forward(m, x):
        return torch.sparse.mm(m.edges, x), m.edges.t() @ x, m.edges.to_dense() * 2

    check(backend, Function(forward, edges=(randn(6, 6) * (torch.rand(6, 6) < 0.4)).to_sparse()), [randn(6, 4)])
