"""Core AI's functions are told how much of a KV cache is filled."""

import re

from coreai_samples import cache_model, lower_cache_model, manifests, program_text


def test_the_composite_gets_the_filled_part_and_no_head_is_repeated():
    composite = program_text(lower_cache_model(cache_model())).partition("graph @main")[0]
    assert 'tensor<1x2x?x8xf32> {coreai.name = "key"}' in composite
    assert not re.search(r"broadcast_(to|in_dims)", composite)


def test_a_function_with_static_shapes_keeps_them():
    lowered = lower_cache_model(cache_model(), input_enumerations=[{2: [1, 2]}, None])
    assert not any(variant.extents for variant in manifests(lowered)[0].variants)
    assert "?" not in program_text(lowered)
