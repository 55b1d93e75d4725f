"""The lowering backend PomonaMLX: from partitions to payloads."""

import functools
import hashlib
from typing import Any

import sympy
import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends.fx import programs
from pomona.backends.fx.operators import to_functional
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.mlx.defaults import get_default_passes
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.schedule import schedule
from pomona.backends.mlx.ir.values import Body
from pomona.backends.mlx.payload import Encoder, WeightStore
from pomona.backends.mlx.translate import translate
from pomona.backends.partition.partitioner import require_shareable_state
from pomona.backends.partition.signatures import partition_signature
from pomona.backends.passes import FoldConstantsPass, fuse
from pomona.compile_specs.envelope import MLX_PAYLOAD

SIDECAR_KEY = "pomona.mlx.sidecar"
_ALIGNMENT = 16


class PomonaMLX(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        return programs.private_copy(edge_program)

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        return PomonaMLX.preprocess_multimethod({"": [edge_program]}, {"": [compile_specs]})[""][0]

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[list[CompileSpec]]]
    ) -> dict[str, list[PreprocessResult]]:
        require_shareable_state(compile_specs)
        parts = [part for method in edge_programs for part in edge_programs[method]]
        specs = [spec for method in edge_programs for spec in compile_specs[method]]
        external = [any(spec.key == SIDECAR_KEY for spec in options) for options in specs]
        stores = {False: WeightStore(), True: WeightStore()}
        rows = zip(parts, programs.state_names(parts), external, strict=True)
        bodies = [_lower(part, states, stores[outside]) for part, states, outside in rows]

        named = NamedDataStore()
        sidecar = "pomona-" + hashlib.sha256("".join(sorted(stores[True].blobs)).encode()).hexdigest()[:24]
        for outside, store in stores.items():
            for key, data in store.blobs.items():
                named.add_named_data(key, data, _ALIGNMENT, external_tag=sidecar if outside else None)
        for body, outside in zip(bodies, external, strict=True):
            if outside and stores[True].blobs:
                body["sidecar"] = f"{sidecar}.ptd"
        results = [PreprocessResult(MLX_PAYLOAD.seal(body)) for body in bodies]
        if results:
            results[0].data_store_output = named.get_named_data_store_output()
        return {method: [results.pop(0) for _ in edge_programs[method]] for method in edge_programs}


def _lower(program: ExportedProgram, states: dict[Node, str], store: WeightStore) -> dict[str, Any]:
    # A buffer that only another method writes would look constant to the folding.
    can_fold = len(states) == len(programs.writers(program))
    fuse(program, [*get_default_passes(), *[FoldConstantsPass()] * can_fold])
    to_functional(program.graph_module)

    g = Graph()
    values: dict[Node, Any] = {}
    initial, names = {}, {}
    for node, target in programs.placeholders(program, *programs.STORED).items():
        tensor = programs.tensor_named(program, target)
        if node in states:
            light = not tensor.dtype.is_floating_point
            values[node] = g.value(tensor.dtype, tensor.shape, light=light, from_state=True)
            initial[values[node]], names[target] = (states[node], tensor), states[node]
        else:
            values[node] = g.once(("weight", programs.identity(tensor)), functools.partial(g.constant, tensor))
    inputs = _inputs(g, program, values)
    yields = translate(g, program.graph_module, [values[node] for node in program.graph.find_nodes(op="placeholder")])
    updates = [names[target] for target in programs.writers(program)]
    return Encoder(store, initial).program(inputs, schedule(Body(g.steps, yields)), updates)


def _inputs(g: Graph, program: ExportedProgram, values: dict[Node, Any]) -> dict[str, Any]:
    """Declare the inputs, with the steps that read their dynamic sizes and check them."""
    signature, nodes = partition_signature(program), programs.user_inputs(program)
    declared: dict[str, Any] = {}
    actual: dict[tuple[int, int | None], Any] = {}  # What a call gives for each place that is symbolic,
    traced: dict[tuple[int, int | None], Any] = {}  # and what export says it is.
    for index, node in enumerate(nodes):
        example = node.meta["val"]
        if isinstance(example, torch.Tensor):
            x = declared[node.name] = g.value(example.dtype, example.shape, light=not example.dtype.is_floating_point)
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
