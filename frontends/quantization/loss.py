"""What compressing a model's weights costs, against the float model."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Plain prose on mixed topics, written for this purpose so that no model has learnt it by heart.
SAMPLE = (
    "The orchard stands on a slope above the river, where the frost drains away on spring nights. The family that "
    "owns it grows eleven kinds of apple, and picks the first of them in the middle of August. Most of the fruit goes "
    "to a market in the nearest town, about twenty minutes away by road. What is bruised or too small is pressed for "
    "juice. Last year a storm in June knocked down almost a third of the crop, so they have since put up nets.\n\n"
    "A computer keeps the data that it uses most often in a small, fast memory called a cache. When a program reads "
    "an address, the processor looks there first, and goes to main memory only if the value is missing. This is why "
    "a loop that walks through an array in order usually runs faster than one that jumps around.\n\n"
    '"Did you remember to lock the door?" she asked, as the train left the station. He thought about it for a moment '
    "and said that he was almost sure. They agreed to call a neighbour in the morning, and then they opened the "
    "sandwiches and watched the fields go by until it was too dark to see anything but their own faces in the glass."
)


@dataclass(frozen=True)
class Loss:
    """The fields after `relative_error` are for a language model with a tokenizer, on a short English text."""

    relative_error: float  # The norm of the change in the outputs, over the norm of the outputs.
    tokens: int | None = None
    float_perplexity: float | None = None
    perplexity: float | None = None
    same_top_token: float | None = None  # The share of positions.

    def __str__(self) -> str:
        if not (self.perplexity and self.float_perplexity):
            return f"the outputs on the example move by {self.relative_error:.2%} of their norm"
        return (
            f"perplexity {self.float_perplexity:.2f} to {self.perplexity:.2f} "
            f"({self.perplexity / self.float_perplexity - 1:+.1%}) on {self.tokens} tokens of English, "
            f"with the same top token at {self.same_top_token:.0%} of them"
        )

    @classmethod
    def between(cls, before: list[Tensor], after: list[Tensor], ids: Tensor | None = None) -> "Loss":
        """With `ids`, each list holds the logits of every position for them."""
        old, new = (torch.cat([each.flatten().float() for each in outputs]) for outputs in (before, after))
        finite = old.isfinite()
        error = float((new - old).where(finite, 0).norm() / old.where(finite, 0).norm().clamp(min=1e-30))
        if ids is None or ids.numel() < 2:
            return cls(error)
        same = float((before[0].argmax(-1) == after[0].argmax(-1)).float().mean())
        return cls(error, ids.numel(), perplexity(before[0], ids), perplexity(after[0], ids), same)


def perplexity(logits: Tensor, ids: Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:]).exp())
