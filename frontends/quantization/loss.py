"""What compressing a model's weights costs, against the float model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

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


Outputs = list[Tensor]


@dataclass(frozen=True)
class Loss:
    """`text` is what it was measured on, if not the example. The four fields after it are for a language model."""

    relative_error: float  # The norm of the change in the outputs, over the norm of the outputs.
    text: str | None = None
    tokens: int | None = None
    float_perplexity: float | None = None
    perplexity: float | None = None
    same_top_token: float | None = None  # The share of positions.
    cosine: float | None = None  # For an embedder: between each embedding and its float form, on average,
    least_cosine: float | None = None  # and at worst.

    def __str__(self) -> str:
        if self.cosine is not None:
            return (
                f"the embeddings of {self.text or 'the example'} keep a cosine of {self.cosine:.4f} with the float "
                f"model's, and {self.least_cosine:.4f} at least"
            )
        if not (self.perplexity and self.float_perplexity):
            return f"the outputs on {self.text or 'the example'} move by {self.relative_error:.2%} of their norm"
        return (
            f"perplexity {self.float_perplexity:.2f} to {self.perplexity:.2f} "
            f"({self.perplexity / self.float_perplexity - 1:+.1%}) on {self.tokens} tokens of {self.text}, "
            f"with the same top token at {self.same_top_token:.0%} of them"
        )

    @classmethod
    def between(cls, calls: Iterable[tuple[Outputs, Outputs, Tensor | None]], text: str | None = None) -> "Loss":
        """Each call's outputs before and after, and its tokens if those are the logits of every position for them."""
        change, size, same, old_surprise, new_surprise, tokens, predicted = 0.0, 0.0, 0, 0.0, 0.0, 0, 0
        for before, after, ids in calls:
            for old, new in zip(before, after, strict=True):
                finite = old.isfinite()
                change += float((new.float() - old).where(finite, 0).square().sum())
                size += float(old.float().where(finite, 0).square().sum())
            if ids is not None:
                same += int((before[0].argmax(-1) == after[0].argmax(-1)).sum())
                old_surprise += surprise(before[0], ids)
                new_surprise += surprise(after[0], ids)
                tokens, predicted = tokens + ids.numel(), predicted + ids.numel() - 1
        error = math.sqrt(change / max(size, 1e-60))
        if not predicted:
            return cls(error, text)
        perplexities = (torch.tensor([old_surprise, new_surprise]) / predicted).exp().tolist()
        return cls(error, text, tokens, perplexities[0], perplexities[1], same / tokens)

    @classmethod
    def of_embeddings(cls, calls: Iterable[tuple[Outputs, Outputs, Tensor | None]], text: str | None = None) -> "Loss":
        """Each row of a call's last output is one embedding."""
        calls = list(calls)
        cosines = torch.cat([torch.cosine_similarity(old[-1].float(), new[-1].float()) for old, new, _ in calls])
        return replace(cls.between(calls, text), cosine=float(cosines.mean()), least_cosine=float(cosines.min()))


def surprise(logits: Tensor, ids: Tensor) -> float:
    """The negative log likelihood of all tokens but the first."""
    return float(torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:], reduction="sum"))
