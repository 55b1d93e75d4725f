"""Has JAX trace a function to a StableHLO module."""

from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
import torch

from pomona.errors import PomonaError
from pomona.frontends.hlo.program import Module
from pomona.frontends.hlo.reader import read_module


def trace(function: Callable[..., Any], examples: tuple[Any, ...]) -> Module:
    try:
        lowered = jax.jit(function, keep_unused=True).lower(*jax.tree.map(_for_jax, examples))
    except Exception as error:  # the function is the user's, and may raise anything
        raise PomonaError(f"JAX cannot trace it with these examples: {error}") from error
    return read_module(cast(Any, lowered.compiler_ir("stablehlo")))


def as_inputs(examples: tuple[Any, ...], like: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """The examples as the program takes them. One that is only a shape and a type is replaced by its like."""

    def convert(example: Any, default: torch.Tensor) -> torch.Tensor:
        if isinstance(example, torch.Tensor):
            return example.detach().to(default.dtype)
        if isinstance(example, jax.ShapeDtypeStruct) or np.shape(example) != default.shape:  # the latter is a PRNG key
            return default
        return torch.from_dlpack(jax.numpy.asarray(example)).clone()

    return tuple(map(convert, jax.tree.leaves(examples), like))


def _for_jax(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    return jax.ShapeDtypeStruct(example.shape, jax.numpy.dtype(str(example.dtype).removeprefix("torch.")))
