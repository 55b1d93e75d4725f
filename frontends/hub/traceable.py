"""What each task makes of a model: a module to trace, and calls on which it has to equal the model itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils._pytree import tree_flatten

from pomona.compile_specs.task import Decoding
from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub.checkpoint import Pretrained

Results = Tensor | Mapping[str, Tensor]
DEFAULT_CONTEXT = 1024


@dataclass(frozen=True)
class Limits:
    max_context: int | None
    max_batch: int

    def context(self, most: int | None) -> int:
        """How many tokens to export for, of a model that takes at `most` so many."""
        asked = self.max_context
        if asked is not None and not 2 <= asked <= (most or asked):
            raise PomonaError(
                f"max_context is {asked}, but this model takes from 2 to {most or 'any number of'} tokens."
            )
        return asked or min(most or DEFAULT_CONTEXT, DEFAULT_CONTEXT)

    def batch(self) -> tuple[int, dict[int, Any]]:
        """The example's batch size, and the dynamic dimension."""
        return (2, {0: Dim("batch", min=1, max=self.max_batch)}) if self.max_batch > 1 else (1, {})


@dataclass(frozen=True)
class Trial:
    """One call of our module, and what the model gave in transformers, before we changed anything in it."""

    label: str
    inputs: tuple[Tensor, ...]
    expected: Results


@dataclass(frozen=True)
class Traceable:
    """The first three are the arguments of `torch.export.export`. The trials carry on from each other's state."""

    module: nn.Module
    example: tuple[Tensor, ...]
    dynamic: tuple[dict[int, Any], ...]
    trials: list[Trial]
    tokenizer: Tokenizer | None = None
    optional: tuple[str, ...] = ()  # The inputs for which the model takes zeros if they are left out.
    decoding: Decoding | None = None


def results(output: Mapping[str, Any]) -> Results:
    """The tensors that a model returns: the only one, or else all by name. Caches and diagnostics are no results."""
    found = {name: value for name, value in output.items() if isinstance(value, Tensor)}
    return next(iter(found.values())) if len(found) == 1 else type(output)(**found)


def random_ids(model: Pretrained, *shape: int) -> Tensor:
    count = model.get_input_embeddings().weight.shape[0]
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(0))


def agree(actual: Results, expected: Results) -> bool:
    """Both come from PyTorch, so they differ by little more than the order of sums."""
    (ours, our_names), (theirs, their_names) = tree_flatten(actual), tree_flatten(expected)

    def is_close(got: Tensor, want: Tensor) -> bool:
        share = max(1e-3, 16 * torch.finfo(want.dtype).eps) if want.is_floating_point() else 0
        slack = share * float(want.nan_to_num(0, 0, 0).abs().max())
        return got.shape == want.shape and torch.allclose(got, want, rtol=0, atol=slack, equal_nan=True)

    return our_names == their_names and all(map(is_close, ours, theirs))


def require_faithful(name: str, module: nn.Module, trials: list[Trial]) -> None:
    """`module` is ours, traced or not. Its state stays as it is."""
    state = {key: buffer.clone() for key, buffer in module.named_buffers()}
    for trial in trials:
        with reported_as(f"As it is exported, {name} fails on {trial.label}"), torch.no_grad():
            actual = torch.func.functional_call(module, state, trial.inputs)
        if not agree(actual, trial.expected):
            raise PomonaError(f"As it is exported, {name} would differ from transformers on {trial.label}.")
