"""Generate text with an exported language model: the one loop, and `generate` and `stream` on top of it."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import TypedDict, Unpack, cast

import numpy as np

from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.decoder import Decoder
from pomona.tasks.drafts import Drafter, Lookup, SmallerModel
from pomona.tasks.language import Language, Prompt
from pomona.tasks.passes import Passes
from pomona.tasks.sampling import Sampling
from pomona.tasks.seq2seq.audio import Audio
from pomona.tasks.seq2seq.sources import Source, source_of
from pomona.tasks.text import Transcript

MAX_TOKENS = 256


class Options(TypedDict, total=False):
    """None, or no entry, leaves an option at its default, which for sampling is the model's own setting."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    speculate: bool | None  # Whether to guess tokens ahead, which changes none of them. True by default.
    draft: Model | None  # A smaller model that makes the guesses, in place of the text so far.


@dataclass(frozen=True)
class Generation:
    text: str  # Without special tokens or the stop string. Empty if the file has no tokenizer.
    tokens: list[int]  # With those that stopped it.
    prompt_tokens: int
    reused_tokens: int  # Those of the prompt that the state already held.
    passes: int  # Over the weights, for the prompt too.
    stopped_by: str  # "stop token", "stop string", "max tokens" or "end of context".
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None

    def __str__(self) -> str:
        return self.text


