"""What a partitioner would delegate, what it would not, and why. Nothing is converted."""

import graphlib
import operator
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from rich.console import Group, RenderableType
from rich.padding import Padding
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends.fx.operators import operator_name
from pomona.backends.partition.partitioner import DelegatePartitioner
from pomona.backends.partition.plan import Plan, calls, is_scalar
from pomona.backends.partition.refusals import Refusal, Source
from pomona.backends.partition.unrunnable import without_kernel
from pomona.backends.reasons import Kind, Reason
from pomona.frontends.failures import reported_as
from pomona.tools.explain import drawing
from pomona.tools.explain.remedies import remedy
from pomona.tools.lowering import as_coreai, backend_name, require_arguments
from pomona.tools.reports import Report, counted, facts, plain, table, text

_PARTITIONS_SHOWN = 8
_OPERATORS_SHOWN = 4


@dataclass(frozen=True)
class Partition:
    size: int
    operators: dict[str, int]  # The commonest first.


@dataclass(frozen=True)
class RefusalGroup:
    """The nodes of one operator, from one line, that fall back for one reason."""

    operator: str
    count: int
    reason: str
    remedy: str
    source: Source | None
    modules: list[str]  # With * for a number that varies.
    nodes: list[str]
    has_fallback: bool  # Whether ExecuTorch's portable kernels can run it. If not, lowering fails.


@dataclass(frozen=True)
class Finding:
    """All the refusals that one source line causes, and that one remedy cures."""

    operators: dict[str, int]
    reasons: list[str]
    remedy: str
    source: Source | None
    modules: list[str]
    nodes: list[str]
    without_fallback: list[str]  # The operators that make lowering fail.

    @classmethod
    def among(cls, groups: list[RefusalGroup]) -> "list[Finding]":
        alike = defaultdict(list)
        for group in groups:
            alike[group.source, group.remedy].append(group)
        return [
            cls(
                dict(sum((Counter({each.operator: each.count}) for each in found), Counter[str]())),
                list(dict.fromkeys(each.reason for each in found)),
                remedy,
                source,
                list(dict.fromkeys(module for each in found for module in each.modules)),
                [node for each in found for node in each.nodes],
                list(dict.fromkeys(each.operator for each in found if not each.has_fallback)),
            )
            for (source, remedy), found in alike.items()
        ]


@dataclass(frozen=True)
class Explanation(Report):
    backend: str
    operators: int
    delegated: int
    partitions: list[Partition]
    refusals: list[RefusalGroup]
    graph: list[drawing.Box] = field(repr=False)
    off_neural_engine: list[RefusalGroup] = field(default_factory=list)  # Delegated nodes, if that was asked for.

    @property
    def headline(self) -> str:
        share = f"all {self.operators}" if self.delegated == self.operators else f"{self.delegated} of {self.operators}"
        return f"{self.backend} takes {share} operators, in {counted(len(self.partitions), 'partition')}."

    def to_html(self, title: str = "Model") -> str:
        """One page that draws the graph by partition, and needs no network."""
        return drawing.page(
            title, self.headline, {**self.to_dict(), "findings": plain(Finding.among(self.refusals))}, self.graph
        )

    def __rich__(self) -> RenderableType:
        rows = [(number, each.size, _commonest(each)) for number, each in enumerate(self.partitions, 1)]
        parts: list[RenderableType] = [text(self.headline, "bold")]
        if rows:
            parts += [text(""), table(["Partition", "Operators", "Commonest"], rows[:_PARTITIONS_SHOWN])]
        if rows[_PARTITIONS_SHOWN:]:
            parts.append(text(f"and {len(rows) - _PARTITIONS_SHOWN} more"))
        findings = [(each, "outside") for each in Finding.among(self.refusals)]
        findings += [(each, "off the Neural Engine") for each in Finding.among(self.off_neural_engine)]
        for finding, where in findings:
            fatal = ", ".join(finding.without_fallback) if where == "outside" else ""
            details = {
                "Reason": "\n".join(finding.reasons),
                "Source": finding.source and f"{finding.source}\n{finding.source.code}".strip(),
                "Module": ", ".join(finding.modules),
                "Remedy": finding.remedy,
                "Lowering fails": fatal and f"ExecuTorch has no portable kernel for {fatal} either.",
            }
            operators = ", ".join(f"{count} x {name}" for name, count in finding.operators.items())
            heading = text(f"{operators} {where}", "bold yellow")
            parts += [text(""), heading, Padding(facts(details), (0, 0, 0, 2), expand=False)]
        return Group(*parts)


