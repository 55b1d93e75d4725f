"""Sums, norms and scans of any length are as accurate as short ones. Nearly equal terms are the worst case."""

import metal
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, export, lower
from torch.export import Dim


def statistics(x):
    rows = x.flatten(1)
    return (
        *(x.mean(), x.sum((0, 2)), x.var(), x.permute(0, 2, 3, 1).mean((1, 2)), torch.linalg.vector_norm(x)),
        *(F.instance_norm(x), F.group_norm(x, 1), F.adaptive_avg_pool2d(x, 1), rows.logsumexp(1)),
        *(F.layer_norm(rows, rows.shape[1:]), F.rms_norm(rows, rows.shape[1:]), rows.softmax(1), rows.log_softmax(1)),
        *(rows.cumsum(1), rows.t().cumsum(0), rows.logcumsumexp(1)),
    )


def page(height, width):
    x = torch.full((1, 2, height, width), 0.9)
    x[..., : height // 7, : width // 3] = 0.1
    return x


@pytest.fixture(scope="module")
def lowered():
    dims = {2: Dim("height", min=7, max=2160), 3: Dim("width", min=3, max=3840)}
    lowered = lower("mlx", export(statistics, [page(14, 9)], [dims]))
    assert lowered.calls == (1, 0)
    return lowered


@pytest.mark.parametrize("size", [(14, 9), (33, 16), (512, 1001), pytest.param((2160, 3840), marks=pytest.mark.slow)])
def test_statistics_equal_those_in_float64(lowered, size, like_metal):
    x = page(*size)
    assert_same(lowered.load()(x), [result.float() for result in statistics(x.double())], 3e-5)


def test_a_short_row_is_one_kernel(on_metal_path):
    x = torch.randn(3, 1024)
    model = lower("mlx", export(lambda x: (x.sum(1), x.cumsum(1)), [x])).load()
    assert metal.read(model, x).kernels == {"Sum": 1, "CumSum": 1}
