"""Written-out softmax, norms and attention become fused operators, and their look-alikes do not."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
from jax import lax

from .oracle import check, normal, operators, slow

X, WEIGHT, BIAS = normal(2, 5, 8), normal(8), normal(8, seed=1)
Q, K, V = (normal(2, 6, 4, 8, seed=seed) for seed in range(3))
MASK = normal(2, 1, 6, 6) > 0
MASK[0, 0, 2] = False  # a row with no key at all
SDPA = "scaled_dot_product_attention"


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def flax_layer_norm(x, w, b):
    variance = jnp.maximum(0.0, lax.square(x).mean(-1) - lax.square(x.mean(-1)))
    return (x - x.mean(-1)[..., None]) * (lax.rsqrt(variance[..., None] + 1e-6) * w) + b


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x, w, b: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b, "layer_norm"),
        (lambda x, w, b: b + w * (x - mean(x)) * lax.rsqrt(1e-5 + mean((x - mean(x)) ** 2)), "layer_norm"),
        (lambda x, w, b: jax.nn.standardize(x) * w + b, "layer_norm"),
        (flax_layer_norm, "layer_norm"),
        (lambda x, w, b: x * lax.rsqrt(mean(x * x) + 1e-6) * w, "rms_norm"),
        (lambda x, w, b: w * x / jnp.sqrt(mean(jnp.square(x)) + 0.1), "rms_norm"),
        (lambda x, w, b: x * ((mean(x**2.0) + 1e-6) ** -0.5 * w), "rms_norm"),
        (lambda x, w, b: jax.nn.softmax(x, 1), "softmax"),
        (lambda x, w, b: jax.nn.gelu(x, approximate=False), "gelu"),
    ],
)
@pytest.mark.parametrize("x", [X, *slow(X[:1], X[0])], ids=["batch", "one", "matrix"])
def test_an_idiom_is_one_operator(function, name, x):
    assert operators(check(function, x, WEIGHT, BIAS)) == [name]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: jax.nn.standardize(x, axis=1) * x + x, "layer_norm"),
        (lambda x: jax.nn.standardize(x.T, axis=(0, 2)) * 2 + 1, "layer_norm"),
        (lambda x: flax_layer_norm(x.transpose(0, 2, 1), WEIGHT[:5], BIAS[:5]), "layer_norm"),
        (lambda x: (jax.nn.standardize(x) + BIAS) * WEIGHT + BIAS, "layer_norm"),
        (lambda x: (y := x * WEIGHT) * lax.rsqrt(mean(y * y) + 1e-6) / 3, "rms_norm"),
        (lambda x: x * lax.rsqrt(mean(x * x, 0) + 1e-6) * WEIGHT, "rms_norm"),
        (lambda x: jax.nn.softmax(x.astype(jnp.bfloat16)), "softmax"),
    ],
)
def test_idioms_are_found_along_any_axes_and_among_other_factors(function, name):
    assert name in operators(check(function, X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True),
        lambda x: (e := jnp.exp(x - x.max(-1, keepdims=True))) / e.sum(-1),
        lambda x: (e := jnp.exp(x - x.max(0))) / e.sum(-1, keepdims=True),
        lambda x: x * lax.rsqrt((x * x).mean(-1) + 1e-6),
        lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) / 3 + 1e-6),
        lambda x: x.T * lax.rsqrt(mean(x * x) + 1e-6),
        lambda x: lax.rsqrt(mean(x * x) + 1e-6) / x,
        lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + 0.1),
        lambda x: (x - mean(x, 0)) * lax.rsqrt(x.var(-1, keepdims=True) + 0.1),
        lambda x: 0.5 * x * lax.erfc(-x * 0.7),
    ],
)
def test_look_alikes_stay_written_out(function):
    assert not {"softmax", "layer_norm", "rms_norm", "gelu"} & set(operators(check(function, normal(4, 4))))


def by_einsum(q, k, v, change=lambda scores: scores, axis=-1):
    weights = jax.nn.softmax(change(jnp.einsum("bthd,bshd->bhts", q, k) / jnp.sqrt(8.0)), axis)
    return jnp.einsum("bhts,bshd->bthd", weights, v)


attend = jax.nn.dot_product_attention
ATTENTIONS = {
    "plain": lambda q, k, v, m: attend(q, k, v),
    "causal": lambda q, k, v, m: attend(q, k, v, is_causal=True),
    "causal, fewer queries": lambda q, k, v, m: attend(q[:, :3], k, v, is_causal=True),
    "one query": lambda q, k, v, m: attend(q[:1, :1], k[:1], v[:1], scale=0.5),
    "grouped": lambda q, k, v, m: attend(q, k[:, :, :2], v[:, :, :2], is_causal=True),
    "one key head": lambda q, k, v, m: attend(q, k[:, :, :1], v[:, :, :1], mask=m),
    "masked": lambda q, k, v, m: attend(q, k, v, mask=m),
    "constant mask": lambda q, k, v, m: attend(q, k, v, mask=MASK),
    "window": lambda q, k, v, m: attend(q, k, v, local_window_size=(1, 1)),
    "bias": lambda q, k, v, m: attend(q, k, v, bias=normal(1, 4, 6, 6)),
    "bias and mask": lambda q, k, v, m: attend(q, k, v, bias=q[:, :, :, :6].swapaxes(1, 2), mask=m),
    "einsum": lambda q, k, v, m: by_einsum(q, k, v[..., :3]),
    "-1e9": lambda q, k, v, m: by_einsum(q, k, v, lambda s: jnp.where(~m, -1e9, s)),
    "-inf": lambda q, k, v, m: by_einsum(q, k, v, lambda s: jnp.where(m, s, -jnp.inf)),
    "added -inf": lambda q, k, v, m: by_einsum(q, k, v, lambda s: jnp.where(m, 0, -jnp.inf) + s),
    "matrices": lambda q, k, v, m: jax.nn.softmax(q[0, 0] @ k[0, 0].T) @ v[0, 0],
    "bfloat16": lambda q, k, v, m: attend(*(x.astype(jnp.bfloat16) for x in (q, k, v)), is_causal=True),
}


@pytest.mark.parametrize("function", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_is_fused_and_keeps_xlas_meaning_of_a_fully_masked_row(function):
    names = operators(check(function, Q, K, V, MASK))
    assert names.count(SDPA) == 1
    assert not {"softmax", "matmul", "exp"} & set(names)


@pytest.mark.parametrize("heads", [4, 2])
def test_a_causal_mask_is_not_stored(heads):
    program = check(functools.partial(attend, is_causal=True), Q, K[:, :, :heads], V[:, :, :heads])
    (node,) = program.graph.find_nodes(op="call_function", target=getattr(torch.ops.aten, SDPA).default)
    assert node.args[3:] == (None, 0.0, True)
    assert not program.constants


@pytest.mark.parametrize(
    "options",
    [{"axis": -2}, {"change": jnp.tanh}, {"change": lambda s: jnp.where(MASK, s, -3.0)}, {"change": jnp.square}],
)
def test_what_is_not_attention_stays_written_out(options):
    assert SDPA not in operators(check(functools.partial(by_einsum, **options), Q, K, V))