def _commonest(partition: Partition) -> str:
    listed = [f"{count} {drawing.short_name(name)}" for name, count in partition.operators.items()]
    return ", ".join(listed[:_OPERATORS_SHOWN] + ["..."] * (len(listed) > _OPERATORS_SHOWN))


def explain(exported: ExportedProgram, partitioner: Partitioner) -> Explanation:
    """The partitions that `partitioner` would make of `exported`, and each node that would fall back."""
    require_arguments("explain", exported, partitioner)
    with reported_as(f"Partitioning for {backend_name(partitioner)} failed"):
        is_ours = isinstance(partitioner, DelegatePartitioner)
        program, plan = partitioner.prepare(exported) if is_ours else _foreign_plan(exported, partitioner)
    counts = [Counter(operator_name(node.target) for node in nodes if _is_operator(node)) for nodes in plan.partitions]
    partitions = [Partition(each.total(), dict(each.most_common())) for each in counts]
    shown = [node for node in calls(program.graph) if _is_operator(node) or node in plan.reasons]
    delegated = sum(each.size for each in partitions)
    boxes = drawing.boxes(program, plan, shown)
    claimed = [node for nodes in plan.partitions for node in nodes if _is_operator(node)]
    off = coreai.off_neural_engine(program, claimed) if (coreai := as_coreai(partitioner)) else {}
    return Explanation(
        backend_name(partitioner), len(shown), delegated, partitions, _groups(plan), boxes, _groups(Plan([], off))
    )


def _is_operator(node: Node) -> bool:
    """Arithmetic on sizes, and picking one of several results, are not counted."""
    return not is_scalar(node) and node.target is not operator.getitem


def _groups(plan: Plan) -> list[RefusalGroup]:
    alike: dict[Any, list[Refusal]] = defaultdict(list)
    for node, refusal in zip(sorted(plan.reasons), plan.refusals, strict=True):
        has_fallback = not without_kernel(node)
        alike[refusal.operator, _any_layer(refusal.reason), refusal.source, has_fallback].append(refusal)
    return [
        RefusalGroup(
            name,
            len(found),
            _merged([each.reason for each in found])[0],
            remedy(found[0].kind),
            source,
            _merged([each.module for each in found if each.module]),
            [each.node for each in found],
            has_fallback,
        )
        for (name, _, source, has_fallback), found in alike.items()
    ]


def _any_layer(path: str) -> str:
    return re.sub(r"(?<![^.'])\d+(?![^.'])", "*", path)


def _merged(paths: list[str]) -> list[str]:
    """Paths that differ only in their numbers become one."""
    alike = defaultdict(set)
    for path in paths:
        alike[_any_layer(path)].add(path)
    return [pattern if len(found) > 1 else found.pop() for pattern, found in alike.items()]


class _Partitioned(Exception):
    """Ends ExecuTorch's lowering before it converts anything."""


def _foreign_plan(exported: ExportedProgram, partitioner: Partitioner) -> tuple[ExportedProgram, Plan]:
    """The plan of one of ExecuTorch's own partitioners, which give no reasons."""

    class Watcher(Partitioner):
        ops_to_not_decompose = staticmethod(partitioner.ops_to_not_decompose)
        transform_for_pre_decomposition = staticmethod(partitioner.transform_for_pre_decomposition)

        def partition(self, exported_program: ExportedProgram) -> PartitionResult:
            raise _Partitioned(partitioner.partition(exported_program).tagged_exported_program)

    try:
        config = EdgeCompileConfig(_check_ir_validity=False)
        to_edge_transform_and_lower(exported, partitioner=[Watcher()], compile_config=config)
    except _Partitioned as done:
        program = done.args[0]
    members = defaultdict(list)
    needs: dict[Any, set[Any]] = defaultdict(set)
    owner = {node: node.meta.get("delegation_tag", node) for node in calls(program.graph)}
    for node, tag in owner.items():
        members[tag].append(node)
        needs[tag] |= {owner[source] for source in node.all_input_nodes if source in owner} - {tag}
    partitions = [members[tag] for tag in graphlib.TopologicalSorter(needs).static_order() if isinstance(tag, str)]
    reason = Reason(Kind.UNCLAIMED, f"the {backend_name(partitioner)} partitioner did not claim it")
    return program, Plan(
        partitions, {node: reason for node, tag in owner.items() if tag is node and _is_operator(node)}
    )
