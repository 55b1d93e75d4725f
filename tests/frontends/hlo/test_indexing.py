"""Gather, scatter, dynamic slices and sorts give XLA's results, for indices out of range too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

import pomona

from .oracle import assert_same, check, normal, operators, run, slow

X = normal(5, 6, 7)
RAW = lax.GatherScatterMode.PROMISE_IN_BOUNDS  # JAX adds no checks of its own, so XLA's rules show


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, *slow(np.int64, np.int8, np.uint8, np.uint16)])
@pytest.mark.parametrize("starts", [(1, 2, 0), (-3, 100, 4)])
def test_dynamic_slices_clamp(starts, dtype):
    def both(x, starts):
        options = {"allow_negative_indices": False}
        part = lax.dynamic_slice(x, list(starts), (2, 3, 7), **options)
        return part, lax.dynamic_update_slice(x, -part[:, :1], list(starts), **options)

    starts = np.array(starts).astype(dtype)
    check(both, X, starts)
    with jax.enable_x64():
        known = pomona.import_jax(lambda x: both(x, jnp.asarray(starts)), X)
        assert_same(run(known, X), jax.jit(both)(X, starts))
    assert "index_select" not in operators(known)


@pytest.mark.parametrize(
    ("indices", "numbers", "sizes"),
    [
        ([[0], [9], [-2]], ((1, 2), (0,), (0,)), (1, 6, 7)),
        ([[[1, 2], [9, -1]]], ((0, 3), (1,), (2, 1)), (3, 1, 4)),
        ([4, 5, 6], ((), (0, 1, 2), (0, 1, 2)), (1, 1, 1)),
        ([[1], [7]], ((0, 2, 3), (), (1,)), (5, 6, 7)),
        ([[[i], [9 - 2 * i]] for i in range(6)], ((1,), (2,), (2,), (1,), (0,)), (4, 1, 1)),
    ],
)
def test_general_gather_clamps(indices, numbers, sizes):
    check(lambda x, i: lax.gather(x, i, lax.GatherDimensionNumbers(*numbers), sizes, mode=RAW), X, np.int32(indices))


@pytest.mark.parametrize(
    ("indices", "numbers", "updates"),
    [
        ([[0], [9], [-2], [0], [4]], ((1, 2), (0,), (0,)), (5, 6, 7)),
        ([[[1, 2], [5, 1], [2, 2]]], ((0, 3), (1,), (2, 1)), (3, 1, 3, 4)),
        ([4, 5, 6], ((), (0, 1, 2), (0, 1, 2)), ()),
        ([[0], [1]], ((1, 2, 3), (), (1,)), (2, 5, 6, 7)),
        ([[[i], [9 - 2 * i]] for i in range(6)], ((1,), (2,), (2,), (1,), (0,)), (6, 4, 2)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, *slow(np.int8, np.uint32)])
def test_general_scatter_drops_what_does_not_fit(indices, numbers, updates, dtype):
    def scatters(*operands):
        kinds = [lax.scatter, lax.scatter_add, lax.scatter_sub, lax.scatter_mul, lax.scatter_min, lax.scatter_max]
        return [kind(*operands, lax.ScatterDimensionNumbers(*numbers), mode=RAW) for kind in kinds]

    x, updates = ((array * 9).astype(np.int32).astype(dtype) for array in (X, normal(*updates)))
    check(scatters, x, np.int32(indices), updates)


def test_scatter_of_bools():
    check(lambda x, i, y: (x.at[i].max(y), x.at[i].min(y)), X[0, 0] > 0, np.int32([1, 1, 3]), np.array([1, 0, 0], bool))


def test_an_unusual_combiner_is_applied_once_for_each_update():
    check(lambda x, i: x.at[i].apply(jnp.sin), X, np.int32([1, 3, 1, 1]))
    with pytest.raises(pomona.PomonaError, match="2000 updates may collide"):
        pomona.import_jax(lambda x, i: x.at[i].apply(jnp.sin), X, np.zeros(2000, np.int32))


def test_numpy_indexing_needs_no_int64():
    def index(x, i):
        along = jnp.take_along_axis(x, i[:, None, None], 1)
        return x[i], jnp.take(x, i, 2), x[i, :, i], along, x.at[:, i].add(1), jax.vmap(lambda x, i: x[i])(x, i)

    program = check(index, X, np.int32([0, -1, 2, 8, 3]))
    assert all(node.meta["val"].dtype != torch.int64 for node in program.graph.nodes if node.op != "output")


@pytest.mark.parametrize("dtype", [np.float32, np.uint32, *slow(jnp.bfloat16, np.int32, np.uint8, bool)])
def test_sorts_are_stable_with_several_keys(dtype):
    x = (normal(4, 9) * 2).astype(np.int32).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[0, :6] = [np.nan, 0.0, -np.inf, -0.0, -np.nan, np.inf]

    def sorts(x, y):
        plain = jnp.sort(x, 0), jnp.argsort(x), jnp.argsort(x, descending=True)
        return plain, lax.sort((x, x[::-1], y), num_keys=2), lax.top_k(x, 7)

    check(sorts, x, normal(4, 9, seed=1))


def test_a_sort_of_floats_needs_no_bit_tricks():
    assert operators(check(jnp.sort, X)) == ["sort", "getitem", "gather"]
