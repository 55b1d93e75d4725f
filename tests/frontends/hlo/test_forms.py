"""Each form of a file imports alike, with its parameters, constants and source lines."""

import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

import pomona
from pomona.frontends.hlo import SUFFIXES

from .models import MODELS
from .oracle import FORMS, assert_same, check, normal, operators, run, save

X = normal(4, 3)

HLO = """HloModule example

double {
  x = f32[2,3] parameter(0)
  ROOT sum = f32[2,3] add(x, x)
}

ENTRY main {
  pair = (f32[2,3], (f32[2,3])) parameter(1)
  first = f32[2,3] parameter(0)
  left = f32[2,3] get-tuple-element(pair), index=0
  inner = (f32[2,3]) get-tuple-element(pair), index=1
  right = f32[2,3] get-tuple-element(inner), index=0
  twice = f32[2,3] fusion(left), kind=kLoop, calls=double,
    metadata={op_name="größe" source_file="модель.py" source_line=7}
  différence = f32[2,3] subtract(first, twice)
  ratio = f32[2,3]{1,0} divide(différence, right)
  ROOT flipped = f32[3,2]{0,1} bitcast(ratio)
}
"""
MLIR = """// größe
module @"модель" {
  func.func public @"größe"(%x: tensor<2x3xf32>, %y: tensor<2x3xf32>, %z: tensor<2x3xf32>) -> tensor<3x2xf32> {
    %0 = stablehlo.add %y, %y : tensor<2x3xf32> loc("модель.py":7:1)
    %差 = stablehlo.subtract %x, %0 : tensor<2x3xf32>
    %2 = stablehlo.divide %差, %z : tensor<2x3xf32>
    %3 = stablehlo.transpose %2, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
    return %3 : tensor<3x2xf32>
  }
}
"""


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model", MODELS)
def test_models_match_xla_and_are_fused_in_every_form(tmp_path, model, form):
    function, example, fused = MODELS[model]
    path = save(tmp_path / form, function, example)
    program = pomona.import_hlo(path)
    assert path.suffix in SUFFIXES
    assert_same(run(program, example), jax.jit(function)(example), 1e-4)
    assert {name: operators(program).count(name) for name in fused} == fused


@pytest.mark.parametrize("text", [HLO, MLIR], ids=["hlo", "mlir"])
@pytest.mark.parametrize(
    "as_saved", [str, lambda text: "\ufeff\r\n" + text.replace("\n", " \r\n\r\n")], ids=["clean", "windows"]
)
def test_text_imports_as_editors_save_it(tmp_path, text, as_saved):
    (path := tmp_path / "模型.txt").write_bytes(as_saved(text).encode())
    x, y, z = (normal(2, 3, seed=seed) for seed in range(3))
    program = pomona.import_hlo(path)
    assert_same(run(program, x, y, z), ((x - 2 * y) / z).T)
    traces = [node.meta.get("stack_trace", "") for node in program.graph.nodes if node.op == "call_function"]
    assert 'File "модель.py", line 7' in traces[0]
    assert not any(traces[1:])


def mixed(x):
    looped = lax.fori_loop(0, 3, lambda i, y: lax.cond(y.sum() > 0, jnp.sin, jnp.cos, y) + i, x)
    order = jnp.argsort(x[:, 0])
    return looped, x.at[order[:2]].add(1), x.argmax(1), lax.top_k(x, 2), jax.nn.softmax(x.T @ x).T, lax.erf(x)


def test_loops_sorts_and_scatters_come_through_hlo(tmp_path):
    assert_same(run(pomona.import_hlo(save(tmp_path / "model.pb", mixed, X)), X), jax.jit(mixed)(X))


def test_a_module_that_xla_has_compiled_imports(tmp_path):
    compiled = jax.jit(mixed).lower(X).compile()
    (path := tmp_path / "optimised.hlo").write_text(compiled.as_text())
    assert " fusion(" in path.read_text()
    assert_same(run(pomona.import_hlo(path), X), compiled(X))


@pytest.mark.slow
def test_a_portable_artifact_imports(tmp_path):
    (path := tmp_path / "model.mlirbc").write_bytes(jax.export.export(jax.jit(mixed))(X).mlir_module_serialized)
    assert_same(run(pomona.import_hlo(path), X), jax.jit(mixed)(X))


def located(x):
    y = jnp.sin(x)
    return jnp.where(y > 0, y, x)


@pytest.mark.parametrize("form", FORMS)
def test_nodes_point_at_the_jax_line(tmp_path, form):
    program = pomona.import_hlo(save(tmp_path / form, located, X))
    first = inspect.getsourcelines(located)[1]
    innermost = [
        node.meta["stack_trace"].splitlines()[-2] for node in program.graph.nodes if node.op == "call_function"
    ]
    assert innermost == [f'  File "{__file__}", line {first + n}, in located' for n in (1, 2, 2)]


def test_text_in_a_file_stays_text(tmp_path):
    name = r"\22\22\22\0Araise SystemExit\0A#"
    (path := tmp_path / "model.mlir").write_text(MLIR.replace("модель.py", name))
    program = pomona.import_hlo(path)
    assert "SystemExit" not in program.graph_module.code
    assert '""" raise SystemExit #' in list(program.graph.nodes)[3].meta["stack_trace"]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.uint32, np.float16, jnp.bfloat16, np.float64])
@pytest.mark.parametrize("size", [3, 200])
def test_constants_keep_their_values(dtype, size):
    values = (np.abs(normal(size, 2)) * 50 * (normal(size, 2, seed=1) > 0)).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        values[0], values[1] = [np.nan, -np.inf], [-0.0, -1e-4]
    check(lambda _: values, np.zeros(1, dtype), tolerance=0)


def test_a_repeated_value_is_not_expanded(tmp_path):
    huge = "tensor<1000000x1000000xf32>"
    (path := tmp_path / "model.mlir").write_text(f"""
    func.func @main(%x: tensor<f32>) -> ({huge}, tensor<f32>) {{
      %0 = stablehlo.constant dense<1.5> : {huge}
      %1 = stablehlo.add %0, %0 : {huge}
      %2 = stablehlo.broadcast_in_dim %x, dims = [] : (tensor<f32>) -> {huge}
      %3 = stablehlo.multiply %1, %2 : {huge}
      %4 = stablehlo.slice %3 [5:6, 7:8] : ({huge}) -> tensor<1x1xf32>
      %5 = stablehlo.reshape %4 : (tensor<1x1xf32>) -> tensor<f32>
      return %1, %5 : {huge}, tensor<f32>
    }}""")
    filled, element = pomona.import_hlo(path).module()(torch.tensor(2.0))
    assert (filled.shape, filled.untyped_storage().nbytes(), filled[9, 9], element) == ((10**6, 10**6), 4, 3, 6)


def test_import_jax_takes_trees_torch_tensors_and_unused_arguments():
    def function(parameters, unused, x):
        return {"y": x @ parameters["w"] + parameters["b"]}

    parameters = {"w": normal(3, 2), "b": normal(2)}
    program = pomona.import_jax(function, parameters, jnp.zeros(1), torch.from_numpy(X))
    result = program.module()(*program.example_inputs[0])
    assert isinstance(result, torch.Tensor)
    assert_same(result, function(parameters, None, X))


def test_without_jax_the_error_names_the_extra():
    script = "import sys; sys.modules['jax'] = None; import pomona.frontends.hlo as hlo; hlo.import_hlo('model.pb')"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "PomonaError: Importing HLO, StableHLO or JAX needs the hlo extra" in error
