"""Distill a draft head from a model, within a time budget, and measure it on answers that it was not trained on."""

import copy
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.drafting.distilled import DistilledHead
from pomona.frontends.hub.drafting.sampling import Sampler, Samples, Template
from pomona.frontends.progress import Progress
from pomona.frontends.quantization.packed_tensor import PackedTensor

# The work for each minute of the budget. For 135M parameters, one core with bfloat16 instructions needs 40 seconds.
_TOKENS_A_MINUTE, _STEPS_A_MINUTE = 16384, 50
_WRITING_SHARE = 0.6  # Of the budget, at most.
_TEXT_LENGTH, _LEAST_LENGTH, _TEXTS_A_BATCH, _HELD_OUT = 160, 24, 256, 32
_MOST_BYTES = 2**31  # Of all hidden states, and of one batch's KV cache.
_SIZE_SHARE, _VOCABULARY_SHARE = 0.048, 0.37  # Of the model's parameters, and of the head's.
_MULTIPLE = 128  # Of the head's sizes, so that they divide into groups for quantization.
# The chains of a batch that go on to each draft token. A later token is reached less often, and so counts for less.
_CHAINS = (1024, 512, 256, 128)
_LEARNING_RATE, _VECTOR_RATE, _WEIGHT_DECAY, _WARMUP = 0.04, 0.01, 0.05, 10
_TEMPERATURE = 0.5  # Of the labels. A draft is the likeliest token, so the rest of the distribution matters less.
_REPEAT = 8  # An answer is measured up to its first repeated run of so many tokens, since a loop is easy to draft.


@dataclass(frozen=True)
class Distilled:
    head: DistilledHead
    tokens: int  # That it was trained on.
    tokens_per_pass: float | None
    is_cut_short: bool  # By the clock. Otherwise the same model and options give the same head.


def distill(
    model: Pretrained, template: Template, text: Sequence[int], context: int, minutes: float, progress: Progress
) -> Distilled:
    """`model` has to use transformers' own cache. `text` is the user's, and the model writes the rest."""
    start, seconds = time.monotonic(), 60 * minutes
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    layers = (count // 2, count * 4 // 5, -1)  # The last layer's state has lost much of what comes after its token.
    length = min(_TEXT_LENGTH, context - len(template.opening))
    if length < _LEAST_LENGTH:
        raise PomonaError(f"It needs a --max-context of at least {len(template.opening) + _LEAST_LENGTH}.")
    passages = (text[at : at + length] for at in range(0, len(text), length))
    sampler = Sampler(model, template, layers, length, passages)
    wanted = int(_TOKENS_A_MINUTE * minutes) // length
    samples, is_whole = _written(sampler, wanted, start + _WRITING_SHARE * seconds, progress)
    held_out = min(_HELD_OUT, len(samples) // 4)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        head = _new_head(model, layers, samples[held_out:]).to(model.device)
        steps = max(round(_STEPS_A_MINUTE * minutes), _WARMUP)
        is_whole &= _train(head, model, samples[held_out:], steps, start + seconds, progress)
    measured = _tokens_per_pass(head, model, samples[:held_out])
    return Distilled(head.cpu().eval(), samples[held_out:].tokens.numel(), measured, not is_whole)


def on_fastest_device(model: Pretrained) -> Pretrained:
    """A copy, which shares the weights that are already there in the right dtype."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    has_bfloat16 = device.type != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16")
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    moved = {
        id(weight): nn.Parameter(weight.detach().to(device, dtype), requires_grad=False)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, moved).to(device)


def _written(sampler: Sampler, wanted: int, deadline: float, progress: Progress) -> tuple[Samples, bool]:
    """Also whether there was time for all. The first texts have greedy answers, to measure on."""
    config = sampler.model.config.get_text_config(decoder=True)
    layer_bytes = 2 * config.hidden_size * sampler.length
    wanted = max(min(wanted, _MOST_BYTES // (layer_bytes * len(sampler.layers))), 4)
    size = max(min(wanted, _TEXTS_A_BATCH, _MOST_BYTES // (layer_bytes * config.num_hidden_layers)), 4)
    parts, batches = list[Samples](), wanted // size
    for done in range(batches):
        since, columns = time.monotonic(), []
        for column in sampler.steps(size, 0 if parts else min(_HELD_OUT, size // 4)):
            columns.append(column)
            progress("Writing text to distill a draft head on", (done + len(columns) / sampler.length) / batches)
            if not parts and len(columns) >= _LEAST_LENGTH and time.monotonic() > deadline:
                return Samples.joined(columns, 1), False
        parts.append(Samples.joined(columns, 1))
        if 2 * time.monotonic() - since > deadline:
            break
    return Samples.joined(parts, 0), len(parts) == batches


def _new_head(model: Pretrained, layers: Sequence[int], samples: Samples) -> DistilledHead:
    output, embedded = model.get_output_embeddings(), model.get_input_embeddings().weight.shape[1]
    known, width = output.weight.shape
    budget = int(_SIZE_SHARE * model.num_parameters()) // width  # In rows of that width.
    counts = torch.bincount(samples.tokens[samples.is_answer.roll(1, 1)], minlength=known)
    rows = min(max(round(_VOCABULARY_SHARE * budget / _MULTIPLE), 2) * _MULTIPLE, max(int(counts.count_nonzero()), 2))
    vocabulary = counts.argsort(descending=True, stable=True)[:rows]
    inner = (budget - rows - (len(layers) + 1) * width - embedded) // 3
    inner = max(min(inner, 3 * width) // _MULTIPLE, 1) * _MULTIPLE
    chosen = output.weight[vocabulary]
    chosen = chosen.unpacked() if isinstance(chosen, PackedTensor) else chosen
    head = DistilledHead(layers, vocabulary, chosen.float(), embedded, inner)
    nn.init.constant_(head.norm.weight, float(samples.hidden[:_HELD_OUT, :, -width:].float().square().mean().sqrt()))
    return head


class _InPlaceOfBfloat16(TorchFunctionMode):
    """Muon always orthogonalizes in bfloat16, which takes 30 times as long on a CPU with no instructions for it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"dtype": self._dtype} if kwargs.get("dtype") == torch.bfloat16 else kwargs))


