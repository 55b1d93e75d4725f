"""Recurrent layers and scans as one loop, `scan`, whose count the host knows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

from pomona.backends.decompositions.registry import aten
from pomona.backends.table import Expansion, Operator

Step: TypeAlias = Callable[..., Sequence[Tensor]]


def scan(step: Step, initial: Sequence[Tensor], inputs: Sequence[Tensor], more: Sequence[object] = ()) -> list[Tensor]:
    """`step` takes the carried values, a row of each input and `more`. It gives the next values, and then rows.

    The loop itself carries only real, dense tensors that share no memory.
    """
    operands = [*initial, *inputs, *more]
    were_complex = [isinstance(each, Tensor) and each.is_complex() for each in operands]
    are_complex: list[bool] = []

    def real(x: Tensor) -> Tensor:
        return (torch.view_as_real(x) if x.is_complex() else x).clone(memory_format=torch.contiguous_format)

    def restored(values: Sequence[Tensor], flags: Sequence[bool]) -> list[Tensor]:
        return [torch.view_as_complex(x) if flag else x for x, flag in zip(values, flags, strict=True)]

    def body(*values: Tensor) -> list[Tensor]:
        results = step(*restored(values, were_complex))
        are_complex[:] = map(Tensor.is_complex, results)
        return list(map(real, results))

    fixed = tuple(torch.view_as_real(x) if isinstance(x, Tensor) and x.is_complex() else x for x in more)
    results = torch.ops.higher_order.scan(body, list(map(real, initial)), list(map(real, inputs)), fixed)
    return restored(results, are_complex)


def associative_scan(combine: Step, inputs: Sequence[Tensor], more: Sequence[object]) -> list[Tensor]:
    """The first iteration passes its row on as it is, so that no neutral element is needed."""
    count = len(inputs)

    def step(*values: Tensor) -> list[Tensor]:
        carried, index, rows = values[:count], values[count], values[count + 1 :]
        results = [new.where(index > 0, row) for new, row in zip(combine(*carried, *rows), rows, strict=False)]
        return results * 2

    indices = torch.arange(inputs[0].shape[0], dtype=torch.int32)
    return scan(step, [x[0] for x in inputs], [indices, *inputs], more)[count:]


# A cell takes its state, the input's share of its gates, and its weights. It gives the next state, output first.


def _lstm(h: Tensor, c: Tensor, x: Tensor, weight: Tensor, projection: Tensor | None = None) -> list[Tensor]:
    keep, forget, new, show = (x + linear(h, weight)).chunk(4, -1)
    c = keep.sigmoid() * new.tanh() + forget.sigmoid() * c
    h = show.sigmoid() * c.tanh()
    return [h if projection is None else linear(h, projection), c]


def _gru(h: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    given, held = x.chunk(3, -1), linear(h, weight, bias).chunk(3, -1)
    new = (given[2] + (given[0] + held[0]).sigmoid() * held[2]).tanh()
    return [new + (given[1] + held[1]).sigmoid() * (h - new)]


def _plain(activation: Callable[[Tensor], Tensor], h: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
    return [activation(x + linear(h, weight))]


def _one_direction(cell: Step, x: Tensor, state: list[Tensor], weights: list[Tensor], has_biases: bool) -> list[Tensor]:
    """The last state, and then the outputs. All of the input is multiplied at once, ahead of the loop."""
    first, second, *rest = weights
    bias = rest.pop(0) if has_biases else None
    if bias is not None and cell is not _gru:  # A GRU gates its second bias.
        bias = bias + rest.pop(0)

    def step(*values: Tensor) -> list[Tensor]:
        state = cell(*values)
        return [*state, state[0]]

    return scan(step, state, [linear(x, first, bias)], [second, *rest])


def _layers(
    cell: Step,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states, directions = [initial] if isinstance(initial, Tensor) else initial, 2 if bidirectional else 1
    each, finals = len(weights) // (layers * directions), []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train) if layer and train and dropout else x, []
        for place in range(layer * directions, (layer + 1) * directions):
            is_reversed = place % directions == 1
            own, state = list(weights[place * each : (place + 1) * each]), [part[place] for part in states]
            *final, output = _one_direction(cell, x.flip(0) if is_reversed else x, state, own, has_biases)
            finals.append(final)
            outputs.append(output.flip(0) if is_reversed else output)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


# Tracing one of these unrolls it, even if only to learn its shape, so they are replaced before anything is traced.
LOOPS: dict[Operator, Expansion] = {
    aten.lstm.input: partial(_layers, _lstm),
    aten.gru.input: partial(_layers, _gru),
    aten.rnn_tanh.input: partial(_layers, partial(_plain, torch.tanh)),
    aten.rnn_relu.input: partial(_layers, partial(_plain, torch.relu)),
    torch.ops.higher_order.associative_scan: associative_scan,
}
