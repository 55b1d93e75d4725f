"""Merges equal operations that Core AI's optimizer leaves apart.

With dynamic sizes, its runtime ends the process on two equal running sums.
"""

from typing import Any

from pomona.backends.coreai.ir.bindings import Module, ir


def merge_duplicates(module: Module) -> None:
    """Each is visited after its operands, so what becomes equal by a merge is merged too."""
    first: dict[object, Any] = {}
    merged = []

    def visit(operation: Any) -> Any:
        values = [*operation.operands, *operation.results]
        is_pure = operation.operands and operation.results and not operation.regions
        if is_pure and all(isinstance(each.type, ir.RankedTensorType) for each in values):
            attributes = [(each.name, each.attr) for each in operation.attributes]
            key = operation.name, *operation.operands, *(each.type for each in operation.results), *attributes
            earlier = first.setdefault((operation.block, *key), operation)
            if earlier != operation:
                for own, kept in zip(operation.results, earlier.results, strict=True):
                    own.replace_all_uses_with(kept)
                merged.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for operation in merged:
        operation.erase()
