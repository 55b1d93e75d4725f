"""Tracing each distinct call once gives what tracing the whole program gives."""

import copy
from collections import Counter

import pytest
import torch
from harness import Function, assert_same, export
from torch import nn, randn
from torch.export import Dim, ExportedProgram, default_decompositions

from pomona.backends.fallback.rules import drop_metadata_check
from pomona.backends.passes.engine import apply_required
from pomona.backends.tracing import distinct
from pomona.backends.tracing.isolation import isolated


def repeated(layer, times=4):
    def run(m, x):
        for _ in range(times):
            x = layer(m, x)
        return x

    return Function(run, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), total=randn(4), last=randn(4))


def through_a_view(m, x):
    y = x * 2
    y[:, 0].add_(1)
    return y


def seen_by_an_older_view(m, x):
    y = x * 2
    row = y[0]
    return y.relu_() + row


def without_gradients(m, x):
    with torch.no_grad():
        scale = m.total.cos()
    return x * scale


SPLICED = {
    "layers": lambda m, x: nn.functional.silu(m.norm(m.linear(x))).view(-1, 2, 2).mT.reshape(-1, 4),
    "in place": lambda m, x: m.linear(x).relu_().mul_(x).add_(1),
    "state": lambda m, x: x * m.last + m.total.add_(x[0]) + m.last.copy_(x[1]),
    "numbers that Python calls equal": lambda m, x: x + x.long().square() * 1 + x.long().square() * 1.0 / 3,
    "one operand twice": lambda m, x: torch.stack([x, x]).sum(0) * torch.stack([x, x.sin()]).std(0),
    "items": lambda m, x: x.chunk(2, 1)[0].repeat(1, 2) + x.chunk(2, 1)[1].repeat(1, 2),
    "literals": lambda m, x: x * torch.tensor([1.0, 2, 3, 4]),
    "a body": without_gradients,
}
WHOLE = {
    "a write through a view": through_a_view,
    "a write that an older view sees": seen_by_an_older_view,
    "a write to an input": lambda m, x: x.add_(1).square(),
    "a size from the data": lambda m, x: x + x[x > 0].square().sum(),
    "a reader of the storage": lambda m, x: x.square() + x[1].as_strided([4], [1], 0),
}


def operators(program):
    """Without the copies and aliases that change nothing, which later passes drop."""
    names = (str(node.target) for node in program.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor))
    return Counter(name for name in names if name.startswith("aten") and name.split(".")[1] not in ("alias", "copy"))


@pytest.mark.parametrize("name", [*SPLICED, *WHOLE])
def test_it_equals_the_whole_trace(name, monkeypatch):
    model, x = repeated({**SPLICED, **WHOLE}[name]).eval(), randn(3, 4)
    exported = export(copy.deepcopy(model), [x], [{0: Dim("n", min=2, max=8)}])
    expected = isolated(exported).run_decompositions(default_decompositions())
    traced, run = [], ExportedProgram.run_decompositions
    monkeypatch.setattr(ExportedProgram, "run_decompositions", lambda p, table: traced.append(p) or run(p, table))

    program = isolated(exported)
    apply_required(program, drop_metadata_check)
    result = distinct.run_decompositions(program, dict(default_decompositions().items()))
    assert (program in traced) == (name in WHOLE)
    assert operators(result) == operators(expected)
    assert [*result.graph_signature.buffers_to_mutate.values()] == [
        *expected.graph_signature.buffers_to_mutate.values()
    ]
    result.validate()
    module = result.module()
    for x in (randn(3, 4), randn(5, 4)):
        assert_same(module(x.clone()), model(x.clone()))
