"""Calibrate a Hugging Face model's quantization on text, and measure what compressing it costs."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import rotary
from pomona.frontends.hub.checkpoint import read_tokenizer
from pomona.frontends.hub.language.cached import CachedLanguageModel
from pomona.frontends.hub.language.state import State
from pomona.frontends.hub.text import TextModel
from pomona.frontends.hub.traceable import Traceable
from pomona.frontends.quantization import affine, corpus
from pomona.frontends.quantization.calibration import AsQuantized, WideProducts, quantized
from pomona.frontends.quantization.loss import SAMPLE, Loss, Outputs
from pomona.frontends.quantization.recipe import Recipe
from pomona.frontends.quantization.selection import Summary, place, select


@dataclass(frozen=True)
class UserText:
    name: str
    tokens: corpus.Corpus

    @classmethod
    def of(cls, path: Path, text: str, name: str, loaded: Traceable) -> "UserText":
        tokenizer, context = loaded.tokenizer, loaded.decoding and loaded.decoding.chunk
        if isinstance(loaded.module, TextModel) and (theirs := read_tokenizer(name)):
            tokenizer, context = Tokenizer.of(theirs, []), loaded.dynamic[0][1].max
        if not (tokenizer and context):
            raise PomonaError(f"{name} has no tokenizer, so it cannot be calibrated on the text of {path}.")
        return cls(path.name, corpus.Corpus.of(path, text, tokenizer, context))


def quantize(
    program: ExportedProgram,
    loaded: Traceable,
    recipe: Recipe,
    calibration: UserText | bool,
    progress: Callable[[str], object],
) -> tuple[Summary, Loss]:
    """Change `program`, which was exported from `loaded`."""
    selection, own = select(program, recipe), calibration if isinstance(calibration, UserText) else None
    with _in_batches(loaded.module), reported_as("Quantizing failed"):
        parts = {own.name: own.tokens.passages} if own else {}
        wanted = corpus.TOKENS // corpus.LENGTH - sum(map(len, parts.values()))
        if calibration and loaded.decoding and wanted:
            progress("Writing text to calibrate on")
            parts["the model's own text"] = _written(loaded, wanted, min(corpus.LENGTH, loaded.decoding.chunk))
        progress("Calibrating" if parts else "Quantizing")
        packed = quantized(selection.weights, _call(loaded, torch.cat([*parts.values()])) if parts else None)
        progress("Measuring the loss")
        text, texts = (f"the end of {own.name}", own.tokens.held_out) if own else _sample(loaded)
        calls = (
            (
                _under(WideProducts(), loaded, ids),
                _under(AsQuantized(packed), loaded, ids),
                ids if loaded.decoding else None,
            )
            for ids in texts
        )
        loss = Loss.between(calls, text)
    affine.replace_weights(program, packed)
    _release_checkpoint(program)
    described = " and ".join(f"{ids.numel():,} tokens of {name}" for name, ids in parts.items())
    return selection.summary(described or None), loss


def _release_checkpoint(program: ExportedProgram) -> None:
    """Its file stays mapped, with all the float weights, for as long as any one tensor lies in it."""
    copies: dict[object, Tensor] = {}
    for name, tensor in program.state_dict.items():
        if not tensor.untyped_storage().resizable():
            if place(tensor) not in copies:
                copies[place(tensor)] = copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.clone()
            program.state_dict[name] = copies[place(tensor)]


def compress(loaded: Traceable, change: Callable[[nn.Module], object]) -> Loss:
    """`change` works on the module in place."""
    text, (ids,) = _sample(loaded)
    with _in_batches(loaded.module):
        before = _under(WideProducts(), loaded, ids)
    change(loaded.module)
    with _in_batches(loaded.module):
        return Loss.between([(before, _under(WideProducts(), loaded, ids), ids if loaded.decoding else None)], text)


def _sample(loaded: Traceable) -> tuple[str | None, list[Tensor | None]]:
    """What to measure the loss on, and its name. None stands for the example."""
    if not (loaded.decoding and loaded.tokenizer):
        return None, [None]
    return "English", [torch.tensor([loaded.tokenizer.encode(SAMPLE)[: loaded.decoding.chunk]])]


@contextmanager
def _in_batches(module: nn.Module) -> Iterator[None]:
    """In the form that is traced, each token gets its own copy of its experts' weights."""
    if not isinstance(module, CachedLanguageModel):
        yield
        return
    module.model.set_experts_implementation("eager")
    try:
        with rotary.short_only(module.model):
            yield
    finally:
        module.model.set_experts_implementation("batched_mm")


def _reader(module: CachedLanguageModel, context: int) -> CachedLanguageModel:
    """The same model with a state that takes the batch size of its first call."""
    twin = CachedLanguageModel(module.model, context, module.habits)
    twin.state = State(context)
    return twin


def _under(mode: AbstractContextManager[object], loaded: Traceable, ids: Tensor | None) -> Outputs:
    call = _call(loaded, ids)
    with torch.no_grad(), mode:
        return tree_leaves(call())


def _call(loaded: Traceable, ids: Tensor | None) -> Callable[[], object]:
    """On a batch of texts, or on the example. A language model gives the logits of every position."""
    module = loaded.module
    if isinstance(module, CachedLanguageModel):
        ids = loaded.example[0] if ids is None else ids
        return functools.partial(_reader(module, max(ids.shape[1], 2)).logits, ids, torch.arange(ids.shape[1]), keep=0)
    inputs = loaded.example if ids is None else (ids, torch.ones_like(ids), torch.zeros_like(ids))
    return functools.partial(module, *inputs[: len(loaded.example)])


@torch.no_grad()
def _written(loaded: Traceable, count: int, length: int) -> Tensor:
    """Passages drawn from the model's own distribution. Each starts with a random token, so that they differ."""
    assert isinstance(loaded.module, CachedLanguageModel)
    reader, seeded = _reader(loaded.module, length), torch.Generator().manual_seed(0)
    known = len(reader.model.get_input_embeddings().weight)
    before = corpus.marks(loaded.tokenizer)[0][: length - 1] if loaded.tokenizer else []
    ids = torch.randint(known, (count, length), generator=seeded)
    ids[:, : len(before)] = torch.tensor(before)
    start = 0
    with WideProducts():
        for end in range(len(before) + 1, length):
            logits = reader.logits(ids[:, start:end], torch.arange(start, end), keep=1)[:, 0, :known]
            below = logits.float().softmax(-1).cumsum(-1)  # torch.multinomial draws a number for every token.
            drawn = torch.searchsorted(below, torch.rand(count, 1, generator=seeded) * below[:, -1:])
            ids[:, end], start = drawn[:, 0].clamp(max=logits.shape[1] - 1), end
    return ids
