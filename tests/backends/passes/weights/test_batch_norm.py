"""Folding batch norm into a convolution."""

import pytest
import torch
from torch import nn

from pomona.backends.passes import FoldBatchNormPass

from ..pass_checks import FORMS, Fn, apply, count, export, rewritten


def trained(norm):
    for tensor in (norm.running_mean, norm.weight, norm.bias):
        if tensor is not None:
            nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


CONVOLUTIONS = {
    "1d_same": lambda: (nn.Conv1d(4, 6, 3, padding="same"), nn.BatchNorm1d(6)),
    "2d_grouped": lambda: (nn.Conv2d(4, 6, 3, 2, groups=2, bias=False), nn.BatchNorm2d(6, affine=False)),
    "3d": lambda: (nn.Conv3d(4, 4, 2), nn.BatchNorm3d(4, eps=0.1)),
    "transposed_square": lambda: (nn.ConvTranspose1d(4, 4, 3), nn.BatchNorm1d(4)),
    "transposed_grouped": lambda: (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), nn.BatchNorm2d(6)),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "functional") for name in CONVOLUTIONS), *(("transposed_grouped", f) for f in FORMS[::2])],
)
def test_the_norm_goes_and_its_statistics_with_it(name, form):
    conv, norm = CONVOLUTIONS[name]()
    x = torch.randn(2, 4, *[5] * (conv.weight.ndim - 2))
    program = rewritten(nn.Sequential(conv, trained(norm)), x, by=FoldBatchNormPass, form=form)
    assert count(program).total() == 1
    assert set(program.state_dict) <= {"1.num_batches_tracked"}


def test_a_channels_last_input_keeps_its_strides():
    model = nn.Sequential(nn.Conv2d(4, 6, 3), trained(nn.BatchNorm2d(6))).to(memory_format=torch.channels_last)
    program = rewritten(model, torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last), by=FoldBatchNormPass)
    assert count(program)["getitem"] == 0


@pytest.mark.parametrize(("gain", "variance", "folds"), [(1, 6e4, True), (6e4, 1e-3, False), (1e-4, 6e4, False)])
def test_half_precision_folds_unless_a_weight_would_overflow_or_underflow(gain, variance, folds):
    conv, norm = nn.Conv1d(4, 2, 3), trained(nn.BatchNorm1d(2))
    norm.weight.data[0], norm.running_var[0] = gain, variance
    model, x = nn.Sequential(conv, norm).half(), torch.randn(8, 4, 9).half()
    program = apply(export(model, x), FoldBatchNormPass)
    assert (count(program).total() == 1) == folds
    if folds:
        fused = program.module()(x)
        exact = model.double()(x.double())
        assert (fused - exact).norm() <= torch.finfo(torch.half).eps * exact.norm()


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.norm(y := m.conv(x)) + y,
        lambda m, x: m.norm(m.conv(x)) + m.conv(x.sin()),
        lambda m, x: m.norm(m.conv(x).relu()),
        lambda m, x: m.norm(m.conv(x[0])),
        lambda m, x: m.norm(nn.functional.conv1d(x, x)[..., [0, 0]]),
        lambda m, x: nn.functional.batch_norm(m.conv(x), m.norm.running_mean, m.norm.running_var, training=True),
        lambda m, x: nn.functional.batch_norm(m.conv(x), x[0, 0], m.norm.running_var),
    ],
)
def test_a_near_miss_is_not_folded(function):
    model = Fn(function, conv=nn.Conv1d(4, 4, 1), norm=trained(nn.BatchNorm1d(4)))
    assert not FoldBatchNormPass()(export(model, torch.randn(4, 4, 4), form="predispatch")).modified
