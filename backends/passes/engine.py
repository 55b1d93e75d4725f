"""Applies rewrite rules to a graph until none applies, and wraps sets of rules as ExecuTorch passes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from pomona.backends.fx.nodes import op_of
from pomona.backends.fx.operators import bodies, graphs
from pomona.backends.passes.rewriter import Derived, Rewriter
from pomona.backends.table import Operator
from pomona.errors import PomonaError

Replacement = Node | Mapping[Node, Node] | None
Rewrite = Callable[[Rewriter, Node], Replacement]


@dataclass(frozen=True, eq=False)
class Rule:
    """A function that offers a replacement for a call of one of `ops`, or for any call when `ops` is None.

    An `exact` rule changes no bit and no stride. Any other may change the rounding. A `required` rule mends what
    could not run otherwise: it gets tagged and pinned calls too, edits the graph itself, and returns the node then.
    """

    ops: Collection[Operator] | None
    rewrite: Rewrite
    exact: bool = True
    required: bool = False


def rule(ops: Collection[Operator] | None, *, exact: bool = True, required: bool = False) -> Callable[[Rewrite], Rule]:
    """Make a `Rule` of a function that returns a node's replacement, or None to leave the node."""
    return lambda rewrite: Rule(ops, rewrite, exact, required)


def _apply(rewriter: Rewriter, each: Rule, node: Node) -> bool:
    rewriter.root, rewriter.fresh = node, []
    if each.required:
        return each.rewrite(rewriter, node) is not None
    try:
        offer = each.rewrite(rewriter, node)
        pairs = {node: offer} if isinstance(offer, Node) else offer or {}
        fitted = {old: rewriter.fit(old, new, exact=each.exact) for old, new in pairs.items()}
    except GuardOnDataDependentSymNode:  # The rewrite holds only for some values of a data-dependent size.
        fitted = {}
    accepted = {old: new for old, new in fitted.items() if new is not None}
    applies = bool(accepted) and len(accepted) == len(fitted)
    if applies:
        for old, new in accepted.items():
            rewriter.replace(old, new)
    rewriter.discard_unused()
    return applies


def _settle(rewriter: Rewriter, rules: Sequence[Rule]) -> bool:
    general = [each for each in rules if each.ops is None]
    by_op: dict[Operator, list[Rule]] = defaultdict(list)
    for each in rules:
        for op in each.ops or ():
            by_op[op].append(each)
    table = {op: own + general for op, own in by_op.items()}

    sweeps, changed = 0, True
    while changed:
        sweeps, changed = sweeps + 1, False
        rewriter.memo.clear()
        pending = list(reversed(rewriter.graph.nodes))
        while pending:
            node = pending.pop()
            candidates = table.get(op_of(node), general)
            if not candidates or node._erased:
                continue
            is_free = rewriter.is_free(node)
            if any(_apply(rewriter, each, node) for each in candidates if is_free or each.required):
                changed = True
                pending.extend(reversed(rewriter.fresh))
    return sweeps > 1


def graph_modules(module: GraphModule) -> Iterator[GraphModule]:
    """`module`, and the bodies of its higher-order operators."""
    yield module
    callers = {user: None for node in module.graph.find_nodes(op="get_attr") for user in node.users}
    for caller in callers:
        # Under autocast an operator's dtype depends on its name, so no operator can stand for another.
        if caller.target is torch.ops.higher_order.wrap_with_autocast and caller.args[2]:
            continue
        for body in bodies(caller):
            yield from graph_modules(body)


def _run(
    module: GraphModule,
    stages: Sequence[Sequence[Rule]],
    program: ExportedProgram | None = None,
    derived: Derived | None = None,
) -> bool:
    modified = False
    is_required = all(each.required for rules in stages for each in rules)
    for each in graphs(module) if is_required else graph_modules(module):
        rewriter = Rewriter(each, program if each is module else None, nested=each is not module, derived=derived)
        changed = [_settle(rewriter, list(dict.fromkeys(rules))) for rules in stages]
        rewriter.constants.drop_unused()
        if any(changed):
            each.recompile()
            modified = True
    return modified


def apply_required(program: ExportedProgram, *rules: Rule) -> bool:
    """Apply `required` rules to `program`, in place. Return whether anything changed."""
    return _run(program.graph_module, [rules])


class RulePass(PassBase):
    """A pass that applies its `rules` to a graph module, in place, until none applies."""

    rules: Sequence[Rule] = ()

    def __call__(self, graph_module: GraphModule) -> PassResult:
        return super().__call__(graph_module)  # type: ignore[return-value]

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, _run(graph_module, [self.rules]))


class ProgramPass(ExportedProgramPassBase):
    """A pass whose `rules` read or replace weights, so that it is called on the exported program."""

    rules: Sequence[Rule] = ()

    def requires(self, exported_program: ExportedProgram) -> None:
        if not isinstance(exported_program, ExportedProgram):
            raise PomonaError(f"{type(self).__name__} works on weights. Call it on the ExportedProgram.")

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return ExportedProgramPassResult(exported_program, fuse(exported_program, [self]))


def _rules_of(passes: Sequence[RulePass | ProgramPass], kinds: tuple[type[RulePass | ProgramPass], ...]) -> list[Rule]:
    for each in passes:
        if not isinstance(each, kinds):
            expected = " or ".join(kind.__name__ for kind in kinds)
            raise PomonaError(f"{each!r} cannot run together with other rules. Pass an instance of {expected}.")
    return [one for each in passes for one in each.rules]


class PassGroup(RulePass):
    """Several passes as one: their rules share each sweep, and reach a fixed point together."""

    def __init__(self, passes: Sequence[RulePass]) -> None:
        self.rules = _rules_of(passes, (RulePass,))


def fuse(program: ExportedProgram, passes: Sequence[RulePass | ProgramPass], derived: Derived | None = None) -> bool:
    """Run `passes` together on `program`, in place, until none applies. Return whether anything changed."""
    everything = _rules_of(passes, (RulePass, ProgramPass))
    # Folding hides where a constant came from, so the patterns get their turn first.
    patterns = [one for each in passes if isinstance(each, RulePass) for one in each.rules]
    stages = [patterns, everything] if 0 < len(patterns) < len(everything) else [everything]
    return _run(program.graph_module, stages, program, derived)
