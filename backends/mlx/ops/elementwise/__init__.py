"""The lowerings that work element by element."""

from pomona.backends.mlx.ops.elementwise import activations, arithmetic
