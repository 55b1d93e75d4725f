"""The lowering backend PomonaMLX: from partitions to payloads."""

import functools
import hashlib
import itertools
import zlib
from typing import TypeAlias

import sympy
import torch
from executorch.exir.backend.backend_details import BackendDetails
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends.fx import programs
from pomona.backends.fx.operators import to_functional
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.growth import let_grow
from pomona.backends.mlx.ir.pacing import paced
from pomona.backends.mlx.ir.schedule import schedule
from pomona.backends.mlx.ir.values import Body, Value, reads
from pomona.backends.mlx.payload import Encoder, WeightStore
from pomona.backends.mlx.translate import translate
from pomona.backends.partition.backend import DelegateBackend, Part, get_default_passes
from pomona.backends.partition.buffers import drop_idle_writes
from pomona.backends.partition.signatures import partition_signature
from pomona.backends.passes import FoldConstantsPass, fuse
from pomona.backends.private.of_executorch import NamedDataStore
from pomona.compile_specs.envelope import MLX_PAYLOAD
from pomona.compile_specs.group import Group
from pomona.errors import PomonaError

SIDECAR_KEY = "pomona.mlx.sidecar"
_ALIGNMENT = 16

Operand: TypeAlias = Value | sympy.Basic
Place = tuple[int, int | None]  # An input and its axis, or none for a number.


class PomonaMLX(DelegateBackend, BackendDetails):
    @classmethod
    def convert(cls, parts: list[Part], named: NamedDataStore) -> list[bytes]:
        inline, external = WeightStore(), WeightStore()
        bodies, exchanges = [], []
        for part in parts:
            bodies.append(_lower(g := Graph(), part, external if SIDECAR_KEY in part.options else inline))
            exchanges.append(g.exchanges)
        for body in itertools.compress(bodies, exchanges):
            body["group"] = _terms([each for own in exchanges for each in own])
        sidecar = "pomona-" + hashlib.sha256("".join(sorted(external.blobs)).encode()).hexdigest()[:24]
        for store, tag in ((inline, None), (external, sidecar)):
            for key, data in store.blobs.items():
                named.add_named_data(key, data, _ALIGNMENT, external_tag=tag)
        for body, part in zip(bodies, parts, strict=True):
            if SIDECAR_KEY in part.options and external.blobs:
                body["sidecar"] = f"{sidecar}.ptd"
        return [MLX_PAYLOAD.seal(body) for body in bodies]


def _terms(exchanges: list[tuple[Group, str]]) -> dict[str, object]:
    """What all the collectives of a file ask of the group. Ranks compare the fingerprint when they load."""
    sizes, ranks = {group.size for group, _ in exchanges} - {None}, {group.rank for group, _ in exchanges} - {None}
    if len(sizes) > 1 or len(ranks) > 1:
        raise PomonaError("Its collectives were traced for groups of different sizes, or for different ranks.")
    size, course = next(iter(sizes), 0), [(group.model, what) for group, what in exchanges]
    return {
        "size": size,
        "rank": next(iter(ranks), None),
        "fingerprint": zlib.crc32(repr(course).encode()),
        "same_inputs": any(group.model for group, _ in exchanges),
    }


def _lower(g: Graph, part: Part, store: WeightStore) -> dict[str, object]:
    program, states = part.program, part.state
    fuse(program, [*get_default_passes(), FoldConstantsPass()])
    drop_idle_writes(program)
    to_functional(program.graph_module)

    values: dict[Node, Operand] = {}
    initial, names = {}, {}
    for node, target in programs.placeholders(program, *programs.STORED).items():
        tensor = programs.tensor_named(program, target)
        if node in states:
            host_computable = not tensor.dtype.is_floating_point
            values[node] = g.value(tensor.dtype, tensor.shape, host_computable=host_computable)
            initial[values[node]], names[target] = (states[node], tensor), states[node]
        else:
            values[node] = g.once(("weight", programs.identity(tensor)), functools.partial(g.constant, tensor))
    inputs = _inputs(g, program, values)
    for condition, guard in part.guards.items():
        if condition.free_symbols <= g.symbols:
            g.require(condition, guard.message)
    yields = translate(g, program.graph_module, [values[node] for node in program.graph.find_nodes(op="placeholder")])
    updates = [names[target] for target in programs.writers(program)]
    read = {initial[x][0] for step in g.steps for x in reads(step) if x in initial}
    for place, (name, value) in enumerate(zip(updates, yields, strict=False)):
        # What is only written here is read in many later calls. A recurrence keeps the layout that its kernel wants.
        if value.made_by("transpose") and name not in read:
            value = yields[place] = g.emit("contiguous", value, dtype=value.dtype, shape=value.shape)
        g.for_host(value)  # So that the next call can check its positions while the device still works.
    written = [value for value, (name, _) in initial.items() if name in updates]
    body = schedule(Body(g.steps, yields))
    starts = let_grow(g, body, {value: tensor for value, (_, tensor) in initial.items()}, len(updates))
    initial = {value: (name, starts[value]) for value, (name, _) in initial.items()}
    return Encoder(store, initial).program(inputs, paced(body, written), updates)


def _inputs(g: Graph, program: ExportedProgram, values: dict[Node, Operand]) -> dict[str, Operand]:
    """Declare the inputs, with the steps that read their dynamic sizes and check them."""
    signature, nodes = partition_signature(program), programs.user_inputs(program)
    declared: dict[str, Operand] = {}
    actual: dict[Place, sympy.Basic] = {}  # What a call gives for each place that is symbolic,
    traced: dict[Place, sympy.Basic] = {}  # and what export says it is.
    for index, node in enumerate(nodes):
        example = node.meta["val"]
        if isinstance(example, torch.Tensor):
            x = declared[node.name] = g.value(
                example.dtype, example.shape, host_computable=not example.dtype.is_floating_point
            )
            for axis, size in enumerate(x.shape):
                if not isinstance(size, int):
                    actual[index, axis], traced[index, axis] = g.define("size", x, axis), size
        else:
            is_integer = not isinstance(example, float | torch.SymFloat)
            declared[node.name] = actual[index, None] = sympy.Symbol(f"input{index}", integer=is_integer or None)
            traced[index, None] = to_sympy(example)
        values[node] = declared[node.name]

    for symbol in signature.symbols:
        given = actual.pop((symbol.input, symbol.axis))
        size = sympy.floor((given - symbol.offset) / symbol.scale)
        fits = sympy.Eq(size * symbol.scale + symbol.offset, given) & (size >= symbol.min) & (size <= symbol.max)
        g.require(fits, signature.range_message(symbol), given)
        (name,) = traced[symbol.input, symbol.axis].free_symbols
        g.define("let", size, like=name)
        if symbol.axis is None:
            values[nodes[symbol.input]] = traced[symbol.input, None]
    for index, axis in [(index, axis) for index, axis in actual if axis is not None]:
        given = actual[index, axis]
        x, size = values[nodes[index]], traced[index, axis]
        if size.free_symbols <= g.symbols:
            message = f"Dimension {axis} of input {nodes[index].name!r} is {{}}, which does not fit the other sizes."
            g.require(sympy.Eq(given, size), message, given)
        else:
            x.shape = (*x.shape[:axis], given, *x.shape[axis + 1 :])
    return declared
