"""The program of each rank, traced with no group, and found to equal the whole model when all run together."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from pomona.compile_specs.group import Group, collectives
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub.language.cached import CachedLanguageModel
from pomona.frontends.hub.language.splitting import Cut, Split
from pomona.frontends.hub.language.state import State
from pomona.frontends.hub.traceable import Traceable, require_faithful
from pomona.frontends.quantization import affine
from pomona.frontends.quantization.recipe import Recipe
from pomona.frontends.quantization.rounding import Packed
from pomona.frontends.quantization.selection import Weight

c10d = torch.ops._c10d_functional


@dataclass(frozen=True)
class Shard:
    program: ExportedProgram
    cuts: dict[str, Cut]  # By the names of the program's weights.

    def quantize(self, packed: Mapping[Weight, Packed]) -> None:
        """With its part of the whole model's codes, so that the split changes no weight."""
        own = {}
        for weight, whole in packed.items():
            for cut in dict.fromkeys(map(self.cuts.get, weight.names)):
                names = [name for name in weight.names if self.cuts.get(name) == cut]
                own[replace(weight, names=names)] = _part(whole, cut) if cut else whole
        affine.replace_weights(self.program, own)


def _part(whole: Packed, cut: Cut) -> Packed:
    unit = whole.group_size if cut.axis == whole.codes.ndim - 1 else 1
    return Packed(cut.of(whole.codes), cut.of(whole.scale, unit), cut.of(whole.zero, unit), whole.bits)


def trace(name: str, loaded: Traceable, count: int, recipe: Recipe | None) -> list[Shard]:
    if not isinstance(whole := loaded.module, CachedLanguageModel):
        raise PomonaError(f"Only a language model can be split into shards, and {name} is none.")
    split, shards = Split(name, whole.model, count, recipe), []
    for rank in range(count):
        with reported_as(f"{name} fails when it is split by transformers' plan"), torch.no_grad():
            with _Collectives(lambda x: [x] * count):  # Its first call only finds the shapes of the state.
                module = CachedLanguageModel(
                    split.model_of(rank), State(whole.state.context), whole.convention, whole.long_from
                )
            program = torch.export.export(module.eval(), loaded.example, dynamic_shapes=loaded.dynamic)
        shards.append(Shard(program, {f"model.{key}": cut for key, cut in split.cuts(rank).items()}))
    _require_faithful_together(f"{name} in {count} shards", shards, loaded)
    return shards


def _require_faithful_together(name: str, shards: Sequence[Shard], loaded: Traceable) -> None:
    modules, barrier, offered = [each.program.module() for each in shards], threading.Barrier(len(shards)), {}

    def run(rank: int) -> None:
        def exchange(x: Tensor) -> list[Tensor]:
            offered[rank] = x
            barrier.wait()
            every = [offered[each] for each in sorted(offered)]
            barrier.wait()
            return every

        try:
            with _Collectives(exchange):
                require_faithful(name, modules[rank], loaded.trials)
        except BaseException as error:
            barrier.abort()
            if not isinstance(error.__cause__, threading.BrokenBarrierError):  # Else another rank has the cause.
                raise

    with ThreadPoolExecutor(len(shards)) as pool:
        try:
            list(pool.map(run, range(len(shards))))
        except KeyboardInterrupt:
            barrier.abort()
            raise


class _Collectives(TorchFunctionMode):
    """Computes the collectives of a split model in this process. `exchange` gives every rank's tensor for one's own."""

    def __init__(self, exchange: Callable[[Tensor], list[Tensor]]) -> None:
        super().__init__()
        self._exchange = exchange

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        op = getattr(func, "overloadpacket", func)
        if op is c10d.all_reduce:
            return torch.stack(self._exchange(args[0])).sum(0)
        if op is c10d.all_gather_into_tensor:
            return torch.cat(self._exchange(args[0]))
        return args[0] if op is c10d.wait_tensor else func(*args, **kwargs or {})


def signed(shards: Sequence[Shard], description: object) -> list[ExportedProgram]:
    """Tell each program its rank, and give all a digest of what they are, by which they know each other at load."""
    digest, programs = hashlib.sha256(repr(description).encode()), [each.program for each in shards]
    for program in programs:
        digest.update(str(program.graph).encode())
        for tensor in (*program.state_dict.values(), *program.constants.values()):
            digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
    for rank, program in enumerate(programs):
        for node in collectives(program.graph_module):
            Group(len(programs), rank, model=digest.hexdigest()[:12]).mark(node)
    return programs
