"""Attention over a KV cache equals eager, and reads only the filled part, for the same masks on both backends."""

import copy

import torch
import torch.nn.functional as F
from harness import Function, Rejected, assert_same, check, export, lower, on_both
from torch import arange, randn, tensor
from torch.export import Dim

from pomona.backends import passes
from pomona.backends.fx.fused_ops import CACHED_ATTENTION

SLOTS = 300
READ_AT_MOST = {"mlx": 64, "coreai": 256}  # Slots, for positions below 64. Core AI reads at least 256.
BOUNDED = {
    "up to": lambda m, slots, at: slots <= at[:, None],
    "before": lambda m, slots, at: at.view(1, 1, -1, 1) > slots[None, None],
    "not after": lambda m, slots, at: ~(slots > at[:, None])[None, None].expand(1, 4, -1, -1),
    "ahead": lambda m, slots, at: slots + 0 <= at[:, None] + 3,
    "window": lambda m, slots, at: (slots > at[:, None] - 5) & (at[:, None] >= slots),
    "chunks": lambda m, slots, at: (slots >= at[:, None] // 8 * 8) & (slots <= at[:, None]),
    "padding": lambda m, slots, at: ((slots <= at[:, None])[None] & m.present[None, None])[:, None],
    "from a start": lambda m, slots, at: slots <= (at[0] + arange(at.shape[0]))[:, None],
    "from a counter": lambda m, slots, at: slots <= (m.count + arange(at.shape[0]))[:, None],
    "table": lambda m, slots, at: m.causal[None, None, at],
    "banded table": lambda m, slots, at: m.band[at],
}
UNBOUNDED = {
    "from": lambda m, slots, at: slots >= at[:, None],
    "either": lambda m, slots, at: (slots <= at[:, None]) | (slots > 290),
    "shifted slots": lambda m, slots, at: arange(-40, SLOTS - 40) <= at[:, None],
    "reversed slots": lambda m, slots, at: slots.flip(0) <= at[:, None],
    "turned table": lambda m, slots, at: m.causal.T[at],
}
LENGTH = Dim("n", min=1, max=8)
DYNAMIC = [{2: LENGTH}, {0: LENGTH}]


def attending(masks):
    def step(m, x, at):
        m.cache[:, :, at] = x[:, ::2]
        shown = {name: mask(m, arange(SLOTS), at) for name, mask in masks.items()}
        m.count.add_(at.shape[0])
        attend = F.scaled_dot_product_attention
        return {name: attend(x, m.cache, m.cache * 2, mask, enable_gqa=True) for name, mask in shown.items()}

    causal = torch.ones(SLOTS, SLOTS, dtype=torch.bool).tril()
    tables = {"causal": causal, "band": causal.triu(-3), "present": arange(SLOTS) % 3 > 0}
    return Function(step, cache=randn(1, 2, SLOTS, 8), count=tensor(0), **tables)


def calls(*positions):
    return [(randn(1, 4, len(at), 8), tensor(at)) for at in positions]


@on_both
def test_attention_over_a_cache_equals_eager(backend):
    positions = [0, 1, 2], [3, 4], [63], [64], [65, 66, 67], [130, 3], [2, 1, 0], [-1], [-1, 0], [299], [0]
    check(backend, attending(BOUNDED | UNBOUNDED), *calls(*positions), Rejected(*calls([SLOTS])), dynamic=DYNAMIC)


@on_both
def test_the_rest_of_the_cache_is_not_read(backend):
    clean = attending(BOUNDED)
    model = copy.deepcopy(clean)
    model.cache[:, :, READ_AT_MOST[backend] :] = torch.nan  # One look at this part would spoil the result.
    loaded = lower(backend, export(model, *calls([0, 1, 2]), DYNAMIC)).load()
    for inputs in calls([0, 1], [60]):
        assert_same(loaded(*inputs), clean(*inputs))


def test_no_mask_of_the_whole_cache_is_left():
    def written_out(m, x, at):
        m.cache.index_copy_(2, at, x)
        return (x @ m.cache.mT).masked_fill(arange(SLOTS) > at[:, None], -torch.inf).softmax(-1) @ m.cache

    exact = {name: mask for name, mask in BOUNDED.items() if name != "banded table"}
    for model, count in ((attending(exact), len(exact)), (Function(written_out, cache=randn(1, 4, SLOTS, 8)), 1)):
        program = export(model, *calls([0, 1, 2])).run_decompositions({})
        passes.fuse(program, [passes.FuseAttentionPass(), passes.FuseCachedAttentionPass()])
        assert len(program.graph.find_nodes(op="call_function", target=CACHED_ATTENTION)) == count
        shapes = [getattr(node.meta.get("val"), "shape", ()) for node in program.graph.nodes]
        assert not any(shape[-2:] == (3, SLOTS) for shape in shapes)


def capped_or_sunk(m, x, at):
    m.cache.index_copy_(2, at, x[:, ::2])
    shown, keys = arange(SLOTS) <= at[:, None], m.cache.repeat_interleave(2, 1)

    def attend(cap, sinks, scale):
        scores = x @ keys.transpose(-1, -2) * scale
        scores = torch.where(shown, (scores / cap).tanh() * cap if cap else scores, -torch.inf)
        if sinks is None:
            return scores.softmax(-1) @ keys
        return torch.cat([scores, sinks.expand(1, 4, x.shape[2], 1)], -1).softmax(-1)[..., :-1] @ keys

    return attend(2.0, None, 0.3), attend(None, m.sinks, 0.4), attend(2.0, m.sinks, 0.5)


def followed_by_more(m, x, at):
    keys, numbers = torch.cat([m.cache.index_copy_(2, at, x[:, ::2]), x[:, 1::2]], 2), arange(SLOTS + at.shape[0])
    shown = (numbers <= at[:, None] + 1) & (numbers % 3 != 1)
    return F.scaled_dot_product_attention(x, keys, keys, shown, enable_gqa=True)


@on_both
def test_a_soft_cap_and_sinks_read_only_the_filled_part(backend):
    clean = Function(capped_or_sunk, cache=randn(1, 2, SLOTS, 8), sinks=randn(4, 1, 1))
    model = copy.deepcopy(clean)
    model.cache[:, :, READ_AT_MOST[backend] :] = torch.nan
    loaded = lower(backend, export(model, *calls([0, 1, 2]), DYNAMIC)).load()
    for inputs in calls([0, 1], [2], [60, 7, 8]):
        assert_same(loaded(*inputs), clean(*inputs))


@on_both
def test_other_keys_may_follow_the_cache(backend):
    model = Function(followed_by_more, cache=randn(1, 2, SLOTS, 8))
    program = export(model, *calls([0, 1, 2]), DYNAMIC).run_decompositions({})
    passes.fuse(program, [passes.FuseCachedAttentionPass()])
    assert program.graph.find_nodes(op="call_function", target=CACHED_ATTENTION)
    check(backend, model, *calls([0, 1, 2], [298], [299], [298, 299]), dynamic=DYNAMIC)


def test_keys_that_are_no_buffer_are_left_alone():
    def attend(x, at, keys):
        return F.scaled_dot_product_attention(x, keys, keys, arange(SLOTS) <= at[:, None])

    program = export(attend, [*calls([0, 1, 2])[0], randn(1, 4, SLOTS, 8)]).run_decompositions({})
    assert not passes.fuse(program, [passes.FuseCachedAttentionPass()])
