"""Attention over a KV cache reads only its filled part."""

import re

import pytest
import torch
import torch.nn.functional as F
from coreai_samples import CACHE_LENGTH, cache_calls, cache_model, lower_cache_model, manifests, program_text
from harness import Function, assert_same, check
from torch import randn, tensor
from torch.export import Dim

SHOWN = {
    "up to": lambda m, slots, at: slots <= at[:, None],
    "before": lambda m, slots, at: at.view(1, 1, -1, 1) > slots[None, None],
    "window": lambda m, slots, at: (slots > at[:, None] - 5) & (at[:, None] >= slots),
    "table": lambda m, slots, at: m.causal[None, None, at],
}
NOT_BOUNDED = {
    "from": lambda m, slots, at: slots >= at[:, None],
    "either": lambda m, slots, at: (slots <= at[:, None]) | (slots > 90),
    "ahead": lambda m, slots, at: slots <= at[:, None] + 40,
    "shifted slots": lambda m, slots, at: torch.arange(-40, CACHE_LENGTH - 40) <= at[:, None],
    "reversed slots": lambda m, slots, at: slots.flip(0) <= at[:, None],
    "upper table": lambda m, slots, at: m.upper[at],
    "turned table": lambda m, slots, at: m.causal.T[at],
}


def extents(lowered):
    return [variant.extents for variant in manifests(lowered)[0].variants]


@pytest.mark.parametrize("name", [*SHOWN, *NOT_BOUNDED])
def test_attention_over_a_cache_equals_eager(name):
    def step(m, x, at):
        m.cache[:, :, at] = x[:, ::2]
        mask = (SHOWN | NOT_BOUNDED)[name](m, torch.arange(CACHE_LENGTH), at)
        return F.scaled_dot_product_attention(x, m.cache, m.cache * 2, mask, enable_gqa=True)

    causal = torch.ones(CACHE_LENGTH, CACHE_LENGTH, dtype=torch.bool).tril()
    model = Function(step, cache=randn(1, 2, CACHE_LENGTH, 8), causal=causal, upper=~causal)
    calls = [(randn(1, 4, len(at), 8), tensor(at)) for at in ([0, 1, 2], [31], [32], [33], [64, 3], [-1], [99], [0])]
    length = Dim("n", min=1, max=8)
    lowered = check("coreai", model, *calls, dynamic=[{2: length}, {0: length}])
    assert [len(each) for each in extents(lowered)] == [name in SHOWN]


def test_the_rest_of_the_cache_is_not_read_and_no_head_is_repeated():
    model = cache_model()
    model.cache[:, :, 32:] = torch.nan  # One look at this part would spoil the result.
    lowered, clean = lower_cache_model(model), cache_model()
    loaded = lowered.load()
    for inputs in cache_calls([0, 1], [31]):
        assert_same(loaded(*inputs), clean(*inputs))
    composite = program_text(lowered).partition("graph @main")[0]
    assert 'tensor<1x2x?x8xf32> {coreai.name = "key"}' in composite
    assert not re.search(r"broadcast_(to|in_dims)", composite)


def test_a_function_with_static_shapes_keeps_them():
    lowered = lower_cache_model(cache_model(), input_enumerations=[{2: [1, 2]}, None])
    assert extents(lowered) == [[], []]
    assert "?" not in program_text(lowered)
