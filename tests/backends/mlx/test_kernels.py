"""Which of MLX's kernels a model reaches, and where they run."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import Function, assert_same, check, export, lower
from torch import nn, randn
from torchao.quantization import IntxWeightOnlyConfig, quantize_
from torchao.quantization.granularity import PerAxis, PerGroup

from pomona.compile_specs.envelope import MLX_PAYLOAD


def steps(lowered):
    def walk(block):
        for step in block:
            yield step
            if step[0] in ("fused", "cond", "loop"):
                for body in step[2][1:]:
                    yield from walk(body[0])

    return list(walk(MLX_PAYLOAD.open(lowered.payloads[0])["steps"]))


def kernels(lowered):
    return Counter(step[0] for step in steps(lowered))


def test_attention_and_layer_norm_are_one_kernel_each():
    def model(m, x):
        return F.scaled_dot_product_attention(x, x, m.norm(x), is_causal=True)

    assert kernels(check("mlx", Function(model, norm=nn.LayerNorm(8)), [randn(1, 2, 4, 8)])) == {
        "attention": 1,
        "layer_norm": 1,
    }


def test_a_llama_layer_is_four_products_and_fused_kernels(like_metal):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    net = transformers.LlamaModel(
        transformers.LlamaConfig(num_hidden_layers=2, vocab_size=50, use_cache=False, **sizes)
    )
    calls = [[torch.randint(50, (1, n))] for n in (5, 9)]
    found = kernels(
        check(
            "mlx",
            Function(lambda m, ids: m.net(ids)[0], net=net),
            *calls,
            dynamic=[{1: torch.export.Dim("n", min=2, max=9)}],
        )
    )
    expected = {"matmul": 4, "addmm": 4, "rms_norm": 5, "attention": 2, "rope": 2, "softmax": 0, "cos": 0}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_residual_is_added_in_its_product_unless_the_product_is_read_again(dtype, like_metal):
    def model(m, x):
        twice = m.second(x.flip(1))
        return x + m.first(x), x @ x.mT + x[..., :1] @ x[..., 1:2].mT, (twice + x) * twice

    layers = {name: nn.Linear(8, 8, bias=False).to(dtype) for name in ("first", "second")}
    calls = [[randn(2, n, 8).to(dtype)] for n in (3, 0, 5)]
    found = kernels(check("mlx", Function(model, **layers), *calls, dynamic=[{1: torch.export.Dim("n", min=0, max=5)}]))
    assert (found["addmm"], found["matmul"], found["add"]) == (2, 2, 1)


def test_activations_stay_channels_last_and_batch_norm_is_folded():
    block = [nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 2)]
    found = kernels(
        check(
            "mlx",
            Function(
                lambda m, x: m.block(x + m.first(x)), block=nn.Sequential(*block), first=nn.Conv2d(4, 4, 3, padding=1)
            ),
            [randn(1, 4, 8, 8)],
        )
    )
    assert (found["convolution"], found["transpose"], found["multiply"], found["subtract"]) == (3, 2, 0, 0)


def test_what_metal_lacks_runs_on_the_cpu_stream():
    def model(x, counts, at):
        return x.double() * 2, counts.index_add(0, at, at), x + 1

    lowered = check("mlx", model, [randn(3), torch.arange(3), torch.tensor([1, 1])])
    on_host = {step[0]: step[3] for step in steps(lowered)}
    assert (on_host["multiply"], on_host["scatter_add"], on_host["add"]) == (True, True, False)


def test_a_cache_is_read_only_as_far_as_it_is_filled():
    def step(m, x, at):
        m.cache.index_copy_(2, at, x)
        return F.scaled_dot_product_attention(x, m.cache, m.cache, torch.arange(6) <= at[:, None])

    x, at = randn(1, 1, 1, 4), torch.tensor([0])
    lowered = lower("mlx", export(Function(step, cache=torch.full((1, 1, 6, 4), torch.nan)), [x, at]))
    assert_same(lowered.load()(x, at), x)  # One look at the unfilled part would spread its NaN.
    assert kernels(lowered)["check"] == 0


def test_compiled_chains_equal_eager(on_metal_path):
    calls = [(randn(n, 4), randn(4)) for n in (3, 5)]
    lowered = check(
        "mlx", lambda x, y: (F.silu(x + y) * x, x + y), *calls, dynamic=[{0: torch.export.Dim("n", min=2, max=5)}]
    )
    assert [step[0] for step in steps(lowered) if step[0] in ("fused", "add")] == ["fused", "add"]


@pytest.mark.parametrize(
    ("dtype", "granularity", "bits"),
    [
        (torch.int4, PerGroup(32), 4),
        (torch.int8, PerAxis(0), 8),
        (torch.int2, PerGroup(64), 2),
        (torch.int4, PerGroup(16), None),
    ],
)
def test_torchao_weights_stay_packed(dtype, granularity, bits, like_metal):
    model = nn.Sequential(nn.Embedding(128, 256), nn.Linear(256, 128))
    quantize_(model, IntxWeightOnlyConfig(dtype, granularity), lambda module, _: hasattr(module, "weight"))
    lowered = check("mlx", model, [torch.tensor([[3, 127, 0]])])
    assert kernels(lowered)["quantized_matmul"] == bool(bits)
    assert len(lowered.program.buffer) < 2 * 128 * 256 * ((bits or 8) + 4) / 8
