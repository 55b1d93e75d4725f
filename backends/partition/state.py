"""Which tensors any method of a file mutates, and the rewrites that let one backend hold each for all of them."""

import copy
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils._pytree import tree_structure

from pomona.backends.fx.effects import Effects, aliased
from pomona.backends.fx.operators import functional, shielded
from pomona.backends.fx.programs import (
    STORED,
    identity,
    mutated_buffers,
    placeholders,
    private_copy,
    tensor_named,
    user_outputs,
    writers,
)
from pomona.backends.partition.plan import Plan
from pomona.backends.partition.prepare import Planner
from pomona.backends.private.of_torch import FakeTensorMode, detect_fake_mode
from pomona.errors import PomonaError

aten = torch.ops.aten
Transform = Callable[[ExportedProgram], ExportedProgram]

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
WRITE_SIDE = "__written"  # Ends the name of a second input for one buffer.

# Or ExecuTorch drops, as dead code, a delegate whose only result is the new state.
torch.fx.has_side_effect(executorch_call_delegate)


class FileState:
    """The tensors that the methods of one file mutate, told apart as eager does: by their memory."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = defaultdict(dict)  # By method, then by the name that it has there.
        self._users: dict[str, list[str]] = defaultdict(list)
        self._holders: dict[str, dict[str, str]] = defaultdict(dict)  # The backend that has it, in each method.
        self._turns = Counter[str]()  # How many partitioners of ours each method has yet to meet.

    @classmethod
    def of(cls, programs: Mapping[str, ExportedProgram], functionalize: Transform) -> "FileState":
        state = cls()
        if len(programs) > 1:  # A lone method's names are the file's, and `declare` finds what it writes.
            state._survey(programs, functionalize)
        return state

    def _survey(self, programs: Mapping[str, ExportedProgram], functionalize: Transform) -> None:
        names: dict[Hashable, str] = {}
        for program in filter(_unsettled, programs.values()):
            for target in _mutated(functionalize(program)):
                name = f"{target}#{len(names)}" if target in names.values() else target
                names.setdefault(identity(tensor_named(program, target)), name)
        for method, program in programs.items():
            for node, target in placeholders(program, *STORED).items():
                if (key := identity(tensor_named(program, target))) in names:
                    name = self._names[method][target] = names[key]
                    if node.users and method not in self._users[name]:
                        self._users[name].append(method)
        _require_apart(programs.values(), names)

    def name(self, method: str, target: str) -> str:
        """What every method's delegates call the buffer that this method calls `target`."""
        return self._names[method].get(target.removesuffix(WRITE_SIDE), target)

    def shared(self, method: str) -> dict[str, str]:
        """The state that this method uses along with another: each of its own names, with the file's."""
        users = self._users
        return {own: name for own, name in self._names[method].items() if method in users[name] and users[name][1:]}

    def digest(self) -> bytes:
        return hashlib.sha256(repr(sorted(self._users.items())).encode()).digest()[:16]

    def expect(self, method: str) -> dict[str, str]:
        """Note that a partitioner transforms the method, and so will partition it. Gives what it has to share."""
        self._turns[method] += 1
        return self.shared(method)

    def is_settled(self, method: str) -> bool:
        return not self._turns[method]

    def settle(self, method: str, program: ExportedProgram, backend: str) -> None:
        """Note what a partitioner has tagged, and fail if some method would get a copy of its own."""
        self._turns[method] -= 1
        shared, buffers = self.shared(method), placeholders(program, InputKind.BUFFER)
        outside = {self.name(method, target) for node, target in buffers.items() if "delegation_tag" not in node.meta}
        for name in {self.name(method, target) for target in buffers.values()} - outside:
            self._holders[name][method] = backend
        for name in shared.values():
            holders, users = self._holders[name], self._users[name]
            if strangers := [user for user in users if user not in self._turns]:
                cause = f"{strangers[0]!r} has no partitioner of pomona's. Lower them all with the same one"
            elif len(set(holders.values())) > 1:
                cause = f"they are on {' and '.join(sorted(set(holders.values())))}. Lower them with the same backend"
            elif method not in holders and self.is_settled(method):
                cause = (
                    f"in {method!r} it stays outside the delegate. Keep take_over_mutable_buffer on, and give it a "
                    "dtype that the backend has"
                )
            else:
                continue
            raise PomonaError(
                f"The methods {' and '.join(map(repr, users))} share the mutated buffer {name!r}, but each would have "
                f"its own copy: {cause}."
            )


