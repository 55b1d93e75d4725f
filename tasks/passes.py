"""Which pass over the weights comes next: one with a draft, or plain ones, queued ahead where they can be."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np

from pomona.tasks.decoder import Decoder
from pomona.tasks.drafts import UNROLLING, Chance, Costs, Drafter
from pomona.tasks.sampling import Sampling


class Passes:
    """Whoever takes a token appends it to `text` before taking the next, and stops at `end` at the latest."""

    def __init__(
        self,
        decoder: Decoder,
        sampling: Sampling,
        drafter: Drafter | None,
        costs: Costs,
        text: list[int],
        end: int,
        rule: Callable[[np.ndarray, list[int], int], None] | None = None,
    ) -> None:
        """`rule` rules tokens out of the logits that follow a text, so with one the host has to choose."""
        self._rule = rule
        self._decoder, self._sampling, self._costs, self._text, self._end = decoder, sampling, costs, text, end
        self._drafter = drafter if decoder.draft_lengths else None
        self._unrolled = decoder.tokens_per_call if drafter else 1
        self._likeliest = Chance(0.9)  # That the token which is drawn is the likeliest.
        self._random = np.random.default_rng(sampling.seed)
        self._agreed = decoder.agreement.on
        self._unshared: list[tuple[int, int]] = []  # Each pass's draft length and nanoseconds.

    def tokens(self, logits: np.ndarray) -> Generator[tuple[int, int | None], None, None]:
        """From the `logits` that follow the text: each token, with what a draft had guessed for it."""
        yield from self._drawn(logits[None], [])
        while True:
            length, since = self._draft_length(), time.perf_counter_ns()
            if not length and self._decoder.can_run_ahead and not self._rule:
                yield from self._ahead()
                continue
            if length == UNROLLING:
                rows, draft = self._decoder.unroll(self._text)
            else:
                draft = self._agreed(self._drafter.draft(self._text, length)) if self._drafter else []
                rows = self._decoder.score(self._text, draft) if draft else self._decoder.read(self._text)[None]
            self._note(length, since)
            for token, guess in self._drawn(rows, draft):
                yield token, None if length == UNROLLING else guess  # A drafter learns from its own guesses.

    def _drawn(self, rows: np.ndarray, draft: list[int]) -> Iterator[tuple[int, int | None]]:
        """Each token is drawn from the model's own logits, as it would be with no draft, and then compared."""
        for logits, guess in zip(rows, [*draft, None], strict=True):
            likeliest = logits.argmax() if self._unrolled > 1 else None
            if self._rule:
                self._rule(logits, self._text, self._end)
            [token] = self._agreed([self._sampling.choose(logits, self._text, self._random)])
            self._likeliest.note(token == likeliest)
            yield token, guess
            if token != guess:
                return

    def _ahead(self) -> Iterator[tuple[int, None]]:
        """Until a draft would pay."""
        tokens = self._decoder.run_ahead(
            self._text,
            lambda: self._sampling.for_device(self._text, self._random),
            lambda: len(self._text) + 1 < self._end and not self._draft_length(),
        )
        with closing(tokens):
            since = time.perf_counter_ns()
            for token in tokens:
                self._note(0, since, is_ahead=True)
                yield token, None
                since = time.perf_counter_ns()

    def _note(self, length: int, since: int, is_ahead: bool = False) -> None:
        """All ranks go by the clock of rank 0, and so draft alike. To ask it would wait for a pass that is ahead."""
        self._unshared.append((length, time.perf_counter_ns() - since))
        if self._decoder.agreement.ranks == 1 or (self._drafter and not is_ahead):
            lengths, times = zip(*self._unshared, strict=True)
            for each, nanoseconds in zip(lengths, self._agreed([*times]), strict=True):
                self._costs.note(each, nanoseconds / 1e9)
            self._unshared.clear()

    def _draft_length(self) -> int:
        lengths, room = self._decoder.draft_lengths, self._end - len(self._text)
        chances = self._drafter.chances(self._text, min(lengths[-1], room - 1)) if self._drafter else []
        if 1 < self._unrolled <= room:
            unrolled = sum(float(self._likeliest) ** count for count in range(self._unrolled))
            return self._costs.best_length(chances, lengths, unrolled)
        return self._costs.best_length(chances, lengths) if chances else 0
