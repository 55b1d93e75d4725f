"""Elementwise instructions give XLA's results, at the edges of each type too."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from .oracle import check, normal, operators, slow

FLOATS = [np.float32, jnp.bfloat16, np.float16, np.float64]
INTEGERS = [np.int32, np.uint8, np.uint32, np.int8, np.int16, np.int64, np.uint16]
EACH_FLOAT, EACH_INTEGER = FLOATS[:1] + slow(*FLOATS[1:]), INTEGERS[:3] + slow(*INTEGERS[3:])


def edges(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in FLOATS:
        return np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.3, -7, 300, np.inf, -np.inf, np.nan], dtype)
    bounds = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, bounds.bits - 1, bounds.bits, 100, -1, -2, -7]).astype(dtype)
    return np.concatenate([small, np.array([bounds.min, bounds.max, bounds.max // 2 + 1], dtype)])


def pairs(dtype):
    return np.meshgrid(edges(dtype), edges(dtype))


def each(*functions):
    return lambda *operands: [function(*operands) for function in functions]


@pytest.mark.parametrize("dtype", EACH_FLOAT)
def test_functions_of_one_float(dtype):
    even = lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)  # noqa: E731
    exact = [lax.abs, lax.neg, lax.sign, lax.ceil, lax.floor, lax.round, even, lax.is_finite]
    roots = [lax.sqrt, lax.rsqrt, lax.cbrt, lax.square, lax.exp, lax.expm1, lax.log, lax.log1p, lax.logistic]
    angles = [lax.sin, lax.cos, lax.tan, lax.tanh, lax.asin, lax.acos, lax.atan, lax.asinh, lax.acosh, lax.atanh]
    check(each(*exact, *roots, *angles, lax.erf, lax.erfc), edges(dtype))


def test_special_functions():
    check(each(lax.sinh, lax.cosh, lax.erf_inv, lax.lgamma, lax.digamma), np.linspace(0.1, 0.9, 9, dtype=np.float32))


@pytest.mark.parametrize("dtype", EACH_FLOAT)
def test_functions_of_two_floats(dtype):
    check(each(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.pow, lax.atan2, lax.max, lax.min), *pairs(dtype))


@pytest.mark.parametrize("dtype", EACH_INTEGER)
def test_integer_arithmetic_truncates_wraps_and_never_traps(dtype):
    check(each(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min), *pairs(dtype))
    check(each(lax.neg, lax.sign, jnp.abs, lambda x: x**3, lambda x: x // 3, lambda x: x % 3), edges(dtype))


@pytest.mark.parametrize("dtype", [*EACH_INTEGER, *slow(np.uint64)])
def test_bit_operations(dtype):
    shifts = [lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical]
    check(each(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, *shifts), *pairs(dtype))
    check(each(lax.bitwise_not, lax.population_count, lax.clz), edges(dtype))


def test_logic():
    functions = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.min, lambda x, _: ~x]
    check(each(*functions), *pairs(np.bool_))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint32, np.float32, *slow(np.int8, np.uint8, np.uint64, jnp.bfloat16)])
def test_comparisons_in_every_direction(dtype):
    check(each(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge), *pairs(dtype))


@pytest.mark.parametrize("source", [np.bool_, *EACH_INTEGER, *EACH_FLOAT])
def test_conversions_saturate_or_wrap(source):
    x = edges(source)
    if source in (np.float32, np.float64):
        x = np.concatenate([x, np.array([2**31, -(2**31), 2**31 - 128, 3e9, 5e9, 1e19, -1e19, 255.9], source)])
    targets = [np.bool_, *INTEGERS, *FLOATS]
    check(lambda x, _: [x.astype(target) for target in targets], x, np.int64(0))  # the int64 turns on 64-bit mode


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32])
def test_clamp_with_crossed_bounds(dtype):
    check(lambda x, y: [lax.clamp(y, x, y.T), lax.clamp(dtype(1), x, dtype(5))], *pairs(dtype))


def test_select_among_several():
    check(lax.select_n, np.int32([0, 2, 1]), normal(3), normal(3, seed=1), normal(3, seed=2))


@pytest.mark.parametrize("target", [np.int32, np.uint32, np.int16, np.uint8, np.float32])
def test_bitcasts_there_and_back(target):
    def there_and_back(x):
        bits = lax.bitcast_convert_type(x.T, target)
        return bits, lax.bitcast_convert_type(bits, x.dtype)

    check(there_and_back, normal(2, 3))


@pytest.mark.parametrize(("exponent", "mantissa"), [(5, 10), (8, 7), (3, 2), (8, 23)])
def test_reduced_precision(exponent, mantissa):
    x = np.concatenate([edges(np.float32), normal(50) * 10.0 ** np.linspace(-9, 9, 50, dtype=np.float32)])
    check(lambda x: lax.reduce_precision(x, exponent, mantissa), x, tolerance=0)


def test_division_by_a_constant_needs_no_guard():
    assert operators(check(lambda x: lax.div(x, 3), edges(np.int32))) == ["div"]
