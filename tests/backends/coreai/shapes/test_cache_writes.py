"""A write to a cache at consecutive positions is a slice, and any other is still right."""

import pytest
import torch
from coreai_samples import functions
from harness import Function, Rejected, assert_same, check
from torch import arange, randn, tensor
from torch.export import Dim

from pomona import PomonaError

LENGTH = Dim("n", min=1, max=6)


def test_positions_from_a_start_are_one_slice_and_a_bad_one_changes_nothing():
    def write(m, x, start):
        return m.cache.index_copy_(0, start + arange(x.shape[0]), x) * 2

    model = Function(write, cache=randn(6, 2))
    lowered = check(
        "coreai", model, *([randn(n, 2), tensor(at)] for n, at in ((2, 0), (1, 5), (6, 0))), dynamic=[{0: LENGTH}]
    )
    (text,) = functions(lowered).values()
    assert "slice_update" in text and "scatter" not in text
    loaded = lowered.load()
    for start in (4, -1, 99):
        with pytest.raises(PomonaError, match="out of range"):
            loaded(randn(3, 2), tensor(start))
    inputs = randn(1, 2), tensor(0)
    assert_same(loaded(*inputs), model(*inputs))


def test_positions_that_are_an_input_get_a_slice_when_they_count_up():
    def write(m, x, at):
        m.cache[1][:, at] = x
        return m.cache * 2

    calls = [[randn(2, len(at)), tensor(at)] for at in ([1, 2, 3], [5], [3, 0], [-1, 0], [-3, -2], [0, 1, 2, 3, 4, 5])]
    too_far = Rejected([randn(2, 2), tensor([5, 6])])
    lowered = check(
        "coreai", Function(write, cache=randn(2, 2, 6)), *calls, too_far, dynamic=[{1: LENGTH}, {0: LENGTH}]
    )
    found = functions(lowered)
    assert "scatter_along" in found["main"] and "scatter_along" not in found["main_consecutive"]
    assert torch.equal(lowered.load()(*calls[5])[1], calls[5][0] * 2)
