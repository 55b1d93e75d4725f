"""Small models for the tests of the tools, and a way to plant a wrong lowering."""

import inspect

import torch
from torch import nn

from pomona.backends.table import Lowering


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        y = self.linear(x)
        return x + torch.tanh(y)


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(depth)))

    def forward(self, x):
        return self.layers(x)


def line_of(function, code):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if code in line)


def plant(monkeypatch, partitioner, op, spoil):
    """Make `op` give `spoil(g, its right result, its arguments)`."""
    right = partitioner.table.lowerings[op]

    def wrong(g, *args, **kwargs):
        return spoil(g, right.emit(g, *args, **kwargs), *args)

    monkeypatch.setitem(partitioner.table.lowerings, op, Lowering(wrong, right.condition))
