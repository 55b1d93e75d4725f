"""One RoPE kernel for queries and keys that lie side by side in the result of one product."""

from dataclasses import replace
from typing import Any

from pomona.backends.mlx.ir.graph import replaced
from pomona.backends.mlx.ir.values import Step, Value


def with_rotations_joined(steps: list[Step]) -> list[Step]:
    """The steps that this leaves unread stay in the list."""
    ending_at: dict[object, Step] = {}
    joined: dict[Step, list[Step]] = {}
    for step in steps:
        if step.name != "rope" or not (columns := _columns(step.arguments[0])):
            continue
        (x, *settings), (whole, start, stop) = step.arguments, columns
        kind = whole, x.shape[0], x.shape[3], *settings
        if first := ending_at.pop((*kind, start), None):
            joined[first], joined[step] = _joined(first, step)
        else:
            ending_at[*kind, stop] = step
    return [each for step in steps for each in joined.get(step, [step])]


def _cut(x: Value) -> tuple[Any, ...]:
    """The arguments of the slice that `x` is, or is a reshape of."""
    return (x.made_by("reshape") or [x])[0].made_by("slice") or ()


def _columns(x: Value) -> tuple[Value, int, int] | None:
    """The array, and the range of its last axis that holds the heads of one token of `x`."""
    if not (cut := _cut(x)):
        return None
    whole, start, stop, stride = cut
    is_whole = not any(start[:-1]) and tuple(stop[:-1]) == whole.shape[:-1] and set(stride) == {1}
    return (whole, start[-1], stop[-1]) if is_whole and stop[-1] - start[-1] == x.shape[1] * x.shape[3] else None


def _joined(first: Step, second: Step) -> tuple[list[Step], list[Step]]:
    """What takes the place of each."""
    (x, *settings), y = first.arguments, second.arguments[0]
    whole, start, _, stride = _cut(x)
    shape = replaced(x.shape, 1, x.shape[1] + y.shape[1])
    flat = (*whole.shape[:-1], shape[1] * shape[3])
    columns, heads, rotated = (Value(x.graph, x.dtype, each) for each in (flat, shape, shape))
    steps = [
        ("slice", (whole, start, (*flat[:-1], start[-1] + flat[-1]), stride), columns),
        ("reshape", (columns, list(shape)), heads),
        ("rope", (heads, *settings), rotated),
        ("slice", (rotated, (0, 0, 0, 0), x.shape, (1, 1, 1, 1)), first.results[0]),
    ]
    rest = replace(second, name="slice", arguments=(rotated, (0, x.shape[1], 0, 0), shape, (1, 1, 1, 1)))
    return [replace(first, name=name, arguments=given, results=[made]) for name, given, made in steps], [rest]
