"""Damage anywhere in a file that `save` wrote is an error, or changes nothing."""

import functools
import struct

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from harness import Function, assert_same, export, lower, on_both, partitioner

import pomona
from pomona.compile_specs.envelope import CHECKSUM_TABLE
from pomona.tools.contents import inspect_file

X = torch.arange(16.0).view(2, 8) / 16


@functools.cache
def partly_delegated(backend):
    """The last matmul and its weight stay outside the delegate."""
    model = Function(lambda m, x: m.inner(x).tanh() @ m.w, inner=torch.nn.Linear(8, 64), w=torch.randn(64, 4))
    lowered = lower(backend, export(model, [X]), exclude=["aten.mm", "aten.matmul"])
    assert min(lowered.calls) > 0
    return model, lowered.program


def saved(backend, folder):
    model, program = partly_delegated(backend)
    pomona.save(program, folder / "model.pte")
    return model, folder / "model.pte"


def flip(path, place):
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1 << place % 8]))


def count_refused_flips(path, damaged):
    intact = pomona.load(path)  # Keeps a Core AI asset loaded.
    expected, refused = intact(X), 0
    for place in range(damaged.stat().st_size):
        flip(damaged, place)
        try:
            assert torch.equal(pomona.load(path)(X), expected), place
        except pomona.PomonaError:
            refused += 1
        flip(damaged, place)
    return refused


@on_both
def test_no_flipped_bit_changes_a_result(backend, tmp_path):
    _, path = saved(backend, tmp_path)
    assert count_refused_flips(path, path) > 0.8 * path.stat().st_size  # The rest is padding.


@pytest.mark.parametrize("options", [{"uses_sidecar": True}, {"take_over_constant_data": False}])
def test_no_flipped_bit_in_a_ptd_changes_a_result(tmp_path, options):
    edge = to_edge_transform_and_lower(export(torch.nn.Linear(8, 64), [X]), partitioner=[partitioner("mlx", **options)])
    pomona.save(edge.to_executorch(ExecutorchBackendConfig(external_constants=True)), tmp_path / "model.pte")
    (sidecar,) = tmp_path.glob("*.ptd")
    assert count_refused_flips(tmp_path / "model.pte", sidecar) > 0.8 * sidecar.stat().st_size


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-600] + bytes(600), "table at its end is missing"),
        (lambda data: data[:-5], "table at its end is missing"),
        (lambda data: data[:-600], "is truncated: it has"),
        (lambda data: data[:100] + b"?" + data[101:], "bytes 0 to .* do not match"),
    ],
)
def test_loading_and_the_tools_name_the_damage(tmp_path, damage, cause):
    _, path = saved("mlx", tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    for use in (pomona.load, inspect_file):
        with pytest.raises(pomona.PomonaError, match=f"model.pte.*{cause}"):
            use(path)


@on_both
def test_the_table_leaves_out_the_delegates_weights_and_executorch_ignores_it(backend, tmp_path):
    model, path = saved(backend, tmp_path)
    data = path.read_bytes()
    (length,) = struct.unpack("<I", data[-8:-4])
    covered = b"".join(data[start : start + size] for start, size, _ in CHECKSUM_TABLE.open(data[-8 - length : -8]))
    assert model.w.numpy().tobytes() in covered
    inner = model.inner.weight.detach()
    layouts = [each.numpy().tobytes() for each in (inner, inner.T)]
    assert any(each in data for each in layouts)
    assert not any(each in covered for each in layouts)
    program = Runtime.get().load_program(path)
    assert_same(program.load_method("forward").execute([X]), model(X))


def test_a_large_weight_outside_a_delegate_is_checked_to_its_end(tmp_path):
    model = Function(lambda m, x: x.double().sum() * m.w[-1], w=torch.rand(5, 2**20, dtype=torch.float64))
    pomona.save(lower("coreai", export(model, [X]), exclude=["aten.select"]).program, path := tmp_path / "model.pte")
    assert_same(pomona.load(path)(X), model(X))
    flip(path, path.read_bytes().index(model.w[-1, -4:].numpy().tobytes()))
    with pytest.raises(pomona.PomonaError, match="do not match their checksum"):
        pomona.load(path)
