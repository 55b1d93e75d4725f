"""Random files of several methods, with shared buffers and guards, on both backends and both runtimes."""

import copy
import random

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from harness import BACKENDS, Function, Lowered, assert_same, export, partitioner
from torch.export import Dim

import pomona
from pomona.backends.mlx import get_default_compile_config

BUFFERS = {
    "plain": lambda: torch.randn(4),
    "strided": lambda: torch.randn(4, 2)[:, 0],
    "zeros": lambda: torch.zeros(4),
    "parameter": lambda: torch.nn.Parameter(torch.randn(4), requires_grad=False),
}
# Each takes two buffers, which may be one, and a value, and gives the next value. erf may be kept outside.
STEPS = {
    "read": lambda a, b, v: v + a * b,
    "fold": lambda a, b, v: v * (a.flip(0) + 1),
    "mask": lambda a, b, v: v.masked_fill(a > 0, 2.0),
    "split": lambda a, b, v: torch.erf(v + a / 2) * b,  # With a whole `a`, a second such step would cancel.
    "get": lambda a, b, v: a.clone(),
    "add": lambda a, b, v: a.add_(v).tanh(),
    "set": lambda a, b, v: (a.copy_(v), v)[1],
    "move": lambda a, b, v: (a.copy_(b), v)[1],
    "part": lambda a, b, v: (a[1:3].mul_(0.5), v)[1],
    "clear": lambda a, b, v: (a.zero_(), v)[1],
    "late": lambda a, b, v: (a.copy_(torch.erf(a + v) * 2), v)[1],
}
RESULTS = [lambda a, v: v * 2, lambda a, v: v, lambda a, v: a, lambda a, v: (v + 1, a), lambda a, v: None]
GUARDS = [lambda n: n % 3 == 0, lambda n: n != 7, lambda n: n * n > 30]
EXAMPLE = 6


def is_example(n):
    """The guard of a method that is exported for one size."""
    return n == EXAMPLE


def random_method(rng, names):
    """A function of the shared module and an input, and what export assumes of that input's length."""
    steps = [(STEPS[rng.choice(list(STEPS))], *rng.choices(names, k=2)) for _ in range(rng.randint(1, 3))]
    result, shown, guard = rng.choice(RESULTS), rng.choice(names), rng.choice([*GUARDS, *[is_example] * 6])

    def method(core, x):
        value = x[:4] + (x.sum() if guard(x.shape[0]) else -1)
        for step, a, b in steps:
            value = step(getattr(core, a), getattr(core, b), value)
        return result(getattr(core, shown), value)

    return method, guard


def calls(rng, names, count):
    return [(rng.choice(names), torch.randn(rng.choice([*[EXAMPLE] * 8, 5, 7, 8, 9]))) for _ in range(count)]


def compare(run, error, core, methods, name, x):
    method, holds = methods[name]
    try:
        actual = run(name, x)
    except error as refusal:
        assert not holds(len(x)), refusal
    else:
        assert_same(actual, copy.deepcopy(method(core, x)))


def check_file(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = rng.sample(list(BUFFERS), rng.randint(1, 2))
    core = Function(None, **{kind: BUFFERS[kind]() for kind in kinds})
    methods = {name: random_method(rng, kinds) for name in "abc"[: rng.choice([2, 2, 2, 2, 2, 3])]}
    exported = {}
    for name, (method, guard) in methods.items():  # Each has a name of its own for the module.
        wrapper = Function(lambda m, x, name=name, method=method: method(getattr(m, name), x), **{name: core})
        exported[name] = export(
            wrapper, [torch.randn(EXAMPLE)], None if guard is is_example else [{0: Dim.AUTO(min=5, max=9)}]
        )

    is_mixed, is_outside = rng.random() < 0.05, rng.random() < 0.05
    options = {"take_over_mutable_buffer": not is_outside, "exclude": rng.choice([[], [torch.ops.aten.erf]])}
    chosen = {name: [partitioner(BACKENDS[(seed + i * is_mixed) % 2], **options)] for i, name in enumerate(methods)}
    try:
        edge = to_edge_transform_and_lower(exported, partitioner=chosen, compile_config=get_default_compile_config())
    except pomona.PomonaError as error:
        assert (is_mixed or is_outside) and "share the mutated buffer" in str(error), error
        return
    lowered = Lowered(edge.to_executorch(), [])

    model, eager = lowered.load(), copy.deepcopy(core)
    pairs = [(model, eager)]
    for number, call in enumerate(calls(rng, list(methods), 16)):
        if number == 4:
            pairs.append(copy.deepcopy(pairs[0]))
        if number == 12:
            model.reset()
            pairs[0] = model, copy.deepcopy(core)
        one, its_eager = rng.choice(pairs)
        compare(one.run, pomona.PomonaError, its_eager, methods, *call)

    program = Runtime.get().load_program(lowered.program.buffer)
    if any(model.signature(name).outside_buffers for name in methods):
        return  # That runtime gives all methods one memory. test_state.py has its refusal.

    def run(name, x):
        return program.load_method(name).execute([x])[: len(model.signature(name).outputs)]

    delegated = {plan.name for plan in lowered.program.executorch_program.execution_plan if plan.delegates}
    for name, x in calls(rng, list(methods), 8):
        if name in delegated or methods[name][1](len(x)):
            compare(run, RuntimeError, core, methods, name, x)


@pytest.mark.parametrize("seed", [n if n < 4 else pytest.param(n, marks=pytest.mark.slow) for n in range(500)])
def test_a_random_file_gives_eagers_results_or_a_clear_error(seed):
    check_file(seed)
