"""Transposes and permutes."""

import pytest
import torch

from pomona.backends.passes import CanonicalizePermutePass, CollapsePermutePass

from ..pass_checks import FORMS, apply, count, export, find, rewritten, tag


@pytest.mark.parametrize("form", FORMS)
def test_transposes_become_permutes_with_no_negative_axis(form):
    def model(x, matrix):
        return x.transpose(-1, 0) + 1, x.mT + 1, x.swapaxes(1, -3) + 1, x.permute(-1, 0, 1) + 1, matrix.t() + 1

    program = rewritten(model, torch.randn(2, 3, 4), torch.randn(2, 3), by=CanonicalizePermutePass, form=form)
    assert [node.args[1] for node in find(program, "permute")] == [[2, 1, 0], [0, 2, 1], [1, 0, 2], [2, 0, 1], [1, 0]]


@pytest.mark.parametrize("shape", [(), (3,)])
def test_ranks_0_and_1_have_the_identity_permutation(shape):
    program = rewritten(lambda x: x.t() + x.transpose(0, -1), torch.randn(shape), by=CanonicalizePermutePass)
    assert [node.args[1] for node in find(program, "permute")] == [list(range(len(shape)))] * 2


@pytest.mark.parametrize("form", FORMS)
def test_a_chain_composes_and_an_identity_goes(form):
    def model(x):
        return x.permute(-1, 0, 1).permute(0, -1, 1) + 1, x.permute(1, 2, 0).permute(-1, 0, 1) + 2

    program = rewritten(model, torch.randn(3, 3, 3), by=CollapsePermutePass, form=form)
    assert [node.args[1] for node in find(program, "permute")] == [[2, 1, 0]]


@pytest.mark.parametrize("form", FORMS)
def test_a_shared_permute_stays_for_its_other_reader(form):
    def model(x):
        shared = x.permute(1, 0, 2)
        return shared * 2, shared.permute(1, 0, 2) * 3

    assert count(rewritten(model, torch.randn(2, 3, 4), by=CollapsePermutePass, form=form))["permute"] == 1


def test_a_rewritten_node_keeps_its_source_line_and_annotations():
    program = export(lambda x: x.transpose(0, 1) + 1, torch.randn(2, 3))
    (old,) = find(program, "transpose")
    old.meta["custom"] = {"owner": "test"}
    (new,) = find(apply(program, CanonicalizePermutePass), "permute")
    assert new.meta["stack_trace"] == old.meta["stack_trace"] != ""
    assert new.meta["custom"] == {"owner": "test"}


@pytest.mark.parametrize("index", [0, 1])
def test_a_tagged_permute_is_neither_rewritten_nor_bypassed(index):
    program = export(lambda x: x.permute(1, 0).permute(1, 0) + 1, torch.randn(2, 3))
    tag(program, "permute", index)
    assert not CollapsePermutePass()(program.graph_module).modified
