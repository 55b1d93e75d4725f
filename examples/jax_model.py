"""Lower a transformer block written in JAX to MLX or Core AI, run it, and compare it with JAX's own result."""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from executorch.exir import to_edge_transform_and_lower

import pomona

WIDTH, HEADS = 64, 4
random = np.random.default_rng(0)
QKV, OUT, UP, DOWN = (
    random.normal(0, (rows * WIDTH) ** -0.5, (rows * WIDTH, columns * WIDTH)).astype(np.float32)
    for rows, columns in [(1, 3), (1, 1), (1, 4), (4, 1)]
)


def block(x: jax.Array) -> jax.Array:
    """The weights that it closes over become constants of the program."""
    q, k, v = jnp.split((jax.nn.standardize(x) @ QKV).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ OUT
    return x + jax.nn.gelu(jax.nn.standardize(x) @ UP, approximate=False) @ DOWN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["mlx", "coreai"], default="mlx")
    partitioner = pomona.MLXPartitioner() if parser.parse_args().backend == "mlx" else pomona.CoreAIPartitioner()

    x = random.standard_normal((1, 16, WIDTH), np.float32)
    exported = pomona.import_jax(block, x)
    lowered = to_edge_transform_and_lower(exported, partitioner=[partitioner])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "block.pte")
        pomona.save(lowered.to_executorch(), path)
        result = pomona.load(path)(torch.from_numpy(x))
    print(f"largest difference from JAX: {np.abs(result.numpy() - block(jnp.asarray(x))).max():.1e}")


if __name__ == "__main__":
    main()
