"""Teach both delegates an operator of your own, with no C++."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower

import pomona
from pomona.backends import coreai, mlx


@torch.library.custom_op("orchard::squared_relu", mutates_args=())
def squared_relu(x: torch.Tensor, scale: float) -> torch.Tensor:
    return x.relu().square() * scale


squared_relu.register_fake(lambda x, scale: torch.empty_like(x))


@mlx.register_lowering(squared_relu)
def on_mlx(g: mlx.Graph, x: mlx.Value, scale: float) -> mlx.Value:
    return g.square(g.maximum(x, 0)) * scale


def needs_floats(x: torch.Tensor, scale: float) -> str | None:
    return None if x.is_floating_point() else "squared_relu needs floats"


@coreai.register_lowering(squared_relu, when=needs_floats)
def on_coreai(g: coreai.Graph, x: coreai.Value, scale: float) -> coreai.Value:
    positive = x.maximum(0)
    return positive * positive * scale


class Block(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> Any:
        return squared_relu(x + 1, 0.5)


def main() -> None:
    x = torch.randn(2, 4)
    exported = torch.export.export(Block(), (x,))
    for partitioner in (pomona.MLXPartitioner(), pomona.CoreAIPartitioner()):
        program = to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()
        with tempfile.TemporaryDirectory() as folder:
            pomona.save(program, Path(folder, "block.pte"))
            torch.testing.assert_close(pomona.load(Path(folder, "block.pte"))(x), Block()(x))
        print(f"{type(partitioner).__name__}: equals eager, with {len(partitioner.refusals)} operators outside")


if __name__ == "__main__":
    main()
