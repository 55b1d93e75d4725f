"""Linear systems."""

import pytest
import torch
from harness import Rejected, check, on_both
from torch import linalg, randn
from torch.export import Dim


@on_both
@pytest.mark.slow
def test_a_batch_of_systems_that_need_pivoting(backend):
    def forward(a, b):
        return linalg.solve(a, b), linalg.slogdet(a)

    def call(count):
        return (torch.eye(4).flip(0) * 3 + randn(count, 4, 4).triu(1) / 2), randn(count, 4, 2)

    singular = Rejected((torch.ones(2, 4, 4), randn(2, 4, 2)))
    check(backend, forward, call(3), call(1), singular, dynamic=[{0: Dim("batch", min=1, max=5)}] * 2)


@on_both
@pytest.mark.slow
def test_cholesky_and_a_triangular_solve_of_a_larger_matrix(backend):
    def forward(a, b):
        factor = linalg.cholesky(a)
        return factor, linalg.solve_triangular(factor.mT, b, upper=True, left=False)

    root, b = randn(40, 40), randn(2, 3, 40)
    check(backend, forward, (root @ root.T + 10 * torch.eye(40), b), Rejected((-torch.eye(40), b)))


@pytest.mark.slow
def test_float64_runs_outside_core_ai():
    check("coreai", linalg.inv, (randn(3, 3).double() + 2 * torch.eye(3),), whole=False)


@on_both
@pytest.mark.slow
def test_the_inverse_of_a_tensor(backend):
    invertible = (randn(6, 6) / 4 + 2 * torch.eye(6)).view(6, 2, 3)
    check(backend, lambda a: linalg.tensorinv(a, ind=1), [invertible], Rejected([torch.ones(6, 2, 3)]))


@on_both
def test_renorm_in_half_precision(backend):
    check(backend, lambda x: x.renorm(2, 0, 1.5), [randn(4, 3).half()])
