"""Operators that change nothing, and the copies that only seem to."""

import pytest
import torch
from torch.export import Dim

from pomona.backends.passes import RemoveNoOpsPass

from ..pass_checks import FORMS, Fn, aten, check, count, rewritten

every_form = pytest.mark.parametrize("form", FORMS)


@every_form
def test_every_kind_of_no_op_goes(form):
    def model(x):
        y = aten.alias(x).clone().to(torch.float32, copy=True).view(2, 3).permute(0, -1).expand(2, 3)
        return torch.nn.functional.dropout(aten.slice(y, 1, -9, 9), training=False).sin()

    assert count(rewritten(model, torch.randn(2, 3), by=RemoveNoOpsPass, form=form)) == {"sin": 1}


@every_form
def test_an_operator_that_keeps_only_the_shape_stays(form):
    program = rewritten(lambda x: x.permute(1, 0).sin().flip(0), torch.randn(3, 3), by=RemoveNoOpsPass, form=form)
    assert count(program) == {"permute": 1, "sin": 1, "flip": 1}


def test_a_slice_that_is_whole_only_for_the_example_stays():
    def model(x):
        return x[:4].sin()

    program = rewritten(model, torch.randn(4), by=RemoveNoOpsPass, dynamic=({0: Dim.AUTO},))
    check(program, model, torch.randn(7), exact=True)


def writes_the_clone(x):
    y = x.sin()
    y.clone().view(-1).add_(1)
    return y + 1


def writes_the_source(x):
    saved = x.clone()
    x[0].mul_(2)
    return saved + x


def writes_through_dropout(x):
    saved = x.clone()
    torch.nn.functional.dropout(x, training=False).add_(1)
    return saved + x


def writes_in_a_submodule(x):
    saved = x.clone()
    with torch.no_grad():
        x.add_(1)
    return saved + x


def reads_the_storage(x):
    return x[1:].clone().as_strided((2,), (1,), 0) + 1


@pytest.mark.parametrize(
    "model", [writes_the_clone, writes_the_source, writes_through_dropout, writes_in_a_submodule, reads_the_storage]
)
def test_a_clone_that_guards_memory_stays(model):
    assert count(rewritten(model, torch.randn(2, 3), by=RemoveNoOpsPass, form="predispatch"))["clone"] == 1


def test_a_clone_after_the_last_write_goes():
    program = rewritten(lambda x: x.sin().add_(1).clone().cos(), torch.randn(3), by=RemoveNoOpsPass, form="predispatch")
    assert count(program)["clone"] == 0


@every_form
def test_outputs_share_no_memory_with_inputs_buffers_or_each_other(form):
    def function(m, x):
        y = x.sin()
        return x.clone(), x.clone().clone().view(-1), m.state.clone(), y, y.clone()

    x = torch.randn(2, 2)
    program = rewritten(Fn(function, state=torch.ones(2)), x, by=RemoveNoOpsPass, form=form)
    tensors = [x, program.state_dict["state"], *program.module()(x)]
    assert len({each.data_ptr() for each in tensors}) == len(tensors)


@every_form
def test_a_returned_clone_of_an_intermediate_goes_and_the_signature_holds(form):
    program = rewritten(lambda x: x.sin().clone(), torch.randn(3), by=RemoveNoOpsPass, form=form)
    assert count(program) == {"sin": 1}
    assert program.graph_signature.user_outputs == (program.graph.output_node().args[0][0].name,)


@every_form
@pytest.mark.parametrize("channels", [1, 3])
def test_a_change_of_memory_format_stays(form, channels):
    def model(x):
        return x.clone(memory_format=torch.channels_last).sin()

    program = rewritten(model, torch.randn(2, channels, 4, 4), by=RemoveNoOpsPass, form=form)
    assert count(program)["clone"] == 1


def test_the_body_of_a_condition_is_rewritten_too():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.clone().sin(), lambda x: x.clone(), (x,))

    program = rewritten(model, torch.ones(3), by=RemoveNoOpsPass, form="predispatch")
    assert [count(body)["clone"] for body in program.graph_module.children()] == [0, 1]
