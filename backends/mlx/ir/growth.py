"""Let a KV cache grow in steps, so that its memory follows the text and not the context.

That also bounds a copy. Metal holds a buffer until the pass that reads it has ended, so a pass that is queued
meanwhile cannot write in place.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor

from pomona.backends.mlx.ir.graph import Graph, floor_div, smaller
from pomona.backends.mlx.ir.values import Body, Step, Value, nested

SLOTS = 256  # Of a step.


def let_grow(g: Graph, body: Body, initial: Mapping[Value, Tensor], updates: int) -> dict[Value, Tensor]:
    """Return the initial values, cut short where `body` now adds the other zeros as it reaches them.

    `body` first yields so many `updates` of the state. It is changed in place.
    """
    state_of, uses = {each: each for each in initial}, defaultdict[Value, list[tuple[Body, Step]]](list)
    escaping = [*body.yields[updates:]]
    for owner, step in _steps(body):
        for state in {state_of[x] for x in nested(step.arguments, Value) if x in state_of}:
            uses[state].append((owner, step))
        if step.name == "scatter" and step.arguments[0] in state_of:
            state_of[step.results[0]] = state_of[step.arguments[0]]
        escaping += [x for inner in nested(step.arguments, Body) for x in inner.yields]
    escaping += [x for x in body.yields[:updates] if x in initial or body.yields.count(x) > 1]
    whole, found = {state_of.get(x) for x in escaping}, dict(initial)
    for state, tensor in initial.items():
        axis, *others = {_axis(g, step, state_of) for _, step in uses[state]} or {None}
        if axis is not None and not others and state not in whole and tensor.shape[axis] > SLOTS and not tensor.any():
            for owner, step in uses[state]:
                _grow_before(g, owner, step, axis, tensor.shape[axis])
            found[state] = tensor.narrow(axis, 0, SLOTS)
    return found


def _grow_before(g: Graph, owner: Body, step: Step, axis: int, slots: int) -> None:
    x, added = step.arguments[0], list[Step]()
    if step.name == "slice":
        needed = step.arguments[2][axis]
    else:
        needed = g.symbol()
        added.append(Step("reach", (str(needed), _indices(g, step.arguments[1][0]), slots), origin=step.origin))
    grown, size = g.value(x.dtype, x.shape), smaller(floor_div(needed + (SLOTS - 1), SLOTS) * SLOTS, slots)
    grown.step = Step("grow", (x, axis, size), [grown], step.on_host, step.origin)
    step.arguments, place = (grown, *step.arguments[1:]), owner.steps.index(step)
    owner.steps[place:place] = [*added, grown.step]


def _steps(body: Body) -> Iterator[tuple[Body, Step]]:
    for step in body.steps:
        yield body, step
        for inner in nested(step.arguments, Body):
            yield from _steps(inner)


def _axis(g: Graph, step: Step, states: Container[Value]) -> int | None:
    """The one axis of which the step reaches only a part, where the host knows how far."""
    if step.name not in ("scatter", "slice") or any(x in states for x in nested(step.arguments[1:], Value)):
        return None
    if step.name == "slice":
        x, _, stops, _ = step.arguments
        axes = [axis for axis, stop in enumerate(stops) if stop != x.shape[axis]]
    else:
        _, (at, *_), _, axes = step.arguments
        source = _indices(g, at)
        axes = axes if source.host_computable and (source.step is None or source.step.on_host) else []
    return axes[0] if len(axes) == 1 else None


def _indices(g: Graph, at: Value) -> Value:
    at = g.underlying(at)
    return g.underlying(narrow[0]) if at.dtype == torch.int64 and (narrow := at.made_by("astype")) else at
