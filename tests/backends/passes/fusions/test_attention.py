"""Written-out attention, and attention over repeated heads."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import dropout
from torch.nn.functional import scaled_dot_product_attention as sdpa

from pomona.backends.passes import FuseAttentionPass, FuseGroupedHeadsPass

from ..pass_checks import Fn, apply, check, count, export, find, rewritten, tag

SDPA = "scaled_dot_product_attention"
LOWEST = torch.finfo(torch.float32).min


def inputs(length=5, dtype=torch.float32):
    """Query, key, value, and a mask that hides all of one row."""
    hidden = torch.rand(2, 1, 4, length) < 0.3
    hidden[0, :, 2] = True
    return *(torch.randn(2, 3, *shape, dtype=dtype) for shape in ((4, 8), (length, 8), (length, 6))), hidden


def additive(hidden, fill, dtype=torch.float32):
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, fill)


SPELLINGS = {
    "plain": lambda q, k, v, hidden: (q @ k.mT).softmax(-1) @ v,
    "divided": lambda q, k, v, hidden: dropout((q @ k.transpose(2, 3) / math.sqrt(8)).softmax(3), training=False) @ v,
    "scaled_query": lambda q, k, v, hidden: ((q * 0.3) @ k.permute(0, 1, 3, 2)).softmax(-1) @ v,
    "transposed_input": lambda q, k, v, hidden: (q @ k.mT.sin()).softmax(-1) @ v,
    "bmm": lambda q, k, v, hidden: torch.bmm(torch.bmm(q[0], k[0].mT).softmax(-1), v[0]),
    "add_infinity": lambda q, k, v, hidden: (additive(hidden, -math.inf) + 0.3 * (q @ k.mT)).softmax(-1) @ v,
    "add_lowest": lambda q, k, v, hidden: (q @ k.mT + torch.where(hidden, LOWEST, 0.0)).softmax(-1) @ v,
    "add_vector": lambda q, k, v, hidden: (q @ k.mT + v[0, 0, :, 0]).softmax(-1) @ v,
    "fill_infinity": lambda q, k, v, hidden: (q @ k.mT * 0.3).masked_fill(hidden, -math.inf).softmax(-1) @ v,
    "fill_finite": lambda q, k, v, hidden: (q @ k.mT * 0.3).masked_fill(hidden, -1e9).softmax(-1) @ v,
    "where": lambda q, k, v, hidden: torch.where(~hidden, q @ k.mT, LOWEST).softmax(-1) @ v,
    "then_a_view": lambda q, k, v, hidden: ((q.mT.contiguous().mT @ k.mT).softmax(-1) @ k).view(-1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_fuses_and_agrees_on_a_fully_masked_row(name):
    found = count(rewritten(SPELLINGS[name], *inputs(), by=FuseAttentionPass, form="predispatch"))
    assert (found[SDPA], found["softmax"], found["matmul"], found["bmm"]) == (1, 0, 0, 0)


def test_the_key_length_may_be_dynamic():
    model, length = SPELLINGS["fill_infinity"], Dim("s", max=16)
    program = rewritten(model, *inputs(), by=FuseAttentionPass, dynamic=(None, {2: length}, {2: length}, {3: length}))
    assert count(program)[SDPA] == 1
    check(program, model, *inputs(11))


@pytest.mark.parametrize("has_dead_row", [False, True])
@pytest.mark.parametrize("kind", ["fill", "add"])
def test_a_constant_mask_needs_a_repair_only_for_a_dead_row(kind, has_dead_row):
    def function(m, q, k, v):
        scores = q @ k.mT
        return (scores.masked_fill(m.mask, -math.inf) if kind == "fill" else scores + m.mask).softmax(-1) @ v

    hidden = torch.ones(4, 5, dtype=torch.bool).triu(0 if has_dead_row else 1)
    model = Fn(function, mask=hidden if kind == "fill" else additive(hidden, -math.inf))
    program = rewritten(model, *inputs()[:3], by=(FuseAttentionPass, FuseGroupedHeadsPass))
    assert (count(program)[SDPA], count(program)["masked_fill"]) == (1, has_dead_row)


def test_half_precision_with_a_float32_softmax_is_as_close_as_eager():
    def model(q, k, v, hidden):
        scores = (q @ k.mT * 0.3).masked_fill(hidden, torch.finfo(q.dtype).min)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    *tensors, hidden = inputs(dtype=torch.bfloat16)
    program = apply(export(model, *tensors, hidden), FuseAttentionPass)
    exact = model(*(each.float() for each in tensors), hidden)
    assert count(program)[SDPA] == 1
    assert (program.module()(*tensors, hidden) - exact).norm() <= (model(*tensors, hidden) - exact).norm()


NEAR_MISSES = {
    "other_axis": lambda q, k, v, hidden: (q @ k.mT).softmax(-2) @ v,
    "capped": lambda q, k, v, hidden: (q @ k.mT).tanh().softmax(-1) @ v,
    "weights_returned": lambda q, k, v, hidden: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
    "live_dropout": lambda q, k, v, hidden: dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    "mild_fill": lambda q, k, v, hidden: (q @ k.mT).masked_fill(hidden, -3.0).softmax(-1) @ v,
    "learned_scale": lambda q, k, v, hidden: (q @ k.mT * v[0, 0, 0, 0]).softmax(-1) @ v,
    "mask_adds_an_axis": lambda q, k, v, hidden: (q @ k.mT + hidden[:, None].float()).softmax(-1) @ v,
    "boolean_added": lambda q, k, v, hidden: (q @ k.mT + hidden).softmax(-1) @ v,
    "rounded_scores": lambda q, k, v, hidden: (q @ k.mT).half().softmax(-1).float() @ v,
    "broadcast_keys": lambda q, k, v, hidden: (q @ k[0].mT).softmax(-1) @ v,
    "mask_rounds_half_scores": lambda q, k, v, hidden: (
        (q.half() @ k.half().mT + torch.where(hidden, -1e4, 0.0).half()).softmax(-1) @ v.half()
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_attention(name):
    assert not FuseAttentionPass()(export(NEAR_MISSES[name], *inputs(), form="predispatch").graph_module).modified


def repeat_kv(x, times):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, times, length, width).reshape(batch, heads * times, length, width)


def tile_kv(x, times):
    batch, heads, length, width = x.shape
    return x[:, None].expand(batch, times, heads, length, width).reshape(batch, heads * times, length, width)


def grouped(repeat, other=None):
    def model(q, k, v):
        times = q.shape[1] // k.shape[1]
        return sdpa(q, repeat(k, times), (other or repeat)(v, times), is_causal=True, scale=0.3)

    return model


def heads(shared):
    return torch.randn(2, 4, 5, 8), torch.randn(2, shared, 5, 8), torch.randn(2, shared, 5, 8)


@pytest.mark.parametrize(
    ("repeat", "shared"),
    [
        (repeat_kv, 2),
        (repeat_kv, 1),
        (lambda x, times: x.repeat_interleave(times, 1), 2),
        (lambda x, times: x.expand(-1, times, -1, -1), 1),
        (lambda x, times: x.flatten().view(2, 2, 1, 5, 8).expand(-1, -1, times, -1, -1).flatten(1, 2), 2),
    ],
)
def test_repeated_heads_become_grouped_heads(repeat, shared):
    (node,) = find(rewritten(grouped(repeat), *heads(shared), by=FuseGroupedHeadsPass, form="predispatch"), SDPA)
    assert node.kwargs["enable_gqa"]
    assert [each.meta["val"].shape[1] for each in node.args[:3]] == [4, shared, shared]


@pytest.mark.parametrize(
    "model",
    [
        grouped(tile_kv),
        grouped(repeat_kv, tile_kv),
        grouped(lambda x, times: x.repeat(1, times, 1, 1)),
        grouped(lambda x, times: x[:, :, :, None].expand(-1, -1, -1, times, -1).reshape(2, 4, 5, 8)),
    ],
)
def test_heads_in_another_order_stay_repeated(model):
    assert not FuseGroupedHeadsPass()(export(model, *heads(2), form="predispatch").graph_module).modified


def test_a_tagged_repeat_stays():
    program = export(grouped(repeat_kv), *heads(2), form="predispatch")
    tag(program, "expand")
    assert not FuseGroupedHeadsPass()(program.graph_module).modified
