"""The base class for passes that move ATen operators into a backend's own dialect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from pomona.backends.fx.nodes import op_of
from pomona.backends.fx.tags import is_tagged
from pomona.backends.passes.engine import graph_modules
from pomona.backends.passes.rewriter import Rewriter
from pomona.backends.private.of_executorch import EdgeOpOverload
from pomona.backends.table import Args, Kwargs, Operator
from pomona.errors import PomonaError


@dataclass(frozen=True)
class DialectNodeSpec:
    """The call that takes a node's place. It must give the same shape and dtype."""

    op: Operator
    args: Args = ()
    kwargs: Kwargs | None = None


Substitution = TypeVar("Substitution", bound=Callable[[Node, Any], DialectNodeSpec | None])


class DialectError(PomonaError, RuntimeError):
    """A dialect pass is declared or called wrongly."""


class AtenToDialectPass(ExportedProgramPassBase):
    """Replaces each node, once, by what the function that is registered for its target returns.

    Call it on the program's graph module, or on a program, as `transform_passes=` does.
    """

    _substitutions: ClassVar[dict[Operator, Callable[[Node, Any], DialectNodeSpec | None]]] = {}

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls._substitutions = {}

    def __init__(self, exported_program: ExportedProgram) -> None:
        self.exported_program = exported_program
        self._rewriter: Rewriter | None = None

    @classmethod
    def register_dialect_substitution(cls, target: Operator) -> Callable[[Substitution], Substitution]:
        """Register the function for `target`. An ATen target also covers its edge form."""

        def register(function: Substitution) -> Substitution:
            if cls is AtenToDialectPass:
                raise DialectError("Every backend would inherit this substitution. Register it on a subclass.")
            if target in cls._substitutions:
                raise DialectError(
                    f"{cls.__name__} already has a substitution for {target}. Override it in a subclass."
                )
            cls._substitutions[target] = function
            return function

        return register

    def add_constant(self, name: str, tensor: torch.Tensor) -> Node:
        """From a substitution: store `tensor` in the program, and return the input that holds it."""
        return self._top_level().store(name, tensor)

    def add_scratch_buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Node:
        """From a substitution: add a buffer of zeros that is not part of the state dict."""
        rewriter = self._top_level()
        return rewriter.constants.store(name, torch.zeros(tuple(shape), dtype=dtype), rewriter.mode, scratch=True)

    def constant_value(self, node: Node) -> torch.Tensor | None:
        """From a substitution: the value of `node`, if it is known at lowering. Do not write to it."""
        constants = self._rewriter.constants if self._rewriter else None
        return constants.value(node) if constants and constants.is_known(node) else None

    def _top_level(self) -> Rewriter:
        if self._rewriter is None or self._rewriter.constants.program is None:
            raise DialectError("Only a substitution of a node in the program's top-level graph can add an input.")
        return self._rewriter

    def __call__(self, target: GraphModule | ExportedProgram) -> Any:
        if isinstance(target, ExportedProgram):
            return super().__call__(target)
        return PassResult(target, self._substitute_all(target))

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        self.exported_program = exported_program  # A pass manager hands over its own copy.
        return ExportedProgramPassResult(exported_program, self._substitute_all(exported_program.graph_module))

    def _substitute_all(self, top: GraphModule) -> bool:
        modified = False
        for module in graph_modules(top):
            program = self.exported_program if module is self.exported_program.graph_module else None
            rewriter = self._rewriter = Rewriter(module, program, nested=module is not top)
            changed = [self._substitute(rewriter, node) for node in list(module.graph.nodes)]
            rewriter.constants.drop_unused()
            if any(changed):
                module.recompile()
                modified = True
        self._rewriter = None
        return modified

    def _substitute(self, rewriter: Rewriter, node: Node) -> bool:
        if node.op != "call_function" or node._erased or is_tagged(node):
            return False
        tables = [vars(cls).get("_substitutions", {}) for cls in type(self).__mro__]
        function = next((table[key] for table in tables for key in (node.target, op_of(node)) if key in table), None)
        if function is None:
            return False
        with rewriter.graph.inserting_before(node):
            spec = function(node, self)
            if spec is None:
                return False
            to_edge = isinstance(node.target, EdgeOpOverload) and should_lower_to_edge(spec.op)
            op = aten_to_edge(spec.op) if to_edge else spec.op
            new = rewriter.graph.call_function(op, tuple(spec.args), dict(spec.kwargs or {}))
        new.meta = dict(node.meta)
        rewriter.replace(node, new)
        return True
