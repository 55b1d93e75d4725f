"""Neuron's custom calls, sharding annotations, and those that a user registers."""

import numpy as np
import pytest
import torch

import pomona
from pomona.frontends.hlo import register_custom_call, registry

from .oracle import assert_same, normal, operators, run

X, WEIGHT = normal(4, 4, 4), normal(4)


def imported(folder, *lines):
    body = "\n".join(["x = f32[4,4,4] parameter(0)", "w = f32[4] parameter(1)", *lines])
    (folder / "model.hlo").write_text(f"HloModule m\nENTRY e {{\n{body}\n}}\n")
    return pomona.import_hlo(folder / "model.hlo")


def rms_norm(axis, result="f32"):
    call = 'custom_call_target="AwsNeuronRmsNorm"'
    return f'ROOT y = {result}[4,4,4] custom-call(x, w, eps), {call}, backend_config="{axis}"'


def by_formula(axis, epsilon):
    weight = np.moveaxis(WEIGHT[:, None, None], 0, axis)
    return X / np.sqrt((X * X).mean(axis, keepdims=True) + epsilon) * weight


@pytest.mark.parametrize(("axis", "result", "dtype"), [(0, "f32", np.float32), (2, "f16", np.float16)])
def test_rms_norm_works_over_the_axis_that_it_names(tmp_path, axis, result, dtype):
    program = imported(tmp_path, "eps = f32[] constant(0.25)", rms_norm(axis, result))
    assert "rms_norm" in operators(program)
    assert_same(run(program, X, WEIGHT), by_formula(axis, 0.25).astype(dtype))


def test_rms_norm_with_epsilon_as_a_parameter(tmp_path):
    program = imported(tmp_path, "eps = f32[] parameter(2)", rms_norm(1))
    assert_same(run(program, X, WEIGHT, np.float32(0.5)), by_formula(1, 0.5))


@pytest.mark.parametrize("axis", ["3", "1+1"])
def test_rms_norm_with_no_such_axis_is_refused(tmp_path, axis):
    with pytest.raises(pomona.PomonaError, match="is not the number of an axis"):
        imported(tmp_path, "eps = f32[] constant(0.25)", rms_norm(axis))


def test_transfers_and_shardings_are_identities(tmp_path):
    program = imported(
        tmp_path,
        'a = f32[4] custom-call(w), custom_call_target="AwsNeuronTransferWithStaticRing"',
        'b = f32[4] custom-call(a), custom_call_target="Sharding", sharding={devices=[2]<=[2]}',
        "ROOT c = f32[4] negate(b)",
    )
    assert operators(program) == ["neg"]


@pytest.fixture
def split():
    yield 'ROOT y = (f32[4,4,4], f32[4]) custom-call(x, w), custom_call_target="Split", backend_config="3"'
    registry.REGISTERED.pop("Split", None)


def test_a_user_registers_a_target(tmp_path, split):
    with pytest.raises(pomona.PomonaError, match=r"'Split'.*register_custom_call"):
        imported(tmp_path, split)

    @register_custom_call("Split")
    def _(call, x, w):
        scaled = x * int(call.config)
        scaled += torch.tensor([1.0, 2, 3, 4])
        return scaled, x.max(0).values.sum(0) + w + torch.ones(call.results[1].shape)

    expected = X * 3 + np.float32([1, 2, 3, 4]), X.max(0).sum(0) + WEIGHT + 1
    assert_same(run(imported(tmp_path, split), X, WEIGHT), expected)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda call, x, w: x, "gives 1 results where the file declares 2"),
        (lambda call, x, w: (x, x), r"where the file declares float32\[4, 4, 4\], float32\[4\]"),
        (lambda call, x, w: (x.add_(1), w), "leave its inputs as they are"),
        (lambda call, x, w: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_registered_function_is_held_to_the_file(tmp_path, split, function, cause):
    register_custom_call("Split")(function)
    with pytest.raises(pomona.PomonaError, match=cause):
        imported(tmp_path, split)
