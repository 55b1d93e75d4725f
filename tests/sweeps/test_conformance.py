"""ExecuTorch's conformance suite for operators, with a runner that demands delegation and a tolerance of 1e-3."""

import copy
import importlib
import itertools
import pkgutil
import random
import types
import unittest

import pytest
import torch
from harness import Function, assert_same, export, lower, on_both

RUNNABLE, MOST_SPLIT = 425, {"mlx": 0, "coreai": 5}


class Collector:
    """Stands where the suite expects its runner, and keeps each test's models to lower them as one."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self):
        self.models, self.inputs, self.expected = torch.nn.ModuleList(), [], []

    def lower_and_run_model(self, model, inputs, generate_random_test_inputs=True, dynamic_shapes=None):
        assert dynamic_shapes is None
        self.expected.append(copy.deepcopy(model).eval()(*copy.deepcopy(inputs)))
        self.models.append(copy.deepcopy(model))
        self.inputs.append(copy.deepcopy(tuple(inputs)))


def suite():
    package = importlib.import_module("executorch.backends.test.suite.operators")
    for found in pkgutil.iter_modules(package.__path__):
        module = importlib.import_module(f"{package.__name__}.{found.name}")
        for name, test in vars(module).items():
            if name.startswith("test_") and callable(test):
                axes = [mark.args for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
                for values in itertools.product(*(choices for _, choices in axes)):
                    yield name, test, dict(zip((key for key, _ in axes), values, strict=True))


def verdict(backend, test, parameters):
    torch.manual_seed(0)
    found = Collector()
    model = Function(lambda m, *calls: [one(*call) for one, call in zip(m.all, calls, strict=True)], all=found.models)
    try:
        test(found, **parameters)
        exported = export(model, found.inputs)
    except (unittest.SkipTest, RuntimeError):
        return "not run"  # The suite skips it, or eager rejects it.
    lowered = lower(backend, exported)
    assert_same(lowered.load()(*found.inputs), found.expected, tolerance=1e-3)
    # A model that changes its input always leaves ExecuTorch one copy_, and that counts against it.
    return "whole" if lowered.calls == (1, 0) else "split"


def judged(backend, cases):
    names = {"whole": [], "split": [], "not run": [], "failed": []}
    for name, test, parameters in cases:
        try:
            names[verdict(backend, test, parameters)].append(name)
        except Exception as error:
            names["failed"].append(f"{name}: {error!r}")
    print({kind: len(found) for kind, found in names.items()}, names["split"], names["not run"])
    assert not names["failed"]
    return names


@on_both
def test_a_seeded_sample_is_right_and_delegated_whole(backend):
    assert len(judged(backend, random.Random(0).sample(list(suite()), 4))["whole"]) == 4


@pytest.mark.slow
@on_both
def test_no_result_is_wrong_and_nearly_all_are_delegated_whole(backend):
    names = judged(backend, suite())
    assert len(names["whole"]) + len(names["split"]) >= RUNNABLE
    assert len(names["split"]) <= MOST_SPLIT[backend], names["split"]
