"""Graphs that PT2E or torchao has quantized."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from harness import Function, check, on_both
from torch import nn, randn
from torch.export import Dim
from torchao import quantization
from torchao.quantization.pt2e import allow_exported_model_train_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from pomona.frontends.quantization.rounding import Packed

WIDTH = 256


def assert_packed(lowered, bytes_per_weight):
    assert len(lowered.program.buffer) < WIDTH**2 * bytes_per_weight


@on_both
@pytest.mark.parametrize("config", [{}, {"is_per_channel": True, "is_dynamic": True}], ids=["static", "dynamic"])
@pytest.mark.slow
def test_pt2e(backend, config):
    x, quantizer = randn(2, WIDTH), xnnpack.XNNPACKQuantizer()
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(**config))
    observed = prepare_pt2e(torch.export.export(nn.Linear(WIDTH, WIDTH), (x,)).module(), quantizer)
    observed(x)
    assert_packed(check(backend, nn.Sequential(allow_exported_model_train_eval(convert_pt2e(observed))), (x,)), 1.5)


@on_both
def test_activations_that_torchao_quantizes_token_by_token(backend):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    quantization.quantize_(model, quantization.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4))
    calls = [(randn(1, n, WIDTH),) for n in (3, 1)]
    assert_packed(check(backend, model, *calls, dynamic=[{1: Dim("tokens", min=1, max=8)}]), 1)


@on_both
def test_one_weight_is_dequantized_to_two_dtypes(backend):
    def model(m, x):
        operands = m.codes, [1, 32], m.scales, None, torch.int8, None, None
        weights = (torch.ops.torchao.dequantize_affine(*operands, dtype) for dtype in (torch.float16, torch.float32))
        return [nn.functional.linear(x.to(weight.dtype), weight) for weight in weights]

    codes = torch.randint(-8, 8, (4, 64), dtype=torch.int8)
    check(backend, Function(model, codes=codes, scales=torch.rand(4, 2)), [randn(2, 64)])


@on_both
def test_the_rows_of_a_bfloat16_embedding_are_eagers_to_the_bit(backend):
    packed = Packed.empty(weight := torch.randn(50, 128).bfloat16(), 4, 32)
    packed.pack(weight)

    def rows(m, ids):
        return torch.embedding(torch.ops.torchao.dequantize_affine(*packed.arguments(m.codes, m.scale, m.zero)), ids)

    model = Function(rows, codes=packed.codes, scale=packed.scale, zero=packed.zero)
    assert torch.equal(check(backend, model, [torch.arange(50)]).load()(torch.arange(50)), packed.unpack())


@on_both
def test_a_matmul_of_int8_is_exact_beyond_what_float32_holds(backend):
    x, y = (torch.randint(100, 128, shape, dtype=torch.int8) for shape in ((2, 3000), (3000, 3)))
    check(backend, torch._int_mm, (x, y))
