"""A small transformer and a small convolutional network in plain JAX, with their weights as constants."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .oracle import normal

TOKENS = np.int32([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])
IMAGES = normal(2, 12, 12, 3)


def weight_maker():
    seeds = itertools.count()
    return lambda *shape: normal(*shape, seed=next(seeds)) / np.float32(np.sqrt(np.prod(shape[:-1])))


def transformer(tokens):
    """Two blocks: layer norm with JAX's own grouped attention, then RMS norm with attention by einsum."""
    weight = weight_maker()

    def layer_norm(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * weight(32) + weight(32)

    def rms_norm(x):
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * weight(32)

    def grouped_attention(q, k, v):
        return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)

    def einsum_attention(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / np.sqrt(8)
        scores = jnp.where(jnp.tril(jnp.ones((6, 6), bool)), scores, -1e9)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    x = jnp.asarray(weight(50, 32))[tokens] + weight(6, 32)
    for norm, attention in ((layer_norm, grouped_attention), (rms_norm, einsum_attention)):
        q, k, v = (part.reshape(2, 6, 4, 8) for part in jnp.split(norm(x) @ weight(32, 96), 3, -1))
        x += attention(q, k, v).reshape(x.shape) @ weight(32, 32)
        x += jax.nn.gelu(norm(x) @ weight(32, 64) + weight(64)) @ weight(64, 32)
    return x @ weight(32, 50)


def convnet(images):
    weight = weight_maker()

    def convolve(x, features, stride):
        layout = ("NHWC", "HWIO", "NHWC")
        kernel = weight(3, 3, x.shape[-1], features)
        x = lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)
        return jax.nn.relu(x + weight(features))

    x = lax.reduce_window(convolve(images, 8, 1), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = lax.reduce_window(convolve(x, 16, 2), 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "SAME") / 4
    return jax.nn.softmax(jax.nn.standardize(x.mean((1, 2))) @ weight(16, 10))


# Each with its input, and how often each fused operator must appear.
MODELS = {
    "transformer": (transformer, TOKENS, {"scaled_dot_product_attention": 2, "layer_norm": 2, "rms_norm": 2}),
    "convnet": (convnet, IMAGES, {"convolution": 2, "max_pool2d": 1, "avg_pool2d": 1, "layer_norm": 1, "softmax": 1}),
}
