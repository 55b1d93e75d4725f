"""Read the Signature of a method, or of one partition, off its program."""

import re
from collections import namedtuple
from dataclasses import replace

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils._pytree import TreeSpec, tree_leaves

from pomona.backends.fx.guards import conditions
from pomona.backends.fx.programs import mutated_buffers, user_inputs, user_outputs
from pomona.backends.fx.sizes import SYMBOLIC, linear_form, to_expression
from pomona.backends.fx.tags import custom_meta
from pomona.backends.partition.state import WRITE_SIDE
from pomona.backends.private.of_torch import PythonPrinter
from pomona.compile_specs.signature import OPTIONAL_KEY, Guard, Signature, Slot, Symbol, Tree
from pomona.errors import PomonaError

_UNBOUNDED = 2**62


def slot(name: str, value: object) -> Slot:
    value = value.meta.get("val") if isinstance(value, Node) else value
    if isinstance(value, torch.Tensor):
        return Slot(name, str(value.dtype).removeprefix("torch."), [to_expression(size) for size in value.shape])
    if isinstance(value, SYMBOLIC):
        return Slot(name, value=to_expression(value), symbolic=True)
    return Slot(name, value=value)


def symbols(program: ExportedProgram) -> list[Symbol]:
    """Each dynamic size that follows from the inputs, tied to the first place that gives it."""
    found: dict[sympy.Symbol, Symbol] = {}
    for index, node in enumerate(user_inputs(program)):
        value = node.meta.get("val")
        sizes = [*enumerate(value.shape)] if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            if (form := linear_form(size)) and form[0] not in found:
                symbol, scale, offset = form
                known = program.range_constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]  # type: ignore[union-attr]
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


def guards(exported: ExportedProgram, program: ExportedProgram) -> dict[sympy.Basic, Guard]:
    """What export assumed of the sizes of the inputs. `program` is what has become of `exported`."""
    names, places, found = [node.name for node in user_inputs(exported)], {}, {}
    for each in symbols(program):
        place = names[each.input] + ("" if each.axis is None else f".shape[{each.axis}]")
        place = f"({place} - {each.offset})" if each.offset else place
        places[each.name] = place if each.scale == 1 else f"({place} // {each.scale})"
    for condition in conditions(exported, program):
        if places.keys() >= set(map(str, condition.free_symbols)):  # Any other is on the data, and stays in the graph.
            text = re.sub(r"\w+", lambda word: places.get(word[0], word[0]), PythonPrinter().doprint(condition))
            message = f"Export assumed that {text}, which these inputs break. Export the model for such sizes too."
            found[condition] = Guard(to_expression(condition), message)
    return found


def method_signature(exported: ExportedProgram, program: ExportedProgram, guards: list[Guard]) -> Signature:
    """How a user calls the method. The placeholders of `program` already carry their delegation tags."""
    plain, originals = partition_signature(program), user_inputs(exported)
    # Tracing renames an input that shadows a builtin, such as "input".
    inputs = [replace(each, name=node.name) for each, node in zip(plain.inputs, originals, strict=True)]
    require_dynamic(exported, program)
    names, specs = [node.name for node in user_inputs(program)], program.graph_signature.output_specs
    state = {node: name for node, name in mutated_buffers(program).items() if not name.endswith(WRITE_SIDE)}
    return Signature(
        inputs,
        plain.symbols,
        plain.outputs[: len(user_outputs(exported))],
        input_tree=_tree(exported.call_spec.in_spec),
        output_tree=_tree(exported.call_spec.out_spec),
        mutated_inputs=[names.index(str(s.target)) for s in specs if s.kind == OutputKind.USER_INPUT_MUTATION],
        state=[slot(name, node) for node, name in state.items()],
        outside_buffers=[name for node, name in state.items() if "delegation_tag" not in node.meta],
        guards=guards,
        tied_inputs=_tied_inputs(exported),
        optional_inputs=[index for index, node in enumerate(originals) if custom_meta(node, OPTIONAL_KEY)],
    )


def require_dynamic(exported: ExportedProgram, program: ExportedProgram) -> None:
    """`program` is what has become of `exported`."""
    ranged = {symbol for symbol, span in exported.range_constraints.items() if span.lower != span.upper}
    for node, lowered in zip(user_inputs(exported), user_inputs(program), strict=True):
        each = slot(node.name, lowered)
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            # `_expr` keeps the symbol, even after a guard has tied it to a number.
            was_dynamic = not isinstance(size, int) and not ranged.isdisjoint(size.node._expr.free_symbols)
            if was_dynamic and isinstance(each.shape[axis], int):
                raise PomonaError(
                    f"Dimension {axis} of input {each.name!r} is dynamic, but decomposing the model fixes it at "
                    f"{each.shape[axis]}. Export that dimension as static."
                )


def _tied_inputs(exported: ExportedProgram) -> list[list[int]]:
    """Given one tensor for two inputs, export reads it through one of them, and leaves the other unused."""
    examples, nodes = tree_leaves(exported.example_inputs or ()), user_inputs(exported)
    if len(examples) != len(nodes):
        return []
    read = {id(x): i for i, x in enumerate(examples) if isinstance(x, torch.Tensor) and nodes[i].users}
    return [[i, read[id(x)]] for i, x in enumerate(examples) if id(x) in read and not nodes[i].users]


def _tree(spec: TreeSpec) -> Tree:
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
