"""The tag that keeps a node outside pomona's delegates."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from pomona.backends.reasons import Kind, Reason

DO_NOT_DELEGATE_TAG = "pomona_do_not_delegate"
_BY_HAND = Reason(Kind.TAGGED, "it is tagged do_not_delegate")


def do_not_delegate(node: Node, reason: str = _BY_HAND) -> None:
    """Keep `node`, and all that it decomposes into, outside every pomona delegate."""
    set_custom_meta(node, DO_NOT_DELEGATE_TAG, reason)


def set_custom_meta(node: Node, key: str, value: object) -> None:
    """Put a mark on `node` that survives decomposition, as only meta["custom"] does."""
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}  # Copies of a graph share the old dict.


def custom_meta(node: Node, key: str) -> Any:
    return node.meta.get("custom", {}).get(key)


def reason_in(meta: Mapping[str, Any]) -> str | None:
    """The reason that a node's metadata gives for keeping it outside."""
    tag = meta.get("custom", {}).get(DO_NOT_DELEGATE_TAG) or meta.get(DO_NOT_DELEGATE_TAG)
    if isinstance(tag, Reason) or not tag:
        return tag or None
    return Reason(Kind.TAGGED, tag) if isinstance(tag, str) else _BY_HAND


def tag_reason(node: Node) -> str | None:
    return reason_in(node.meta)


def is_tagged(node: Node) -> bool:
    """Whether `node` has to fall back."""
    return tag_reason(node) is not None
