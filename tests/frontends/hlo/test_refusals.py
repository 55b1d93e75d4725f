"""Bad files and untranslatable instructions get one PomonaError that names the cause."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax import lax

import pomona
from pomona.frontends.hlo import limits

from .oracle import FORMS, normal, save

X = normal(4, 4)
SCALAR = "tensor<f32>"


def refusal(folder, content):
    (path := folder / "model").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(pomona.PomonaError) as caught:
        pomona.import_hlo(path)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


def test_one_error_lists_every_instruction():
    def function(x):
        root = lax.linalg.triangular_solve(x, x)
        spectrum = jnp.fft.fft(jnp.tanh(root))
        return jax.grad(lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (2, 2), (1, 1), "VALID").sum())(spectrum.real)

    with pytest.raises(pomona.PomonaError) as caught:
        pomona.import_jax(function, X)
    lines = str(caught.value).splitlines()[1:]
    assert [line.split()[0] for line in lines] == ["custom_call", "convert", "fft", "real", "select_and_scatter"]
    assert all(__file__ in line for line in lines)
    assert "tensor<4x4xcomplex<f32>> is not supported" in lines[1]


def test_a_function_that_jax_cannot_trace():
    with pytest.raises(pomona.PomonaError, match="JAX cannot trace it"):
        pomona.import_jax(lambda x: x if x.sum() > 0 else -x, X)


def test_a_missing_file(tmp_path):
    with pytest.raises(pomona.PomonaError, match="No such file"):
        pomona.import_hlo(tmp_path / "absent.pb")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"\xef\xbb\xbf\r\n// nothing\r\n", "it is empty"),
        (b"\x89PNG\r\n\x1a\n\x00", "it is not an HloModuleProto"),
        (b'{"format": "json"}', "it is not an HloModuleProto"),
        (b"\n\x03abc\x10\x01", "truncated or damaged"),
        ("module {}", "no function named main"),
        ("HloModule m\nENTRY e {\n a = f32[2] parameter(0)\n ROOT b = f32[3] negate(a)\n}", "damaged"),
        (
            "func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }",
            "<?xf32> is not supported",
        ),
        ("func.func @main(%x: tensor<99999999x99999999xf32>) { return }", "more than the limit"),
        ("module {" * 100_000, "brackets nest deeper than the limit"),
        ("HloModule m\nENTRY e { ROOT p = " + "(" * 100_000, "brackets nest deeper than the limit"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_empty_foreign_and_oversized_content(tmp_path, content, cause):
    assert cause in refusal(tmp_path, content)


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_file(tmp_path, form):
    data = save(tmp_path / form, lambda x: jnp.tanh(x @ X), X).read_bytes()
    assert "truncated or damaged" in refusal(tmp_path, data[: len(data) * 2 // 3])


def test_constants_that_were_left_out(tmp_path):
    lowered = jax.jit(lambda x: x @ X + normal(4, 4, seed=1)).lower(X)
    message = refusal(tmp_path, lowered.compiler_ir("hlo").as_hlo_module().to_string())
    assert "left out when it was printed" in message
    assert message.count("constant.") == 2
    elided = lowered.compiler_ir().operation.get_asm(large_elements_limit=4)
    assert refusal(tmp_path, elided).count("left out when it was printed") == 2


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with (path := tmp_path / "model.pb").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(pomona.PomonaError, match="larger than the limit"):
        pomona.import_hlo(path)


def calling(name, callee, times):
    calls = "".join(f"%v{i + 1} = call @{callee}(%v{i}) : ({SCALAR}) -> {SCALAR}\n" for i in range(times))
    return f"func.func @{name}(%v0: {SCALAR}) -> {SCALAR} {{\n{calls}return %v{times} : {SCALAR}\n}}\n"


def chain(length, times):
    names = ["main", *(f"f{i}" for i in range(length))]
    return "".join(map(calling, names, [*names[1:], ""], [times] * length + [0]))


def test_calls_past_the_limits(tmp_path):
    assert "recursive" in refusal(tmp_path, calling("main", "main", 1))
    assert "deeper than the limit of 64" in refusal(tmp_path, chain(2000, 1))
    assert "limit of 1,000,000 instructions" in refusal(tmp_path, chain(60, 2))


def test_calls_up_to_the_limit_import(tmp_path):
    (path := tmp_path / "model.mlir").write_text(chain(limits.MAX_NESTING, 1))
    assert pomona.import_hlo(path).module()(torch.tensor(2.0)) == 2


def test_a_comparator_that_is_no_order_of_keys(tmp_path):
    text = """
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %r = "stablehlo.sort"(%x) ({
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          %n = stablehlo.negate %b : tensor<f32>
          %c = stablehlo.compare LT, %a, %n : (tensor<f32>, tensor<f32>) -> tensor<i1>
          stablehlo.return %c : tensor<i1>
      }) {dimension = 0 : i64} : (tensor<4xf32>) -> tensor<4xf32>
      return %r : tensor<4xf32>
    }"""
    assert "sort: its comparator does not compare one key after another" in refusal(tmp_path, text)
