"""Assertions on positions are checked on the host, with the outcome that eager has."""

import itertools

import pytest
import torch
from coreai_samples import functions, manifests
from harness import Function, Rejected, check
from torch import arange, randn, tensor
from torch.export import Dim

LENGTH = Dim("n", min=1, max=6)
POSITIONS = [[0, 1], [2, 3, 4], [5], [1, 3], [3, 2], [4, 5], [1], [0, 1, 2, 3], [4, 4], [2], [0]]

ON_HOST = {
    "consecutive": lambda at, length: (at == arange(at.shape[0]) + at[:1]).all(),
    "from the cursor": lambda at, length: (length + arange(at.shape[0]).int() == at).all(),
    "none differs": lambda at, length: ~(at != arange(at.shape[0]) + 2).any(),
    "ends": lambda at, length: (at[0] <= length) & ((at[-1] - 1 < 4) | (length != 2)),
    "extremes": lambda at, length: (torch.maximum(at[:1].int(), length) >= 3) | ~(at[-1:] > 1),
}
IN_GRAPH = {
    "each element": lambda at, length: (at < 4).all(),
    "some element": lambda at, length: (at == arange(at.shape[0]) + 1).any(),
    "steps of two": lambda at, length: (at == 2 * arange(at.shape[0]) + at[:1]).all(),
}


@pytest.mark.parametrize("name", [*ON_HOST, *IN_GRAPH])
def test_a_call_fails_exactly_where_eager_does_and_leaves_the_state(name):
    holds = (ON_HOST | IN_GRAPH)[name]

    def write(m, x, at):
        torch.ops.aten._assert_async.msg(holds(at, m.length), "wrong positions")
        m.length.copy_(at[-1:] + 1)
        return m.cache.index_copy_(0, at, x) * 2

    calls, length = [], tensor([0], dtype=torch.int32)
    for at in map(tensor, itertools.chain(POSITIONS, POSITIONS[::-1])):
        if not holds(at, length):
            calls.append(Rejected([randn(len(at), 2), at]))
        elif len(at.unique()) == len(at):
            calls.append([randn(len(at), 2), at])
            length = at[-1:].int() + 1
    assert {type(each) for each in calls} == {list, Rejected}
    model = Function(write, cache=randn(6, 2), length=tensor([0], dtype=torch.int32))
    lowered = check("coreai", model, *calls, dynamic=[{0: LENGTH}, {0: LENGTH}])
    variant = manifests(lowered)[0].variants[-1]
    assert (len(variant.preconditions), len(variant.failures)) == ((1, 0) if name in ON_HOST else (0, 1))
    if name == "consecutive":
        (text,) = functions(lowered).values()
        assert "slice_update" in text and "gather" not in text and "scatter" not in text
