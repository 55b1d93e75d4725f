"""Mixtures of experts, in the forms that models have them."""

import metal
import pytest
import torch
from harness import Function, Rejected, check, on_both
from torch import nn, randn, tensor
from torch.export import Dim

TOKENS = [{0: Dim("tokens", min=1, max=80)}]


def layer(form, dtype=torch.float32):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    config = Qwen3MoeConfig(hidden_size=32, moe_intermediate_size=32, num_experts=5, num_experts_per_tok=2)
    config._experts_implementation = form
    block = Qwen3MoeSparseMoeBlock(config)
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.2)
    return Function(lambda m, x: m.block(x[None]), block=block.to(dtype))


@on_both
@pytest.mark.parametrize("form", ["batched_mm", "grouped_mm"])
def test_a_token_reads_only_its_own_experts(backend, form, on_metal_path):
    lowered = check(backend, layer(form), *[(randn(n, 32),) for n in (3, 1, 70)], dynamic=TOKENS)
    if backend == "mlx":
        calls = metal.read(lowered.load(), randn(1, 32))
        assert (calls.kernels["GatherMM"], calls.waits) == (2, 1)
    else:
        assert b"gather_mm" in bytes(lowered.program.buffer)


@on_both
def test_quantized_experts_stay_packed(backend, on_metal_path):
    weight = torch.randint(-8, 8, (8, 64, 128), dtype=torch.int8)
    model = Function(
        lambda m, x, chosen: x[:, None].bmm(
            torch.ops.torchao.dequantize_affine(m.codes, [1, 1, 32], m.scales, None, torch.int8)[chosen].mT
        ),
        codes=weight,
        scales=torch.rand(8, 64, 4),
    )
    calls = [(randn(n, 128), torch.randint(-8, 8, (n,))) for n in (3, 70)]
    lowered = check(backend, model, *calls, dynamic=TOKENS * 2)
    assert len(lowered.program.buffer) < weight.numel()
    if backend == "mlx":
        assert metal.read(lowered.load(), *calls[0]).kernels["GatherQMM"] == 1


@on_both
@pytest.mark.slow
def test_every_form_of_a_grouped_matmul_in_half_precision(backend):
    def forward(rows, stack, ends, chosen):
        return (
            torch._grouped_mm(rows, stack, ends),
            torch._grouped_mm(stack, rows.T, ends),
            torch._grouped_mm(stack, stack),
            torch._grouped_mm(rows.T, rows, ends),
            stack.index_select(0, chosen) @ rows[:2, :, None],
        )

    rows, stack, ends = randn(8, 16).bfloat16(), randn(3, 16, 16).bfloat16(), tensor([3, 3, 8]).int()
    bad = [Rejected((rows, stack, ends, tensor([index, 0]))) for index in (-1, 3)]
    check(backend, forward, (rows, stack, ends, tensor([2, 0])), *bad)


@on_both
@pytest.mark.slow
def test_counts(backend):
    def forward(x, ids):
        counts, weighted = torch.bincount(ids, minlength=4), torch.bincount(ids, x[:5], minlength=4)
        torch._check(counts.shape[0] <= 10)
        torch._check(weighted.shape[0] <= 10)
        return torch.histc(x, 5, -1, 1), torch.histc(x, 3), torch.histc(x * 0, 4), counts, weighted

    x, ids = torch.cat([randn(30), tensor([-1.0, 1])]), tensor([1, 1, 0, 2, 1])
    check(backend, forward, (x, ids), (x, ids * 4), Rejected((x, ids - 1)), whole=backend == "mlx")
