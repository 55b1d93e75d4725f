"""Choose the next token from a language model's logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from pomona.errors import PomonaError
from pomona.runtime_bridge.queued import Choice

_LEAST_TEMPERATURE = 1e-6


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
        if self.seed is not None and self.seed < 0:
            raise PomonaError(f"The seed must be 0 or more, not {self.seed}.")

    @classmethod
    def of(cls, own: Mapping[str, float], asked: Mapping[str, object]) -> "Sampling":
        """What was `asked` for, and else the model's `own` settings."""
        for name, value in asked.items():
            is_whole = name in ("top_k", "seed")
            if not isinstance(value, Integral if is_whole else Real):
                raise PomonaError(f"{name} must be a {'whole number' if is_whole else 'number'}, not {value!r}.")
        # Whoever narrows the draw wants one, even of a model that is greedy by default.
        drawn = {"temperature": 1.0} if asked.keys() & {"top_k", "top_p"} else {}
        return cls(**{**drawn, **own, **asked})  # type: ignore[arg-type]

    def for_device(self, seen: list[int], random: np.random.Generator) -> Choice:
        """The same choice as that of `choose`, from the same draw."""
        top_k, draw = min(self.top_k, 2**31 - 1), random.random() if self.temperature >= _LEAST_TEMPERATURE else 0
        settings = float(self.temperature), int(top_k), float(self.top_p), float(self.repetition_penalty), draw
        return Choice(seen if self.repetition_penalty != 1 else [], settings)

    def choose(self, logits: np.ndarray, seen: list[int], random: np.random.Generator) -> int:
        """It changes `logits`. NumPy has no threads to wake, which would cost more than all of this."""
        if self.repetition_penalty != 1:
            old = logits[seen]
            logits[seen] = np.where(old > 0, old / self.repetition_penalty, old * self.repetition_penalty)
        best = int(logits.argmax())
        if self.temperature < _LEAST_TEMPERATURE:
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
