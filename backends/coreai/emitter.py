"""Write one partition as one function of a Core AI module."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from pomona.backends.coreai.int64.bounds import REARRANGING, name_of, sources_read
from pomona.backends.coreai.int64.intervals import INT32, Interval
from pomona.backends.coreai.int64.narrowing import BOUNDS
from pomona.backends.coreai.ir import counts
from pomona.backends.coreai.ir.bindings import ir, narrowed, ops, tensor_type
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.shapes.caches import CacheUse, distinct
from pomona.backends.coreai.table import NEURAL_ENGINE, TABLE
from pomona.backends.fx.nodes import INDEX_DTYPES, val
from pomona.backends.fx.operators import aten, example_arguments, operator_name, walk
from pomona.backends.fx.programs import constants, placeholders, tensor_named, user_inputs, user_outputs, writers
from pomona.backends.fx.shapes import may_be_equal
from pomona.backends.fx.sizes import SYMBOLIC
from pomona.backends.partition.plan import is_scalar
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import Args, Kwargs, Unsupported
from pomona.compile_specs.coreai_manifest import FAILED, RangeCheck, extent_name, input_name, output_name
from pomona.compile_specs.options import Compute


def sources_of(program: ExportedProgram, state: Mapping[Node, str]) -> dict[Node, int | str]:
    """The place of each input, and the argument's name of each state."""
    return {node: index for index, node in enumerate(user_inputs(program))} | dict(state)


def emit_function(g: Graph, name: str, program: ExportedProgram, state: Mapping[Node, str], use: CacheUse) -> bool:
    """`state` gives each placeholder of state its argument's name. False if the function has no result."""
    targets, updates = placeholders(program, InputKind.BUFFER), writers(program)
    written = {node: updates[targets[node]] for node in state if targets[node] in updates}
    sources = sources_of(program, state)
    shapes = {node: g.scalars.shape(node.meta["val"]) for node in sources if not is_scalar(node)}
    names = {
        node: state.get(node) or input_name(int(sources[node])) for node, shape in shapes.items() if 0 not in shape
    }
    types = [tensor_type(shapes[node], node.meta["val"].dtype) for node in names]
    extents = distinct(use.extents)
    labels: dict[Any, str] = names | {index: extent_name(index) for index in range(len(extents))}
    function = ops.GraphOp(name, types + [tensor_type([None], torch.int32)] * len(extents), [], [*labels.values()])
    arguments = dict(zip(labels, function.arguments, strict=True))
    with function.block:
        env = {node: _input(g, node, arguments.get(node), shapes[node], sources[node]) for node in shapes}
        g.arguments = [env[node] for node in names]
        for node, target in constants(program).items():
            if node not in state and node.users:
                env[node] = _describe(g, g.constant(tensor_named(program, target)), node)
        lengths = [g.size(g.wrap(arguments[index], torch.int32), 0) for index in range(len(extents))]
        g.filled = {node: lengths[extents.index(extent)] for node, extent in use.extents.items()}
        g.filled |= {node: limit.most for node, limit in use.limits.items()}
        g.slices, g.checks.hoisted = use.slices, use.preconditions.checks.keys()
        run(g, program.graph_module, env)
        outputs = {
            output_name(index): counts.trimmed(g, env[node], node.meta["val"])
            for index, node in enumerate(user_outputs(program))
        }
        failed = g.checks.failed
        for node in filter(names.__contains__, written):
            new = g.broadcast(env[written[node]].to(env[node].dtype), env[node].shape)
            outputs[names[node]] = g.checks.unless_failed(new, env[node])
        if failed is not None:
            outputs[FAILED] = failed
        function.outputs_spec = [(key, value.ir) for key, value in outputs.items() if not value.is_empty]
    function.operation.verify()
    function.arg_attrs = [_argument_attributes(text, node in written) for node, text in labels.items()]
    return bool(function.outputs)


def _argument_attributes(name: str, is_written: bool) -> object:
    """The second attribute makes an argument state, which the result of the same name overwrites in place."""
    keys = ["coreai.name", "MutableBuffers.buffer_mutation"] if is_written else ["coreai.name"]
    return ir.DictAttr.get(dict.fromkeys(keys, ir.StringAttr.get(name)))


def _input(g: Graph, node: Node, argument: Any, shape: list[Any], source: int | str) -> Value:
    value = _describe(g, Value(g, argument, narrowed(node.meta["val"].dtype), _static(shape)), node)
    value.source = source
    if argument is not None:
        g.scalars.learn_sizes(value)
        if node.meta["val"].dtype == torch.int64 and any(node in sources_read(user) for user in node.users):
            low, high = node.meta[BOUNDS].meet(INT32)
            g.checks.ranges.append(RangeCheck(source, int(low), int(high) + 1, "narrowing"))
    return value


