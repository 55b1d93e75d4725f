import pytest
import torch

from pomona.frontends.quantization import rounding
from pomona.frontends.quantization.recipe import WIDTHS
from pomona.frontends.quantization.rounding import Packed, Sensitivity


def pack(weight, bits, sensitivity=None):
    (packed := Packed.empty(weight, bits, 32)).pack(weight, sensitivity)
    assert packed.limits[0] <= packed.codes.min() and packed.codes.max() <= packed.limits[1]
    return packed


def correlated(count, width=160):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, width) * 0.96 ** torch.arange(width) @ mixing


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", WIDTHS)
def test_each_weight_is_within_about_a_step_and_zeros_stay_zero(bits, dtype):
    weight = torch.randn(64, 64)
    weight[0], weight[1], weight[2], weight[3], weight[4, ::2] = 0, 3, weight[2].abs(), -weight[3].abs(), 0
    weight = weight.to(dtype)
    groups, restored = weight.float().view(-1, 32), pack(weight, bits).unpack().float().view(-1, 32)
    step = 2 * groups.abs().amax(1, keepdim=True) / (2**bits - 1)
    errors = ((restored - groups).abs() - 2 * torch.finfo(dtype).eps * groups.abs()).clamp(min=0)
    assert (errors.square().mean(1, keepdim=True).sqrt() <= step / 2).all()
    assert bits == 3 or (errors <= step).all()  # Of only 8 levels, the best grid may leave one weight further out.
    assert not restored[groups == 0].any()


@pytest.mark.parametrize("bits", WIDTHS)
def test_calibrating_halves_the_error_on_other_inputs_of_the_kind(bits, monkeypatch):
    monkeypatch.setattr(rounding, "ROUNDED_AT_ONCE", 4000)  # So that it takes several turns.
    weight, fresh = torch.randn(48, 160), correlated(512)
    weight[0] = 0
    original = weight.clone()
    plain, fitted = (pack(weight, bits, each).unpack() for each in (None, Sensitivity.of(correlated(2048))))
    assert (fresh @ (fitted - weight).T).norm() < 0.5 * (fresh @ (plain - weight).T).norm()
    assert torch.equal(weight, original) and not fitted[0].any()


def test_a_few_tokens_do_no_harm():
    weight = torch.randn(64, 160)
    plain, fitted = (pack(weight, 4, each).unpack() for each in (None, Sensitivity.of(torch.randn(3, 160))))
    assert (fitted - weight).norm() < 1.05 * (plain - weight).norm()


@pytest.mark.parametrize("value", [0, torch.inf, torch.nan])
def test_inputs_that_tell_nothing_are_not_used(value):
    assert Sensitivity.of(torch.full((8, 32), float(value))) is None
