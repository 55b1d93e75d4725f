"""Make a CPU sum half-precision matmuls in float32, as the GPU does.

Core AI's CPU runtime sums some in their own type, which in float16 loses 0.6% over 1,536 terms, and takes 70 times as
long. An asset cannot ask for a wider sum, except by casts that would keep the matmul off the Neural Engine and slow
the GPU. Only the compiler's private bindings can edit one.
"""

from pathlib import Path
from typing import Any

from coreai.authoring import AIModelAsset, Context

# isort: split
from coreai._compiler import ir
from coreai._compiler.dialects import coreai as ops

from pomona.compile_specs.files import folder_size, require_room


def widened(source: Path, target: Path) -> Path:
    """The asset to load: a copy at `target`, or `source` if that has no such matmul."""
    with Context(), ir.Location.unknown():
        program, matmuls = AIModelAsset.load(source).program, []

        def note(operation: Any) -> Any:
            if _sums_narrowly(operation):
                matmuls.append(operation)
            return ir.WalkResult.ADVANCE

        program._module._mlir_module.operation.walk(note)
        if not matmuls:
            return source
        for matmul in matmuls:
            _widen(matmul)
    require_room(target.parent, 2 * folder_size(source))  # Or the writer aborts.
    program.save_asset(target)
    return target


def _sums_narrowly(operation: Any) -> bool:
    is_matmul = operation.name.endswith("batch_matmul")
    if not is_matmul and operation.name != "coreai.conv_transpose2d":
        return False
    if operation.result.type.element_type == ir.BF16Type.get():  # Only where a batch is broadcast.
        left, right = (each.type.shape[:-2] for each in [*operation.operands][:2])
        return is_matmul and left != right
    return operation.result.type.element_type == ir.F16Type.get()


def _widen(matmul: Any) -> None:
    def wide(value: Any) -> Any:
        return ir.RankedTensorType.get(value.type.shape, ir.F32Type.get())

    with ir.InsertionPoint(matmul):
        left, right, *settings = matmul.operands
        operands = [*(ops.CastOp(wide(each), each).result for each in (left, right)), *settings]
        result = ir.Operation.create(matmul.name, [wide(matmul.result)], operands).result
        matmul.result.replace_all_uses_with(ops.CastOp(matmul.result.type, result).result)
    matmul.erase()
