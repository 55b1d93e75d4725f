"""Calibrate a Hugging Face model's quantization on text, and measure what compressing it costs."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from pomona.compile_specs.task import CAUSAL, EMBEDDING, ENCODE, Task
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import rotary
from pomona.frontends.hub.language.cached import CachedLanguageModel
from pomona.frontends.hub.language.shards import Shard
from pomona.frontends.hub.language.state import State
from pomona.frontends.hub.seq2seq.halves import Decoder
from pomona.frontends.hub.traceable import Traceable
from pomona.frontends.progress import Progress, silent
from pomona.frontends.quantization import affine, corpus
from pomona.frontends.quantization.calibration import AsQuantized, WideMatmuls, calibrate, quantized
from pomona.frontends.quantization.loss import SAMPLE, Loss, Outputs
from pomona.frontends.quantization.packed_tensor import PackedTensor
from pomona.frontends.quantization.recipe import Recipe
from pomona.frontends.quantization.selection import Summary, place, select
from pomona.frontends.quantization.tables import Tables


@dataclass(frozen=True)
class UserText:
    name: str
    tokens: corpus.Corpus

    @classmethod
    def of(cls, path: Path, text: str, name: str, loaded: Traceable) -> "UserText":
        if not loaded.tokenizer or not _reads_only_text(loaded):
            cause = "takes more than text" if loaded.tokenizer else "has no tokenizer"
            raise PomonaError(f"{name} {cause}, so it cannot be calibrated on the text of {path}.")
        return cls(path.name, corpus.Corpus.of(path, text, loaded.tokenizer, loaded.dynamic[0][1].max))


def _reads_only_text(loaded: Traceable) -> bool:
    methods = [loaded] if loaded.vision else loaded.methods.values()
    return not any(value.is_floating_point() for each in methods for value in each.example)


def quantize(
    programs: list[ExportedProgram],
    loaded: Traceable,
    task: Task,
    recipe: Recipe,
    calibration: UserText | bool,
    progress: Progress,
    shards: Sequence[Shard] = (),
) -> tuple[Summary, Loss]:
    """Change `programs` and `shards`, which were exported from `loaded`."""
    selection = select(programs, recipe)
    with _in_batches(loaded.module), reported_as("Quantizing failed"):
        parts = _passages(loaded, calibration, progress)
        run = _call(loaded, torch.cat([*parts.values()])) if parts else None
        # Calibration stops at the last weight, before the logits. It never runs a draft head, which thus goes first.
        weights = sorted(selection.weights, key=lambda each: not each.names[0].startswith("draft_head."))
        packed = quantized(weights, run, progress)
        progress("Measuring the loss")
        text, texts = _held_out(loaded, task, calibration)
        calls = ((_under(WideMatmuls(), loaded, ids), _under(AsQuantized(packed), loaded, ids), ids) for ids in texts)
        loss = _loss(task, calls, text)
    for program in programs:
        affine.replace_weights(program, packed)
    for shard in shards:
        shard.quantize(packed)
    _release_checkpoint([*programs, *(shard.program for shard in shards)])
    described = " and ".join(f"{ids.numel():,} tokens of {name}" for name, ids in parts.items())
    return selection.summary(described or None), loss


def _passages(loaded: Traceable, calibration: UserText | bool, progress: Progress) -> dict[str, Tensor]:
    """To calibrate on, by where they are from."""
    parts = {calibration.name: calibration.tokens.passages} if isinstance(calibration, UserText) else {}
    wanted = corpus.TOKENS // corpus.LENGTH - sum(map(len, parts.values()))
    if calibration and loaded.decoding and not loaded.encoding and wanted:
        parts["the model's own text"] = _written(loaded, wanted, min(corpus.LENGTH, loaded.decoding.chunk), progress)
    return parts


def _release_checkpoint(programs: list[ExportedProgram]) -> None:
    """Its file stays mapped, with all the float weights, for as long as any one tensor lies in it."""
    copies: dict[object, Tensor] = {}
    for program, name, tensor in [(each, key, x) for each in programs for key, x in each.state_dict.items()]:
        if not isinstance(tensor, PackedTensor) and not tensor.untyped_storage().resizable():
            if place(tensor) not in copies:
                copies[place(tensor)] = copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.clone()
            program.state_dict[name] = copies[place(tensor)]


def compress(
    loaded: Traceable,
    change: Callable[[nn.Module], object],
    task: Task,
    tables: Tables | None,
    calibration: UserText | bool,
    progress: Progress,
) -> Loss:
    """`change` works on the module in place. If it makes `tables`, the weights are first calibrated for those."""
    text, texts = _held_out(loaded, task, calibration)
    with _in_batches(loaded.module), reported_as("Calibrating failed"):
        before = [_under(WideMatmuls(), loaded, ids) for ids in texts]
        if tables and (parts := _passages(loaded, calibration, progress)):
            calibrate(tables.of(loaded.module), _call(loaded, torch.cat([*parts.values()])), progress)
    change(loaded.module)
    with _in_batches(loaded.module):
        return _loss(task, zip(before, (_under(WideMatmuls(), loaded, ids) for ids in texts), texts, strict=True), text)


def _loss(task: Task, calls: Iterable[tuple[Outputs, Outputs, Tensor | None]], text: str | None) -> Loss:
    """Only a causal model's logits tell how well it predicts the text."""
    calls = ((before, after, ids if task.name in CAUSAL else None) for before, after, ids in calls)
    return (Loss.of_embeddings if task.name == EMBEDDING else Loss.between)(calls, text)


