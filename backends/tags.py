"""The tag that keeps a node outside pomona's delegates."""

from torch.fx import Node

DO_NOT_DELEGATE_TAG = "pomona_do_not_delegate"


def do_not_delegate(node: Node, reason: str = "it is tagged do_not_delegate") -> None:
    """Keep `node`, and all that it decomposes into, outside every pomona delegate."""
    # Only meta["custom"] survives decomposition. Copies of a graph share that dict, so replace it.
    node.meta["custom"] = {**node.meta.get("custom", {}), DO_NOT_DELEGATE_TAG: reason}


def is_tagged(node: Node) -> bool:
    """Whether `node` has to stay outside."""
    return bool(node.meta.get("custom", {}).get(DO_NOT_DELEGATE_TAG))
