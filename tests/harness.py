"""Lower a model, run it on a real runtime, and compare it with eager PyTorch."""

import contextlib
import copy
import functools
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import metal
import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils._pytree import tree_leaves

import pomona

BACKENDS = ["mlx", "coreai"]
on_both = pytest.mark.parametrize("backend", BACKENDS)

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
TOLERANCES |= {dtype.to_complex(): TOLERANCES[dtype] for dtype in (torch.float64, torch.float32)}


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


def _through_executorch(exported, chosen, **arguments):
    return to_edge_transform_and_lower(exported, partitioner=[chosen], **arguments).to_executorch()


ENTRY_POINTS = {
    "lower": lambda exported, chosen: pomona.lower(exported, chosen),
    "executorch": _through_executorch,
    # Any pass makes ExecuTorch take every operator through the edge dialect, and cut the partitions itself.
    "executorch-with-passes": functools.partial(_through_executorch, transform_passes=[lambda m: PassResult(m, False)]),
}
every_entry_point = pytest.mark.parametrize("entry_point", ENTRY_POINTS, indirect=True)
entry_point = "lower"  # conftest.py sets it for each test.


def lower(backend, exported, **options):
    chosen = partitioner(backend, **options)
    return Lowered(ENTRY_POINTS[entry_point](exported, chosen), chosen.refusals)


def _size_of(result):
    """The root mean square of the finite elements. Zeros have no size, so they get that of rounding noise."""
    finite = result[result.isfinite()].abs().double()
    return float(finite.square().mean().sqrt()) if finite.any() else 1e-3


def assert_same(actual, expected, tolerance=None):
    """An element may be off by the tolerance times its own size, and times the result's where that is below 1."""
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want
        elif want.dtype not in TOLERANCES:
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        else:
            want, slack = want.detach(), TOLERANCES[want.dtype] if tolerance is None else tolerance
            torch.testing.assert_close(got, want, rtol=slack, atol=slack * min(_size_of(want), 1), equal_nan=True)


class Rejected(tuple):
    """The inputs of a call that eager rejects. The lowered model has to reject it too."""


def _run(loaded, reference, calls, tolerance):
    for inputs in calls:
        if isinstance(inputs, Rejected):
            with pytest.raises((IndexError, RuntimeError)):
                reference(*copy.deepcopy(inputs))
            with pytest.raises(pomona.PomonaError):
                loaded(*copy.deepcopy(inputs))
        else:
            expected = reference(*copy.deepcopy(inputs))
            assert_same(loaded(*copy.deepcopy(inputs)), expected, tolerance)


def _at_size_one(inputs, dynamic):
    inputs = list(copy.deepcopy(inputs))
    for place, dims in enumerate(dynamic):
        for axis, dim in (dims or {}).items():
            inputs[place] = inputs[place].narrow(axis, 0, max(dim.min or 1, 1)).clone()
    return inputs


def check(backend, model, *calls, dynamic=None, whole=True, tolerance=None, **options):
    """Export for the first call, then run all of them in order."""
    reference, exported = copy.deepcopy(as_module(model)), export(model, calls[0], dynamic)
    lowered = lower(backend, exported, **options)
    if whole:
        assert lowered.calls == (1, 0), [str(refusal) for refusal in lowered.refusals]
    if backend == "mlx" and (dynamic or exported.graph_signature.buffers):
        with metal.code_path(True):
            loaded = lowered.load()
            if dynamic:  # A first call at size 1, where everything broadcasts, must not decide the later ones.
                with contextlib.suppress(pomona.PomonaError):
                    loaded(*_at_size_one(calls[0], dynamic))
                loaded.reset()
            _run(loaded, copy.deepcopy(reference), calls, tolerance)
    _run(lowered.load(), reference, calls, tolerance)
    return lowered
