"""How the host can tell, before a call, how much of a KV cache its attention reads.

Core AI derives shapes from shapes, so the engine passes that length as the size of one more argument.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch.fx import Graph, Node

from pomona.backends.coreai.int64.bounds import SELECTING, name_of
from pomona.backends.fx.fused_ops import CACHED_ATTENTION
from pomona.backends.fx.nodes import INDEX_DTYPES, arguments, is_tensor, val
from pomona.compile_specs.coreai_manifest import Extent
from pomona.compile_specs.expressions import Expression

Number: TypeAlias = int | torch.SymInt
Reach: TypeAlias = tuple[Node | None, Number]  # The largest element of an input or a buffer, or 0, plus a number.


def find_extents(
    graph: Graph, sources: Mapping[Node, int | str], on_host: Callable[[Number], Expression | None]
) -> dict[Node, Extent]:
    """By the node of each attention. `sources` has the place of each input, and the name of each state."""
    found = {}
    for node in graph.find_nodes(op="call_function", target=CACHED_ATTENTION):
        given = arguments(node)
        source, beyond = _largest(given["last"]) or (None, 0)
        slots = val(given["k"]).shape[-2]
        if isinstance(slots, int) and source and source in sources and (offset := on_host(beyond + 1)) is not None:
            found[node] = Extent(sources[source], offset, slots)
    return found


def _largest(node: Node | Number) -> Reach | None:
    """No element of `node` is larger, provided that the input or buffer has no negative one."""
    if not isinstance(node, Node) or not is_tensor(node):
        return None, val(node) if isinstance(node, Node) else node
    if val(node).dtype not in INDEX_DTYPES:
        return None
    if node.op == "placeholder":
        return node, 0
    name = name_of(node)
    given = arguments(node) if name else {}
    first, second = (given.get(key, 0) for key in ("self", "other"))
    if name == "arange":
        end = _largest(given["end"]) if given.get("step", 1) == 1 else None
        return end and (None, end[1] - 1)
    if name in ("add", "sub") and given["alpha"] == 1 and (left := _largest(first)) and (right := _largest(second)):
        if name == "sub":
            return None if is_tensor(second) else (left[0], left[1] - right[1])
        return None if left[0] and right[0] else (left[0] or right[0], left[1] + right[1])
    if name == "index" and name_of(first) == "arange" and not arguments(first).get("start"):
        (rows,) = given["indices"]
        return _largest(rows) if _largest(first) and _is_rearranged(rows) else None
    if name == "minimum":
        return _largest(first) or _largest(second)
    passes_on = (name in SELECTING and "other" not in given) or name == "_to_copy"
    return _largest(first) if passes_on or (name == "clamp" and given["min"] is None) else None


def _is_rearranged(node: Node) -> bool:
    """Whether `node` has only elements of an input or a buffer, and so none that counts from the end."""
    return node.op == "placeholder" or (name_of(node) in SELECTING and _is_rearranged(node.all_input_nodes[0]))
