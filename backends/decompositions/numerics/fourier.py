"""Fourier transforms. All come down to `pomona::fft`, which runs as matmuls where a backend has no kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from pomona.backends.decompositions.numerics.pairs import joined
from pomona.backends.decompositions.registry import aten, decomposition, fail_unless
from pomona.backends.fx.fused_ops import AS_COMPLEX, FFT
from pomona.backends.fx.shapes import upper_bound
from pomona.backends.private import of_torch

_LONGEST_DIRECT = 512  # Up to this length, a transform is one matmul.
_LONGEST_CHIRP = 2**19  # Past it, the squares of the positions outgrow 32 bits.

decomposition(aten.view_as_complex.default)(lambda pairs: AS_COMPLEX(pairs.contiguous()))
decomposition(aten.complex.default)(joined)
decomposition(aten.polar.default)(lambda size, angle: joined(size * angle.cos(), size * angle.sin()))
decomposition(aten._neg_view.default)(torch.neg)


def _turns(steps: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """exp(-2 pi i steps / count), as pairs. Whole turns are taken off while that is exact."""
    angles = (steps % count).to(dtype) / count * (-2 * math.pi)
    return torch.stack([angles.cos(), angles.sin()], -1)


def _times(x: Tensor, y: Tensor) -> Tensor:
    (a, b), (c, d) = x.unbind(-1), y.unbind(-1)
    return torch.stack([a * c - b * d, a * d + b * c], -1)


def _range(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32)


def _inverse(x: Tensor) -> Tensor:
    """Unscaled. Swapping the two parts, before and after, turns a transform around."""
    return FFT(x.flip(-1), x.shape[-2]).flip(-1)


@decomposition(FFT, replaces=True)
def in_products(x: Tensor, bins: int) -> Tensor:
    *batch, count, width = x.shape
    if (most := upper_bound(count)) <= _LONGEST_DIRECT:
        waves = _turns(_range(count)[:, None] * _range(bins), count, x.dtype)[:, None]
        if width == 2:
            waves = torch.cat([waves, torch.stack([-waves[..., 1], waves[..., 0]], -1)], 1)
        return (x.flatten(-2) @ waves.reshape(count * width, bins * 2)).unflatten(-1, (bins, 2))
    rows = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0) if isinstance(count, int) else 1
    if rows > 1:  # Cooley and Tukey's: shorter transforms down the columns of a grid, and then along its rows.
        columns = count // rows
        y = FFT(x.reshape(math.prod(batch), rows, columns, width).transpose(1, 2), rows)
        y = FFT(_times(y, _turns(_range(columns)[:, None] * _range(rows), count, x.dtype)).transpose(1, 2), columns)
        return y.transpose(1, 2).reshape(*batch, count, 2)[..., :bins, :].contiguous()
    if most > _LONGEST_CHIRP:
        return NotImplemented
    # Bluestein's: a convolution with a chirp, which may be done at any length that is large enough.
    size = 1 << (2 * int(most) - 2).bit_length()
    k = _range(size).minimum(size - _range(size)).clamp(max=int(most))
    chirp = _turns(k * (k // 1024) % (2 * count) * 1024 + k * (k % 1024), 2 * count, x.dtype)
    mirrored = torch.stack([chirp[:, 0], -chirp[:, 1]], -1)
    signal = pad(x, (0, 2 - width, 0, 1)).index_select(-2, _range(size).clamp(max=count))
    y = _inverse(_times(FFT(_times(signal, chirp), size), FFT(mirrored, size))) / size
    return _times(y, chirp).index_select(-2, _range(bins))


def _transformed(x: Tensor, dims: Sequence[int], forward: bool) -> Tensor:
    for dim in dims:
        x = x.movedim(dim, -2)
        x = (FFT(x, x.shape[-2]) if forward else _inverse(x)).movedim(-2, dim)
    return x


def _scaled(x: Tensor, sizes: Sequence[int], normalization: int) -> Tensor:
    count = x.new_full((), math.prod(sizes))
    return (x / (count if normalization == 2 else count.sqrt()) if normalization else x).contiguous()


@decomposition(aten._fft_c2c.default)
def complex_transform(z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    y = _transformed(torch.view_as_real(z), dims, forward)
    return torch.view_as_complex(_scaled(y, [z.shape[dim] for dim in dims], normalization))


@decomposition(aten._fft_r2c.default)
def real_transform(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = dims
    y = FFT(x.movedim(last, -1)[..., None], x.shape[last] // 2 + 1 if onesided else x.shape[last]).movedim(-2, last)
    return torch.view_as_complex(_scaled(_transformed(y, others, True), [x.shape[dim] for dim in dims], normalization))


@decomposition(aten._fft_c2r.default)
def real_inverse(z: Tensor, dims: Sequence[int], normalization: int, count: int) -> Tensor:
    """A term counts twice if its mirror image is one of those that are left out."""
    *others, last = dims
    x, places = _transformed(torch.view_as_real(z), others, False).movedim(last, -2), _range(count)
    weights = torch.where((places == 0) | (places * 2 == count), 1.0, 2.0).where(places * 2 <= count, 0)
    x = x.index_select(-2, places.clamp(max=count // 2)) * weights[:, None]
    y = FFT(x.flip(-1), count)[..., 1].movedim(-1, last)
    return _scaled(y, [count, *(z.shape[dim] for dim in others)], normalization)


@decomposition(aten.istft.default)
def istft(
    z: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """torch's own decomposition divides by the windows' overlap without eager's check of it."""
    hop, frames = hop_length or n_fft // 4, z.shape[-1]
    weights = torch.ones(win_length or n_fft) if window is None else window
    left, start = (n_fft - weights.shape[0]) // 2, n_fft // 2 if center else 0
    weights = pad(weights, (left, n_fft - weights.shape[0] - left)).square().expand(frames, n_fft)
    total = n_fft + hop * (frames - 1)
    overlap, places = aten.unfold_backward(weights, [total], 0, n_fft, hop), _range(total)
    is_cut = (places < start) | (places >= (total - start if length is None else start + length))
    fail_unless(is_cut | (overlap.abs() >= 1e-11), "istft: the windows do not overlap enough (window overlap add min)")
    return of_torch.istft(z, n_fft, hop, win_length, window, center, normalized, onesided, length, return_complex)
