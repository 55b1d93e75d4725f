"""PyTorch's functional collectives, on MLX's group of all ranks. Its ring can sum and gather, and the rest is local."""

import functools
import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch.export import ExportedProgram
from torch.fx import GraphModule

from pomona.backends.mlx.ir.graph import Graph, floor_div
from pomona.backends.mlx.ir.values import Size, Value
from pomona.backends.mlx.table import TABLE, lowering
from pomona.backends.private.of_torch import OpOverload, process_group
from pomona.backends.reasons import Kind
from pomona.backends.table import Unsupported
from pomona.compile_specs.group import DEFAULT_NAME, Group, collectives

c10d = torch.ops._c10d_functional
_REDUCTIONS = {"sum": "sum", "avg": "sum", "max": "max", "min": "min", "product": "prod"}

# ExecuTorch would drop a collective whose result this rank does not use, and another rank may wait for it.
torch.fx.node.has_side_effect(aten_to_edge(c10d.wait_tensor.default))


def describe_groups(program: ExportedProgram) -> None:
    """A group's name means something only in this process. So each one that MLX can form gives way to its facts."""
    for node in collectives(program.graph_module):
        if group := Group.marked(node) or _whole_group(str(node.args[-1])):
            node.update_arg(len(node.args) - 1, str(group))
            cast(GraphModule, node.graph.owning_module).recompile()


def _whole_group(name: str) -> Group | None:
    if (found := process_group(name)) is None:
        return Group() if name == DEFAULT_NAME else None
    size = dist.get_world_size()
    if dist.get_process_group_ranks(found) != list(range(size)):
        return None
    return Group(size) if size > 1 else Group()  # A world of one is only there to trace in.


def _group(name: str, count: int | None = None) -> Group:
    """`count` is how many ranks the operator was traced for, if it tells."""
    if (group := Group.parse(name)) is None or count == 1:
        found = process_group(name)
        what = f"only the ranks {dist.get_process_group_ranks(found)}" if found else "ranks that are not known here"
        cause = "it was traced for a group of one" if group else f"its process group {name!r} has {what}"
        raise Unsupported(f"{cause}, and MLX forms just one group, of all ranks", Kind.COLLECTIVE)
    return Group(count) if count and group == Group() else group


def _exchange(g: Graph, name: str, x: Value, group: Group, shape: Sequence[Size]) -> Value:
    """A statement, because another rank waits for it even if its result is known or unused here."""
    step = g.statement(name, x)
    step.results.append(g.value(x.dtype, shape))
    g.exchanges.append((group, f"{name} {x.dtype} {[size if isinstance(size, int) else None for size in x.shape]}"))
    return step.results[0]


def _ranks(g: Graph, group: Group) -> Size:
    return group.size or g.once("ranks", lambda: g.define("ranks"))


def _stacked(g: Graph, x: Value, group: Group) -> Value:
    """Each member's `x`, along a new first axis."""
    every = _exchange(g, "all_gather", x, group, (_ranks(g, group), *x.shape))
    return g.take(every, g.constant(torch.tensor(group.members, dtype=torch.int32)), 0) if group.members else every


def _reduced(g: Graph, x: Value, how: str, group: Group) -> Value:
    if how not in _REDUCTIONS or (how == "avg" and not x.dtype.is_floating_point):
        raise Unsupported(f"MLX cannot reduce {x.dtype} across ranks by {how!r}", Kind.COLLECTIVE)
    if _REDUCTIONS[how] == "sum" and not group.members:
        result = _exchange(g, "all_sum", x, group, x.shape)
    else:
        terms = g.cast(_stacked(g, x, group), torch.promote_types(x.dtype, torch.int32))
        result = g.reduce(_REDUCTIONS[how], terms, [0], keep=False)
    return result / (len(group.members or ()) or _ranks(g, group)) if how == "avg" else result


@lowering(c10d.all_reduce.default)
def all_reduce(g: Graph, x: Value, how: str, name: str) -> Value:
    return _reduced(g, x, how, _group(name))


@lowering(c10d.all_gather_into_tensor.default)
def all_gather(g: Graph, x: Value, count: int, name: str) -> Value:
    return g.reshape(_stacked(g, x, _group(name, count)), (count * math.prod(x.shape[:1]), *x.shape[1:]))


@lowering(c10d.reduce_scatter_tensor.default)
def reduce_scatter(g: Graph, x: Value, how: str, count: int, name: str) -> Value:
    """The ring has no such step, so each rank gets the whole result, and keeps its rows."""
    rank, rows = g.once("rank", lambda: g.define("rank")), floor_div(x.shape[0], count)
    parts = g.reshape(_reduced(g, x, how, _group(name, count)), (count, rows, *x.shape[1:]))
    return g.reshape(g.slice(parts, 0, rank, rank + 1), parts.shape[1:])


@lowering(c10d.wait_tensor.default)
def wait(g: Graph, pending: Value) -> Value:
    """MLX is lazy, so whatever reads a result waits for it."""
    return pending


def _one_by_one(op: OpOverload, tensors: Sequence[torch.Tensor], *rest: object) -> list[torch.Tensor]:
    return [op(x, *rest) for x in tensors]


for _many, _one in {
    c10d.all_reduce_coalesced: c10d.all_reduce,
    c10d.all_gather_into_tensor_coalesced: c10d.all_gather_into_tensor,
    c10d.reduce_scatter_tensor_coalesced: c10d.reduce_scatter_tensor,
    c10d.wait_tensors: c10d.wait_tensor,
}.items():
    TABLE.decomposition(_many.default)(functools.partial(_one_by_one, _one.default))
