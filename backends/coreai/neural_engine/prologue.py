"""Move the work that the Neural Engine cannot do ahead of the first layer, so that a function changes unit once."""

from typing import Any

from pomona.backends.coreai.ir.bindings import Module, ir

_LAYER_OPERATIONS = ("conv2d", "batch_matmul")


def hoist_prologue(module: Module) -> None:
    """Lookups, masks and the angles of RoPE are written where they are first used, which is inside a layer."""
    functions: Any = module.body.operations
    for function in functions:
        operations = [each.operation for each in function.regions[0].blocks[0].operations]
        if any(each.regions for each in operations):  # A body reads values that are not among its operands.
            continue
        prologue = _prologue(operations[:-1])
        first = next(each for each in operations if each not in prologue)
        for operation in operations[operations.index(first) :]:
            if operation in prologue:
                operation.move_before(first)


def _prologue(operations: list[Any]) -> set[Any]:
    """Those that compute in another type than float16 from no layer's result, and all that they read."""
    later: set[Any] = set()  # The results of layers, and what follows from them.
    varying = set(operations[0].block.arguments) if operations else set()  # All but constants.
    for operation in operations:
        if operation.name.endswith(_LAYER_OPERATIONS) or not later.isdisjoint(operation.operands):
            later.update(operation.results)
        if not varying.isdisjoint(operation.operands):
            varying.update(operation.results)
    found, needed = set(), set[Any]()
    for operation in reversed(operations):
        operands = [*operation.operands]
        is_pure = all(isinstance(x.type, ir.RankedTensorType) for x in operands)  # Not a read or a write of state.
        is_foreign = is_pure and any(x in varying and x.type.element_type != ir.F16Type.get() for x in operands)
        if later.isdisjoint(operation.results) and (is_foreign or not needed.isdisjoint(operation.results)):
            found.add(operation)
            needed.update(operation.operands)
    return found
