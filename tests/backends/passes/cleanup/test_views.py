"""Chains of views."""

import pytest
import torch
from torch.export import Dim

from pomona.backends.passes import CollapseViewCopyPass, FuseViewCopyTransform

from ..pass_checks import FORMS, check, count, rewritten

every_form = pytest.mark.parametrize("form", FORMS)


def views(program):
    return sum(count(program)[name] for name in ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "flatten"))


@every_form
def test_a_chain_becomes_one_view(form):
    def model(x):
        return x.view(4, -1).unsqueeze(0).flatten().reshape(-1, 12).unsqueeze(1) + 1

    assert views(rewritten(model, torch.randn(2, 3, 4), by=CollapseViewCopyPass, form=form)) == 1


@every_form
def test_a_branch_keeps_its_own_view(form):
    def model(x):
        shared = x.view(4, 6)
        return shared.view(2, 12).view(24) * 2, shared + 1

    assert views(rewritten(model, torch.randn(2, 3, 4), by=CollapseViewCopyPass, form=form)) == 2


@every_form
def test_symbolic_sizes_merge_for_every_length(form):
    def model(x):
        return x.view(-1).view(x.shape[0], 2, -1) + 1, x.view(-1, 2).unsqueeze(0) + 1

    program = rewritten(model, torch.randn(5, 6), by=CollapseViewCopyPass, form=form, dynamic=({0: Dim("n", max=9)},))
    assert views(program) == 2
    for length in (2, 9):
        check(program, model, torch.randn(length, 6), exact=True)


@every_form
def test_unbacked_sizes_merge(form):
    def model(x):
        rows = x[x[:, 0] > 0]
        return rows.view(-1).view(rows.shape[0], 2, 2).view(rows.shape[0], 4) + 1

    program = rewritten(model, torch.randn(6, 4), by=FuseViewCopyTransform, form=form)
    assert views(program) == 0
    for x in (torch.ones(6, 4), -torch.ones(6, 4)):
        check(program, model, x, exact=True)


@every_form
def test_only_the_transform_drops_a_view_that_changes_nothing(form):
    def model(x):
        return x.view(6).view(2, 3) + 1

    assert views(rewritten(model, torch.randn(2, 3), by=CollapseViewCopyPass, form=form)) == 1
    assert views(rewritten(model, torch.randn(2, 3), by=FuseViewCopyTransform, form=form)) == 0


def test_a_round_trip_that_makes_a_tensor_contiguous_stays():
    def model(x):
        return x.t().reshape(6).reshape(3, 2).sin().view(6)

    assert count(rewritten(model, torch.randn(2, 3), by=FuseViewCopyTransform, form="predispatch"))["reshape"] == 2


def test_squeezing_a_size_that_may_be_1_stays_a_squeeze():
    def model(x):
        return x.view(-1, 2, 2).squeeze(0) + 1

    dynamic = ({0: Dim("n", min=1, max=9)},)
    program = rewritten(model, torch.randn(3, 4), by=FuseViewCopyTransform, form="predispatch", dynamic=dynamic)
    assert program.module()(torch.randn(1, 4)).shape == (2, 2)
