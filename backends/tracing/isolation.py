"""A copy of a program that can be traced again without a trace of it in the original."""

import functools

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map

from pomona.backends.fx.operators import graphs
from pomona.backends.fx.programs import private_copy
from pomona.backends.fx.shapes import fake_like, layout_key
from pomona.backends.fx.sizes import SYMBOLIC
from pomona.backends.private.of_torch import FakeTensor, FakeTensorMode, copy_of_shape_env, detect_fake_mode


def isolated(exported: ExportedProgram) -> ExportedProgram:
    """Tracing adds guards to a program's ShapeEnv and renames its data-dependent sizes, so the copy gets its own."""
    program = private_copy(exported)
    old = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    shape_env = copy_of_shape_env(old.shape_env) if old and old.shape_env else ShapeEnv()
    for symbol, allowed in exported.range_constraints.items():  # A program may allow less than it was traced for.
        if symbol in shape_env.var_to_range:
            shape_env.var_to_range[symbol] &= allowed
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True, export=True)
    moved: dict[object, object] = {}

    def move(value: object, is_input: bool = False) -> object:
        if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return value
        is_plain = type(value) is FakeTensor and value.layout == torch.strided
        if isinstance(value, SYMBOLIC):
            key: object = type(value), value.node.expr
        else:  # Tracing tells inputs apart by their identity.
            key = layout_key(value) if is_plain and not is_input else id(value)
        if key not in moved:
            if isinstance(value, SYMBOLIC):
                moved[key] = type(value)(value.node.with_shape_env(shape_env))
            elif is_plain:
                moved[key] = fake_like(value, mode, [*map(move, value.shape)], [*map(move, value.stride())])
            else:
                moved[key] = mode.from_tensor(value, static_shapes=True)
        return moved[key]

    for node in (node for part in graphs(program.graph_module) for node in part.graph.nodes if "val" in node.meta):
        node.meta["val"] = tree_map(functools.partial(move, is_input=node.op == "placeholder"), node.meta["val"])
    return program
