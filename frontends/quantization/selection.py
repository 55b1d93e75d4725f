"""Which of a program's weights are quantized, and why the others are not."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.errors import PomonaError
from pomona.frontends.quantization.packed_tensor import PackedTensor
from pomona.frontends.quantization.recipe import Recipe, matches

aten = torch.ops.aten

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MATMULS = (aten.bmm.default, aten.matmul.default)
_CHOICES = (aten.topk.default, aten.argmax.default, aten.max.dim, aten.sort.default)
_MOST_NAMED = 4


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix, or one for each expert. Tied weights are one, with several names."""

    names: list[str]
    tensor: Tensor
    bits: int
    group_size: int
    is_transposed: bool  # Stored as [inputs, outputs].
    is_looked_up: bool  # As an embedding.
    is_multiplied: bool

    @property
    def rows(self) -> Tensor:
        """With the inputs last, which is the axis that groups run along."""
        return self.tensor.mT if self.is_transposed else self.tensor


@dataclass(frozen=True)
class SkippedWeight:
    """A weight of rank 2 or more that stays as it is."""

    name: str
    size: int  # In bytes.
    reason: str


@dataclass(frozen=True)
class Selection:
    weights: list[Weight]  # In the order in which the program is done with them.
    left: list[SkippedWeight]

    def summary(self, calibration: str | None) -> "Summary":
        counts = Counter[int]()
        for weight in self.weights:
            counts[weight.bits] += weight.tensor.numel()
        return Summary(dict(counts.most_common()), self.weights[0].group_size, calibration, self.left)


@dataclass(frozen=True)
class Summary:
    """What was quantized, and how."""

    parameters: dict[int, int]  # By their bits.
    group_size: int
    calibration: str | None  # The text that it was calibrated on.
    left: list[SkippedWeight]

    def __str__(self) -> str:
        widths = ", ".join(f"{count:,} parameters in {bits} bits" for bits, count in self.parameters.items())
        how = f"calibrated on {self.calibration}" if self.calibration else "not calibrated"
        return f"{widths}, in groups of {self.group_size}, {how}"

    def describe_left(self) -> str:
        """A line for each reason. Weights that differ only in their layer's number are named once."""
        lines = []
        for reason in dict.fromkeys(each.reason for each in self.left):
            found = [each for each in self.left if each.reason == reason]
            alike = defaultdict(list)
            for each in found:
                alike[re.sub(r"\b\d+\b", "*", each.name)].append(each.name)
            names = [pattern if len(members) > 1 else members[0] for pattern, members in alike.items()]
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            size = sum(each.size for each in found)
            lines.append(f"{', '.join(names[:_MOST_NAMED])}{more} ({size:,} bytes): {reason}")
        return "\n".join(lines)


def select(programs: ExportedProgram | Sequence[ExportedProgram], recipe: Recipe) -> Selection:
    """Several programs are the methods of one model, in the order of their use."""
    programs = [programs] if isinstance(programs, ExportedProgram) else programs
    ties: dict[object, dict[Node, str]] = defaultdict(dict)
    tensors, order = {}, {node: at for at, node in enumerate(node for each in programs for node in each.graph.nodes)}
    for program in programs:
        parameters = program.graph_signature.inputs_to_parameters
        for node in program.graph.find_nodes(op="placeholder"):
            if (name := parameters.get(node.name)) and (tensor := program.state_dict[name]).ndim > 1 and tensor.numel():
                ties[place(tensor)][node], tensors[place(tensor)] = name, tensor.detach()
    every_name = [name for nodes in ties.values() for name in nodes.values()]
    for pattern in recipe.by_module:
        if not matches(pattern, every_name):
            known = ", ".join(list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in every_name))[:12])
            raise PomonaError(f"Bits are given for {pattern!r}, which matches no weight. The model has {known}.")
    users = {key: [order[user] for node in nodes for user in node.users] for key, nodes in ties.items()}
    experts = {len(node.meta["val"]) for nodes in ties.values() for node in nodes if _expert_sides(node)}
    weights, left = [], []
    for key in sorted((key for key in ties if users[key]), key=lambda key: max(users[key])):
        names, nodes = list(dict.fromkeys(ties[key].values())), list(ties[key])
        tensor = tensors[key]
        found = _judge(names, nodes, tensor, recipe, experts)
        if isinstance(found, str):
            left.append(
                SkippedWeight(
                    names[0], (tensor.matrix.data if isinstance(tensor, PackedTensor) else tensor).nbytes, found
                )
            )
        else:
            weights.append(found)
    if not weights:
        reasons = "; ".join(dict.fromkeys(each.reason for each in left)) or "it has no matrix"
        raise PomonaError(f"The model has no weight to quantize: {reasons}.")
    return Selection(weights, left)


def place(tensor: Tensor) -> object:
    """Equal for tensors that are the same memory."""
    if isinstance(tensor, PackedTensor):
        return id(tensor.matrix), tensor.is_transposed
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _judge(names: list[str], nodes: list[Node], tensor: Tensor, recipe: Recipe, experts: set[int]) -> Weight | str:
    """The weight, or why it is left."""
    if isinstance(tensor, PackedTensor):
        return "quantized in the checkpoint"
    linears, lookups = _readers(nodes, aten.linear.default, 1), _readers(nodes, aten.embedding.default, 0)
    sides = {side for node in nodes for side in _expert_sides(node)}
    if not (linears or lookups or len(sides) == 1):
        return "no linear, embedding or expert"
    if (bits := recipe.bits(names)) is None:
        return "as asked"
    is_named = any(matches(pattern, names) for pattern in recipe.by_module)
    if len(tensor) in experts and not is_named and any(map(_leads_to_a_choice, linears)):
        return "a router, where a small error picks other experts"
    if tensor.dtype not in _DTYPES:
        return f"in {str(tensor.dtype).removeprefix('torch.')}"
    weight = Weight(names, tensor, bits, recipe.group_size, sides == {1}, bool(lookups), bool(linears or sides))
    if weight.rows.shape[-1] % recipe.group_size:
        return f"rows of {weight.rows.shape[-1]} do not divide into groups of {recipe.group_size}"
    return weight if tensor.sum(dtype=torch.float32).isfinite() else "not finite"


def _readers(nodes: list[Node], op: object, position: int) -> list[Node]:
    return [user for node in nodes for user in node.users if user.target is op and user.args[position] is node]


def _expert_sides(node: Node) -> set[int]:
    """0 where the program has `weights[chosen] @ x`, and 1 for `x @ weights[chosen]`."""
    gathers = _readers([node], aten.index.Tensor, 0) if node.meta["val"].ndim == 3 else []
    gathers = [each for each in gathers if len(each.args[1]) == 1]  # type: ignore[arg-type]
    return {side for op in _MATMULS for side in (0, 1) if _readers(gathers, op, side)}


def _leads_to_a_choice(linear: Node) -> bool:
    """Before any other matmul."""
    seen, pending = set[Node](), list(linear.users)
    while pending:
        node = pending.pop()
        if node.target in _CHOICES:
            return True
        if node not in seen and node.target not in (aten.linear.default, *_MATMULS):
            seen.add(node)
            pending += node.users
    return False
