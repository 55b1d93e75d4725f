"""What the tests of the passes share: exporting, counting operators, and checking a rewritten program."""

from collections import Counter

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from pomona.backends import passes
from pomona.backends.fx.nodes import METADATA_ASSERT, op_of
from pomona.backends.fx.tags import do_not_delegate

aten = torch.ops.aten
FORMS = ("predispatch", "functional", "edge")
EXACT_PASSES = (*(each for each in passes.DEFAULT_PASSES if each not in passes.FUSIONS), passes.FuseViewCopyTransform)


class Fn(torch.nn.Module):
    """A function as a module. When there are members, it gets the module first."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.has_members = function, bool(members)
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.has_members else self.function(*inputs)


def parameter(*shape, dtype=torch.float32):
    return torch.nn.Parameter(torch.randn(shape, dtype=dtype))


def copies(inputs):
    return tree_map_only(torch.Tensor, torch.clone, inputs)


def export(model, *inputs, form="functional", dynamic=None):
    module = model if isinstance(model, torch.nn.Module) else Fn(model)
    shapes = (dynamic,) if dynamic and isinstance(module, Fn) else dynamic
    program = torch.export.export(module.eval(), copies(inputs), dynamic_shapes=shapes)
    if form == "edge":
        config = EdgeCompileConfig(_core_aten_ops_exception_list=[aten.rms_norm.default, aten.layer_norm.default])
        return to_edge(program, compile_config=config).exported_program()
    return program.run_decompositions({}) if form == "functional" else program


def name_of(node):
    """One name for an operator and its edge variant."""
    name = getattr(op_of(node), "__name__", "").partition(".")[0]
    casts = {"to": "cast", "_to_copy": "cast", "_to_dim_order_copy": "cast", "_clone_dim_order": "clone"}
    return casts.get(name) or name.removesuffix("_copy")


def count(program):
    return Counter(name_of(node) for node in program.graph.nodes if op_of(node) not in (None, METADATA_ASSERT))


def find(program, name):
    return [node for node in program.graph.nodes if name_of(node) == name]


def tag(program, name, index=0):
    node = find(program, name)[index]
    do_not_delegate(node)
    return node


def stored_bytes(program):
    tensors = [*program.state_dict.values(), *program.constants.values()]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


class MetaChecker(torch.fx.Interpreter):
    """Runs a graph, and holds each recorded dtype, shape and stride against the real value."""

    def __init__(self, module):
        super().__init__(module)
        self.symbols = {}

    def concrete(self, size, actual):
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression.is_Symbol:
            self.symbols.setdefault(expression, actual)
        return int(expression.xreplace(self.symbols))

    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(result, torch.Tensor) and node.op != "output":
            recorded = node.meta["val"]
            assert recorded.dtype == result.dtype, node
            assert tuple(map(self.concrete, recorded.shape, result.shape)) == result.shape, node
            assert recorded.ndim == result.ndim, node
            for size, stride, actual in zip(result.shape, recorded.stride(), result.stride(), strict=True):
                assert size < 2 or not result.numel() or self.concrete(stride, actual) == actual, node
        return result


def check_metadata(program, *inputs):
    stored = {**program.state_dict, **program.constants}
    given = iter(copies(inputs))
    specs = program.graph_signature.input_specs
    with torch.no_grad():
        MetaChecker(program.graph_module).run(*(stored[s.target].clone() if s.target else next(given) for s in specs))


def shape_facts(graph):
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    env = next(value.fake_mode.shape_env for value in values if isinstance(value, torch.Tensor))
    return env and (len(env.guards), env.num_deferred_runtime_asserts, dict(env.replacements), dict(env.var_to_range))


def listing(program):
    return [str(module.graph) for module in program.graph_module.modules() if hasattr(module, "graph")]


def apply(program, *classes):
    """Run the passes, and check what holds for every run: a valid program, no new guard, a true `modified`."""
    facts, before = shape_facts(program.graph), listing(program)
    instances = [each() for each in classes]

    def run():
        if len(instances) == 1 and isinstance(instances[0], passes.RulePass) and classes[0] is not passes.FuseRoPEPass:
            return instances[0](program.graph_module).modified
        return passes.fuse(program, instances)

    assert run() == (listing(program) != before)
    assert not run()
    assert shape_facts(program.graph) == facts
    program.graph.lint()
    program.validate()
    return program


def check(program, model, *inputs, exact=False, **tolerance):
    """Hold the program against eager: its results, what it writes to its inputs, and its metadata."""
    check_metadata(program, *inputs)
    ours, theirs = copies(inputs), copies(inputs)
    with torch.no_grad():
        actual, expected = program.module()(*ours), model(*theirs)
    tolerance = {"rtol": 0, "atol": 0} if exact else tolerance
    torch.testing.assert_close((actual, ours), (expected, theirs), equal_nan=True, **tolerance)


def rewritten(model, *inputs, by, form="functional", dynamic=None, **tolerance):
    """Export `model`, run the pass or passes `by`, and check the result against eager."""
    classes = by if isinstance(by, tuple) else (by,)
    program = apply(export(model, *inputs, form=form, dynamic=dynamic), *classes)
    check(program, model, *inputs, exact=set(classes) <= set(EXACT_PASSES), **tolerance)
    return program
