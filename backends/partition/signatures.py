"""Read the Signature of a method, or of one partition, off its program."""

import json
from collections import namedtuple
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import TreeSpec

from pomona.backends.fx.programs import placeholders, user_inputs, user_outputs, writers
from pomona.backends.fx.sizes import SYMBOLIC, linear_form, to_expression
from pomona.compile_specs.signature import Signature, Slot, Symbol
from pomona.errors import PomonaError

_UNBOUNDED = 2**62


def slot(name: str, value: Any) -> Slot:
    value = value.meta.get("val") if isinstance(value, Node) else value
    if isinstance(value, torch.Tensor):
        return Slot(name, str(value.dtype).removeprefix("torch."), [to_expression(size) for size in value.shape])
    if isinstance(value, SYMBOLIC):
        return Slot(name, value=to_expression(value), symbolic=True)
    return Slot(name, value=value)


def symbols(program: ExportedProgram) -> list[Symbol]:
    """Each dynamic size that follows from the inputs, tied to the first place that gives it."""
    found: dict[Any, Symbol] = {}
    for index, node in enumerate(user_inputs(program)):
        value = node.meta.get("val")
        sizes: Any = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            if (form := linear_form(size)) and form[0] not in found:
                symbol, scale, offset = form
                known = program.range_constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]
                low, high = int(max(known.lower, -_UNBOUNDED)), int(min(known.upper, _UNBOUNDED))
                found[symbol] = Symbol(str(symbol), index, axis, scale, offset, low, high)
    return list(found.values())


def require_bounds(program: ExportedProgram) -> None:
    """ExecuTorch would silently cap a dimension with no maximum at the example's size."""
    for symbol in symbols(program):
        if symbol.axis is not None and symbol.max == _UNBOUNDED:
            raise PomonaError(
                f"Dimension {symbol.axis} of input {user_inputs(program)[symbol.input].name!r} is dynamic with no "
                'maximum, and ExecuTorch plans memory ahead. Export it with torch.export.Dim("name", max=...).'
            )


def partition_signature(program: ExportedProgram) -> Signature:
    """The inputs and outputs that ExecuTorch passes to a delegate, in order."""
    inputs = [slot(node.name, node) for node in user_inputs(program)]
    outputs = [slot(f"output_{index}", value) for index, value in enumerate(user_outputs(program))]
    return Signature(inputs, symbols(program), outputs)


@dataclass(frozen=True)
class Origin:
    """What the edge program cannot tell of the user's own. It travels as text on the nodes."""

    input_names: list[str]  # Tracing renames one that shadows a builtin, such as "input".
    dynamic_axes: list[list[int]]  # For each input.
    folded_buffers: list[str]  # Wrong to have folded, if another method turns out to write one.

    @classmethod
    def of(cls, exported: ExportedProgram, prepared: ExportedProgram) -> "Origin":
        before, after = (
            {name for node, name in placeholders(each, InputKind.BUFFER).items() if node.users}
            for each in (exported, prepared)
        )
        inputs = user_inputs(exported)
        shapes = [getattr(node.meta.get("val"), "shape", ()) for node in inputs]
        ranged = {symbol for symbol, span in exported.range_constraints.items() if span.lower != span.upper}

        def is_dynamic(size: Any) -> bool:
            # `_expr` keeps the symbol, even after a guard has tied it to a number.
            return not isinstance(size, int) and not ranged.isdisjoint(size.node._expr.free_symbols)

        axes = [[axis for axis, size in enumerate(shape) if is_dynamic(size)] for shape in shapes]
        return cls([node.name for node in inputs], axes, sorted(before - after))

    def to_text(self) -> str:
        return json.dumps(astuple(self))

    @classmethod
    def from_text(cls, text: str) -> "Origin":
        return cls(*json.loads(text))


def method_signature(program: ExportedProgram, origin: Origin) -> Signature:
    """How a user calls the method. The program's placeholders already carry their delegation tags."""
    plain, folded_buffers = partition_signature(program), origin.folded_buffers
    inputs = [replace(each, name=name) for each, name in zip(plain.inputs, origin.input_names, strict=True)]
    for each, axes in zip(inputs, origin.dynamic_axes, strict=True):
        if frozen := [axis for axis in axes if isinstance(each.shape[axis], int)]:
            raise PomonaError(
                f"Dimension {frozen[0]} of input {each.name!r} is dynamic, but decomposing the model fixes it at "
                f"{each.shape[frozen[0]]}, as unrolling a recurrent layer does. Export that dimension as static."
            )
    names = [node.name for node in user_inputs(program)]
    specs, written = program.graph_signature.output_specs, writers(program)
    used = {n: name for n, name in placeholders(program, InputKind.BUFFER).items() if n.users or name in written}
    return replace(
        plain,
        inputs=inputs,
        input_tree=_tree(program.call_spec.in_spec),
        output_tree=_tree(program.call_spec.out_spec),
        mutated_inputs=[names.index(str(s.target)) for s in specs if s.kind == OutputKind.USER_INPUT_MUTATION],
        state=[slot(name, node) for name, node in written.items()],
        outside_buffers=[name for node, name in used.items() if "delegation_tag" not in node.meta] + folded_buffers,
        buffers=[*used.values(), *folded_buffers],
    )


def _tree(spec: TreeSpec) -> Any:
    """A pytree's shape in plain data, so that loading a model imports none of the user's classes."""
    if spec.is_leaf():
        return None
    children, keys = [_tree(child) for child in spec.children()], spec.context
    if spec.type is namedtuple:
        return ["namedtuple", list(keys._fields), children]
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # A dataclass: its fields, then those unset.
        keys = keys[0]
    if isinstance(keys, list) and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
        return ["dict" if spec.type is dict else "record", keys, children]
    return ["list" if spec.type is list else "tuple", None, children]
