"""Why a node is not delegated: words for the user, and a kind for code."""

from enum import StrEnum, auto
from typing import Self


class Kind(StrEnum):
    EXCLUDED = auto()
    TAGGED = auto()
    UNCLAIMED = auto()  # By one of ExecuTorch's own partitioners, which give no reasons.
    FLOAT64 = auto()
    INT64 = auto()
    COMPLEX = auto()
    DTYPE = auto()
    RANDOM = auto()
    DATA_DEPENDENT = auto()
    EMPTY = auto()
    DYNAMIC = auto()
    COLLECTIVE = auto()
    OTHER = auto()
    # These keep a node that Core AI takes off the Neural Engine.
    NOT_STATIC = auto()
    NOT_HALF = auto()
    NOT_PALETTE = auto()
    NOT_NEURAL = auto()


class Reason(str):
    """It is a str, so that a condition may return plain text, and so that torch can store a tag as JSON."""

    kind: Kind

    def __new__(cls, kind: Kind, text: str) -> Self:
        reason = super().__new__(cls, text)
        reason.kind = kind
        return reason

    def __getnewargs__(self) -> tuple[Kind, str]:  # type: ignore[override]
        return self.kind, str(self)


def kind_of(reason: str) -> Kind:
    return reason.kind if isinstance(reason, Reason) else Kind.OTHER


def in_body(operator: str, reason: str) -> Reason:
    """The reason of a branch or a loop, from that of one call in it."""
    return Reason(kind_of(reason), f"its body has {operator}, and {reason}")
