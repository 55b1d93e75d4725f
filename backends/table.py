"""An operator table: what a backend can take, under which conditions, and how."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

import torch
from torch.fx.node import Target
from torch.utils._pytree import tree_leaves

from pomona.backends.private.of_torch import OpOverload, OpOverloadPacket, has_kernel
from pomona.backends.reasons import Kind, Reason
from pomona.errors import PomonaError

Operator: TypeAlias = Target  # What a node calls: an overload, a higher-order operator or a Python function.
Args: TypeAlias = Sequence[Any]  # The arguments of one call, whose types only its operator's schema knows.
Kwargs: TypeAlias = Mapping[str, Any]
Expansion: TypeAlias = Callable[..., Any]  # Takes an operator's own arguments, and gives its results.
Condition: TypeAlias = Callable[..., str | None]  # Takes them with fake tensors. Gives why it refuses them, or None.

Function = TypeVar("Function", bound=Expansion)
Entry = TypeVar("Entry")


class Unsupported(Exception):
    """Raised with a reason, by code that finds it cannot lower a node exactly."""

    def __init__(self, text: str, kind: Kind = Kind.OTHER) -> None:
        super().__init__(text)
        self.reason = Reason(kind, text)


@dataclass(frozen=True)
class Lowering:
    """How a backend computes an operator itself."""

    emit: Expansion
    condition: Condition | None = None


class OperatorTable:
    """A node is claimed if its operator has a lowering that accepts it. Otherwise it may be decomposed.

    A decomposition is plain PyTorch. It runs before partitioning, and its nodes are judged in their turn.
    It returns NotImplemented for arguments that it does not cover. A table starts with those of `shared`.
    """

    def __init__(self, name: str, dtypes: Iterable[torch.dtype] = (), shared: "OperatorTable | None" = None) -> None:
        self.name, self.dtypes = name, set(dtypes)
        self.lowerings: dict[Operator, Lowering] = {}
        self.decompositions: dict[Operator, Expansion] = dict(shared.decompositions) if shared else {}

    def lowering(
        self, *operators: Operator, when: Condition | None = None, replaces: bool = False
    ) -> Callable[[Function], Function]:
        """Decorator that declares the lowering of `operators`. A packet stands for its functional overloads."""

        def register(emit: Function) -> Function:
            self._declare(self.lowerings, operators, Lowering(emit, when), replaces)
            return emit

        return register

    def decomposition(self, *operators: Operator, replaces: bool = False) -> Callable[[Function], Function]:
        """Decorator that declares what `operators` expand to, where no lowering accepts them."""

        def register(expand: Function) -> Function:
            entry: Expansion = expand
            self._declare(self.decompositions, operators, entry, replaces)
            return expand

        return register

    def _declare(self, known: dict[Operator, Entry], ops: Iterable[Operator], entry: Entry, replaces: bool) -> None:
        new = dict.fromkeys(overloads(*ops), entry)
        if not replaces and (hidden := [op for op in new if op in known]):
            raise PomonaError(f"{self.name} already has an entry for {hidden[0]}. Say replaces=True to hide it.")
        known.update(new)

    def dtype_refusal(self, values: object) -> str | None:
        """Why the backend cannot hold one of the tensors or dtypes nested in `values`."""
        for leaf in tree_leaves(values):
            dtype = leaf.dtype if isinstance(leaf, torch.Tensor) else leaf
            if isinstance(dtype, torch.dtype) and dtype not in self.dtypes:
                if dtype.is_complex:
                    return Reason(Kind.COMPLEX, f"{self.name} has no lowering for it on complex numbers")
                kind = Kind.FLOAT64 if dtype == torch.float64 else Kind.DTYPE
                return Reason(kind, f"{self.name} has no {str(dtype).removeprefix('torch.')}")
        return None

    def refusal(self, op: Operator, args: Args, kwargs: Kwargs, result: object = None) -> str | None:
        """Why this call, on fake values, cannot be lowered as it stands. None if it can."""
        if reason := self.dtype_refusal((args, kwargs, result)):
            return reason
        if op in self.lowerings:
            condition = self.lowerings[op].condition
            return condition(*args, **kwargs) if condition else None
        kind = Kind.RANDOM if is_seeded(op) else Kind.OTHER
        what = "it with these arguments" if op in self.decompositions else "it"
        return Reason(kind, f"{self.name} has no lowering for {what}")


def overloads(*operators: Operator) -> Iterator[Operator]:
    """Each operator as a graph names it: packets and `torch.library.custom_op` objects become overloads."""
    for op in operators:
        if isinstance(op, OpOverloadPacket):
            yield from filter(_is_functional_kernel, (getattr(op, name) for name in op.overloads()))
        else:
            yield getattr(op, "_opoverload", op)


@cache
def is_seeded(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _is_functional_kernel(op: OpOverload) -> bool:
    # A packet also lists `out=` variants, and overloads that are not for tensors.
    return not op._schema.is_mutable and has_kernel(op)
