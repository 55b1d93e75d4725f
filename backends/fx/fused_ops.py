"""The fused operators in the `pomona` namespace, each with its twin in plain ATen operators."""

from collections.abc import Callable

import torch
from torch import Tensor

from pomona.backends.fx.shapes import same_size
from pomona.backends.private.of_torch import OpOverload

# What each operator computes. A backend that refuses one traces its plain form instead.
PLAIN_FORMS: dict[OpOverload, Callable[..., Tensor]] = {}

_LIBRARY = torch.library.Library("pomona", "FRAGMENT")


def _like_first(first: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(first)


def _define(schema: str, plain: Callable[..., Tensor], fake: Callable[..., Tensor] = _like_first) -> OpOverload:
    """`fake` gives the shape, dtype and memory order of the result."""

    def eager(*operands: object) -> Tensor:
        return fake(*operands).copy_(plain(*operands))

    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, eager, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pomona::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.pomona, name).default
    PLAIN_FORMS[op] = plain
    return op


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def _rope_at(x: Tensor, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
    angles = positions[:, None, :, None].float() * inv_freq
    angles = torch.cat([angles, angles], -1)
    cos, sin = angles.cos(), angles.sin()
    if scale != 1:
        cos, sin = cos * scale, sin * scale
    cos, sin, width = cos.to(x.dtype), sin.to(x.dtype), angles.shape[-1]
    if width == x.shape[-1]:
        return _rope(x, cos, sin)
    return torch.cat([_rope(x[..., :width], cos, sin), x[..., width:]], -1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    last: Tensor,
    first: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    slots = torch.arange(k.shape[-2])[None]
    shown = slots <= last if first is None else (slots <= last) & (slots >= first)
    shown = shown if mask is None else shown & mask
    if softcap is None and sinks is None:
        grouped = q.shape[-3] != k.shape[-3]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, shown, scale=scale, enable_gqa=grouped)
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = torch.where(shown, scores if softcap is None else (scores / softcap).tanh() * softcap, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[-2]].to(v.dtype) @ v


def _attended(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(q) if same_size(q.shape[-1], v.shape[-1]) else q.new_empty(*q.shape[:-1], v.shape[-1])


# Rotate-half over the whole last axis of x. cos and sin have the dtype of x, and broadcast to its shape.
ROPE = _define("rope(Tensor x, Tensor cos, Tensor sin) -> Tensor", _rope)
# x is [B, H, L, D], positions are integers [1 or B, L], and inv_freq is float32 [R / 2]. Features past R pass through.
ROPE_AT = _define("rope_at(Tensor x, Tensor positions, Tensor inv_freq, float scale) -> Tensor", _rope_at)
# gate and up have one shape and one dtype.
SWIGLU = _define("swiglu(Tensor gate, Tensor up) -> Tensor", _swiglu)
# k and v are a cache [..., heads, slots, width]. A query sees the slots from `first` to `last` that `mask` shows.
# Those three broadcast to the scores, and the two integers have a last axis of 1. No slot beyond them is read.
# `softcap` bounds the scores through tanh. `sinks` is one more score for each head, whose weight goes to no value.
CACHED_ATTENTION = _define(
    "cached_attention(Tensor q, Tensor k, Tensor v, Tensor last, Tensor? first, Tensor? mask, float? scale, "
    "float? softcap=None, Tensor? sinks=None) -> Tensor",
    _cached_attention,
    _attended,
)
