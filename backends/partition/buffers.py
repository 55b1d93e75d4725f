"""Rewrites that give a method's state the form in which ExecuTorch lets a delegate hold it."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils._pytree import tree_structure

from pomona.backends.fx.effects import aliased
from pomona.backends.fx.operators import aten, functional, shielded
from pomona.backends.fx.programs import (
    STORED,
    identity,
    mutated_buffers,
    placeholders,
    tensor_named,
    user_outputs,
    writers,
)
from pomona.backends.partition.plan import Plan
from pomona.backends.partition.prepare import Planner
from pomona.backends.partition.state import MUTATIONS, WRITE_SIDE, mutated_tensors
from pomona.backends.private.of_torch import FakeTensorMode, detect_fake_mode


def declare(program: ExportedProgram, shared: Mapping[str, str]) -> None:
    """Make each piece of state a buffer that this functional program writes, so that nothing trusts its first value.

    One that only other methods write is given its own value back. `drop_idle_writes` undoes that in the delegate.
    """
    signature, mutated = program.graph_signature, mutated_tensors(program)
    state = {identity(tensor): tensor for tensor in (tensor_named(program, each) for each in [*mutated, *shared])}
    for spec in signature.input_specs if state else ():
        if spec.kind in STORED and (key := identity(tensor_named(program, spec.target))) in state:
            spec.kind, spec.persistent = InputKind.BUFFER, spec.target in program.state_dict
            (program.state_dict if spec.persistent else program.constants)[spec.target] = state[key]
    for output in signature.output_specs:
        output.kind = OutputKind.BUFFER_MUTATION if output.kind in MUTATIONS else output.kind
    done = {shared.get(target) for target in mutated}
    for node, target in sorted(placeholders(program, InputKind.BUFFER).items(), key=lambda pair: not pair[0].users):
        if target in shared and shared[target] not in done:
            done.add(shared[target])
            _write(program, node, target, node)
    _copy_old_values(program)


def _copy_old_values(program: ExportedProgram) -> None:
    """Tracing again makes the writes one by one, so a new value must not be a view of something else that changes."""
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results, changed = list(output.args[0]), {spec.target for spec in specs}
    targets = placeholders(program, InputKind.BUFFER, InputKind.USER_INPUT)
    for index, spec in enumerate(specs):
        base = value = results[index]
        while spec.target and base.op != "placeholder" and len(sources := aliased(base)) == 1:
            base = sources[0]
        if spec.target and base in targets and targets[base] in changed - {spec.target}:
            with program.graph.inserting_before(output):
                results[index] = program.graph.call_function(aten.clone.default, (value,))
            with value.meta["val"].fake_mode:
                results[index].meta = {"val": value.meta["val"].clone(), "nn_module_stack": {}}
            spec.arg = TensorArgument(results[index].name)
    output.args = (tuple(results),)


def gather(program: ExportedProgram, shared: Collection[str], planner: Planner) -> None:
    """Shape each mutated buffer's uses so that a delegate can hold it.

    ExecuTorch lets it only if one partition has all its readers, and makes a new value that serves nothing outside.
    """
    results = Counter(program.graph.output_node().args[0])
    given = writers(program)
    for node, target in mutated_buffers(program).items():
        if given[target].op == "placeholder" or results[given[target]] > 1 or not node.users:
            _write(program, node, target, given[target])
    if writers(program) == given and not shared:
        return
    plan = planner(program)
    for target, writer in writers(program).items():
        if writer is not given[target] and writer in plan.reasons:  # Outside, it has no kernel, and no use.
            _set_result(program, target, given[target])
            program.graph.erase_node(writer)
    for node, target in (scattered := _scattered(program, shared, plan)).items():
        value, readers = writers(program)[target], list(node.users)
        with program.graph.inserting_after(program.graph.find_nodes(op="placeholder")[-1]):
            read = _copy(node, node)
        for reader in readers:
            reader.replace_input_with(node, read)
        _write(program, node, target, node if _is_idle(value, read) else read if value is node else value)
    # A new value that comes from a later partition is written there, through an input of its own.
    for node, target in (_scattered(program, shared, planner(program)) if scattered else {}).items():
        writer = writers(program)[target]
        _write(program, _add_buffer(program, node, target), target + WRITE_SIDE, writer.all_input_nodes[-1])
        _write(program, node, target, node)
    program.graph.eliminate_dead_code(lambda node: node.target is not shielded(aten.copy.default))


def uses(buffer: Node, writer: Node) -> list[Node]:
    """The nodes that must be in a partition for it to hold a mutated buffer."""
    return [*buffer.users, writer, *(user for user in writer.users if user.op != "output")]


def _scattered(program: ExportedProgram, shared: Collection[str], plan: Plan) -> dict[Node, str]:
    written, partitions = writers(program), [set(nodes) for nodes in plan.partitions]
    return {
        node: target
        for node, target in mutated_buffers(program).items()
        if target in shared and not any(nodes.issuperset(uses(node, written[target])) for nodes in partitions)
    }


def _copy(buffer: Node, value: Node) -> Node:
    node = buffer.graph.call_function(shielded(aten.copy.default), (buffer, value))
    example = buffer.meta["val"]
    with example.fake_mode:
        node.meta = {"val": example.detach().clone(), "nn_module_stack": {}}
    return node


def _write(program: ExportedProgram, buffer: Node, target: str, value: Node) -> None:
    with program.graph.inserting_before(program.graph.output_node()):
        _set_result(program, target, _copy(buffer, value))


def _set_result(program: ExportedProgram, target: str, value: Node | None) -> None:
    """Give the buffer `target` this new value, or none."""
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results = list(output.args[0])
    mutations = [spec.target if spec.kind == OutputKind.BUFFER_MUTATION else None for spec in specs]
    place = slice(index := mutations.index(target), index + 1) if target in mutations else slice(0, 0)
    results[place] = [value] if value else []
    specs[place] = [OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(value.name), target)] if value else []
    output.args = (tuple(results),)


def _add_buffer(program: ExportedProgram, beside: Node, target: str) -> Node:
    with program.graph.inserting_after(beside):
        node = program.graph.placeholder(beside.name + WRITE_SIDE)
    with beside.meta["val"].fake_mode:
        node.meta["val"] = beside.meta["val"].detach().clone()
    specs, name = program.graph_signature.input_specs, target + WRITE_SIDE
    place = [spec.arg.name for spec in specs].index(beside.name) + 1
    specs.insert(place, InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=False))
    program.constants[name] = tensor_named(program, target).clone()  # Tracing would merge two names of one tensor.
    return node


def _is_idle(value: Node, buffer: Node) -> bool:
    if functional(value.target) is aten.copy.default and isinstance(source := value.args[1], Node):
        return _is_idle(source, buffer)
    return value is buffer


def drop_idle_writes(program: ExportedProgram) -> None:
    """Let a partition only read the state that it gives its own value back."""
    for node, target in mutated_buffers(program).items():
        if _is_idle(value := writers(program)[target], node):
            _set_result(program, target, None)
            if value is not node and not value.users:
                program.graph.erase_node(value)


def give_tensor_result(program: ExportedProgram) -> None:
    """ExecuTorch cannot plan a method that returns no tensor, as one that only clears state. `Model` hides this one."""
    specs = [spec for spec in program.graph_signature.output_specs if spec.kind not in MUTATIONS]
    if any(isinstance(spec.arg, TensorArgument) for spec in specs):
        return
    output, root = program.graph.output_node(), copy.deepcopy(program.module_call_graph[0])
    with program.graph.inserting_before(output):
        node = program.graph.call_function(aten.full.default, ([1], 0.0), {"dtype": torch.float32})
    with detect_fake_mode([each.meta.get("val") for each in program.graph.nodes]) or FakeTensorMode():
        node.meta = {"val": torch.zeros(1, dtype=torch.float32), "nn_module_stack": {}}
    output.args = ((*output.args[0], node),)
    program.graph_signature.output_specs.append(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None))
    root.signature.out_spec = tree_structure((0,) * len(user_outputs(program)))
    program._module_call_graph = [root, *program.module_call_graph[1:]]
