"""Guess the next tokens, so that one pass over the weights can confirm several, and only where that pays."""

import itertools
import operator
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np

from pomona.tasks.decoder import Decoder

# How often a text goes on as it did before, once its last 1, 2, 3... tokens have occurred before. These only start the
# estimates, and count as much as _PRIOR_WEIGHT tokens of the text itself.
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.9)
_PRIOR_WEIGHT, _MEMORY = 4, 0.97
UNROLLING = -1  # What `Costs` has in place of a length for a call that makes its own draft.


class Chance:
    """How often a kind of guess has been right lately."""

    def __init__(self, prior: float) -> None:
        self._prior, self._right, self._all = prior, 0.0, 0.0

    def __float__(self) -> float:
        return (self._right + self._prior * _PRIOR_WEIGHT) / (self._all + _PRIOR_WEIGHT)

    def note(self, is_right: bool | None) -> None:
        """None is no news, which only makes the old count for less."""
        self._right, self._all = self._right * _MEMORY + bool(is_right), self._all * _MEMORY + (is_right is not None)


class Drafter(ABC):
    """For each token of a text, `chances` comes first, then perhaps `draft`, and `note` once the token is known."""

    @abstractmethod
    def chances(self, text: list[int], count: int) -> list[float]:
        """For up to `count` tokens, the chance that each is right if those before it are."""

    @abstractmethod
    def draft(self, text: list[int], count: int) -> list[int]: ...

    @abstractmethod
    def note(self, text: list[int], guess: int | None) -> None:
        """`text` has a new last token, for which a draft may have had a guess."""


class Lookup(Drafter):
    """Goes on as the text did where its ending last occurred. It learns from every token, whether it drafts or not."""

    def __init__(self, prompt: list[int], end: int) -> None:
        self._text = np.array([*prompt, *[0] * (end - len(prompt))])
        self._chances = [Chance(prior) for prior in _PRIORS]  # By the length of the ending.
        self._find(len(prompt))

    def _find(self, length: int) -> None:
        """The longest ending that occurs earlier too, and the place after its last occurrence."""
        self._matched = self._source = 0
        places = np.flatnonzero(self._text[: length - 1] == self._text[length - 1])
        while len(places) and self._matched < 2 * len(_PRIORS):
            self._matched, self._source = self._matched + 1, int(places[-1]) + 1
            places = places[places >= self._matched]
            places = places[self._text[places - self._matched] == self._text[length - 1 - self._matched]]

    def _chance(self, matched: int) -> Chance:
        return self._chances[min(matched, len(_PRIORS)) - 1]

    def chances(self, text: list[int], count: int) -> list[float]:
        return [float(self._chance(self._matched + ahead)) for ahead in range(count if self._matched else 0)]

    def draft(self, text: list[int], count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(text[self._source : self._source + count]), count))

    def note(self, text: list[int], guess: int | None) -> None:
        if self._matched:
            self._chance(self._matched).note(text[self._source] == text[-1])
        self._text[len(text) - 1] = text[-1]
        self._find(len(text))


class SmallerModel(Drafter):
    """Another model's likeliest tokens."""

    def __init__(self, decoder: Decoder, vocabulary: int) -> None:
        self._decoder, self._vocabulary, self._chance = decoder, vocabulary, Chance(0.7)

    def chances(self, text: list[int], count: int) -> list[float]:
        return [float(self._chance)] * min(count, self._decoder.decoding.context - len(text))

    def draft(self, text: list[int], count: int) -> list[int]:
        longer = [*text]
        for _ in range(count):
            longer.append(int(self._decoder.read(longer)[: self._vocabulary].argmax()))
        return longer[len(text) :]

    def note(self, text: list[int], guess: int | None) -> None:
        self._chance.note(None if guess is None else guess == text[-1])


class Costs:
    """What a pass takes on this machine, by the length of its draft. On a GPU the length hardly counts."""

    def __init__(self) -> None:
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))

    def note(self, length: int, seconds: float) -> None:
        self._seconds[length].append(seconds)

    def best_length(self, chances: list[float], lengths: Iterable[int], unrolled: float = 0) -> int:
        """The one that gives the most tokens for its time: perhaps 0, or UNROLLING, which would give `unrolled`."""
        counts = list(itertools.accumulate(itertools.accumulate(chances, operator.mul, initial=1.0)))
        expected = {n: counts[n] for n in (0, *lengths) if n <= len(chances)}
        if unrolled and len(self._seconds[0]) > 1:  # Only plain passes can tell whether it pays.
            expected[UNROLLING] = unrolled
        return max(expected, key=lambda n: expected[n] / self._relative(n))

    def _relative(self, length: int) -> float:
        """The first pass of a length may compile. Until there is a second, its cost is a hopeful guess."""
        known = {n: statistics.median_low(times) for n, times in self._seconds.items() if len(times) > 1}
        if length in known and 0 in known:
            return known[length] / known[0]
        shorter = [seconds / known[0] for n, seconds in known.items() if 0 <= n < length and 0 in known]
        return max([1.2 + length / 16, *shorter]) if length else 1
