"""The files of a sharded model: one for each rank, and a small one that names them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
from executorch.exir import to_edge

import pomona
from pomona.compile_specs.group import SHARDS, Group, collectives, shards_to_tensor
from pomona.frontends.hub import Imported
from pomona.runtime_bridge.model import Model
from pomona.tools.shards.local import ModelOnRanks, local_ranks

_CHECKING_NEEDS = 3  # Times the files' size in memory: for the ranks, for eager, and for both to work in.


def shard_names(model: Imported, path: Path) -> list[str]:
    """With the model's digest, so that an older list never names newer shards."""
    groups = (cast(Group, Group.marked(collectives(each.program.graph_module)[0])) for each in model.shards)
    return [f"{path.stem}-{group.model}.rank{group.rank}.pte" for group in groups]


class _Count(torch.nn.Module):
    """ExecuTorch writes no file that has only constant methods."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self) -> torch.Tensor:
        return torch.full((), self.count)


def write_list(model: Imported, names: list[str], path: Path) -> None:
    constants = {**(model.constant_methods or {}), SHARDS: shards_to_tensor(names)}
    methods = {"ranks": torch.export.export(_Count(len(names)), ())}
    pomona.save(to_edge(methods, constant_methods=constants).to_executorch(), path)


def why_not_together(folder: Path) -> str | None:
    """Why this one machine cannot run all the shards in `folder`, beside eager."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if _CHECKING_NEEDS * sum(each.stat().st_size for each in folder.iterdir()) > memory:
        return "all ranks and eager do not fit in this machine's memory. The split itself was checked in PyTorch"
    return None


@contextmanager
def on_local_ranks(path: Path, count: int) -> Iterator[Model]:
    with local_ranks(count) as ranks:
        yield cast(Model, ModelOnRanks(ranks, path))
