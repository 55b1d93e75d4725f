"""The data behind the page that draws a graph by partition. page.html lays it out."""

import json
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from pomona.backends.fx.operators import operator_name
from pomona.backends.fx.programs import user_inputs, user_outputs
from pomona.backends.partition.plan import Plan, calls, is_scalar
from pomona.backends.partition.refusals import Source, module_paths


@dataclass(frozen=True)
class Box:
    """An input, an operator or an output."""

    name: str
    label: str
    operator: str
    stage: int  # 0 for an input. Partition n is stage 2n, and what runs outside just before it is stage 2n - 1.
    kind: str  # "input", "output", "delegated" or "outside".
    sources: list[str]
    type: str
    module: str = ""
    source: Source | None = None


def short_name(operator: str) -> str:
    """ "add" for "aten.add.Tensor"."""
    return operator.split(".")[1] if "." in operator else operator


def boxes(program: ExportedProgram, plan: Plan, shown: list[Node]) -> list[Box]:
    """In an order in which they can run. Weights are left out, and an edge passes through a node that is not shown."""
    stages = {node: 2 * number for number, nodes in enumerate(plan.partitions, 1) for node in nodes}
    feeds = {node: [node.name] for node in user_inputs(program)}  # The boxes that each value stands for.
    found = [Box(node.name, node.name, "input", 0, "input", [], _type(node)) for node in feeds]
    drawn = set(shown)
    for node in calls(program.graph):
        kind = "delegated" if node in stages else "outside"
        stage = stages.setdefault(node, max((stages.get(each, 0) for each in node.all_input_nodes), default=0) | 1)
        sources = list(dict.fromkeys(name for each in node.all_input_nodes for name in feeds.get(each, ())))
        feeds[node] = [node.name] if node in drawn else [] if is_scalar(node) else sources
        if node in drawn:
            name, module = operator_name(node.target), (module_paths(node) or [""])[-1]
            found.append(
                Box(node.name, short_name(name), name, stage, kind, sources, _type(node), module, Source.of(node))
            )
    last = 2 * len(plan.partitions) + 2
    outputs = {f"output {index}": node for index, node in enumerate(user_outputs(program)) if isinstance(node, Node)}
    return found + [
        Box(name, name, "output", last, "output", feeds.get(n, []), _type(n)) for name, n in outputs.items()
    ]


def _type(node: Node) -> str:
    def describe(fake: Any) -> str:
        if not isinstance(fake, torch.Tensor):
            return str(fake)
        return f"{str(fake.dtype).removeprefix('torch.')}[{', '.join(map(str, fake.shape))}]"

    return ", ".join(map(describe, tree_leaves(node.meta.get("val"))))


def page(title: str, headline: str, report: dict[str, Any], graph: list[Box]) -> str:
    data = {**report, "title": title, "headline": headline, "boxes": [asdict(box) for box in graph]}
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    # With no "<", nothing in the data can end its element. The page puts it on screen only as text.
    return template.replace("@DATA@", json.dumps(data).replace("<", "\\u003c"))
