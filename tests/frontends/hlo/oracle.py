"""Runs an imported program beside XLA's CPU client, and saves a JAX function in each form."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.backend import get_backend
from jaxlib import _hlo
from torch.utils._pytree import tree_leaves

import pomona

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def slow(*values):
    """Parameters that are left to the full run."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


FORMS = ["model.pb", "model.mlir", *slow("model.hlo", "model.mlirbc")]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def to_torch(array):
    array = np.array(array)
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def assert_same(actual, expected, tolerance=None):
    for got, want in zip(tree_leaves(actual), jax.tree.leaves(expected), strict=True):
        limit = TOLERANCES.get(want.dtype.name, 0) if tolerance is None else tolerance
        torch.testing.assert_close(got, to_torch(want), rtol=limit, atol=limit, equal_nan=True)


def run(program, *inputs):
    return program.module()(*map(to_torch, jax.tree.leaves(inputs)))


def check(function, *inputs, tolerance=None):
    """Import a JAX function, compare it with XLA on these inputs, and return the program."""
    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in jax.tree.leaves(inputs))):
        program = pomona.import_jax(function, *inputs)
        expected = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*inputs)  # compiles sooner
        assert_same(run(program, *inputs), expected, tolerance)
    return program


def check_text(folder, text, *inputs):
    """The same for StableHLO text."""
    (folder / "program.mlir").write_text(text)
    program = pomona.import_hlo(folder / "program.mlir")
    backend = get_backend("cpu")
    executable = backend.compile_and_load(text, backend.local_devices()[:1])
    assert_same(run(program, *inputs), executable.execute([jax.device_put(x) for x in inputs]))
    return program


def operators(program):
    """The name of each call in a program, such as "softmax"."""
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    return [target.__name__.partition(".")[0] for target in targets]


def save(path, function, *inputs):
    """Write the form that the path's ending names."""
    lowered = jax.jit(function).lower(*inputs)
    if path.suffix == ".pb":
        path.write_bytes(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())
    elif path.suffix == ".hlo":
        options = _hlo.HloPrintOptions()
        options.print_large_constants = True
        path.write_text(lowered.compiler_ir("hlo").as_hlo_module().to_string(options))
    elif path.suffix == ".mlir":
        path.write_text(lowered.as_text(debug_info=True))
    else:
        lowered.compiler_ir().operation.write_bytecode(buffer := io.BytesIO())
        path.write_bytes(buffer.getvalue())
    return path
