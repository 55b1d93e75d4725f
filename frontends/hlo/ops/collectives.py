"""All-reduce, as PyTorch's functional collective over a process group."""

import functools
from typing import cast

import torch
import torch.distributed as dist

from pomona.compile_specs.group import DEFAULT_NAME, Group
from pomona.frontends.hlo.ops.reductions import MAX, MIN, PRODUCT, SUM, familiar_reducers
from pomona.frontends.hlo.program import Op, Refusal
from pomona.frontends.hlo.translator import Translator, lowering
from pomona.frontends.hlo.values import Value

_REDUCE_OPS = {SUM: "sum", MAX: "max", MIN: "min", PRODUCT: "product"}


@lowering("all_reduce")
def all_reduce(g: Translator, op: Op, *operands: Value) -> list[Value]:
    reducers = familiar_reducers(g, op.regions[0])
    if not reducers or reducers[0] not in _REDUCE_OPS:
        raise Refusal("its reducer is not a sum, a maximum, a minimum or a product")
    group = _group_name(g, op)
    if group is None:
        return list(operands)
    collectives, name = torch.ops._c10d_functional, _REDUCE_OPS[reducers[0]]
    return [g(collectives.wait_tensor.default, g(collectives.all_reduce.default, x, name, group)) for x in operands]


def _group_name(g: Translator, op: Op) -> str | None:
    """The process group that this rank reduces over, or None if it is alone."""
    if g.module.partitions > 1 and not op.get("use_global_device_ids"):
        raise Refusal("its groups number replicas, and the module also has partitions")
    if op["replica_groups"] is None:
        raise Refusal("its replica groups are given as mesh axes, not as lists of ranks")
    groups = [sorted(rank for rank in row if rank >= 0) for row in op["replica_groups"].tolist()]
    if not any(groups):
        return DEFAULT_NAME
    if g.rank is None and len(groups) > 1:
        raise Refusal(f"it has the replica groups {groups}: pass rank= to pick one")
    own = next((group for group in groups if g.rank is None or g.rank in group), None)
    if own is None:
        raise Refusal(f"rank {g.rank} is in none of its replica groups {groups}")
    if len(own) == 1:
        return None
    size = sum(map(len, groups))  # the groups always cover every replica
    if len(groups) == 1:
        name = DEFAULT_NAME
    elif dist.is_initialized() and dist.get_rank() == g.rank:
        name = _joined(dist.group.WORLD, tuple(map(tuple, groups)))
    else:  # Lowering needs no process group. PyTorch does, and shows this name when it finds none.
        name = f"{own} (import it on rank {g.rank}, after init_process_group)"
    g.groups[name] = Group(size) if len(groups) == 1 else Group(size, g.rank, own)
    return name


@functools.cache
def _joined(world: object, groups: tuple[tuple[int, ...], ...]) -> str:
    """Make these groups once for each world, together with the other ranks. Gives the name of this rank's."""
    own, _ = dist.new_subgroups_by_enumeration([list(group) for group in groups])
    return cast(dist.ProcessGroup, own).group_name
