"""A language model's state, with the tokens that it holds, so that a text is read only from where it is new."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch

from pomona.compile_specs.task import ENCODE, SCORE, UNROLLED, Decoding
from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.runtime_bridge.queued import Choice, Queued
from pomona.tasks.agreement import Agreement

_CHUNK = 512  # It bounds a call's activations, and is enough to keep a GPU busy.
_FEW_SIZES = (1, 4, 16, 64, 256)
_NOT_FINITE = "The model's logits are not finite. Export it with a wider dtype."


def shared_length(first: list[int], second: list[int]) -> int:
    """Of the prefix that both have."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place in range(length) if first[place] != second[place])


@dataclass
class _State:
    model: Model
    tokens: list[int] = field(default_factory=list)
    last_start: int = 0
    furthest: int = 0

    def copy(self) -> "_State":
        return replace(self, model=self.model.fork(), tokens=[*self.tokens])

    def inputs(self, ids: list[int], start: int) -> list[torch.Tensor]:
        """For a call that reads `ids`, which count as held from now on."""
        stop = start + len(ids)
        self.tokens[start:] = ids
        self.last_start, self.furthest = start, max(self.furthest, stop) if start else stop
        return [torch.from_numpy(np.array([ids], np.int64)), torch.from_numpy(np.arange(start, stop, dtype=np.int64))]

    def start_for(self, tokens: list[int], decoding: Decoding) -> int:
        """The latest position from which it can read `tokens`. The last one is always read, for its logits."""
        shared = min(shared_length(self.tokens, tokens), len(tokens) - 1)
        places = (len(self.tokens), self.last_start) if decoding.is_recurrent else (shared,)
        has_wrapped = decoding.ring is not None and self.furthest > decoding.ring
        earliest = self.furthest - decoding.rollback if has_wrapped else 0
        return max((place for place in places if earliest <= place <= shared), default=0)


