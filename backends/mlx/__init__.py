"""Lowering to MLX."""

from pomona.backends.mlx import ops
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Value
from pomona.backends.mlx.partitioner import MLXPartitioner
from pomona.backends.mlx.preprocess import PomonaMLX
from pomona.backends.mlx.table import TABLE, register_lowering
from pomona.backends.partition.backend import get_default_compile_config, get_default_passes

__all__ = [
    "TABLE",
    "Graph",
    "MLXPartitioner",
    "PomonaMLX",
    "Value",
    "get_default_compile_config",
    "get_default_passes",
    "register_lowering",
]
