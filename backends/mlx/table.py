"""MLX's operator table. A node is supported if its lowering can be built, so a claimed node always converts."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_map

from pomona.backends.decompositions import SHARED
from pomona.backends.fx.operators import aten as aten
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.private.of_torch import HigherOrderOperator
from pomona.backends.table import Args, Condition, Function, Kwargs, Operator, OperatorTable, Unsupported

DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class MLXTable(OperatorTable):
    def __init__(self) -> None:
        super().__init__("MLX", DTYPES, SHARED)
        self.takes_complex: set[Operator] = set()  # They go between complex64 and pairs of float32.

    def refusal(self, op: Operator, args: Args, kwargs: Kwargs, result: object = None) -> str | None:
        is_bridge = op in self.takes_complex and args[0].dtype in (torch.float32, torch.complex64)
        reason = None if is_bridge else super().refusal(op, args, kwargs, result)
        if reason or isinstance(op, HigherOrderOperator):  # The nodes of its bodies are judged instead.
            return reason
        g = Graph()

        def stand_in(value: object) -> object:
            return g.value(value.dtype, value.shape) if isinstance(value, torch.Tensor) else to_sympy(value)

        try:
            self.lowerings[op].emit(g, *tree_map(stand_in, args), **tree_map(stand_in, kwargs))
        except Unsupported as refused:
            return refused.reason
        return None


TABLE = MLXTable()
lowering = TABLE.lowering


def register_lowering(*operators: Operator, when: Condition | None = None) -> Callable[[Function], Function]:
    """Decorator that teaches MLX an operator, such as one made with `torch.library.custom_op`.

    The function takes a `Graph` and then the operator's arguments, with a `Value` for each tensor. It returns a
    `Value` for each result. `when` takes the same arguments, as fake tensors, and returns a reason to refuse or None.
    """
    return TABLE.lowering(*operators, when=when, replaces=True)
