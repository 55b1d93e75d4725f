"""A token through a layer of 64 experts against one through a layer of 4. Two are chosen in each."""

import measuring
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

import pomona

WIDTH = 512


def layer(count: int) -> torch.nn.Module:
    config = Qwen3MoeConfig(hidden_size=WIDTH, moe_intermediate_size=256, num_experts=count, num_experts_per_tok=2)
    config._experts_implementation = "batched_mm"
    block = Qwen3MoeSparseMoeBlock(config).eval().requires_grad_(False)
    for weight in block.parameters():
        weight.normal_(std=WIDTH**-0.5)
    return block


def main() -> None:
    torch.manual_seed(0)
    layers, token = [layer(64), layer(4)], torch.randn(1, 1, WIDTH)
    paths = [measuring.lowered(torch.export.export(each, (token,))) for each in layers]
    for way in measuring.each_way():
        many, few = models = [pomona.load(path) for path in paths]
        for model, eager in zip(models, layers, strict=True):
            torch.testing.assert_close(model(token), eager(token), rtol=1e-4, atol=1e-4)
        slow, quick = measuring.interleaved(lambda m=many: m(token), lambda m=few: m(token), rounds=10, calls=30)
        detail = f"{slow * 1e6:.0f} µs against {quick * 1e6:.0f} µs"
        measuring.report(f"A token through 64 experts against 4, 2 chosen, {way}", slow / quick, detail, at_most=1.5)


if __name__ == "__main__":
    main()
