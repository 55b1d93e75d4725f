"""One tiny operator through Model, against the same call in MLX's Python API."""

import functools

import measuring
import mlx.core as mx
import numpy as np
import torch

import pomona


class Add(torch.nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + y


def main() -> None:
    x, y = torch.randn(16), torch.randn(16)
    path = measuring.lowered(torch.export.export(Add(), (x, y)))
    a, b = mx.array(x.numpy()), mx.array(y.numpy())  # The peer starts from arrays that MLX already holds.
    for way in measuring.each_way():
        call = functools.partial(pomona.load(path), x, y)
        np.testing.assert_array_equal(call().numpy(), np.array(a + b))
        ours, theirs = measuring.interleaved(call, lambda: mx.eval(a + b), rounds=100, calls=200)
        detail = f"{ours * 1e6:.1f} µs against {theirs * 1e6:.1f} µs"
        measuring.report(f"One tiny operator, time against MLX's Python API, {way}", ours / theirs, detail, at_most=1.3)


if __name__ == "__main__":
    main()