def _train(
    head: DistilledHead, model: Pretrained, samples: Samples, steps: int, deadline: float, progress: Progress
) -> bool:
    """Return whether there was time for all steps. If not, the learning rate still ends at 0."""
    weights = [each for each in head.parameters() if each.requires_grad]
    optimizers = {  # Muon needs about half as many steps as Adam.
        torch.optim.Muon([x for x in weights if x.ndim == 2], momentum=0.9, weight_decay=_WEIGHT_DECAY): _LEARNING_RATE,
        torch.optim.AdamW([x for x in weights if x.ndim == 1], weight_decay=0): _VECTOR_RATE,
    }
    spread = float(samples.hidden[:_HELD_OUT, :, -head.output.in_features :].float().var((0, 1)).mean())
    start, is_whole = time.monotonic(), True
    for step, starts in enumerate(itertools.islice(_batches(samples), steps)):
        late = 2 * (time.monotonic() - start) / max(deadline - start, 1e-3) - 1 if step >= _WARMUP else 0
        is_whole &= late <= step / steps
        if (done := max(step / steps, late)) >= 1:
            break
        progress("Training the draft head", done)
        _loss(head, model, samples, starts, spread).backward()
        for optimizer, rate in optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / _WARMUP, 1 - done)
            with _InPlaceOfBfloat16(model.dtype):
                optimizer.step()
            optimizer.zero_grad()
    return is_whole


def _batches(samples: Samples) -> Iterator[Tensor]:
    """Where chains start, among all positions of all texts in a row. The model's prompts are never drafted."""
    places = torch.arange(samples.tokens.numel()).view_as(samples.tokens)[:, : -len(_CHAINS)]
    answers = places[samples.is_answer[:, 1 : 1 - len(_CHAINS)]]
    places = answers if len(answers) else places.flatten()
    while True:
        order = places[torch.randperm(len(places))]
        yield from order[: max(len(order) // _CHAINS[0], 1) * _CHAINS[0]].split(_CHAINS[0])


def _loss(head: DistilledHead, model: Pretrained, samples: Samples, starts: Tensor, spread: float) -> Tensor:
    """The cross-entropy with the model's distribution, and the error of the predicted hidden state."""
    tokens, hidden, device = samples.tokens.flatten(), samples.hidden.flatten(0, 1), model.device
    places = [starts[:count] + ahead for ahead, count in enumerate(_CHAINS, 1)]
    with torch.autocast(device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
        states = [head.start(hidden[starts].to(device, model.dtype))]
        for each in places:
            states.append(head.step(states[-1][: len(each)], model.get_input_embeddings()(tokens[each].to(device))))
        predicted = head.norm(torch.cat(states[1:]).float())
        actual = hidden[torch.cat(places), -predicted.shape[1] :].to(device, model.dtype)
        with torch.no_grad():  # The cross-entropy's gradient is known, which saves several passes over the logits.
            error = head.output(predicted).softmax(-1) - (head.output(actual) / _TEMPERATURE).softmax(-1)
            gradient = error @ head.output.weight
    return (predicted * gradient).sum(-1).mean() + functional.mse_loss(predicted, actual.float()) / spread


@torch.no_grad()
def _tokens_per_pass(head: DistilledHead, model: Pretrained, samples: Samples) -> float | None:
    """If each draft were verified whole, in the first answer of each text. None if there is no answer."""
    tokens = samples.tokens.to(model.device)
    state, hits = head.start(samples.hidden.to(model.device).float()), []
    for ahead in range(1, head.length + 1):
        state = head.step(state, model.get_input_embeddings()(tokens.roll(-ahead, 1)).float())
        hits.append(head.vocabulary[head.output(head.norm(state)).argmax(-1)] == tokens.roll(-ahead - 1, 1))
    accepted, made, passes = torch.stack(hits, -1).cumprod(-1).sum(-1).tolist(), 0, 0
    for text, is_answer, runs in zip(tokens.tolist(), samples.is_answer[:, :-1].tolist(), accepted, strict=True):
        # The prefill gives an answer's first token, so the first draft starts from the position before that token.
        first = at = is_answer.index(True) if True in is_answer else len(is_answer)
        answer = text[first + 1 :][: len(list(itertools.takewhile(bool, is_answer[first:])))]
        end = first + before_repeat(answer) - 1
        while at < end:
            at, passes = at + runs[at] + 1, passes + 1
        made += max(end - first, 0)
    return made / passes if passes else None


def before_repeat(tokens: Sequence[int]) -> int:
    """How many tokens come before the first run that has occurred already."""
    seen = set()
    for start in range(len(tokens) - _REPEAT + 1):
        if (run := tuple(tokens[start : start + _REPEAT])) in seen:
            return start
        seen.add(run)
    return len(tokens)
