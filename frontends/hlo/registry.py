"""The custom calls that users have registered."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pomona.frontends.hlo.program import TensorType


@dataclass(frozen=True)
class CustomCall:
    """What a file says about one custom call."""

    target: str
    config: str | dict[str, Any]  # its backend_config
    results: tuple[TensorType, ...]  # each with a shape and a dtype


REGISTERED: dict[str, Callable[..., Any]] = {}


def register_custom_call(target: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate `function(call: CustomCall, *tensors)`, which computes the custom call `target` in PyTorch."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REGISTERED[target] = function
        return function

    return register
