"""The forms that avoid faults which people report on devices. docs/coreai.md lists them."""

import re

import torch
import torch.nn.functional as F
from coreai_samples import program_text
from harness import Function, check
from torch import randn

from pomona.backends.fx.fused_ops import ROPE_AT


def test_attention_gives_the_composite_values_as_wide_as_its_queries():
    def model(q, narrow, wide):
        return F.scaled_dot_product_attention(q, q, narrow), F.scaled_dot_product_attention(q, q, wide)

    text = program_text(check("coreai", model, [randn(1, 2, 3, width) for width in (8, 4, 12)]))
    widths = re.findall(r'x(\d+)xf32> {coreai.name = "(?:query|value)"}', text)
    assert sorted(widths) == ["12", "12", "8", "8"]


def test_int8_weights_with_one_scale_a_channel_become_blocks_of_32():
    def model(m, x):
        return F.linear(x, torch.ops.torchao.dequantize_affine(m.codes, [1, 96], m.scale, m.zero, torch.int8))

    weights = {"codes": torch.randint(-128, 128, (5, 96), dtype=torch.int8), "scale": torch.rand(5, 1) / 100}
    module = Function(model, zero=torch.randint(-9, 9, (5, 1), dtype=torch.int8), **weights)
    (line,) = re.findall(r".*blockwise_shift_scale.*", program_text(check("coreai", module, [randn(2, 96)])))
    assert "tensor<5x3xf32>" in line


def test_a_partial_rotary_factor_gives_the_composite_only_what_it_rotates():
    def model(x, positions):
        return ROPE_AT(x, positions, torch.tensor([1.0, 0.1]), 1.0)

    text = program_text(check("coreai", model, [randn(1, 2, 3, 12), torch.arange(3)[None]]))
    assert re.findall(r'x(\d+)xf32> {coreai.name = "input"}', text) == ["4"]


def test_rounding_does_not_depend_on_where_the_device_sends_a_tie():
    def model(x):
        return x.round(), x.floor(), x.ceil(), x.trunc()

    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.49999997, 2**23 - 0.5, 2**23 + 1, torch.inf, torch.nan])
    text = program_text(check("coreai", model, [x], tolerance=0))
    assert not re.search(r"coreai\.(floor|ceil|trunc)\b", text)
    assert text.count("coreai.round") > 2  # One of them rounds half of a tie.
