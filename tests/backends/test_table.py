"""Operator tables, and the reasons that they give."""

import copy
import json
import pickle

import pytest
import torch
from harness import export, partitioner

import pomona
from pomona.backends.reasons import Kind, Reason
from pomona.backends.table import OperatorTable

aten = torch.ops.aten


@pytest.mark.parametrize("declare", ["lowering", "decomposition"])
def test_an_entry_hides_another_only_if_it_says_so(declare):
    table = OperatorTable("Ours")
    getattr(table, declare)(aten.neg)(abs)
    with pytest.raises(pomona.PomonaError, match=r"Ours already has an entry for aten\.neg\.default"):
        getattr(table, declare)(aten.neg.default)(abs)
    getattr(table, declare)(aten.neg.default, replaces=True)(abs)


def test_a_shared_decomposition_is_not_hidden_silently():
    shared = OperatorTable("Shared")
    shared.decomposition(aten.neg)(abs)
    with pytest.raises(pomona.PomonaError, match="already has an entry"):
        OperatorTable("Ours", shared=shared).decomposition(aten.neg)(abs)


def test_a_reason_keeps_its_kind_in_a_copy_and_is_stored_as_text():
    reason = Reason(Kind.EMPTY, "it is empty")
    assert copy.deepcopy(reason).kind == pickle.loads(pickle.dumps(reason)).kind == Kind.EMPTY
    assert json.dumps(reason) == '"it is empty"'


def test_a_refusal_has_the_kind_of_its_cause():
    def model(x, i):
        return x.double().sin(), i * i, torch.rand(3), x.tanh()

    _, plan = partitioner("coreai", exclude=aten.tanh).prepare(export(model, [torch.ones(3), torch.arange(3)]))
    assert {refusal.kind for refusal in plan.refusals} == {Kind.FLOAT64, Kind.INT64, Kind.RANDOM, Kind.EXCLUDED}
