"""What each task makes of a model: a module to trace, and calls on which it has to equal the model itself."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_flatten, tree_leaves

from pomona.compile_specs.signature import OPTIONAL_KEY
from pomona.compile_specs.task import Decoding, Encoding, Setting, Vision
from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub.checkpoint import Pretrained

Results = Tensor | Mapping[str, Any]
DEFAULT_CONTEXT = 1024
_METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default
_DIAGNOSTICS = re.compile(r".*(hidden_states|attentions)")  # With an entry for each layer.


@dataclass(frozen=True)
class Limits:
    max_context: int | None
    max_batch: int
    image_size: tuple[int, int] | None = None
    max_seconds: float | None = None
    ring_buffers: bool = True  # For sliding-window layers. They save memory, but each layer then gathers.

    def __post_init__(self) -> None:
        if self.max_seconds is not None and not 1 <= self.max_seconds <= 3600:
            raise PomonaError(f"max_seconds must be from 1 to 3600, not {self.max_seconds}.")

    def require_use(self, name: str, text: bool = False, images: bool = False, audio: bool = False) -> None:
        """Refuse a limit on what the model does not take."""
        limits = ("max_context", "text", text), ("image_size", "images", images), ("max_seconds", "clips", audio)
        for option, noun, is_taken in limits:
            if getattr(self, option) is not None and not is_taken:
                raise PomonaError(f"As it is exported, {name} takes no {noun} for {option} to limit.")

    def context(self, most: int | None) -> int:
        """How many tokens to export for, of a model that takes at `most` so many."""
        asked = self.max_context
        if asked is not None and not 2 <= asked <= (most or asked):
            raise PomonaError(
                f"max_context is {asked}, but this model takes from 2 to {most or 'any number of'} tokens."
            )
        return asked or min(most or DEFAULT_CONTEXT, DEFAULT_CONTEXT)

    def batch(self, name: str = "batch") -> tuple[int, dict[int, Any]]:
        """The example's batch size, and the dynamic dimension."""
        return (2, {0: Dim(name, min=1, max=self.max_batch)}) if self.max_batch > 1 else (1, {})


@dataclass(frozen=True)
class Trial:
    """One call of our module, and what the model gave in transformers, before we changed anything in it."""

    label: str
    inputs: tuple[Tensor, ...]
    expected: Results | None  # None for a method that only writes the state.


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
    steady: tuple[dict[int, Any], ...] | None = None  # Fewer dynamic dimensions, if the trace fails with those.
    encoding: Encoding | None = None
    earlier: "dict[str, Traceable]" = field(default_factory=dict)  # Methods that come before this one, in order.
    labels: list[str] = field(default_factory=list)  # In place of the configuration's.
    preprocessing: dict[str, Setting] = field(default_factory=dict)
    vision: Vision | None = None
    advice: str = ""  # What a user can do if it cannot be traced.

    @property
    def methods(self) -> "dict[str, Traceable]":
        return {**self.earlier, "forward": self}


class ByName(nn.Module):
    """Has a function call its model with the inputs by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    @classmethod
    def of(
        cls, model: nn.Module, names: list[str], call: Callable[[Pretrained, dict[str, Tensor]], Results]
    ) -> "ByName":
        """torch.export reads the names off the signature of the class's `forward`."""

        def forward(self: ByName, *inputs: Tensor) -> Results:
            return call(self.model, dict(zip(names, inputs, strict=True)))

        parameters = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in ("self", *names)]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return type(cls.__name__, (cls,), {"forward": forward})(model).eval()


def results(output: Mapping[str, Any]) -> Results:
    """The tensors that a model returns: the only one, or else all by name. Caches and diagnostics are no results."""
    found = {name: value for name, value in output.items() if isinstance(value, Tensor) or _is_nest(name, value)}
    first = next(iter(found.values()))
    return first if len(found) == 1 and isinstance(first, Tensor) else type(output)(**found)


def _is_nest(name: str, value: object) -> bool:
    """Such as a backbone's feature maps."""
    leaves = tree_leaves(value)
    return not _DIAGNOSTICS.fullmatch(name) and bool(leaves) and all(isinstance(each, Tensor) for each in leaves)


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


def require_faithful(
    name: str, module: nn.Module, trials: list[Trial], shared: dict[str, Tensor] | None = None
) -> None:
    """`module` is ours, traced or not. Its state stays as it is. `shared` carries the copy on to the next method."""
    shared = {} if shared is None else shared
    state = {key: shared.setdefault(key, buffer.clone()) for key, buffer in module.named_buffers()}
    for trial in trials:
        with reported_as(f"As it is exported, {name} fails on {trial.label}"), torch.no_grad():
            actual = torch.func.functional_call(module, state, trial.inputs)
        if trial.expected is not None and not agree(actual, trial.expected):
            raise PomonaError(f"As it is exported, {name} would differ from transformers on {trial.label}.")


def traced(name: str, loaded: Traceable, state: dict[str, Tensor] | None) -> ExportedProgram:
    """With a `state`, as for `require_faithful`, the program has to pass the trials."""
    if loaded.advice:
        try:
            return traced(name, replace(loaded, advice=""), state)
        except PomonaError as error:
            raise PomonaError(f"{str(error).rstrip('.')}. {loaded.advice}") from error
    if loaded.steady:
        with suppress(PomonaError):
            return traced(name, replace(loaded, steady=None), state)
    with reported_as(f"torch.export cannot trace {name}"), torch.no_grad():
        program = torch.export.export(loaded.module, loaded.example, dynamic_shapes=loaded.steady or loaded.dynamic)
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in loaded.optional:
            node.meta["custom"] = {OPTIONAL_KEY: True}
    if any(each.expected is None for each in loaded.trials):  # Drop what an encoder ran that reaches no state.
        program.graph.eliminate_dead_code(
            lambda x: x.is_impure(impure_random=False) and x.target is not _METADATA_CHECK
        )
        program.graph_module.recompile()
    if state is not None:
        require_faithful(name, program.module(), loaded.trials, state)
    return program
