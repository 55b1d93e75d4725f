"""Masks of attention with terms that hide nothing."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

from pomona.backends.passes import TrimMasksPass

from ..pass_checks import check, find, rewritten


def rows(x, first=0):
    return (torch.arange(x.shape[2]) + first)[None, None, :, None]


def padding(shown):
    return shown[:, None, None]


MASKS = {  # With the number of rows that stays.
    "ones": (lambda x, shown: x.new_ones(x.shape[2], 1, dtype=torch.bool), 0),
    "zeros to add": (lambda x, shown: torch.zeros(1, 1), 0),
    "every place": (lambda x, shown: (rows(x) >= 0).expand(2, 1, -1, x.shape[2]), 0),
    "padding": (lambda x, shown: shown.new_ones(()) & (rows(x) >= 0) & padding(shown), 1),
    "a vector": (lambda x, shown: (rows(x) >= 0) & shown[0], 1),
    "ones to add": (lambda x, shown: x.new_ones(x.shape[2], x.shape[2]).tril(), 5),
    "all but the first": (lambda x, shown: (rows(x) >= 1) & padding(shown), 5),
    "a negative place": (lambda x, shown: (rows(x, -1) >= 0) & padding(shown), 5),
    "either": (lambda x, shown: (rows(x) < 0) | padding(shown), 5),
}


def inputs(length):
    return torch.randn(2, 3, length, 8), torch.stack([torch.arange(length) < 3, torch.arange(length) < 0])


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_only_what_hides_nothing_is_dropped(name, is_dynamic):
    def model(x, shown):
        return sdpa(x, x, x, MASKS[name][0](x, shown))

    length = Dim("length", max=16)
    dynamic = ({2: length}, {1: length}) if is_dynamic else None
    program = rewritten(model, *inputs(5), by=TrimMasksPass, form="predispatch", dynamic=dynamic)
    (node,) = find(program, "scaled_dot_product_attention")
    mask = node.args[3] if len(node.args) > 3 else None
    check(program, model, *inputs(7 if is_dynamic else 5))
    assert (0 if mask is None else mask.meta["val"].shape[-2]) == MASKS[name][1]
