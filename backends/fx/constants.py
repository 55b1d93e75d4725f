"""Reads, adds and drops the constants of an exported program."""

import copy
import hashlib
import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from pomona.backends.fx.effects import Effects, is_pure
from pomona.backends.fx.nodes import op_of, readers, val
from pomona.backends.fx.programs import STORED, drop_stored
from pomona.backends.fx.shapes import is_static
from pomona.backends.fx.tags import is_tagged
from pomona.backends.private.of_torch import FakeTensor, FakeTensorMode, OpOverload, unset_fake_temporarily

# How export and ExecuTorch name a stored input. A bare graph module has no other record of it.
_SCALAR_PREFIX = "_lifted_tensor_constant"
_STORED_PREFIXES = ("p_", "b_", "c_", _SCALAR_PREFIX)
_EVALUATED_NAMESPACES = ("aten", "prims", "dim_order_ops")
_MAX_NEW_ELEMENTS = 1 << 24


def _is_plain(tensor: Any) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and not tensor.is_meta and not tensor.is_quantized


def _address(tensor: torch.Tensor, of_storage: bool = False) -> int:
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() if of_storage else tensor.data_ptr()


def _looks_stored(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith(_STORED_PREFIXES)


def _can_evaluate(node: Node) -> bool:
    op = op_of(node)
    if isinstance(op, OpOverload):
        if op.namespace not in _EVALUATED_NAMESPACES or "dequantize" in op._opname:
            return False
    elif op is not operator.getitem:
        return False
    results = tree_leaves(val(node))
    if not all(isinstance(each, torch.Tensor) and is_static(each.shape) for each in results):
        return False
    inputs = tree_leaves([val(source) for source in node.all_input_nodes])
    limit = max(_MAX_NEW_ELEMENTS, sum(each.numel() for each in inputs))
    return all(each.numel() <= limit for each in results)


class Constants:
    """What is known at lowering about the values of one graph. Without a program, that is only its literals."""

    def __init__(self, graph: Graph, effects: Effects, program: ExportedProgram | None) -> None:
        self.program = program
        self._graph, self._effects = graph, effects
        self._tensors: dict[Node, torch.Tensor] = {}
        self._targets: dict[Node, str] = {}
        self._at_address: dict[int, list[Node]] = defaultdict(list)
        self._weights: set[Node] = set()
        self._known: set[Node] = set()
        self._generated: set[Node] = set()
        self._released: set[Node] = set()
        self._owns_tables = False
        self._boundary: Node | None = None
        if program is not None:
            self._read(program)
        for node in graph.nodes:
            self.note(node)

    def _read(self, program: ExportedProgram) -> None:
        signature = program.graph_signature
        tables = {**program.constants, **program.state_dict}
        mutated = [tables.get(spec.target) for spec in signature.output_specs if spec.target]
        stored = {}
        for node, spec in zip(self._graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
            if spec.kind in STORED and spec.target is not None:
                self._targets[node] = spec.target
                stored[node] = tables.get(spec.target)
                if not self._effects.is_settled(node):
                    mutated.append(stored[node])
        live = {_address(each, of_storage=True) for each in mutated if each is not None and _is_plain(each)}
        for node, tensor in stored.items():
            if tensor is not None and _is_plain(tensor) and _address(tensor, of_storage=True) not in live:
                self._tensors[node] = tensor.detach()
                self._at_address[_address(self._tensors[node])].append(node)

    def note(self, node: Node) -> None:
        """Classify `node`, whose inputs have been classified."""
        if node.op == "get_attr" or node in self._targets or _looks_stored(node):
            self._weights.add(node)
            # ExecuTorch turns each scalar operand into an input, and leaves the number on its fake value.
            literal = getattr(val(node), "constant", None) if node.name.startswith(_SCALAR_PREFIX) else None
            if literal is not None:
                self._tensors.setdefault(node, literal)
            if node in self._tensors and not is_tagged(node):
                self._known.add(node)
        elif node.op == "call_function" and self._weights.issuperset(node._input_nodes) and is_pure(node):
            self._weights.add(node)
            movable = self._effects.is_settled(node) and not is_tagged(node)
            if movable and self._known.issuperset(node._input_nodes) and _can_evaluate(node):
                self._known.add(node)

    def is_weight(self, node: Node) -> bool:
        """Whether `node` depends on no input of the caller's. Its value need not be known."""
        return node in self._weights

    def is_known(self, node: Any) -> bool:
        """Whether `value(node)` can be asked."""
        return isinstance(node, Node) and node in self._known

    def is_stored(self, node: Any) -> bool:
        """Whether `node` is an input that the program holds, and that nothing ever changes."""
        return self.is_known(node) and node in self._targets

    def holds_weights(self, node: Node) -> bool:
        """Whether the stored `node` carries the model's own data, and not only ranges, fills and scalars."""
        return node not in self._generated and val(node).numel() > 1

    def note_derived(self, node: Node, recipe: Iterable[Node]) -> None:
        if not any(self.holds_weights(step) for step in recipe if step.op == "placeholder"):
            self._generated.add(node)

    def is_private(self, node: Any, users: Iterable[Node]) -> bool:
        """Whether `node` is stored and only `users` read its bytes, under this name or a tied one."""
        if not self.is_stored(node):
            return False
        allowed = set(users)
        return all(allowed.issuperset(readers(alias)) for alias in self._at_address[_address(self._tensors[node])])

    def recipe(self, node: Node, limit: int | None = None) -> list[Node] | None:
        """`node` and all that it is computed from, in order, or None when that is over `limit` nodes."""
        found, pending = {node}, [node]
        while pending:
            for source in pending.pop().all_input_nodes:
                if source not in found:
                    found.add(source)
                    pending.append(source)
            if limit is not None and len(found) > limit:
                return None
        return sorted(found)

    def value(self, node: Node) -> torch.Tensor:
        """The real value of a known node. It may be the user's own tensor, so never write to it."""
        values: dict[Node, Any] = {}
        with unset_fake_temporarily(), torch.no_grad():
            for step in self.recipe(node) or ():
                if step in self._tensors:
                    values[step] = self._tensors[step]
                else:
                    args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
                    values[step] = op_of(step)(*args, **kwargs)
        return values[node]

    def scalar(self, argument: Any) -> float | None:
        """The number that an operand stands for, be it a literal or a known tensor of one element."""
        if self.is_known(argument) and isinstance(val(argument), torch.Tensor) and val(argument).numel() == 1:
            argument = self.value(argument).item()
        return argument if isinstance(argument, int | float) else None

    def name_for(self, kind: str, *sources: Any) -> str:
        """A name that depends only on how a constant is derived, so every method of a model picks the same."""
        described: dict[Node, str] = {}
        stem = ""
        for source in sources:
            for step in (self.recipe(source) or ()) if isinstance(source, Node) else ():
                stem = stem or self._targets.get(step, "")
                text = self._targets.get(step) or repr((op_of(step), map_arg((step.args, step.kwargs), described.get)))
                described[step] = hashlib.sha256(text.encode()).hexdigest()
        digest = hashlib.sha256(repr(map_arg(sources, described.get)).encode()).hexdigest()
        return f"{stem[:80]}_{kind}_{digest[:8]}".lstrip("_")

    def store(self, name: str, tensor: torch.Tensor, mode: FakeTensorMode, *, scratch: bool = False) -> Node:
        """Add `tensor` to the program as a new input: a constant, or a buffer that is not saved."""
        program = self._writable_program()
        target = base = re.sub(r"\W", "_", name)
        repeats = 0
        while target in program.constants or target in program.state_dict:
            repeats += 1
            target = f"{base}_{repeats}"
        tensor = tensor.detach()
        # A view of a larger tensor would keep, and save, all of that tensor's bytes.
        if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone(memory_format=torch.contiguous_format)

        specs = program.graph_signature.input_specs
        position = len(specs)
        while position and specs[position - 1].kind == InputKind.USER_INPUT:
            position -= 1
        with self._graph.inserting_before(self._first_user_input(len(specs) - position)):
            node = self._graph.placeholder(f"{'b' if scratch else 'c'}_{target}")
        node.target = node.name
        node.meta["val"] = FakeTensor(mode, torch.empty_like(tensor, device="meta"), tensor.device)
        kind, persistent = (InputKind.BUFFER, False) if scratch else (InputKind.CONSTANT_TENSOR, None)
        specs.insert(position, InputSpec(kind, TensorArgument(node.name), target, persistent))
        program.constants[target] = tensor

        self._targets[node] = target
        if not scratch:
            self._tensors[node] = tensor
            self._at_address[tensor.data_ptr()].append(node)
        self._effects.add(node)
        self.note(node)
        self._released.add(node)
        return node

    def _first_user_input(self, user_inputs: int) -> Node:
        if self._boundary is None:
            inputs = self._graph.find_nodes(op="placeholder")
            if user_inputs:
                self._boundary = inputs[-user_inputs]
            else:  # The first node may be erased later, so it cannot be remembered.
                return inputs[-1].next if inputs else next(iter(self._graph.nodes))
        return self._boundary

    def release(self, node: Node) -> None:
        """Note that a rewrite took a reader away from the input `node`."""
        if self.is_stored(node):
            self._released.update(self._at_address[_address(self._tensors[node])])

    def drop_unused(self) -> None:
        """Remove the stored inputs that rewrites have left with no reader."""
        unused = {node: self._targets[node] for node in self._released if not readers(node)}
        self._released.clear()
        if unused:
            drop_stored(self._writable_program(), unused)

    def _writable_program(self) -> ExportedProgram:
        program = self.program
        assert program is not None, "only a rule of a ProgramPass can change the stored constants"
        if not self._owns_tables:  # Copies of a program, the user's among them, share these tables.
            signature = copy.copy(program.graph_signature)
            signature.input_specs = list(signature.input_specs)
            program._graph_signature = signature
            program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
            self._owns_tables = True
        return program
