"""Arithmetic on constants, on which Core AI's optimizer would never end."""

import pytest
from harness import Function, check
from torch import randn


@pytest.mark.parametrize(
    ("size", "chain"),
    [
        (3, lambda c: 0.5 - (0.5 - c.abs())),
        (3, lambda c: 0 - (0 - (0.5 - c))),
        (5000, lambda c: c * 0.5 * 0.5),
        (5000, lambda c: 0.5 / (c.abs() + 1) / 3),
        (5000, lambda c: (c + 0.5).view(50, 100).flatten() - 2),
    ],
)
def test_a_chain_of_constants_lowers(size, chain):
    check("coreai", Function(lambda m, x: (x * 0.5, chain(m.c) * x), c=randn(size)), (randn(size),))