class Request:
    """A prompt and its options, checked, so that a fault in them shows before anything runs."""

    def __init__(self, language: Language, prompt: Prompt | Audio | Source, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise PomonaError(f"There is no option {min(unknown)!r}. There are {', '.join(Options.__annotations__)}.")
        asked = {name: value for name, value in options.items() if value is not None}
        most, stop = asked.pop("max_tokens", MAX_TOKENS), asked.pop("stop", ())
        if not isinstance(most, int | np.integer) or most < 1:
            raise PomonaError(f"max_tokens must be a whole number of 1 or more, not {most!r}.")
        stops = stop if isinstance(stop, list | tuple | set) else [stop]
        self.stops = [each for each in stops if isinstance(each, str) and each]
        if len(self.stops) < len(stops):
            raise PomonaError(f"stop must be a text that is not empty, or a list of those, not {stop!r}.")
        self.speculate, draft = asked.pop("speculate", True), asked.pop("draft", None)
        if not isinstance(self.speculate, bool):
            raise PomonaError(f"speculate must be True or False, not {self.speculate!r}.")
        self.draft = None if draft is None else _draft_for(language, draft)
        self.costs = language.costs[self.draft.path if self.draft else None]
        self.tokenizer = language.require_tokenizer() if self.stops else language.tokenizer
        self.max_tokens, self.sampling = int(most), Sampling.of(language.decoding.sampling, asked)
        # An encoder-decoder's prompt is its source, which also says how the answer starts, and what it may hold.
        self.source = source_of(language, prompt) if language.encoding else None
        self.prompt, self.lasting = ([], 0) if self.source else language.encode(cast(Prompt, prompt))

    def tokens(self, decoder: Decoder) -> Generator[int, None, None]:
        """The new tokens, up to and with a stop token, or until `max_tokens` or the end of the context."""
        if self.source:
            self.prompt = self.source.open(decoder)
        decoding, text = decoder.decoding, [*self.prompt]
        end = min(len(text) + self.max_tokens, decoding.context)
        forgets = decoding.is_recurrent or (decoding.ring is not None and end > decoding.ring)
        decoder.agreement.require_same(text, end, sorted(self.stops), self.speculate, bool(self.draft))
        logits = decoder.read(text, self.lasting if forgets else 0)
        rule = self.source.restrict if self.source and self.source.has_rules else None
        with (
            self._drafter(end, len(logits)) as drafter,
            closing(Passes(decoder, self.sampling, drafter, self.costs, text, end, rule).tokens(logits)) as chosen,
        ):
            for token, guess in chosen:
                text.append(token)
                yield token
                if token in decoding.stop_ids or len(text) == end:
                    return
                if drafter:
                    drafter.note(text, guess)

    @contextmanager
    def _drafter(self, end: int, vocabulary: int) -> Iterator[Drafter | None]:
        if self.speculate and self.draft:
            with Language.of(self.draft).lender.lend(self.draft) as decoder:
                yield SmallerModel(decoder, vocabulary)
        else:
            yield Lookup(self.prompt, end) if self.speculate else None


def _draft_for(language: Language, draft: object) -> Model:
    if not isinstance(draft, Model):
        raise PomonaError(f"draft must be the result of pomona.load(), not {type(draft).__name__}.")
    if language.encoding or Language.of(draft).encoding:
        raise PomonaError("An encoder-decoder model neither takes nor makes drafts.")
    if draft.ranks > 1:
        raise PomonaError(f"{draft.path} has shards, so it cannot draft. Give each rank a whole copy of it.")
    own, other = language.tokenizer, Language.of(draft).tokenizer
    if own and other and own.backend.get_vocab(False) != other.backend.get_vocab(False):
        raise PomonaError(f"{draft.path} cannot draft for {language.path}, because their tokenizers differ.")
    return draft


class Stream(Iterator[str]):
    """An answer's text, piece by piece. Once it has ended, `result` has the whole `Generation`."""

    def __init__(
        self, request: Request, decoder: AbstractContextManager[Decoder], on_text: Callable[[str], object] = len
    ) -> None:
        """`on_text` gets all the text so far, whenever there is a new token."""
        self.result: Generation | None = None
        self._pieces = _answer(request, decoder, on_text)

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as ended:
            self.result = self.result or ended.value
            raise

    def close(self) -> None:
        self._pieces.close()

    def finish(self, write: Callable[[str], object] = len) -> Generation:
        """Run to the end. `write` gets each piece."""
        for piece in self:
            write(piece)
        if self.result is None:
            raise PomonaError("The stream was closed before its end.")
        return self.result


def _answer(
    request: Request, lent: AbstractContextManager[Decoder], on_text: Callable[[str], object]
) -> Generator[str, None, Generation]:
    transcript, tokens, seconds = Transcript(request.tokenizer, request.stops), [], []
    with lent as decoder:
        reused = 0 if request.source else decoder.reusable(request.prompt)
        earlier, since = decoder.passes, time.perf_counter()
        with closing(request.tokens(decoder)) as chosen:  # It has to end before another answer gets the decoder.
            for token in chosen:
                seconds.append(time.perf_counter() - since)
                tokens.append(token)
                since, piece = time.perf_counter(), transcript.add(token)
                on_text(transcript.text)
                if piece:
                    paused = time.perf_counter()
                    yield piece
                    since += time.perf_counter() - paused  # The time that the caller takes is not the model's.
                if transcript.has_stopped:
                    break
        passes, stop_ids = decoder.passes - earlier, decoder.decoding.stop_ids
    if piece := transcript.finish(tokens):
        on_text(transcript.text)
        yield piece
    if transcript.has_stopped:
        reason = "stop string"
    elif tokens[-1] in stop_ids and not (request.source and request.source.was_cut):
        reason = "stop token"
    else:
        reason = "max tokens" if len(tokens) == request.max_tokens else "end of context"
    count = request.source.length if request.source else len(request.prompt)
    rates = (count - reused) / seconds[0], (len(tokens) - 1) / sum(seconds[1:]) if seconds[1:] else None
    return Generation(transcript.text, tokens, count, reused, passes, reason, *rates)


def stream(model: Model, prompt: Prompt | Audio, **options: Unpack[Options]) -> Stream:
    """The text of `generate`, piece by piece."""
    language = Language.of(model)
    return Stream(Request(language, prompt, options), language.lender.lend(model))


def generate(model: Model, prompt: Prompt | Audio, **options: Unpack[Options]) -> Generation:
    """Continue a text or a list of token ids, or answer a list of messages through the model's chat template.

    An encoder-decoder answers its prompt, which for Whisper is one window of audio.

    It has a state of its own, apart from the model's, and reads only what that does not hold from the last call.
    """
    return stream(model, prompt, **options).finish()


def generate_tokens(model: Model, prompt: Prompt, max_tokens: int) -> Generator[int, None, None]:
    """The tokens of `generate` as they come, with the likeliest taken each time, and one pass for each."""
    language = Language.of(model)
    request = Request(
        language, prompt, {"max_tokens": max_tokens, "temperature": 0, "repetition_penalty": 1, "speculate": False}
    )
    with language.lender.lend(model) as decoder:
        yield from request.tokens(decoder)