def functionalized(exported: ExportedProgram, functionalize: Transform) -> ExportedProgram:
    """torch cannot functionalize writes to views of one tensor, so each gets its own memory, if none overlap."""
    program = private_copy(exported)
    for views in _views_by_storage([exported]):
        if len(views) > 1 and not _unsettled(exported).isdisjoint(views):
            copies = {key: tensor.clone() for key, (_, tensor) in views.items()}
            for table in (program.state_dict, program.constants):
                stored = {name: x for name, x in table.items() if isinstance(x, torch.Tensor) and identity(x) in copies}
                for name, x in stored.items():
                    own = copies[identity(x)]
                    table[name] = torch.nn.Parameter(own, False) if isinstance(x, torch.nn.Parameter) else own
    program = functionalize(program)
    _require_apart([exported], {identity(tensor_named(exported, target)) for target in _mutated(program)})
    return program


def _unsettled(program: ExportedProgram) -> set[Hashable]:
    """The stored tensors that the program may write. Only its functional form tells which it does."""
    effects, stored = Effects(program.graph, inputs_may_alias=False), placeholders(program, *STORED)
    targets = [*_mutated(program), *(target for node, target in stored.items() if not effects.is_settled(node))]
    return {identity(tensor_named(program, target)) for target in targets}


def _mutated(program: ExportedProgram) -> list[str]:
    return [str(spec.target) for spec in program.graph_signature.output_specs if spec.kind in _MUTATIONS]


def _views_by_storage(programs: Iterable[ExportedProgram]) -> Iterable[dict[Hashable, tuple[str, torch.Tensor]]]:
    """The stored tensors in use, with their names, grouped by the allocation that they lie in."""
    found: dict[int, dict[Hashable, tuple[str, torch.Tensor]]] = defaultdict(dict)
    for program in programs:
        for node, target in placeholders(program, *STORED).items():
            tensor = tensor_named(program, target)
            if node.users and type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.data_ptr():
                found[tensor.untyped_storage().data_ptr()][identity(tensor)] = target, tensor
    return found.values()


def _require_apart(programs: Iterable[ExportedProgram], mutated: Collection[Hashable]) -> None:
    for views in _views_by_storage(programs):
        for key in views.keys() & set(mutated):
            name, written = views[key]
            for other, tensor in views.values():
                if tensor is not written and _overlap(written, tensor):
                    raise PomonaError(
                        f"The mutated buffer {name!r} shares memory with {other!r}, and a .pte holds each tensor "
                        "apart. Register only the whole, and take the part from it in forward."
                    )


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    marks = torch.zeros(a.untyped_storage().nbytes(), dtype=torch.bool)

    def bytes_of(x: torch.Tensor) -> torch.Tensor:
        width = x.element_size()
        return marks.as_strided((*x.shape, width), (*(width * n for n in x.stride()), 1), width * x.storage_offset())

    bytes_of(a).fill_(True)
    return bool(bytes_of(b).any())


def declare(program: ExportedProgram, shared: Mapping[str, str]) -> None:
    """Make each piece of state a buffer that this functional program writes, so that nothing trusts its first value.

    One that only other methods write is given its own value back. `drop_idle_writes` undoes that in the delegate.
    """
    signature, mutated = program.graph_signature, _mutated(program)
    state = {identity(tensor): tensor for tensor in (tensor_named(program, each) for each in [*mutated, *shared])}
    for spec in signature.input_specs if state else ():
        if spec.kind in STORED and (key := identity(tensor_named(program, spec.target))) in state:
            spec.kind, spec.persistent = InputKind.BUFFER, spec.target in program.state_dict
            (program.state_dict if spec.persistent else program.constants)[spec.target] = state[key]
    for output in signature.output_specs:
        output.kind = OutputKind.BUFFER_MUTATION if output.kind in _MUTATIONS else output.kind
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
    if any(isinstance(each, Node) and isinstance(each.meta["val"], torch.Tensor) for each in user_outputs(program)):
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
