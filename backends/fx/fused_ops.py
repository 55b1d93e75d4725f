"""The fused operators in the `pomona` namespace, each with its equivalent in plain ATen operators."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pomona.backends.fx.shapes import same_size
from pomona.backends.private.of_torch import OpOverload

Results: TypeAlias = Tensor | tuple[Tensor, ...]

# What each operator computes. A backend that refuses one traces its plain form instead.
PLAIN_FORMS: dict[OpOverload, Callable[..., Results]] = {}

_LIBRARY = torch.library.Library("pomona", "FRAGMENT")


def _like_first(first: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(first)


def _define(schema: str, plain: Callable[..., Results], fake: Callable[..., Results] = _like_first) -> OpOverload:
    """`fake` gives the shape, dtype and memory order of the result."""

    def eager(*operands: object) -> Results:
        return tree_map(Tensor.copy_, fake(*operands), plain(*operands))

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
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = torch.where(shown, scores if softcap is None else (scores / softcap).tanh() * softcap, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[-2]].to(v.dtype) @ v


def _attended(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(q) if same_size(q.shape[-1], v.shape[-1]) else q.new_empty(*q.shape[:-1], v.shape[-1])


def _delta_rule(*operands: Tensor) -> Results:
    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> list[Tensor]:
        state = state * decay[..., None]
        state = state + k[..., None] * ((v - (state * k[..., None]).sum(-2)) * beta[..., None])[..., None, :]
        return [state, (state * q[..., None]).sum(-2)]

    return tuple(torch.ops.higher_order.scan(step, [operands[0]], list(operands[1:]), ()))


def _fft(x: Tensor, bins: int) -> Tensor:
    signal = torch.complex(x[..., 0], x[..., 1]) if x.shape[-1] == 2 else x[..., 0]
    return torch.view_as_real(torch.fft.fft(signal)[..., :bins])


def _survivors(hides: Tensor) -> Tensor:
    kept = hides.new_ones(hides.shape[0])
    for place, row in enumerate(hides):
        kept &= ~(row & kept[place])
    return kept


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
# x[i] @ weights[indices[i]], for floats of rank 3. A negative index counts from the end.
GATHER_MM = _define(
    "gather_mm(Tensor x, Tensor weights, Tensor indices) -> Tensor",
    lambda x, weights, chosen: x.bmm(weights[chosen]),
    lambda x, weights, chosen: x.new_empty(*x.shape[:2], weights.shape[2]),
)
# All are float32. The state is [B, H, K, V], and the others [T, B, H, ...], where `decay` ends in 1 or K and is not
# negative. It gives the last state and the outputs.
GATED_DELTA = _define(
    "gated_delta(Tensor state, Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta) -> (Tensor, Tensor)",
    _delta_rule,
    lambda state, q, k, v, *gates: (state.new_empty(state.shape), v.new_empty(v.shape)),
)
# The first `bins` terms of a Fourier transform, unscaled. x is [..., n, 2] for a complex signal, and else [..., n, 1].
FFT = _define("fft(Tensor x, SymInt bins) -> Tensor", _fft, lambda x, bins: x.new_empty(*x.shape[:-2], bins, 2))
# `view_as_complex` as a copy. ExecuTorch cannot trace torch's own where a weight may want a gradient.
AS_COMPLEX = _define(
    "as_complex(Tensor pairs) -> Tensor",
    lambda pairs: torch.complex(pairs[..., 0], pairs[..., 1]),
    lambda pairs: pairs.new_empty(pairs.shape[:-1], dtype=pairs.dtype.to_complex()),
)
# Which items no surviving item hides, where hides[i, j] is true only for i < j. A backend repeats "keep what nothing
# kept hides" until nothing changes. ExecuTorch could not retrace that as a `while_loop` if the data decides the count.
SURVIVORS = _define("survivors(Tensor hides) -> Tensor", _survivors, lambda hides: hides.new_empty(hides.shape[0]))
del PLAIN_FORMS[AS_COMPLEX], PLAIN_FORMS[SURVIVORS]  # Neither can be traced into anything plainer.
