"""Runs a module's instructions through the table of lowerings, and gathers every refusal."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from pomona.compile_specs.group import Group, collectives
from pomona.errors import PomonaError
from pomona.frontends.hlo import limits
from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.emit import exported_program
from pomona.frontends.hlo.program import Block, ForeignType, Module, Op, Refusal, TensorType, Type, Variable
from pomona.frontends.hlo.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    elementwise: bool  # written for scalars, it also works on whole tensors, so a reducer may use it


LOWERINGS: dict[str, Lowering] = {}


def lowering(*names: str, elementwise: bool = False) -> Callable[[Function], Function]:
    """Declare `function(g, op, *operands)` for these instructions. It gives a value, or a list of all results."""

    def declare(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, Lowering(function, elementwise)))
        return function

    return declare


class Translator(Builder):
    def __init__(self, module: Module, rank: int | None) -> None:
        super().__init__()
        self.module = module
        self.rank = rank
        self.groups: dict[str, Group] = {}  # By the names that the collectives have for them.
        self._variables: dict[Variable, Any] = {}
        self._frames: tuple[str, ...] = ()
        self._on_tensors = False
        self._refusals: dict[Op, str] = {}

    def translate(self) -> ExportedProgram:
        limits.check_inlined_size(self.module)
        main = self.module.functions[self.module.entry]
        types = tuple(parameter.type for parameter in main.parameters)
        inputs = pytree.tree_map(lambda type: self._unknown(type, "dtype"), types)
        results = self.run(main, pytree.tree_map(lambda x, type: x.to(_tensor(type).carrier), inputs, types))
        problems = list(self._refusals.values())
        if spelling := _foreign(main.parameters):
            problems.insert(0, f"a parameter: the type {spelling} is not supported")
        if problems:
            raise PomonaError("\n  ".join(["these instructions cannot be translated exactly:", *problems]))
        declared = _leaves(main.returns)
        outputs = [x.to(type.dtype) for x, type in zip(pytree.tree_leaves(results), declared, strict=True)]
        program = exported_program(self, [x.term for x in pytree.tree_leaves(inputs)], outputs)
        for node in collectives(program.graph_module):
            if node.args[-1] in self.groups:
                self.groups[str(node.args[-1])].mark(node)
        return program

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Inline a block. A tuple is a Python tuple of values."""
        self._variables.update(zip(block.parameters, arguments, strict=True))
        for op in block.ops:
            with self._located(op):
                try:
                    results = self._lower(op)
                except Refusal as refusal:
                    self._refusals.setdefault(op, self._describe(op, refusal))
                    results = [pytree.tree_map(self._unknown, result.type) for result in op.results]
            self._variables.update(zip(op.results, results, strict=True))
        return [self._variables[variable] for variable in block.returns]

    def apply(self, block: Block, *arguments: Value) -> list[Value]:
        """Inline a block that is written for scalars on whole tensors, which all have one shape."""
        if [type.carrier for type in _leaves(block.parameters)] != [x.dtype for x in arguments]:
            raise Refusal("its region works in another type than its operands have")
        outer, self._on_tensors = self._on_tensors, True
        try:
            return [x.expand(arguments[0].shape) for x in pytree.tree_leaves(self.run(block, arguments))]
        finally:
            self._on_tensors = outer

    def probe(self, block: Block) -> list[Value]:
        """Unknown arguments for a block, to see what it does with them."""
        return [self._unknown(type) for type in _leaves(block.parameters)]

    def _lower(self, op: Op) -> list[Any]:
        if op.name not in LOWERINGS:
            raise Refusal("there is no lowering for this operator")
        if not op.callee and (spelling := _foreign(op.operands + op.results)):  # a call's own body names the cause
            raise Refusal(f"the type {spelling} is not supported")
        entry, operands = LOWERINGS[op.name], [self._variables[operand] for operand in op.operands]
        declared = _leaves(op.results)
        if self._on_tensors and (not entry.elementwise or any(type.shape for type in declared)):
            raise Refusal("only elementwise operators on scalars can be part of a reducer or a comparator")
        if declared and not any(type.size for type in declared):
            return [pytree.tree_map(lambda t: self.scalar(0, t.carrier).expand(t.shape), r.type) for r in op.results]
        results = entry.function(self, op, *operands)
        results = results if isinstance(results, list) else [results]
        made = [TensorType(() if self._on_tensors else x.shape, x.dtype) for x in pytree.tree_leaves(results)]
        if made != [TensorType(type.shape, type.carrier) for type in declared]:
            raise Refusal(
                f"it gives {', '.join(map(str, made))} where the file declares {', '.join(map(str, declared))}"
            )
        return results

    @contextlib.contextmanager
    def _located(self, op: Op) -> Iterator[None]:
        outer = self._frames, self.trace
        self._frames += op.frames
        self.trace = "".join(f"  {frame}\n    {op.label or op.name}\n" for frame in self._frames)
        try:
            yield
        finally:
            self._frames, self.trace = outer

    def _describe(self, op: Op, refusal: Refusal) -> str:
        name = f"{op.name} {op['call_target_name']!r}" if op.name == "custom_call" else op.name
        place = ", ".join(filter(None, [op.label, *self._frames[-1:]]))
        return f"{name} ({place}): {refusal}" if place else f"{name}: {refusal}"

    def _unknown(self, type: Type, dtype: str = "carrier") -> Value:
        return self.parameter(_tensor(type).shape, getattr(_tensor(type), dtype))


def _tensor(type: Type) -> TensorType:
    """A foreign type has been refused already, and any tensor can stand for it while the rest is checked."""
    return type if isinstance(type, TensorType) else TensorType((), torch.float32)


def _leaves(variables: Sequence[Variable]) -> list[TensorType]:
    return [_tensor(type) for variable in variables for type in pytree.tree_leaves(variable.type)]


def _foreign(variables: Sequence[Variable]) -> str | None:
    types = (type for variable in variables for type in pytree.tree_leaves(variable.type))
    return next((type.spelling for type in types if isinstance(type, ForeignType)), None)