class Decoder:
    """It works on a fork of the model, so nothing else can change its state. One thread uses it at a time."""

    def __init__(self, model: Model, decoding: Decoding) -> None:
        self.decoding, self.passes = decoding, 0
        self._sizes = call_sizes(model, decoding)
        self._scored = call_sizes(model, replace(decoding, method=SCORE)) if SCORE in model.methods else ()
        self._state = _State(model.fork())
        self._kept: _State | None = None
        self.agreement = Agreement(model.ranks)
        self.can_run_ahead = model.can_queue(decoding.method)
        unrolled = model.signature(UNROLLED) if UNROLLED in model.methods else None
        self.tokens_per_call = cast(int, unrolled.outputs[0].shape[1]) if unrolled else 1

    @property
    def model(self) -> Model:
        """For the methods that use no state."""
        return self._state.model

    def encode(self, *source: torch.Tensor) -> None:
        """Have an encoder-decoder read a source. No text that it has read before still holds."""
        self._state, self._kept = _State(self._state.model), None
        with self._afresh_if_it_fails():
            self._state.model.run(ENCODE, *source)
        self.passes += 1

    def reusable(self, tokens: list[int]) -> int:
        """How many of `tokens` need not be read again."""
        return max(state.start_for(tokens, self.decoding) for state in (self._state, self._kept) if state)

    def read(self, tokens: list[int], keep: int = 0) -> np.ndarray:
        """The logits that follow `tokens`, which are a whole text. What else the state holds is rolled back.

        With `keep`, a later text can start from that many tokens, however far this one goes on. That takes a copy of
        the state, which only sliding and recurrent layers need.
        """
        start = self._state.start_for(tokens, self.decoding)
        if self._kept and (later := self._kept.start_for(tokens, self.decoding)) > start:
            self._state, start = self._kept.copy(), later
        # With the last kept token as a call of its own, the copy also serves a text that differs in that token.
        stops = sorted({keep - self.decoding.is_recurrent, keep, len(tokens)})
        with self._afresh_if_it_fails():
            for stop in (each for each in stops if each > start):
                for piece in pieces(start, stop, self._sizes):
                    logits = self._call(self.decoding.method, tokens[piece.start : piece.stop], piece.start)
                start = stop
                if stop == keep:
                    self._kept = self._state.copy()
        return logits[-1]

    @functools.cached_property
    def draft_lengths(self) -> list[int]:
        """Those that `score` takes. They are few, so that the time of each is soon known."""
        return [size - 1 for size in (2, 4, 8, 16) if size in self._scored]

    def score(self, tokens: list[int], draft: list[int]) -> np.ndarray:
        """The logits that follow `tokens`, and then those that follow each token of the draft, from one pass."""
        start = self._state.start_for(tokens, self.decoding)
        if len(tokens) - start + len(draft) not in self._scored:  # A recurrent model reads again what it has accepted.
            start = len(tokens) - 1
            self.read(tokens[:start])
        with self._afresh_if_it_fails():
            return self._call(SCORE, tokens[start:] + draft, start)[-len(draft) - 1 :]

    def unroll(self, tokens: list[int]) -> tuple[np.ndarray, list[int]]:
        """As `score`, for a draft that the model makes on the way, of its likeliest tokens. Also return that draft."""
        start = self._before_the_last(tokens)
        with self._afresh_if_it_fails():
            logits, guesses = self._state.model.run(UNROLLED, *self._state.inputs(tokens[start:], start))
            self._state.inputs(draft := guesses[0].tolist(), start + 1)
            self.passes += self.tokens_per_call
            return _finite_rows(logits), draft

    def _before_the_last(self, tokens: list[int]) -> int:
        """The position of the last token, once the state can go on from there."""
        start = len(tokens) - 1
        if self._state.start_for(tokens, self.decoding) < start:
            self.read(tokens[:start])
        return start

    def run_ahead(
        self, tokens: list[int], choice: Callable[[], Choice], goes_on: Callable[[], bool]
    ) -> Generator[int, None, None]:
        """The tokens that follow, as the device chooses them. Each pass is queued before the last one's token is read.

        `goes_on` says whether another token is wanted after the one that is due.
        """
        start = self._before_the_last(tokens)
        due: Queued | None = None
        try:
            with self._afresh_if_it_fails():
                due = self._queue(tokens[-1], start, None, choice())
            while due:
                with self._afresh_if_it_fails():
                    start += 1
                    last, due = due, self._queue(0, start, due, choice()) if goes_on() else None
                    if (token := last.token()) < 0:
                        raise PomonaError(_NOT_FINITE)
                self._state.tokens[start:] = [token] if due else []
                yield token
        finally:
            if due:  # The answer has ended, so a failure of this pass concerns only the state.
                with suppress(PomonaError), self._afresh_if_it_fails():
                    due.token()

    def _queue(self, token: int, position: int, earlier: Queued | None, choice: Choice) -> Queued:
        self.passes += 1
        return self._state.model.queue(self.decoding.method, self._state.inputs([token], position), earlier, choice)

    @contextmanager
    def _afresh_if_it_fails(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Who knows what the state holds now?
            self._state, self._kept = _State(self._state.model), None
            self._state.model.reset()
            raise

    def _call(self, method: str, ids: list[int], start: int) -> np.ndarray:
        logits = self._state.model.run(method, *self._state.inputs(ids, start))
        self.passes += 1
        return _finite_rows(logits)


def _finite_rows(logits: torch.Tensor) -> np.ndarray:
    rows = logits.float().numpy().reshape(-1, logits.shape[-1])
    if not np.isfinite(rows.max()):
        raise PomonaError(_NOT_FINITE)
    return rows


class Lender:
    """Keeps a decoder from one answer to the next. An answer that overlaps another gets a new one."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._idle: list[Decoder] = []

    @contextmanager
    def lend(self, model: Model) -> Iterator[Decoder]:
        try:
            decoder = self._idle.pop()  # In one step, which no other thread can come between.
        except IndexError:
            decoder = Decoder(model, self._decoding)
        try:
            yield decoder
        finally:
            self._idle[:] = [decoder]


def call_sizes(model: Model, decoding: Decoding) -> Sequence[int]:
    """How many tokens a call should have, in rising order. Core AI specializes for each new shape."""
    signature = model.signature(decoding.method)
    if not model.placements or not signature or not signature.symbols:
        most = signature.symbols[0].max if signature and signature.symbols else _CHUNK
        return range(1, min(decoding.chunk, _CHUNK, most) + 1)
    listed = model.listed_sizes.get(signature.symbols[0].name)
    return sorted(listed or (size for size in _FEW_SIZES if size <= min(decoding.chunk, signature.symbols[0].max)))


def pieces(start: int, stop: int, sizes: Sequence[int]) -> Iterator[range]:
    """The positions from `start` to `stop`, cut into calls of those sizes, the largest first."""
    while start < stop:
        size = sizes[place - 1] if (place := bisect_right(sizes, stop - start)) else stop - start
        yield range(start, start + size)
        start += size
