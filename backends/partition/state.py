"""Which tensors any method of a file mutates, and whether one backend holds each for all of them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from pomona.backends.fx.effects import Effects
from pomona.backends.fx.programs import (
    STORED,
    identity,
    mutated_buffers,
    placeholders,
    tensor_named,
)
from pomona.backends.tracing.isolation import isolated
from pomona.errors import PomonaError

Transform = Callable[[ExportedProgram], ExportedProgram]

MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
WRITE_SIDE = "__written"  # Ends the name of a second input for one buffer.


class UnsharedStateError(PomonaError):
    """Methods share a buffer that no one delegate can hold for them."""


class FileState:
    """The tensors that the methods of one file mutate, told apart as eager does: by their memory."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = defaultdict(dict)  # By method, then by the name that it has there.
        self._users: dict[str, list[str]] = defaultdict(list)
        self._holders: dict[str, dict[str, str]] = defaultdict(dict)  # The backend that has it, in each method.
        self._pending = Counter[str]()  # How many partitioners of ours each method has yet to meet.
        self.needs_own_memory = False  # Whether ExecuTorch holds some method's state, beside other methods.

    @classmethod
    def of(cls, programs: Mapping[str, ExportedProgram], functional: Mapping[str, ExportedProgram]) -> "FileState":
        """`functional` has the functional form of each of `programs`."""
        state, names = cls(), dict[Hashable, str]()
        if len(programs) < 2:  # A lone method's names are the file's, and `declare` finds what it writes.
            return state
        for method, program in programs.items():
            for target in mutated_tensors(functional[method]):
                name = f"{target}#{len(names)}" if target in names.values() else target
                names.setdefault(identity(tensor_named(program, target)), name)
        for method, program in programs.items():
            for node, target in placeholders(program, *STORED).items():
                if (key := identity(tensor_named(program, target))) in names:
                    name = state._names[method][target] = names[key]
                    if node.users and method not in state._users[name]:
                        state._users[name].append(method)
        _require_apart(programs.values(), names)
        return state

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
        self._pending[method] += 1
        return self.shared(method)

    def settle(self, method: str, program: ExportedProgram, backend: str) -> None:
        """Note what a partitioner has tagged, and fail if some method would get a copy of its own."""
        self._pending[method] -= 1
        shared, buffers = self.shared(method), placeholders(program, InputKind.BUFFER)
        outside = {self.name(method, target) for node, target in buffers.items() if "delegation_tag" not in node.meta}
        if len(self._pending) > 1 and not self._pending[method]:
            self.needs_own_memory |= any("delegation_tag" not in node.meta for node in mutated_buffers(program))
        for name in {self.name(method, target) for target in buffers.values()} - outside:
            self._holders[name][method] = backend
        for name in shared.values():
            holders, users = self._holders[name], self._users[name]
            if strangers := [user for user in users if user not in self._pending]:
                cause = f"{strangers[0]!r} has no partitioner of pomona's. Lower them all with the same one"
            elif len(set(holders.values())) > 1:
                cause = f"they are on {' and '.join(sorted(set(holders.values())))}. Lower them with the same backend"
            elif method not in holders and not self._pending[method]:
                cause = (
                    f"in {method!r} it is outside the delegate. Keep take_over_mutable_buffer on, and give it a "
                    "dtype that the backend has"
                )
            else:
                continue
            raise UnsharedStateError(
                f"The methods {' and '.join(map(repr, users))} share the mutated buffer {name!r}, but each would have "
                f"its own copy: {cause}."
            )


def functionalized(exported: ExportedProgram, functionalize: Transform) -> ExportedProgram:
    """torch cannot functionalize writes to views of one tensor, so each gets its own memory, if none overlap."""
    program = isolated(exported)
    for views in _views_by_storage([exported]):
        if len(views) > 1 and not _unsettled(exported).isdisjoint(views):
            copies = {key: tensor.clone() for key, (_, tensor) in views.items()}
            for table in (program.state_dict, program.constants):
                stored = {name: x for name, x in table.items() if isinstance(x, torch.Tensor) and identity(x) in copies}
                for name, x in stored.items():
                    own = copies[identity(x)]
                    table[name] = torch.nn.Parameter(own, False) if isinstance(x, torch.nn.Parameter) else own
    program = functionalize(program)
    _require_apart([exported], {identity(tensor_named(exported, target)) for target in mutated_tensors(program)})
    return program


def _unsettled(program: ExportedProgram) -> set[Hashable]:
    """The stored tensors that the program may write. Only its functional form tells which it does."""
    effects, stored = Effects(program.graph, inputs_may_alias=False), placeholders(program, *STORED)
    targets = [*mutated_tensors(program), *(target for node, target in stored.items() if not effects.is_settled(node))]
    return {identity(tensor_named(program, target)) for target in targets}


def mutated_tensors(program: ExportedProgram) -> list[str]:
    return [str(spec.target) for spec in program.graph_signature.output_specs if spec.kind in MUTATIONS]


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
