"""What became of a checkpoint's tensors and adapters."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

_MOST_NAMED = 6


@dataclass
class LoadReport:
    format: str | None = None  # Of its quantized weights, and the form that they take.
    adapters: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # Tensors and files that the export does not use.

    def describe_left_out(self) -> str:
        """Names that differ only in their numbers are given once, and many are cut to the start that they share."""
        paths = [re.sub(r"\b\d+\b", "*", each).split(".") for each in self.left_out]
        for depth in range(max(map(len, paths), default=0), 0, -1):
            alike = defaultdict(list)
            for name, path in zip(self.left_out, paths, strict=True):
                alike[".".join(path[:depth])].append(name)
            if len(alike) <= _MOST_NAMED or depth == 1:
                return ", ".join(f"{start} ({len(x)} tensors)" if x[1:] else x[0] for start, x in alike.items())
        return ""


@dataclass(frozen=True)
class HeadSummary:
    """The draft head of a language model, or why the checkpoint's own is left out."""

    source: str | None = None
    length: int | None = None  # The tokens of a draft.
    parameters: int | None = None
    tokens_per_pass: float | None = None  # Of a distilled head, on greedy answers that it was not trained on.
    left_out: str | None = None

    def __str__(self) -> str:
        if self.left_out:
            return f"left out. {self.left_out}"
        measured = f"; {self.tokens_per_pass:.2f} tokens a pass on held-out answers" if self.tokens_per_pass else ""
        return f"{self.source}, with {self.parameters:,} parameters and drafts of {self.length} tokens{measured}"
