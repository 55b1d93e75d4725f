"""A call is checked against all that export assumed, before anything changes."""

import io
import pickle
import re

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime
from harness import Function, assert_same, export, lower, on_both
from torch import nn, randn
from torch.export import Dim

import pomona
from pomona.compile_specs.signature import Signature, Slot
from pomona.runtime_bridge.method import bind
from pomona.tools.contents import inspect_file


def refused(message):
    return pytest.raises(pomona.PomonaError, match=re.escape(message))


class Branching(nn.Module):
    def forward(self, parts, *rest, extra):
        a, b = parts["a"], rest[0]
        fits = a.shape[0] % 3 == 0 and b.shape[0] > a.shape[0] and max(extra.shape[0], 5) != 7
        return (a.sum() + b.sum() + extra.sum()) * (2 if fits else 3)


def sized(a, b, extra):
    return ({"a": randn(a)}, randn(b)), {"extra": randn(extra)}


def saved_and_loaded(exported):
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize(
    ("backend", "options", "after"),
    [
        ("mlx", {}, saved_and_loaded),
        ("coreai", {}, None),
        pytest.param("mlx", {"strict": True}, None, marks=pytest.mark.slow),
        pytest.param("coreai", {"prefer_deferred_runtime_asserts_over_guards": True}, None, marks=pytest.mark.slow),
    ],
)
def test_a_size_on_the_other_side_of_a_branch_is_refused_by_both_runtimes(backend, options, after):
    example, shapes = sized(6, 9, 3), torch.export.ShapesCollection()
    for leaf in torch.utils._pytree.tree_leaves(example):
        shapes[leaf] = {0: Dim.AUTO(max=32)}
    exported = torch.export.export(Branching(), *example, dynamic_shapes=shapes, **options)
    lowered = lower(backend, after(exported) if after else exported)
    loaded, program = lowered.load(), Runtime.get().load_program(lowered.program.buffer)
    args, kwargs = sized(9, 12, 8)
    assert_same(loaded(*args, **kwargs), Branching()(*args, **kwargs))
    for sizes, name in [((7, 9, 3), "parts_a"), ((9, 9, 3), "rest_0"), ((6, 9, 7), "extra")]:
        args, kwargs = sized(*sizes)
        with pytest.raises(pomona.PomonaError, match=rf"Export assumed that .*{name}\.shape\[0\]"):
            loaded(*args, **kwargs)
        with pytest.raises(RuntimeError):
            program.load_method("forward").execute(torch.utils._pytree.tree_leaves((args, kwargs)))


@pytest.mark.parametrize(("backend", "exclude"), [("mlx", []), ("coreai", []), ("mlx", ["aten.slice"])])
def test_an_int_input_varies_within_its_range(backend, exclude):
    model, x = Function(lambda x, k: x[k - 1 : 2 * k] * k + 5), randn(16)
    exported = torch.export.export(model, (x, 5), dynamic_shapes=((None, Dim.DYNAMIC(min=2, max=8)),))
    loaded = lower(backend, exported, exclude=exclude).load()
    for k in (3, 8, np.int32(2)):
        assert_same(loaded(x, k), model(x, k))
    for k, message in [(9, "outside the exported range"), (3.0, "expected an int"), (2**70, "beyond 64 bits")]:
        with refused(message):
            loaded(x, k)


def test_a_constant_is_checked_exactly_even_with_no_delegate():
    x = randn(2).double()
    lowered = lower("coreai", export(lambda x, zero, one: {"both": (x * zero, x + one)}, [x, 0.0, 1]))
    assert lowered.calls[0] == 0
    loaded = lowered.load()
    assert loaded.methods == ["forward"]
    assert_same(loaded(x, 0.0, 1)["both"], (x * 0, x + 1))
    for numbers in [(-0.0, 1), (1e-9, 1), (0.0, 1.0), (0.0, True)]:
        with refused("but the model was exported for"):
            loaded(x, *numbers)


@on_both
def test_an_input_that_cannot_be_changed_or_read_is_refused_before_the_state_changes(backend):
    model = Function(lambda m, a, b: a.add_(1) * b + m.calls.add_(1), calls=torch.zeros(1))
    loaded, whole = lower(backend, export(model, [randn(3), randn(3)])).load(), randn(6)
    with torch.inference_mode():
        frozen = randn(3)
    for a, b, message in [
        (whole[:3], whole[2:5], "shares memory"),
        (whole.numpy()[::-2], whole[3:], "shares memory"),
        (randn(1).expand(3), randn(3), "is expanded"),
        (np.broadcast_to(np.ones(3, np.float32), 3), randn(3), "read-only"),
        (frozen, randn(3), "inference_mode"),
        (randn(3), randn(3).to_sparse(), "sparse"),
        (randn(3), torch.empty(3, device="meta"), "meta"),
        (randn(3), np.ones(3, np.longdouble).astype(object), "an array of object"),
    ]:
        with refused(message):
            loaded(a, b)
    twin = whole.clone()
    assert_same((loaded(whole[::2], whole[1::2]), whole), (model(twin[::2], twin[1::2]), twin))


def test_inputs_that_were_one_tensor_at_export_have_to_be_equal():
    x, y = randn(3), randn(3)
    loaded = lower("mlx", export(lambda a, b: a - b * 2, [x, x])).load()
    assert_same([loaded(y, y), loaded(y, y.clone())], [-y, -y])
    with refused("were one tensor at export"):
        loaded(x, y)


def test_a_message_writes_a_value_as_python_does():
    constants = [1e-5, 1e16, 123456789.125, 0.0001, 2.0, float("-inf"), "it's", 'a\t"b"\\', None, True]
    for constant in constants:
        signature = Signature([Slot("c", value=constant)], [], [])
        assert bind(signature, [constant]) == {}
        with refused(f"Input 'c' is -3, but the model was exported for {constant!r}."):
            bind(signature, [-3])


def test_a_lazy_conjugate_or_negation_is_resolved():
    z = randn(3, dtype=torch.complex64)
    loaded = lower("mlx", export(lambda z, x: z.imag * 2 + x, [z, randn(3)])).load()
    assert_same(loaded(z.conj(), z.conj().imag), -3 * z.imag)
    with refused("cannot be pickled"):
        pickle.dumps(loaded)


def test_a_signature_with_no_delegate_adds_no_method_to_the_file(tmp_path):
    lowered = lower("coreai", export(torch.sin, [torch.ones(2).double()]))
    assert (lowered.calls[0], lowered.program.methods | lowered.program.config_methods) == (0, {"forward"})
    with pytest.raises(pomona.PomonaError, match="float64"):
        lowered.load()(torch.ones(2))
    pomona.save(lowered.program, tmp_path / "model.pte")
    assert [each.name for each in inspect_file(tmp_path / "model.pte").methods[0].inputs] == ["inputs_0"]
