"""Core AI's operator table, with the conditions that hold for every operator."""

import operator
from collections.abc import Callable

import sympy
import torch
from torch.utils._pytree import tree_leaves

from pomona.backends.coreai.ir import counts, scalars
from pomona.backends.coreai.ir.bindings import SIGNED, UNSIGNED
from pomona.backends.decompositions import SHARED
from pomona.backends.fx.operators import aten as aten
from pomona.backends.fx.shapes import tensors_in
from pomona.backends.fx.sizes import SYMBOLIC, to_sympy
from pomona.backends.reasons import Kind, Reason
from pomona.backends.table import Args, Condition, Function, Kwargs, Operator, OperatorTable, overloads
from pomona.compile_specs.group import is_collective

_FLOATS = {torch.float32, torch.float16, torch.bfloat16}
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


class CoreAITable(OperatorTable):
    def __init__(self) -> None:
        super().__init__("Core AI", _FLOATS | _INTEGERS, SHARED)
        self.takes_empty: set[Operator] = set()  # Their lowerings cope with an empty operand.
        self.sized_by_data: set[Operator] = set()  # Their results may have a size that depends on the data.
        self.scalar_effects: set[Operator] = set()  # They read or check a number. Any other number is its expression.

    def dtype_refusal(self, values: object) -> str | None:
        # These name the width of packed weights, which are held in wider tensors.
        packed = [*SIGNED.values(), *UNSIGNED.values()]
        return super().dtype_refusal([leaf for leaf in tree_leaves(values) if not any(leaf is each for each in packed)])

    def refusal(self, op: Operator, args: Args, kwargs: Kwargs, result: object = None) -> str | None:
        if is_collective(op):
            return Reason(Kind.COLLECTIVE, "Core AI runs in one process and has no collectives, which MLX has")
        if op not in self.lowerings:
            return super().refusal(op, args, kwargs, result)
        if isinstance(result, (*SYMBOLIC, int, float)):
            return self.dtype_refusal(args) or scalars.refusal(result)
        if reason := self.dtype_refusal((args, kwargs, result)) or counts.refusal(op, args, result):
            return reason
        operands, results = tensors_in((args, kwargs)), tensors_in(result)
        if (results and all(map(is_empty, results))) or is_computed_ahead(tree_leaves((args, kwargs))):
            return None  # Its lowering is never called.
        if any(map(is_empty, operands)) and op not in self.takes_empty and not is_computed_ahead(operands):
            return Reason(Kind.EMPTY, "Core AI cannot read an empty tensor")
        condition = self.lowerings[op].condition
        return condition(*args, **kwargs) if condition else None


def is_empty(tensor: torch.Tensor) -> bool:
    return any(to_sympy(size) == 0 for size in tensor.shape)


def is_computed_ahead(arguments: Args) -> bool:
    """Whether all that a call reads is empty and static, so that eager PyTorch can give its result at lowering."""
    tensors = tensors_in(arguments)
    numbers = [*arguments, *(size for tensor in tensors for size in tensor.shape)]
    dynamic = any(isinstance(to_sympy(each), sympy.Basic) for each in numbers)
    return bool(tensors) and all(map(is_empty, tensors)) and not dynamic


TABLE = CoreAITable()
decomposition = TABLE.decomposition

# The forms that lowerings take there, where all their sizes are static. One may return NotImplemented.
NEURAL_ENGINE = OperatorTable("The Neural Engine")
for_neural_engine = NEURAL_ENGINE.lowering


def lowering(
    *operators: Operator, when: Condition | None = None, empty: bool = False
) -> Callable[[Function], Function]:
    """Declare a lowering. It gets a Graph, then the operator's arguments with Values for tensors and dynamic sizes."""
    if empty:
        TABLE.takes_empty.update(overloads(*operators))
    return TABLE.lowering(*operators, when=when)


def register_lowering(*operators: Operator, when: Condition | None = None) -> Callable[[Function], Function]:
    """Decorator that adds a user's operator to Core AI's table.

    The function takes a `Graph`, then the operator's own arguments with a `Value` for each tensor, and returns
    a Value or a tuple of them. `when` takes the arguments with fake tensors, and returns why it refuses them.
    """
    for op in overloads(*operators):
        NEURAL_ENGINE.lowerings.pop(op, None)
    return TABLE.lowering(*operators, when=when, replaces=True)


def floats_only(x: torch.Tensor, *args: object, **kwargs: object) -> str | None:
    return None if x.dtype.is_floating_point else "Core AI computes it only for floats"


def is_static(*values: object) -> bool:
    return not any(isinstance(leaf, SYMBOLIC) for leaf in tree_leaves(values))


lowering(operator.getitem)(lambda g, parts, index: parts[index])
