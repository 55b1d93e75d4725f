"""Chains of dtype conversions."""

import itertools

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8

from pomona.backends.passes import CollapseDtypeConversionPass
from pomona.backends.passes.cleanup.casts import is_lossless

from ..pass_checks import FORMS, count, rewritten

DTYPES = (torch.bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)


def extremes(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        return torch.tensor([info.max, info.min, info.tiny * info.eps, 1 + info.eps], dtype=dtype)
    return torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)


def test_a_cast_counts_as_lossless_just_when_the_extremes_survive():
    for source, target in itertools.product(DTYPES, repeat=2):
        values = extremes(source)
        assert is_lossless(source, target) == (values.to(target).tolist() == values.tolist()), (source, target)


@pytest.mark.parametrize("form", FORMS)
def test_casts_merge_only_when_the_middle_type_loses_nothing(form):
    chains = {
        (float16, float32, float64): 1,
        (bfloat16, float32, bfloat16): 0,
        (int8, int64, float32): 1,
        (float32, int32, float32): 2,
        (float32, float16, float32): 2,
        (float16, bfloat16, float32): 2,
        (int32, float32, float64): 2,
        (int8, uint8, int32): 2,
        (int16, float32, int8): 2,
    }
    inputs = [(torch.randn(9) * 30).to(first) for first, _, _ in chains]

    def model(*xs):
        return [x.to(middle).to(last).neg() for x, (_, middle, last) in zip(xs, chains, strict=True)]

    program = rewritten(model, *inputs, by=CollapseDtypeConversionPass, form=form)
    for output, expected in zip(program.graph.output_node().args[0], chains.values(), strict=True):
        casts = 0
        while (output := output.args[0]).op != "placeholder":
            casts += 1
        assert casts == expected


@pytest.mark.parametrize("form", FORMS)
def test_a_round_trip_that_is_returned_stays_a_copy(form):
    x = torch.randn(2, 2)
    program = rewritten(lambda x: x.double().float().view(4), x, by=CollapseDtypeConversionPass, form=form)
    assert count(program)["cast"] == (0 if form == "edge" else 1)  # In edge dialect, the view copies.
    assert program.module()(x).data_ptr() != x.data_ptr()