def _held_out(loaded: Traceable, task: Task, own: UserText | bool) -> tuple[str | None, Sequence[Tensor | None]]:
    """What to measure the loss on, and its name. None stands for the example."""
    if isinstance(own, UserText):
        return f"the end of {own.name}", own.tokens.held_out
    if not loaded.tokenizer or task.name not in (*CAUSAL, EMBEDDING):
        return None, [None]
    texts = re.split(r"(?<=\.)\s+", SAMPLE) if task.name == EMBEDDING else [SAMPLE]
    name = f"{len(texts)} English sentences" if texts[1:] else "English"
    return name, [torch.tensor([loaded.tokenizer.encode(each)[: loaded.dynamic[0][1].max]]) for each in texts]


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
    copied = CachedLanguageModel(module.model, State(context), module.convention)
    copied.state = State(context)
    return copied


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
    if isinstance(module, Decoder):  # A text serves as the source, and as the answer.
        source, answer = (loaded.earlier[ENCODE].example[0], loaded.example[0]) if ids is None else (ids, ids)
        return lambda: module.model(source, decoder_input_ids=answer, use_cache=False).logits
    inputs = loaded.example if ids is None else (ids, torch.ones_like(ids), torch.zeros_like(ids))
    return functools.partial(module, *inputs[: len(loaded.example)])


@torch.no_grad()
def _written(loaded: Traceable, count: int, length: int, progress: Progress = silent) -> Tensor:
    """Passages drawn from the model's own distribution. Each starts with a random token, so that they differ."""
    assert isinstance(loaded.module, CachedLanguageModel)
    reader, seeded = _reader(loaded.module, length), torch.Generator().manual_seed(0)
    known = len(reader.model.get_input_embeddings().weight)
    before = corpus.marks(loaded.tokenizer)[0][: length - 1] if loaded.tokenizer else []
    ids = torch.randint(known, (count, length), generator=seeded)
    ids[:, : len(before)] = torch.tensor(before)
    start = 0
    with WideMatmuls():
        for end in range(len(before) + 1, length):
            progress("Writing text to calibrate on", end / length)
            logits = reader.logits(ids[:, start:end], torch.arange(start, end), keep=1)[:, 0, :known]
            below = logits.float().softmax(-1).cumsum(-1)  # torch.multinomial draws a number for every token.
            drawn = torch.searchsorted(below, torch.rand(count, 1, generator=seeded) * below[:, -1:])
            ids[:, end], start = drawn[:, 0].clamp(max=logits.shape[1] - 1), end
    return ids
