"""The parts of an MLX graph: values, the steps that make them, and nested bodies."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import sympy
import torch

if TYPE_CHECKING:
    from pomona.backends.mlx.ir.graph import Graph

Size: TypeAlias = int | sympy.Expr  # `==` compares their form, and never guesses.
Number: TypeAlias = float | sympy.Basic  # Known at lowering, or computed on the host in each call.
Shape: TypeAlias = tuple[Size, ...]
Leaf = TypeVar("Leaf")


def _operator(primitive: str, reflected: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        return self.graph.map(primitive, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(eq=False, repr=False)
class Value:
    """An array in the graph. With a Python operator, the other operand takes this one's dtype."""

    graph: "Graph"
    dtype: torch.dtype
    shape: Shape
    step: "Step | None" = None
    constant: torch.Tensor | None = None
    # Computed from integer inputs and state alone, so the host can read it without waiting for the GPU.
    host_computable: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def made_by(self, primitive: str) -> tuple[Any, ...] | None:
        """The arguments of the step that made this value, if it is this primitive."""
        return self.step.arguments if self.step and self.step.name == primitive else None

    @property
    def unshaped(self) -> "Value":
        """The array that this is a reshape of, or else itself."""
        return (self.made_by("reshape") or [self])[0]

    def to(self, dtype: torch.dtype) -> "Value":
        return self.graph.cast(self, dtype)

    def where(self, test: "Value", other: "Operand") -> "Value":
        return self.graph.where(test, self, other)

    def isnan(self) -> "Value":
        return self.graph.map("isnan", self)

    def round(self) -> "Value":
        return self.graph.map("round", self)

    def __neg__(self) -> "Value":
        return self.graph.map("negative", self)

    def __invert__(self) -> "Value":
        return self.graph.map("logical_not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    eq, ne, __xor__ = _operator("equal"), _operator("not_equal"), _operator("not_equal")
    maximum, minimum = _operator("maximum"), _operator("minimum")


Operand: TypeAlias = Value | Number


class Origin(NamedTuple):
    """What a profile says of a step."""

    module: str = ""
    operator: str = ""
    source: str = ""


@dataclass(eq=False)
class Step:
    name: str
    arguments: tuple[Any, ...]
    results: list[Value] = field(default_factory=list)
    on_host: bool = False
    origin: Origin = field(default_factory=Origin)


@dataclass(eq=False)
class Body:
    steps: list[Step]
    yields: list[Value]


def nested(arguments: Iterable[object], kind: type[Leaf]) -> Iterator[Leaf]:
    """The instances of `kind` in a nest of lists and tuples."""
    for argument in arguments:
        if isinstance(argument, kind):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from nested(argument, kind)


def reads(step: Step) -> Iterator[Value]:
    """Every value that `step` reads, in its bodies too."""
    yield from nested(step.arguments, Value)
    for body in nested(step.arguments, Body):
        yield from body.yields
        for inner in body.steps:
            yield from reads(inner)
