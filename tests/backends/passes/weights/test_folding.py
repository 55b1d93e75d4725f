"""Evaluating constants at lowering."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

from pomona.backends.passes import FoldConstantsPass, RemoveNoOpsPass

from ..pass_checks import FORMS, Fn, check, count, export, parameter, rewritten, stored_bytes, tag


def with_weight(function, size=32):
    return Fn(function, w=parameter(size, size), packed=torch.randint(-8, 8, (size, size), dtype=torch.int8))


@pytest.mark.parametrize("form", FORMS[1:])
def test_arithmetic_on_a_weight_is_done_once_and_replaces_the_weight(form):
    model = Fn(lambda m, x: x @ (1 + m.w.double() * 2).float().t() + torch.arange(32).sin(), w=parameter(32, 32))
    program = rewritten(model, torch.randn(3, 32), by=FoldConstantsPass, form=form)
    assert count(program).total() == 2
    assert "w" not in program.state_dict
    assert stored_bytes(program) == 33 * 32 * 4


def test_weight_norm_folds_though_it_reads_its_weight_twice():
    model = with_weight(lambda m, x: x @ (m.w / m.w.norm(dim=1, keepdim=True)))
    assert count(rewritten(model, torch.randn(3, 32), by=FoldConstantsPass)) == {"matmul": 1}


@pytest.mark.parametrize(("length", "folds"), [(4096, True), (16384, False)])
def test_only_a_short_vector_is_stored_wider(length, folds):
    model = Fn(lambda m, x: x * (1 + m.w.float()), w=parameter(length, dtype=torch.half))
    assert (count(rewritten(model, torch.randn(length), by=FoldConstantsPass)) == {"mul": 1}) == folds


def test_a_slice_does_not_keep_the_bytes_that_it_cut_away():
    program = rewritten(Fn(lambda m, x: x + m.w[:2], w=parameter(32, 4)), torch.randn(4), by=FoldConstantsPass)
    assert stored_bytes(program) == 2 * 4 * 4


def dequantized(m, x):
    return x @ torch.ops.torchao.dequantize_affine(
        m.packed, [1, x.shape[-1]], m.w.new_ones(len(m.w), 1), None, torch.int8
    )


STAYS = {
    "random": lambda m, x: x + torch.rand_like(m.w)[0] * 2,
    "expand": lambda m, x: x * torch.ones(1).expand(x.shape),
    "full": lambda m, x: x + torch.full(x.shape, 2.0),
    "long_range": lambda m, x: x[:, :1] + torch.arange(1000).sin(),
    "second_copy": lambda m, x: x @ m.w + x @ (m.w * 2),
    "unpacked_by_hand": lambda m, x: x @ (m.packed.float() * 0.1),
    "dequantize": dequantized,
    "returned": lambda m, x: (x + 1, m.w * 2),
}


@pytest.mark.parametrize("size", [4, 32])
@pytest.mark.parametrize("name", STAYS)
def test_what_is_random_or_would_grow_the_program_stays(name, size):
    program = export(with_weight(STAYS[name], size), torch.randn(3, size), form="predispatch")
    assert not FoldConstantsPass()(program).modified


@pytest.mark.parametrize("form", FORMS)
def test_a_mutated_buffer_is_no_constant(form):
    def function(m, x):
        result = x + m.total.sin()
        m.total.add_(x)
        return result

    assert not FoldConstantsPass()(export(Fn(function, total=torch.ones(3)), torch.randn(3), form=form)).modified


def test_a_value_that_is_written_later_is_not_stored():
    model = Fn(lambda m, x: (m.w * 2).add_(x) + 1, w=torch.ones(3))
    assert not FoldConstantsPass()(export(model, torch.randn(3), form="predispatch")).modified


def test_a_dynamic_range_stays():
    program = export(lambda x: x + torch.arange(x.shape[0]) * 2, torch.randn(3), dynamic=({0: Dim("n", max=9)},))
    assert not FoldConstantsPass()(program).modified


def test_a_tagged_node_and_what_follows_it_stay():
    program = export(Fn(lambda m, x: x + m.w.sin().cos(), w=parameter(3)), torch.randn(3))
    tag(program, "sin")
    assert not FoldConstantsPass()(program).modified


def test_different_derivations_of_one_weight_get_different_names():
    weight, x = parameter(3), torch.randn(3)
    models = [Fn(lambda m, x, factor=factor: x + m.w * factor, w=weight) for factor in (2, 3, 2)]
    first, second, third = (list(rewritten(model, x, by=FoldConstantsPass).constants) for model in models)
    assert first == third != second


def test_the_pass_fits_transform_passes():
    model, x = nn.Linear(32, 32), torch.randn(3, 32)
    edge = to_edge_transform_and_lower(export(model, x), transform_passes=[RemoveNoOpsPass(), FoldConstantsPass()])
    assert count(edge.exported_program()) == {"addmm": 1}
    check(edge.exported_program(), model, x)
    assert len(edge.to_executorch().buffer) < 1.5 * model.weight.nbytes
