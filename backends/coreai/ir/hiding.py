"""What Core AI's optimizer must not see. Until it has run, each is an operation that it does not know.

It takes reshapes and broadcasts off a matmul's operands wherever the inner sizes still fit. So it gets
`a @ b.reshape(3, 4, 1)` wrong for a `b` of [1, 4, 3], and fails on other sizes.

It rewrites `(x * a) * b` as `x * (a * b)` for constants `a` and `b`, and likewise for sums. If `x` is a constant too,
that never ends unless the results are folded. It also never ends on `a - (a - x)`, for a constant `x` of any size.

It moves a reshape past an elementwise operation that broadcasts, and in doing so takes dynamic sizes for 1.
"""

from typing import Any

from pomona.backends.coreai.ir.bindings import Module, Raw, ir, operations, ops
from pomona.backends.coreai.ir.weights import should_fold

_MATMUL, _IDENTITY = "pomona.matmul", "pomona.identity"
_BINARY, _SUBTRACTION = "coreai.decomposable.broadcasting_", "coreai.decomposable.broadcasting_sub"


def hidden_matmul(a: Raw, b: Raw) -> Raw:
    """a @ b, with their batches broadcast. The context has to allow unregistered dialects."""
    matmul = ops.broadcasting_batch_matmul(a, b)
    kind = matmul.type
    matmul.owner.erase()
    return ir.Operation.create(_MATMUL, [kind], [a, b]).result


def hidden(value: Raw) -> Raw:
    return ir.Operation.create(_IDENTITY, [value.type], [value]).result


def hide_constant_arithmetic(module: Module) -> None:
    """Put an identity before each operand of the operations on constants that the optimizer would rewrite for ever."""
    constant: set[Raw] = set()
    differences: set[Raw] = set()  # The constants that come from a subtraction.
    endless = []

    def visit(operation: Any) -> Any:
        name, operands = operation.name, list(operation.operands)
        if name == "coreai.constant" or (operands and constant.issuperset(operands)):
            subtracts_difference = name == _SUBTRACTION and operands[1] in differences
            if name.startswith(_BINARY) and (subtracts_difference or not should_fold(operation)):
                endless.append(operation)
            else:
                constant.update(operation.results)
                if name == _SUBTRACTION or differences.intersection(operands):
                    differences.update(operation.results)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for operation in endless:
        with ir.InsertionPoint(operation):
            for place, operand in enumerate(operation.operands):
                operation.operands[place] = hidden(operand)


def reveal(module: Module) -> None:
    for identity in operations(module, _IDENTITY):
        identity.result.replace_all_uses_with(identity.operands[0])
        identity.erase()
    for matmul in operations(module, _MATMUL):
        with ir.InsertionPoint(matmul):
            matmul.result.replace_all_uses_with(ops.broadcasting_batch_matmul(*matmul.operands))
        matmul.erase()
