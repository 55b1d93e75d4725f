"""The interpreter's own kernels and views equal eager, at any size, stride and value."""

import metal
import pytest
import torch
import torch.nn.functional as F
from harness import Function, check, export, lower
from torch import inf, nan, nn, randn
from torch.export import Dim
from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

from pomona.backends.fx.fused_ops import ROPE_AT

HALVES = [torch.float16, torch.bfloat16]
in_each_float = pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)


@pytest.fixture
def own_kernels(mlx_path):
    """For what these kernels promise beyond MLX's own."""
    with metal.code_path(False):
        yield


def run(model, *inputs):
    lowered = lower("mlx", export(model, inputs))
    assert lowered.calls == (1, 0)
    return lowered.load()(*inputs)


@in_each_float
def test_the_convolution_joins_its_tiles(dtype):
    layers = nn.Sequential(nn.Conv2d(3, 4, 5, padding=2), nn.Conv2d(4, 2, (2, 3), (1, 2), (3, 4), dilation=(3, 2)))
    check("mlx", layers.to(dtype), [randn(3, 3, 29, 31, dtype=dtype)])


@in_each_float
def test_the_row_kernels_take_any_strides(dtype, like_metal):
    def model(x, weight, at, frequencies):
        spread = weight.expand(2, 6).mT[:, 0]
        return (
            ROPE_AT(x.mT[None], at[None], frequencies, 0.5),
            F.rms_norm(x.mT, [6], spread),
            F.layer_norm(x.mT + 8, [6], spread, weight.flip(0)),
            (x[:, ::2, :1].expand(2, 3, 9) * 40).sigmoid(),
            x[:, 1::2].mT.erf(),
            x.softmax(1),
        )

    inputs = [randn(2, 6, 5, dtype=dtype), randn(6, dtype=dtype), torch.tensor([9, 0, 4, 4, 300]), torch.rand(2)]
    check("mlx", model, inputs)


@pytest.mark.parametrize(("function", "low", "high"), [(torch.sigmoid, -87, 100), (torch.erf, -5, 5)])
def test_a_function_of_one_number_has_six_digits(function, low, high, own_kernels):
    x = torch.cat([torch.linspace(low, high, 99999), torch.tensor([-inf, inf, nan, -200, 0, 1e-30, 1e30])])
    torch.testing.assert_close(run(function, x), function(x), rtol=1e-6, atol=0, equal_nan=True)


def test_softmax_keeps_exact_zeros_tiny_values_and_nan(own_kernels):
    x = torch.tensor([[0, -inf, -1e30], [0, -80, -95], [3e38, -3e38, 0], [1, nan, 2], [inf, 0, 1], [-inf] * 3])
    x = torch.cat([x, torch.full((6, 17), -inf)], 1)
    result = run(lambda x: x.softmax(-1), x)
    torch.testing.assert_close(result, x.softmax(-1), rtol=1e-6, atol=2e-45, equal_nan=True)
    assert result[0].tolist() == [1] + [0] * 19


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_precision_number_is_read_exactly(dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    result = run(F.linear, torch.ones(1, 1, dtype=dtype), numbers)
    torch.testing.assert_close(result, numbers.T, rtol=0, atol=0, equal_nan=True)


@in_each_float
def test_matmuls_join_their_tiles(dtype, like_metal):
    def model(m, x):
        return m.layer(x), F.linear(x[:, :, None, :].expand(-1, -1, 2, -1), m.layer.weight), m.layer(x)[..., :40] @ x.mT

    calls = [[randn(2, n, 40, dtype=dtype) / 4] for n in (3, 1, 40)]
    check("mlx", Function(model, layer=nn.Linear(40, 300).to(dtype)), *calls, dynamic=[{1: Dim("n", min=1, max=40)}])


@pytest.mark.parametrize(
    ("weights", "group", "dtype"),
    [
        (torch.int2, 64, torch.float32),
        (torch.int4, 32, torch.float32),
        (torch.int8, 128, torch.float32),
        (torch.int4, 64, torch.float16),
        (torch.int4, 32, torch.bfloat16),
    ],
)
def test_a_quantized_matmul_sums_in_float32(weights, group, dtype):
    layer = nn.Linear(2048, 300, bias=False).to(dtype)
    nn.init.uniform_(layer.weight, 0, 0.1)  # Terms of one sign, which a sum in half precision would soon drop.
    quantize_(layer, IntxWeightOnlyConfig(weights, PerGroup(group), MappingType.ASYMMETRIC))
    calls = [[torch.rand(n, 2048, dtype=dtype)] for n in (3, 1, 20)]
    check("mlx", layer, *calls, dynamic=[{0: Dim("n", min=1, max=20)}])


@in_each_float
def test_attention_joins_its_blocks(dtype, like_metal):
    def model(packed, shown, added):
        q, k, v = packed.transpose(1, 2).split([4, 2, 2], 1)
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v, is_causal=True, enable_gqa=True),
            attend(q[:, :, :1], k, v[..., ::2], enable_gqa=True),
            attend(q, k, v, shown, enable_gqa=True),
            attend(q[:, :2], k[:1].expand_as(k), v.mT.contiguous().mT, added, scale=0.5),
        )

    shown, added = randn(2, 1, 150, 150) > 0, randn(2, 1, 150, dtype=dtype)
    shown[0, 0, 7], added[0, 0, 70:] = False, -inf
    check("mlx", model, [randn(2, 150, 8, 6, dtype=dtype), shown, added])


def test_views_are_right_where_an_axis_has_length_1_in_some_calls():
    def model(x):
        turned = x.unflatten(1, (3, 4)).transpose(0, 1)
        return turned, turned.unflatten(2, (2, 2)).permute(2, 1, 0, 3) + 1, x[:, ::2].T[None], x[:, :1].expand_as(x)

    check("mlx", model, *([randn(n, 12)] for n in (3, 1, 2, 1)), dynamic=[{0: Dim("n", min=1, max=3)}])


def test_an_output_that_was_dense_in_one_call_may_be_strided_in_the_next():
    lowered = lower("mlx", export(lambda x: (x + 1).T, [randn(3, 4)], [{0: Dim("n", min=1, max=3)}]))
    model = lowered.load()
    for x in (randn(n, 4) for n in (1, 3, 2, 1)):
        assert torch.equal(model(x), (x + 1).T)
    assert lowered.calls == (1, 0)
