"""Decide which int64 values Core AI can hold in 32 bits, and what the runtime must check for that."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from pomona.backends.coreai.int64 import bounds, roles
from pomona.backends.coreai.int64.bounds import name_of
from pomona.backends.coreai.int64.intervals import INT32, Interval, hull, symmetric
from pomona.backends.fx.operators import bodies, operator_name
from pomona.backends.fx.programs import constants, tensor_named, user_inputs
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.partition.plan import Partitions, calls, is_scalar
from pomona.backends.reasons import Kind, Reason, in_body
from pomona.errors import PomonaError

BOUNDS = "pomona.bounds"  # In `node.meta`: the Interval of the node's elements, once the inputs have been checked.

# What an int64 input may be asked to stay within. The widest one that makes everything fit is taken.
LIMITS = [2**31 - 1, 2**30, 2**27, 2**24, 2**20]
LOOP_LIMIT = 2**24  # What a loop checks its int64 values against, on each iteration.
_MOST_FLOATS = 4096  # A larger float weight is not worth reading for its bounds.


@dataclass
class Analysis:
    """Bounds for a run of nodes. `outer` bounds what they read from elsewhere, and what a failed node gives."""

    outer: Callable[[Node], Any]
    known: dict[Node, Any] = field(default_factory=dict)
    items: dict[str, Interval] = field(default_factory=dict)
    failures: dict[Node, str] = field(default_factory=dict)

    def run(self, nodes: Iterable[Node], narrowing: bool = True) -> "Analysis":
        for node in nodes:
            for source in node.all_input_nodes:
                if source not in self.known:
                    fake = source.meta.get("val")
                    self.known[source] = bounds.of_scalar(fake, self.items) if is_scalar(source) else self.outer(source)
            if bodies(node):
                self.known[node] = self._run_bodies(node, narrowing)
            else:
                self.known[node] = bounds.of_node(node, self.known, self.items)
            if name_of(node) == "_local_scalar_dense":
                self.items[str(to_sympy(node.meta["val"]))] = self.known[node]
            if narrowing and (reason := self.failures.get(node) or self._why_not(node)):
                self.failures[node] = reason
                self.known[node] = self.known[node] if is_scalar(node) else self.outer(node)
        return self

    def _run_bodies(self, node: Node, narrowing: bool) -> Any:
        fakes = node.meta["val"]
        if node.target is torch.ops.higher_order.cond:
            starts = [self._of(operand) for operand in node.args[3]]  # type: ignore[union-attr]
        elif node.target in (torch.ops.higher_order.while_loop, torch.ops.higher_order.scan) and narrowing:
            initial, *more = node.args[len(bodies(node)) :]
            held = len(initial)  # type: ignore[arg-type]
            carried = [symmetric(LOOP_LIMIT) if is_wide(fake) else bounds.of_type(fake) for fake in fakes[:held]]
            starts = carried + [self._of(operand) for operand in tree_leaves(more)]
        else:
            return bounds.of_type(fakes)
        ends = []
        for body in bodies(node):
            given = dict(zip(body.graph.find_nodes(op="placeholder"), starts, strict=True))
            inner = Analysis(lambda source: bounds.of_type(source.meta.get("val")), given, self.items)
            inner.run(calls(body.graph), narrowing)
            self.known.update(inner.known)
            for culprit, reason in list(inner.failures.items())[:1]:
                self.failures[node] = in_body(operator_name(culprit.target), reason)
            ends.append([self._of(result) for result in tree_leaves(body.graph.output_node().args[0])])
        if node.target is torch.ops.higher_order.cond:
            return [hull(*parts) for parts in zip(*ends, strict=True)]
        return starts[:held] + ends[-1][held:]

    def _of(self, argument: Any) -> Any:
        return self.known[argument] if isinstance(argument, Node) else Interval(argument, argument)

    def _why_not(self, node: Node) -> str | None:
        wide = False
        for each in [*bounds.sources_read(node), node]:
            fake = each.meta.get("val")
            from_data = isinstance(fake, torch.SymInt) and self.items.keys() & map(str, _symbols(fake))
            fakes, spans = (fake, self.known[each]) if isinstance(fake, list | tuple) else ([fake], [self.known[each]])
            for part, span in zip(fakes, spans, strict=True):
                if from_data or (is_wide(part) and isinstance(part, torch.Tensor)):
                    wide = True
                    if not span.within(INT32):
                        what = "result" if each is node else "operand"
                        return Reason(Kind.INT64, f"Core AI has no int64, and its {what} may not fit in 32 bits")
        numbers = [n for n in tree_leaves((node.args, node.kwargs)) if isinstance(n, int) and abs(n) > INT32.high]
        if wide and numbers and name_of(node) not in ("slice", "slice_scatter"):
            return Reason(Kind.INT64, f"Core AI has no int64, and {numbers[0]} does not fit in 32 bits")
        return None


def is_wide(fake: object) -> bool:
    return isinstance(fake, torch.SymInt) or getattr(fake, "dtype", None) == torch.int64


def _symbols(fake: object) -> Iterable[Any]:
    return getattr(to_sympy(fake), "free_symbols", ())


def stored_bounds(program: ExportedProgram) -> dict[str, Interval]:
    """The bounds of the constants that can matter, by name. A fake one has none, unless it is a lifted number."""
    found = {}
    for target in constants(program).values():
        tensor: Any = tensor_named(program, target)
        tensor = getattr(tensor, "constant", tensor)
        if type(tensor) is torch.Tensor and not tensor.is_meta and not tensor.is_complex():
            plain = tensor.dtype in (torch.float32, torch.int32) and tensor.numel() <= _MOST_FLOATS
            if plain or tensor.dtype == torch.int64:
                found[target] = bounds.of_tensor(tensor)
    return found


def _best(
    nodes: list[Node], stored: Mapping[Node, Interval], may_check: Callable[[Node], bool], inputs: Iterable[Node] = ()
) -> Analysis:
    """The analysis with the fewest failures and the widest limit. Each of `inputs` is spared that, if it can be."""

    def analyse(limit: int, spared: Collection[Node] = ()) -> Analysis:
        def outer(node: Node) -> Any:
            fake = node.meta.get("val")
            if node in stored or not (is_wide(fake) and may_check(node)):
                return stored.get(node) or bounds.of_type(fake)
            return symmetric(LIMITS[0] if node in spared else limit)

        return Analysis(outer).run(nodes)

    best = analyse(LIMITS[0])
    if not best.failures:
        return best
    fewest = len(analyse(LIMITS[-1]).failures)
    limit, best = next((each, found) for each in LIMITS if len((found := analyse(each)).failures) <= fewest)
    spared: list[Node] = []
    for node in inputs:
        if is_wide(node.meta.get("val")) and len((found := analyse(limit, [*spared, node])).failures) <= fewest:
            best, spared = found, [*spared, node]
    return best


def refusals(program: ExportedProgram, partitions: Partitions, by_name: Mapping[str, Interval]) -> dict[Node, str]:
    """The claimed nodes that need more than 32 bits, or an int64 input that nothing bounds."""
    if not any(is_wide(fake) for node in program.graph.nodes for fake in tree_leaves(node.meta.get("val"))):
        return {}
    stored = {node: by_name[target] for node, target in constants(program).items() if target in by_name}
    everything = Analysis(lambda node: stored.get(node) or bounds.of_type(node.meta.get("val")))
    proven = everything.run(calls(program.graph), narrowing=False).known
    serving = roles.serving(program.graph, DtypeBounds(proven))

    def may_check(node: Node) -> bool:
        return node in serving or proven[node].within(symmetric(LIMITS[-1]))

    return {node: why for nodes in partitions for node, why in _best(nodes, stored, may_check).failures.items()}


class DtypeBounds(dict[Node, Any]):
    def __missing__(self, node: Node) -> Any:
        return bounds.of_type(node.meta.get("val"))


class NarrowToCoreAIDtypesPass(ExportedProgramPassBase):
    """Narrows the int64 values of a partition to 32 bits, and leaves its boundary int64.

    It proves a range for every value, and records it in `meta[BOUNDS]`. For an int64 input, that is the range which
    the runtime checks as it narrows. `state` names the buffers that another method writes.
    """

    def __init__(self, state: Collection[str] = ()) -> None:
        self._state = state

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        program, by_name = exported_program, stored_bounds(exported_program)
        fixed = {node: target for node, target in constants(program).items() if target not in self._state}
        stored = {node: by_name[target] for node, target in fixed.items() if target in by_name}
        analysis = _best(calls(program.graph), stored, lambda node: True, user_inputs(program))
        for node, reason in analysis.failures.items():
            raise PomonaError(f"{operator_name(node.target)} cannot run on Core AI: {reason}.")
        for node in program.graph.find_nodes(op="placeholder"):
            analysis.known.setdefault(node, stored.get(node) or bounds.of_type(node.meta.get("val")))
        for node, span in analysis.known.items():
            node.meta[BOUNDS] = span
        return ExportedProgramPassResult(program, True)
