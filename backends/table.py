"""An operator table: what a backend can take, under which conditions, and how."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

# Takes an operator's own arguments, with fake tensors. Returns why the node is refused, or None.
Condition = Callable[..., str | None]


class Unsupported(Exception):
    """Raised with a reason, by code that finds it cannot lower a node exactly."""


@dataclass(frozen=True)
class Lowering:
    """How a backend computes an operator itself."""

    emit: Callable[..., Any]
    condition: Condition | None = None


class OperatorTable:
    """A node is claimed if its operator has a lowering that accepts it. Otherwise it may be decomposed.

    A decomposition is plain PyTorch. It runs before partitioning, and its nodes are judged in their turn.
    It returns NotImplemented for arguments that it does not cover.
    """

    def __init__(self, name: str, dtypes: set[torch.dtype]) -> None:
        self.name = name
        self.dtypes = dtypes
        self.lowerings: dict[Any, Lowering] = {}
        self.decompositions: dict[Any, Callable[..., Any]] = {}

    def lowering(self, *operators: Any, when: Condition | None = None) -> Callable[[Function], Function]:
        """Decorator that declares the lowering of `operators`. A packet stands for its functional overloads."""

        def register(emit: Function) -> Function:
            self.lowerings.update(dict.fromkeys(overloads(*operators), Lowering(emit, when)))
            return emit

        return register

    def decomposition(self, *operators: Any) -> Callable[[Function], Function]:
        """Decorator that declares what `operators` expand to, where no lowering accepts them."""

        def register(expand: Function) -> Function:
            self.decompositions.update(dict.fromkeys(overloads(*operators), expand))
            return expand

        return register

    def dtype_refusal(self, values: Any) -> str | None:
        """Why the backend cannot hold one of the tensors or dtypes nested in `values`."""
        for leaf in tree_leaves(values):
            dtype = leaf.dtype if isinstance(leaf, torch.Tensor) else leaf
            if isinstance(dtype, torch.dtype) and dtype not in self.dtypes:
                return f"{self.name} has no {str(dtype).removeprefix('torch.')}"
        return None

    def refusal(self, op: Any, args: Any, kwargs: Any, result: Any) -> str | None:
        """Why this call, on fake values, cannot be lowered as it stands. None if it can."""
        if reason := self.dtype_refusal((args, kwargs, result)):
            return reason
        if op not in self.lowerings:
            return f"{self.name} has no lowering for it" + (" with these arguments" * (op in self.decompositions))
        condition = self.lowerings[op].condition
        return condition(*args, **kwargs) if condition else None


def overloads(*operators: Any) -> Iterator[Any]:
    """Each operator as a graph names it: packets and `torch.library.custom_op` objects become overloads."""
    for op in operators:
        if isinstance(op, OpOverloadPacket):
            yield from filter(_is_functional_kernel, (getattr(op, name) for name in op.overloads()))
        else:
            yield getattr(op, "_opoverload", op)


def _is_functional_kernel(op: OpOverload) -> bool:
    # A packet also lists `out=` variants, and TorchScript's overloads on plain numbers, which have no kernel.
    return not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())
