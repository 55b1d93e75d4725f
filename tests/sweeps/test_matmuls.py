"""Matmuls among views and elementwise steps, in sizes that are often equal. Optimizers go by those sizes."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import Function, export, lower, on_both

MATMULS_IN_A_PROGRAM = 12
LONG = 1024  # Terms. Summed in half precision, they lose several times what is allowed.
ALLOWED = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}  # Of the norm: a few roundings.


def view(draw, shape):
    """The shape of a source, and a step that makes `shape` of it."""
    axis, at = draw.randrange(len(shape)), draw.randrange(len(shape) + 1)
    ones = [place for place, size in enumerate(shape) if size == 1]
    steps = [
        ((*shape[:at], 1, *shape[at:]), lambda x: x.squeeze(at)),
        ((*shape[:at], 1, *shape[at:]), lambda x: x.select(at, 0)),
        ((*shape[:axis], 1, *shape[axis + 1 :]), lambda x: x.expand(shape)),
        (shape[::-1], lambda x: x.permute(*range(len(shape))[::-1])),
        (shape[::-1], lambda x: x.reshape(shape)),
        ((torch.Size(shape).numel(),), lambda x: x.reshape(shape)),
        (shape, lambda x: x * 2),
        (shape, torch.relu),
        *(((*shape[:one], *shape[one + 1 :]), lambda x, one=one: x.unsqueeze(one)) for one in ones if shape[1:]),
    ]
    return draw.choice(steps)


def operand(draw, shape):
    steps = []
    for _ in range(draw.randrange(3)):
        shape, step = view(draw, shape)
        steps.insert(0, step)
    return torch.randn(shape), steps


def matmul(draw, depths):
    """Two sources, and the function of them."""
    depth = draw.choice(depths)
    rows, columns = (draw.choice([1, 3, min(depth, 4)]) for _ in range(2))
    batches = [draw.choice([(), (), (1,), (3,), (3, 1), (1, 3)]) for _ in range(2)]
    is_linear = not batches[1] and draw.random() < 0.5
    a, first = operand(draw, (*batches[0], rows, depth))
    b, second = operand(draw, (columns, depth) if is_linear else (*batches[1], depth, columns))
    last = draw.choice(
        [torch.relu, torch.flatten, torch.squeeze, lambda y: y[None], lambda y: y[..., None], lambda y: y.mT]
    )

    def function(a, b):
        for step in first:
            a = step(a)
        for step in second:
            b = step(b)
        return last(F.linear(a, b) if is_linear else a @ b)

    return a, b, function


@on_both
@pytest.mark.parametrize("dtype", ALLOWED)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))])
def test_matmuls_equal_eagers_in_float64(backend, dtype, seed):
    draw = random.Random(f"{seed} {dtype}")
    drawn = [matmul(draw, [1, 3, 3, 4] if dtype == torch.float32 else [LONG]) for _ in range(MATMULS_IN_A_PROGRAM)]
    weights = {f"weight{i}": b.to(dtype) for i, (_, b, _) in enumerate(drawn) if draw.random() < 0.3}

    def forward(m, *sources):
        pairs = [(sources[2 * i], getattr(m, f"weight{i}", sources[2 * i + 1])) for i in range(len(drawn))]
        return [function(*pair) for (_, _, function), pair in zip(drawn, pairs, strict=True)]

    model, inputs = (
        Function(forward, unused=torch.nn.Identity(), **weights),
        [x.to(dtype) for each in drawn for x in each[:2]],
    )
    lowered = lower(backend, export(model, inputs))
    assert lowered.calls == (1, 0)
    actual, expected = lowered.load()(*inputs), model.double()(*(x.double() for x in inputs))
    assert [each.shape for each in actual] == [each.shape for each in expected]
    # A sum may cancel, so its error is measured against no less than what a sum of that length usually comes to.
    least = 1 if dtype == torch.float32 else LONG**0.5 / 2
    errors = [
        float((x - y).square().mean().sqrt() / y.square().mean().sqrt().clamp(min=least))
        for x, y in zip(actual, expected, strict=True)
    ]
    assert not {i: error for i, error in enumerate(errors) if not error <= ALLOWED[dtype]}
