"""Lower a model, run it on a real runtime, and compare it with eager PyTorch."""

import copy
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch.utils._pytree import tree_leaves

import pomona

BACKENDS = ["mlx", "coreai"]
on_both = pytest.mark.parametrize("backend", BACKENDS)

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Function(torch.nn.Module):
    """A module made of a function. With `parts` (modules, parameters, buffers), it gets the module first."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.takes_module = function, bool(parts)
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, torch.nn.Parameter)
            (self.register_buffer if is_buffer else self.__setattr__)(name, part)

    def forward(self, *inputs):
        return self.function(*[self] * self.takes_module, *inputs)


def as_module(model):
    return (model if isinstance(model, torch.nn.Module) else Function(model)).eval()


def partitioner(backend, **options):
    return getattr(pomona, {"mlx": "MLXPartitioner", "coreai": "CoreAIPartitioner"}[backend])(**options)


def export(model, inputs, dynamic=None):
    """`dynamic` has, for each input, None or {axis: Dim}."""
    inputs, shapes = copy.deepcopy(tuple(inputs)), torch.export.ShapesCollection()
    for value, dims in zip(inputs, dynamic or (), strict=False):
        if dims:
            shapes[value] = dims
    return torch.export.export(as_module(model), inputs, dynamic_shapes=shapes if dynamic else None)


@dataclass
class Lowered:
    program: Any
    refusals: list

    @property
    def calls(self):
        """(delegate calls, operators outside), over all methods."""
        plans = self.program.executorch_program.execution_plan
        steps = [step for plan in plans for chain in plan.chains for step in chain.instructions]
        kinds = Counter(type(step.instr_args).__name__ for step in steps)
        return kinds["DelegateCall"], kinds["KernelCall"]

    @property
    def payloads(self):
        return [blob.data for blob in self.program.executorch_program.backend_delegate_data]

    def load(self):
        with tempfile.TemporaryDirectory() as folder:
            pomona.save(self.program, Path(folder, "model.pte"))
            return pomona.load(Path(folder, "model.pte"))


def lower(backend, exported, **options):
    chosen = partitioner(backend, **options)
    return Lowered(to_edge_transform_and_lower(exported, partitioner=[chosen]).to_executorch(), chosen.refusals)


def assert_same(actual, expected, tolerance=None):
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(want, torch.Tensor):
            slack = TOLERANCES.get(want.dtype, 0) and (tolerance or TOLERANCES[want.dtype])
            torch.testing.assert_close(got, want.detach(), rtol=slack, atol=slack, equal_nan=True)
        else:
            assert got == want


def check(backend, model, *calls, dynamic=None, whole=True, tolerance=None, **options):
    """Export for the first call, then run all of them in order. Where eager raises, the model has to."""
    reference = copy.deepcopy(as_module(model))
    lowered = lower(backend, export(model, calls[0], dynamic), **options)
    if whole:
        assert lowered.calls == (1, 0), [str(refusal) for refusal in lowered.refusals]
    loaded = lowered.load()
    for inputs in calls:
        try:
            expected = reference(*copy.deepcopy(inputs))
        except (IndexError, RuntimeError):
            with pytest.raises(pomona.PomonaError):
                loaded(*copy.deepcopy(inputs))
        else:
            assert_same(loaded(*copy.deepcopy(inputs)), expected, tolerance)
    return lowered
