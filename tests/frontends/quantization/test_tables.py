import functools

import pytest
import torch

from pomona.backends.coreai.palettes import best_values, palettize
from pomona.frontends.quantization.rounding import Sensitivity
from pomona.frontends.quantization.tables import Tables

from .test_rounding import correlated


@pytest.mark.parametrize("bits", [2, 4, 6])
@torch.no_grad()
def test_calibrating_halves_a_palettes_error_on_other_inputs_of_the_kind(bits):
    plain, fitted = (torch.nn.Linear(160, 48, bias=False).half() for _ in range(2))
    weight, fresh = fitted.weight.copy_(plain.weight).float(), correlated(512)
    (rounded,) = Tables(functools.partial(best_values, bits), 16, 1).of(fitted).values()
    rounded.pack(fitted.weight, Sensitivity.of(correlated(2048)))
    errors = []
    for layer in (plain, fitted):
        palettize(layer, bits)
        errors.append((fresh @ (layer.weight - weight).T).norm())
    assert errors[1] < 0.5 * errors[0]