def _static(shape: Sequence[object]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def _describe(g: Graph, value: Value, node: Node, fake: Any = None) -> Value:
    """A Value of its own for `node`, with what is known about it."""
    fake = node.meta["val"] if fake is None else fake
    sizes = g.scalars.shape(fake)
    if 0 not in sizes:
        for size in sizes:
            g.checks.require_elements(size)
    described = Value(g, value.ir, value.dtype, value.shape)
    span = node.meta.get(BOUNDS)
    described.sizes, described.bounds = sizes, span if isinstance(span, Interval) else None
    described.stored = value.stored
    return described


def run(g: Graph, module: GraphModule, env: dict[Node, Any]) -> None:
    """Lower the calls of `module`, given a Value for each placeholder, and add their results to `env`."""
    walk(module, env, lambda node, tensor: _describe(g, g.constant(tensor), node), lambda node: _lower(g, node, env))


def argument(g: Graph, node: object, env: Mapping[Node, Any], is_size: bool = False) -> Any:
    """What a lowering gets for `node`. A number is computed from its expression, and only where it is used."""
    if not isinstance(node, Node):
        return node
    if not is_scalar(node):
        return env[node]
    return g.scalars.value(counts.held(node.meta["val"]) if is_size else node.meta["val"])


def _lower(g: Graph, node: Node, env: dict[Node, Any]) -> object:
    if is_scalar(node) and node.target not in TABLE.scalar_effects:
        return None
    fake = node.meta.get("val")
    fakes = list(fake) if isinstance(fake, list | tuple) else [fake]
    shapes = [g.scalars.shape(each) if isinstance(each, torch.Tensor) else None for each in fakes]
    if all(shape is not None and 0 in shape for shape in shapes):
        results: Any = [None] * len(fakes)
    else:
        sizes = counts.size_arguments(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: argument(g, source, env, source in sizes))
        g.node, g.result = node, fake
        results = counts.guarded(g, node.target, example_arguments(node)[0], args, lambda: _call(g, node, args, kwargs))
        if is_scalar(node):
            return None
        results = list(results) if isinstance(fake, list | tuple) else [results]
    values = [_fit(g, node, *each) for each in zip(results, fakes, shapes, strict=True)]
    if isinstance(fake, list | tuple):
        return values
    first = env.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None
    if isinstance(first, Value) and (name_of(node) in REARRANGING or _keeps_values(node, first)):
        values[0].source = first.source
    return values[0]


def _call(g: Graph, node: Node, args: Args, kwargs: Kwargs) -> Any:
    operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Value)]
    if any(each.is_empty for each in operands) and node.target is not operator.getitem:
        if isinstance(node.target, OpOverload) and all(x.is_empty and None not in x.shape for x in operands):
            args, kwargs = tree_map_only(Value, lambda x: torch.empty(x.shape, dtype=x.dtype), (args, kwargs))
            return tree_map_only(torch.Tensor, g.constant, node.target(*args, **kwargs))
        if node.target not in TABLE.takes_empty:
            raise Unsupported(f"{operator_name(node.target)} would read an empty tensor")
    if node.target not in TABLE.lowerings:
        raise Unsupported(f"Core AI has no lowering for {operator_name(node.target)}")
    form = NEURAL_ENGINE.lowerings.get(node.target) if g.compute == Compute.NEURAL_ENGINE else None
    is_static = not any(each.is_empty or each.is_number or None in each.shape for each in operands)
    if form and is_static and (result := form.emit(g, *args, **kwargs)) is not NotImplemented:
        return result
    return TABLE.lowerings[node.target].emit(g, *args, **kwargs)


def _fit(g: Graph, node: Node, result: object, fake: Any, shape: Sequence[object] | None) -> Any:
    """Hold a lowering's result to the dtype and shape that eager gives."""
    if isinstance(fake, SYMBOLIC) or shape is None:
        return result
    if 0 in shape:
        return _describe(g, Value(g, None, narrowed(fake.dtype), _static(shape)), node, fake)
    if not isinstance(result, Value) or not may_be_equal(result.shape, shape):
        found = getattr(result, "shape", result)
        raise Unsupported(f"the lowering of {operator_name(node.target)} gave {found!r} for the shape {shape}")
    return _describe(g, g.retype(result.to(fake.dtype), shape), node, fake)


def _keeps_values(node: Node, operand: Value) -> bool:
    return node.target is aten._to_copy.default and operand.dtype in INDEX_DTYPES and val(node).dtype in INDEX_DTYPES


@contextmanager
def region(g: Graph, builder: Any) -> Iterator[None]:
    """Build inside a branch or a loop. What it computes, and what it finds wrong, is not visible outside."""
    memo, sources, failed = g.memo, g.scalars.sources, g.checks.failed
    g.memo, g.scalars.sources, g.checks.failed = dict(memo), dict(sources), None
    with builder:
        yield
    g.memo, g.scalars.sources, g.checks.failed = memo, sources, failed


def run_body(g: Graph, body: GraphModule, operands: Sequence[Any]) -> list[Any]:
    env = {}
    for node, operand in zip(body.graph.find_nodes(op="placeholder"), operands, strict=True):
        if not is_scalar(node):
            env[node] = _describe(g, operand, node)  # It has no source: the host must not check for a branch.
            g.scalars.learn_sizes(env[node])
        elif isinstance(operand, Value):
            g.scalars.learn(g.scalars.simplify(node.meta["val"]), lambda operand=operand: operand)
    run(g, body, env)
    return [argument(g, node, env) for node in tree_leaves(body.graph.output_node().args[0])]
