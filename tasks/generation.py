"""Generate tokens and text with an exported language model."""

import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tokenizers.decoders import DecodeStream

from pomona.compile_specs.signature import Signature
from pomona.compile_specs.tokenizer import METHOD, Tokenizer
from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model

_FEW_SIZES = (1, 4, 16, 64, 256)


@dataclass(frozen=True)
class Sampling:
    """At a temperature of 0 the likeliest token is taken. A `top_k` of 0 keeps all."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < np.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise PomonaError("The temperature and top-k must be 0 or more, and top-p above 0 and at most 1.")
        if not 0 < self.repetition_penalty < np.inf:
            raise PomonaError(f"The repetition penalty must be above 0, not {self.repetition_penalty}.")

    def choose(self, logits: np.ndarray, seen: list[int], random: np.random.Generator) -> int:
        """It changes `logits`. NumPy has no threads to wake, which would cost more than all of this."""
        if self.repetition_penalty != 1:
            old = logits[seen]
            logits[seen] = np.where(old > 0, old / self.repetition_penalty, old * self.repetition_penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise PomonaError("The model's logits are not finite. Export it with a wider dtype.")
        if self.temperature < 1e-6:
            return best
        scores = (logits - logits[best]) / np.float32(self.temperature)
        # Below this a token is never drawn in practice, and its weight would be a slow subnormal number.
        least = -30.0
        if 0 < self.top_k < len(scores):
            least = max(least, np.partition(scores, -self.top_k)[-self.top_k])
        tokens = np.flatnonzero(scores >= least)
        weights = np.exp(scores[tokens])
        if self.top_p < 1:
            rising = np.sort(weights)
            totals = rising.cumsum(dtype=np.float64)
            kept = weights >= rising[min(totals.searchsorted((1 - self.top_p) * totals[-1], "right"), len(rising) - 1)]
            tokens, weights = tokens[kept], weights[kept]
        totals = weights.cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(random.random() * totals[-1])])


GREEDY = Sampling()


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]
    prompt_tokens: int
    stopped_by: str  # "stop token", "max tokens" or "end of context".
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None


def context_length(signature: Signature | None) -> int | None:
    """How many tokens a language model's cache holds. None for any other model."""
    if signature and [slot.name for slot in signature.inputs] == ["input_ids", "cache_position"] and signature.symbols:
        return signature.symbols[0].max
    return None


def call_sizes(model: Model) -> Sequence[int] | None:
    """How many tokens a call should have, or None for any number. Core AI specializes for each new shape."""
    signature = model.signature()
    if not model.placements or not signature or not signature.symbols:
        return None
    length = signature.symbols[0]
    return model.listed_sizes.get(length.name) or [size for size in _FEW_SIZES if size <= length.max]


def pieces(start: int, stop: int, sizes: Sequence[int] | None) -> Iterator[range]:
    """The positions from `start` to `stop`, cut into calls of those sizes, the largest first."""
    while start < stop:
        size = max((each for each in sizes or () if each <= stop - start), default=stop - start)
        yield range(start, start + size)
        start += size


def generate_tokens(
    model: Model,
    prompt: Sequence[int],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    stop_ids: Collection[int] = (),
    context: int | None = None,
) -> Iterator[int]:
    """Yield new tokens, up to and with a stop token, or until `max_tokens` or the end of the context."""
    context = context or _context(model)
    if not 0 < len(prompt) < context:
        raise PomonaError(
            f"The prompt has {len(prompt)} tokens, and {model.path} takes from 1 to {context - 1}."
            + (" Export it with a larger --max-context." if prompt else "")
        )
    seen, start, random = list(prompt), 0, np.random.default_rng(sampling.seed)
    sizes = call_sizes(model)
    for _ in range(min(max_tokens, context - len(prompt))):
        for piece in pieces(start, len(seen), sizes):
            ids, positions = np.array([seen[piece.start : piece.stop]], np.int64), np.array(piece, np.int64)
            logits = model(torch.from_numpy(ids), torch.from_numpy(positions)).float().numpy()
        token, start = sampling.choose(logits.reshape(-1, logits.shape[-1])[-1], seen, random), len(seen)
        yield token
        if token in stop_ids:
            return
        seen.append(token)


def generate(
    model: Model,
    prompt: str,
    max_tokens: int,
    sampling: Sampling = GREEDY,
    *,
    system: str | None = None,
    chat: bool = True,
    write: Callable[[str], object] = len,
    context: int | None = None,
) -> Generation:
    """Answer `prompt` through the chat template, or else continue it. `write` gets the text as it comes.

    `context` is for a file whose signature does not say how many tokens it holds.
    """
    context = context or _context(model)
    if re.search("[\ud800-\udfff]", prompt + (system or "")):  # How Python holds an argument's stray bytes.
        raise PomonaError("The prompt or the system message is not UTF-8 text.")
    if METHOD not in model.methods:
        raise PomonaError(f"{model.path} has no tokenizer. Export it from a Hugging Face model that has one.")
    tokenizer = Tokenizer.from_tensor(model.run(METHOD))
    if chat and tokenizer.chat_template:
        opening = [{"role": "system", "content": system}] if system is not None else []
        ids = tokenizer.encode_chat([*opening, {"role": "user", "content": prompt}])
    elif system is not None:
        raise PomonaError("A system message needs the chat template, and this model has none or it is turned off.")
    else:
        ids = tokenizer.encode(prompt)
    stream, backend = DecodeStream(skip_special_tokens=True), tokenizer.backend
    tokens, shown, times = [], "", [time.perf_counter()]
    for token in generate_tokens(model, ids, max_tokens, sampling, tokenizer.stop_ids, context):
        times.append(time.perf_counter())
        tokens.append(token)
        if piece := stream.step(backend, token):
            write(piece)
            shown += piece
    text = backend.decode(tokens)
    if text.startswith(shown):  # The stream holds back a character that is not yet whole.
        write(text[len(shown) :])
    reason = "max tokens" if len(tokens) == max_tokens else "end of context"
    decode = (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None
    reason = "stop token" if tokens[-1] in tokenizer.stop_ids else reason
    return Generation(text, tokens, len(ids), reason, len(ids) / (times[1] - times[0]), decode)


def _context(model: Model) -> int:
    context = context_length(model.signature())
    if context is None:
        raise PomonaError(f"{model.path} is not a language model, whose forward takes input_ids and cache_position.")
    return context
