"""Instructions that move, contract and reduce tensors give XLA's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from .oracle import check, check_text, normal, operators, slow

X = normal(3, 4, 5)


def integers(*shape, dtype=np.int32):
    return (normal(*shape) * 20).astype(np.int32).astype(dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        lambda x: (x, x, x + 1, x + 1, jnp.ones(3)),
        lambda x: x.transpose(2, 0, 1).reshape(10, 6) + 1,
        lambda x: x.transpose(1, 0, 2)[:, None] * x[0, :, None, None, :1],
        lambda x: lax.broadcast_in_dim(x, (3, 2, 4, 5), (0, 2, 3)).reshape(6, 20),
        lambda x: lax.rev(jnp.broadcast_to(x.T, (2, 5, 4, 3)), (0, 1, 3)),
        lambda x: jnp.concatenate([x, x[:, :0], 2 * x, jnp.ones((3, 1, 5))], 1),
        lambda x: lax.slice(x, (1, 0, 1), (3, 4, 5), (1, 3, 2)),
        lambda x: lax.pad(x, 7.0, [(1, 2, 1), (-1, 2, 0), (-2, -1, 2)]),
        lambda x: lax.pad(x, x[0, 0, 0], [(0, 1, 2), (2, -5, 0), (0, 0, 0)]),
        lambda x: lax.pad(x[:0], 1.0, [(1, 1, 0)] * 3),
        lambda x: x + lax.broadcasted_iota(jnp.float32, x.shape, 1),
        lambda x: (x[:0] * 2, x[:0].sum(0), x[:, :0].reshape(3, 0) @ x[:0, 0]),
    ],
)
def test_moving_elements(function):
    check(function, X)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("ij,jk", (3, 4), (4, 5)),
        ("i,i", (4,), (4,)),
        ("i,j", (3,), (4,)),
        ("ij,j", (3, 4), (4,)),
        ("btd,dhk->bhtk", (2, 3, 4), (4, 5, 6)),
        ("abcd,dbea->ace", (2, 3, 4, 5), (5, 3, 6, 2)),
        ("bij,bkj->bki", (1, 3, 4), (1, 5, 4)),
    ],
)
def test_general_dot(equation, left, right):
    check(lambda x, y: jnp.einsum(equation, x, y), normal(*left), normal(*right, seed=1))
    check(lambda x: jnp.einsum(equation, x, normal(*right, seed=1)), normal(*left))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(np.int8, np.int8), (np.int8, np.int32), (np.uint32, np.uint32), (bool, bool), (jnp.bfloat16, np.float32)],
)
def test_dot_accumulates_in_the_type_of_its_result(dtype, result):
    x = integers(3, 4, dtype=dtype)
    check(lambda x, y: lax.dot(x, y, preferred_element_type=result), x, x.T)


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 4, 7, 6), (6, 4, 3, 2), {}),
        ((2, 7, 6, 4), (3, 3, 4, 5), {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "window_strides": (2, 2)}),
        ((2, 4, 7, 6), (6, 2, 3, 2), {"feature_group_count": 2, "rhs_dilation": (2, 1)}),
        ((4, 3, 7, 6), (6, 3, 3, 2), {"batch_group_count": 2}),
        ((2, 4, 7, 6), (6, 4, 3, 2), {"lhs_dilation": (2, 3), "padding": ((2, 1), (-1, 3))}),
        ((2, 4, 9), (3, 4, 2), {"padding": ((-2, -1),)}),
        ((1, 2, 4, 4, 4), (3, 2, 2, 2, 2), {}),
        ((2, 4), (3, 4), {}),
    ],
)
@pytest.mark.parametrize("make", [normal, *slow(integers)])
def test_convolution(image, kernel, options, make):
    options = {"window_strides": (1,) * (len(image) - 2), "padding": "SAME"} | options
    check(lambda x, w: lax.conv_general_dilated(x, w, **options), make(*image), make(*kernel))


def test_instructions_that_jax_does_not_write(tmp_path):
    text = """
    func.func @main(%x: tensor<1x2x5xf32>, %w: tensor<2x2x3xf32>, %v: tensor<2xf32>)
        -> (tensor<1x2x3xf32>, tensor<1x2x5xf32>, tensor<3x2xf32>, tensor<f32>, tensor<2xf32>) {
      %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {reverse = [true]}
          {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
          : (tensor<1x2x5xf32>, tensor<2x2x3xf32>) -> tensor<1x2x3xf32>
      %a = stablehlo.abs %v : tensor<2xf32>
      %1 = "stablehlo.batch_norm_inference"(%x, %v, %a, %v, %a) {epsilon = 0.01 : f32, feature_index = 1 : i64}
          : (tensor<1x2x5xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x5xf32>
      %2 = stablehlo.broadcast %v, sizes = [3] : (tensor<2xf32>) -> tensor<3x2xf32>
      %3 = stablehlo.dot %v, %a : (tensor<2xf32>, tensor<2xf32>) -> tensor<f32>
      %4 = "stablehlo.map"(%v, %a) ({
        ^bb0(%p: tensor<f32>, %q: tensor<f32>):
          %r = stablehlo.subtract %p, %q : tensor<f32>
          stablehlo.return %r : tensor<f32>
      }) {dimensions = array<i64: 0>} : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
      return %0, %1, %2, %3, %4 : tensor<1x2x3xf32>, tensor<1x2x5xf32>, tensor<3x2xf32>, tensor<f32>, tensor<2xf32>
    }"""
    check_text(tmp_path, text, normal(1, 2, 5), normal(2, 2, 3), np.float32([-0.5, 2]))


@pytest.mark.parametrize("dtype", [np.float32, *slow(np.int8, np.uint8, np.uint32)])
@pytest.mark.parametrize("axes", [(1,), (2, 0), (0, 1, 2)])
def test_reduce_with_any_initial_value(dtype, axes):
    def reductions(x):
        return [lax.reduce(x, dtype(3), step, axes) for step in (lax.add, lax.mul, lax.max, lax.min)]

    check(reductions, X if dtype is np.float32 else integers(3, 4, 5, dtype=dtype))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_short_sums_in_half_precision_round_as_xla_does(dtype):
    def sums(x):
        return lax.reduce(x, dtype(3), lax.add, (0,)), lax.cumsum(x, 1)

    check(sums, (5 * normal(6, 9)).astype(dtype), tolerance=0)


def test_reduce_of_bools_bits_and_broadcasts():
    def reductions(x):
        bits = [lax.reduce(x, np.int32(0), step, (0, 2)) for step in (lax.bitwise_or, lax.bitwise_xor)]
        return (x > 0).any(1), (x > -30).all((0, 2)), jnp.broadcast_to(x, (2, 3, 4, 5)).sum((0, 2)), bits

    check(reductions, integers(3, 4, 5))


def test_reduce_of_several_operands_keeps_their_order():
    def compose(f, g):
        return f[0] * g[0], f[1] * g[0] + g[1]

    check(lambda a, b: lax.reduce((a, b), (1.0, 0.0), compose, (1,)), 1 + normal(2, 37) / 9, normal(2, 37, seed=1))
    check(
        lambda a, b: lax.reduce((a, b), (0.5, 0), lambda p, q: (p[0] + q[0], lax.min(p[1], q[1])), (0,)),
        X,
        integers(3, 4, 5),
    )


@pytest.mark.parametrize("dtype", [np.float32, bool, *slow(jnp.bfloat16, np.int32, np.uint8, np.uint32)])
def test_argmax_finds_the_first_extreme_or_nan(dtype):
    x = np.array([[1, 3, 3, 0, 0], [2, 2, 2, 2, 2], [0, 5, 1, 5, 0]]).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[1], x[2, 2:4] = -np.inf, np.nan
    program = check(lambda x: [f(x, axis) for f in (jnp.argmax, jnp.argmin) for axis in (0, 1)], x)
    assert operators(program).count("argmax") == (0 if dtype in (np.uint32, bool) else 2)


@pytest.mark.parametrize(
    "window",
    [
        ((1, 2, 2), (1, 2, 2), "VALID"),
        ((1, 3, 3), (1, 2, 1), "SAME"),
        ((2, 1, 1), (1, 1, 1), ((3, 0), (0, 0), (0, 0))),
        ((2, 3, 4), (1, 1, 2), "SAME"),
        ((1, 7, 3), (1, 2, 1), ((0, 0), (5, 4), (2, 2)), (1, 2, 1), (1, 1, 2)),
        ((2, 2, 1), (1, 2, 1), ((1, 0), (0, 1), (-1, 0)), (2, 1, 1), (1, 2, 1)),
    ],
)
@pytest.mark.parametrize("x", [X, *slow(integers(3, 4, 5))], ids=["float", "integer"])
def test_reduce_window(window, x):
    steps = [(0, lax.add), (1, lax.max), (100, lax.min), (1, lax.mul)]
    check(lambda x: [lax.reduce_window(x, x.dtype.type(first), step, *window) for first, step in steps], x)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("size", [6, 45])
def test_running_totals(size, reverse):
    functions = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp]
    program = check(lambda x: [f(x, 1, reverse) for f in functions], normal(2, size))
    assert "cumsum" in operators(program)


def test_pooling_uses_the_pooling_kernels():
    def pools(x):
        window = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
        return lax.reduce_window(x, -jnp.inf, lax.max, *window), lax.reduce_window(x, 0.0, lax.add, *window)

    assert {"max_pool2d", "avg_pool2d"} <= set(operators(check(pools, normal(2, 7, 8, 3))))


def test_random_bits_from_a_key():
    check(lambda key: jax.random.bits(key, (5,)), np.uint32([1, 2]))
