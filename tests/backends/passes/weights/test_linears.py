"""Joining linear layers that read one input."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

from pomona.backends.passes import FuseSiblingLinearsPass
from pomona.errors import PomonaError

from ..pass_checks import Fn, apply, check, count, export, rewritten, stored_bytes, tag


def projections(function=lambda m, x: (m.q(x).view(-1), m.k(x), m.v(x))):
    return Fn(function, q=nn.Linear(64, 8), k=nn.Linear(64, 4, bias=False), v=nn.Linear(64, 2))


def test_three_projections_become_one_and_each_weight_is_stored_once():
    model = projections()
    program = rewritten(model, torch.randn(3, 64), by=FuseSiblingLinearsPass, dynamic=({0: Dim("n", max=9)},))
    assert (count(program)["linear"], count(program)["split_with_sizes"]) == (1, 1)
    assert (list(program.state_dict), stored_bytes(program)) == ([], 14 * 65 * 4)
    check(program, model, torch.randn(7, 64))


def test_the_users_program_and_weights_stay_as_they_were():
    model, x = projections(), torch.randn(3, 64)
    original, weights = export(model, x, form="predispatch"), copy.deepcopy(model.state_dict())
    apply(original.run_decompositions({}), FuseSiblingLinearsPass)
    torch.testing.assert_close(original.state_dict, weights, rtol=0, atol=0, check_device=False)
    assert not original.constants
    check(original, model, x, exact=True)


def test_two_methods_get_the_same_names_and_bytes():
    model = projections()
    first, second = (apply(export(model, torch.randn(rows, 64)), FuseSiblingLinearsPass) for rows in (1, 3))
    assert len(first.constants) == 2
    torch.testing.assert_close(first.constants, second.constants, rtol=0, atol=0)


@pytest.mark.parametrize("mapping", [MappingType.SYMMETRIC, MappingType.ASYMMETRIC])
def test_quantized_weights_join_and_stay_packed(mapping):
    model, x = projections(), torch.randn(3, 64)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32), mapping), lambda _, name: name in ("q", "k"))
    quantize_(model, IntxWeightOnlyConfig(torch.int8, PerGroup(32), mapping), lambda _, name: name == "v")
    program = export(model, x)
    before = stored_bytes(program)
    check(apply(program, FuseSiblingLinearsPass), model, x)
    assert count(program)["linear"] == count(program)["dequantize_affine"] == 2
    assert stored_bytes(program) == before + 4 * 4  # The zeros for the missing bias.


def test_a_layer_that_runs_twice_is_joined_both_times_on_one_weight():
    model = projections(lambda m, x: [(m.q(each), m.k(each), m.v(each)) for each in (x, x.sin())])
    before = stored_bytes(export(model, torch.randn(3, 64), form="predispatch"))
    program = rewritten(model, torch.randn(3, 64), by=FuseSiblingLinearsPass, form="predispatch")
    assert (count(program)["linear"], stored_bytes(program)) == (2, before + 4 * 4)


def tied():
    model = projections(lambda m, x: (m.q(x), m.k(x), m.v(x), m.twin(x.sin())))
    model.twin = nn.Linear(64, 4, bias=False)
    model.twin.weight = model.k.weight
    return model


@pytest.mark.parametrize(
    ("model", "linears"),
    [
        (lambda: projections(lambda m, x: (m.q(x), m.k(x), m.v(x), m.k.weight.sum())), 2),
        (lambda: projections(lambda m, x: (m.q(x), m.k(x.sin()), m.v(x))), 2),
        (lambda: projections(lambda m, x: (m.q(x), nn.functional.linear(x, x), m.v(x))), 2),
        (lambda: projections(lambda m, x: (m.q(x), m.k(x), m.v(x), m.k(x.sin()))), 3),
        (lambda: projections(lambda m, x: (m.q(x), m.k(x), m.v(x), m.k(x))), 3),
        (tied, 3),
    ],
)
def test_a_linear_with_a_shared_or_live_weight_or_another_input_stays_apart(model, linears):
    program = rewritten(model(), torch.randn(3, 64), by=FuseSiblingLinearsPass, form="predispatch")
    assert count(program)["linear"] == linears


@pytest.mark.parametrize("form", ["predispatch", "functional"])
def test_a_weight_that_the_model_updates_stays_apart(form):
    def function(m, x):
        results = m.q(x), nn.functional.linear(x, m.memory)
        m.memory.copy_(x)
        return results

    program = export(Fn(function, q=nn.Linear(4, 4), memory=torch.ones(3, 4)), torch.randn(3, 4), form=form)
    assert not FuseSiblingLinearsPass()(program).modified


def test_a_tagged_linear_stays_apart():
    program = export(projections(), torch.randn(3, 64), form="predispatch")
    tagged = tag(program, "linear")
    assert count(apply(program, FuseSiblingLinearsPass))["linear"] == 2
    assert tagged in list(program.graph.nodes)


def test_a_bare_graph_module_is_a_clear_error():
    with pytest.raises(PomonaError, match="Call it on the ExportedProgram"):
        FuseSiblingLinearsPass()(export(torch.sin, torch.randn(3), form="predispatch").graph_module)
