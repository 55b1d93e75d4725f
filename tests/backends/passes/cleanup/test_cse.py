"""Merging equal computations."""

import pytest
import torch

from pomona.backends.passes import CSEPass

from ..pass_checks import FORMS, Fn, apply, aten, count, export, rewritten, tag

every_form = pytest.mark.parametrize("form", FORMS)


@every_form
def test_equal_chains_and_their_results_merge(form):
    def model(x):
        return x.sin().topk(2)[0] + x.sin().topk(2, -1)[0] * aten.topk(x.sin(), 2, largest=True)[1]

    found = count(rewritten(model, torch.randn(5), by=CSEPass, form=form))
    assert (found["sin"], found["topk"], found["getitem"]) == (1, 1, 2)


@pytest.mark.parametrize("form", ["predispatch", "functional"])
def test_literals_that_python_calls_equal_differ(form):
    def model(flags, x):
        sums = [(flags + one).neg() if one is not True else (flags + one).logical_not() for one in (1, 1.0, True)]
        return *sums, (x * 0.0).reciprocal(), (x * -0.0).reciprocal()

    found = count(rewritten(model, torch.tensor([True, False]), torch.ones(2), by=CSEPass, form=form))
    assert (found["add"], found["mul"]) == (3, 2)


@torch.library.custom_op("pomona_tests::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


@pytest.mark.parametrize("draw", [torch.rand_like, torch.bernoulli, torch.nn.functional.dropout, noise])
def test_random_operators_stay(draw):
    program = export(lambda x: draw(x) - draw(x), torch.full((4,), 0.5), form="predispatch")
    assert not CSEPass()(program.graph_module).modified


def test_attention_without_dropout_is_not_random():
    attend = torch.nn.functional.scaled_dot_product_attention
    program = rewritten(lambda x: attend(x, x, x) + attend(x, x, x), torch.randn(1, 2, 3, 4), by=CSEPass)
    assert count(program)["scaled_dot_product_attention"] == 1


def test_reads_on_either_side_of_a_write_stay():
    def model(x):
        before = x.sin()
        x.view(-1).add_(1).add_(1)
        return before + x.sin() + x.sin()

    found = count(rewritten(model, torch.randn(2, 2), by=CSEPass, form="predispatch"))
    assert (found["sin"], found["add_"]) == (2, 2)


def test_a_result_that_is_written_later_stays_apart():
    program = rewritten(lambda x: x.sin() + x.sin().mul_(2), torch.randn(3), by=CSEPass, form="predispatch")
    assert count(program)["sin"] == 2


def test_batch_norm_in_training_counts_as_a_write():
    def function(m, x):
        first, second = (torch.nn.functional.batch_norm(x, m.mean, m.var, training=True) for _ in range(2))
        return first + second

    program = export(Fn(function, mean=torch.zeros(3), var=torch.ones(3)), torch.randn(4, 3), form="predispatch")
    assert not CSEPass()(program.graph_module).modified


@every_form
def test_two_outputs_stay_two_tensors(form):
    x = torch.randn(2, 2)
    first, second = rewritten(lambda x: (x.relu(), x.relu().view(4)), x, by=CSEPass, form=form).module()(x)
    assert first.data_ptr() != second.data_ptr()


def test_each_data_dependent_size_keeps_its_own_node():
    program = rewritten(lambda x: x.nonzero().sum() + x.nonzero().float().sum(), torch.tensor([1, 0, 2]), by=CSEPass)
    defined = {symbol for node in program.graph.nodes for symbol in node.meta.get("unbacked_bindings") or ()}
    used = {node.meta["val"].shape[0].node.expr for node in program.graph.nodes if node.name.startswith("nonzero")}
    assert used <= defined


@pytest.mark.parametrize("index", [0, 1])
def test_a_tagged_node_merges_with_nothing(index):
    program = export(lambda x: x.sin() + x.sin(), torch.randn(3))
    tag(program, "sin", index)
    assert count(apply(program, CSEPass))["sin"] == 2
