"""Has JAX trace a function to a StableHLO module."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from pomona.errors import PomonaError
from pomona.frontends.hlo.program import Module
from pomona.frontends.hlo.reader import read_module


def trace(function: Callable[..., Any], examples: tuple[Any, ...]) -> Module:
    try:
        lowered = jax.jit(function, keep_unused=True).lower(*jax.tree.map(_for_jax, examples))
    except Exception as error:  # the function is the user's, and may raise anything
        raise PomonaError(f"JAX cannot trace it with these examples: {error}") from error
    return read_module(lowered.compiler_ir("stablehlo"))


def _for_jax(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    return jax.ShapeDtypeStruct(example.shape, jax.numpy.dtype(str(example.dtype).removeprefix("torch.")))
