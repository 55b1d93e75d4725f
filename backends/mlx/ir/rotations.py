"""One RoPE kernel for queries and keys that lie side by side in the result of one matmul, and one norm before it."""

from dataclasses import dataclass, replace

import torch

from pomona.backends.mlx.ir.graph import replaced
from pomona.backends.mlx.ir.values import Size, Step, Value


@dataclass(frozen=True)
class _Heads:
    """Where the operand of a RoPE comes from: a range of the last axis of `whole`, perhaps normalized by head."""

    step: Step
    whole: Value
    start: Size
    stop: Size
    eps: float | None
    weight: torch.Tensor | None


def with_rotations_joined(steps: list[Step]) -> list[Step]:
    """The steps that this leaves unread stay in the list."""
    ending_at: dict[object, _Heads] = {}
    joined: dict[Step, list[Step]] = {}
    for step in steps:
        if step.name != "rope" or not (heads := _heads(step)):
            continue
        x, *settings = step.arguments
        kind = heads.whole, heads.eps, x.shape[0], x.shape[3], *settings
        if first := ending_at.pop((*kind, heads.start), None):
            joined[first.step], joined[step] = _joined(first, heads)
        else:
            ending_at[*kind, heads.stop] = heads
    return [each for step in steps for each in joined.get(step, [step])]


def _heads(step: Step) -> _Heads | None:
    x = step.arguments[0]
    source, weight, eps = x.unshaped.made_by("rms_norm") or (x, None, None)
    known = None if weight is None else weight.constant
    if eps is not None and (known is None or known.shape != x.shape[3:] or not isinstance(x.shape[1], int)):
        return None
    if not (cut := source.unshaped.made_by("slice")):
        return None
    whole, start, stop, stride = cut
    is_whole = not any(start[:-1]) and tuple(stop[:-1]) == whole.shape[:-1] and set(stride) == {1}
    if not is_whole or stop[-1] - start[-1] != x.shape[1] * x.shape[3]:
        return None
    return _Heads(step, whole, start[-1], stop[-1], eps, None if known is None else known.expand(x.shape[1], 1, -1))


def _joined(first: _Heads, second: _Heads) -> tuple[list[Step], list[Step]]:
    """What takes the place of each."""
    (x, *settings), y, whole = first.step.arguments, second.step.arguments[0], first.whole
    shape, steps = replaced(x.shape, 1, x.shape[1] + y.shape[1]), []

    def add(name: str, *arguments: object, shape: tuple[Size, ...] = shape) -> Value:
        steps.append(replace(first.step, name=name, arguments=arguments, results=[Value(x.graph, x.dtype, shape)]))
        return steps[-1].results[0]

    start, stop = (*[0] * (whole.ndim - 1), first.start), (*whole.shape[:-1], second.stop)
    columns = add("slice", whole, start, stop, [1] * whole.ndim, shape=(*stop[:-1], second.stop - first.start))
    heads = add("reshape", columns, list(shape))
    if first.weight is not None and second.weight is not None:
        weights = x.graph.constant(torch.cat([first.weight, second.weight]))
        heads = add("multiply", add("rms_norm", heads, None, first.eps), weights)
    rotated = add("rope", heads, *settings)
    queries = replace(first.step, name="slice", arguments=(rotated, (0, 0, 0, 0), x.shape, (1, 1, 1, 1)))
    keys = replace(second.step, name="slice", arguments=(rotated, (0, x.shape[1], 0, 0), shape, (1, 1, 1, 1)))
    return [*steps, queries], [keys]
