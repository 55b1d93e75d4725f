"""Complex arithmetic and Fourier transforms."""

import metal
import pytest
import torch
from harness import Function, Rejected, assert_same, check, export, lower, on_both, partitioner
from torch import fft, nn, randn
from torch.export import Dim

from pomona import PomonaError
from pomona.backends.fx.fused_ops import ROPE_AT


def as_pairs(function):
    return lambda *inputs: [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in function(*inputs)]


@on_both
def test_arithmetic(backend):
    def forward(a, b):
        z, w = torch.complex(a, b), torch.polar(b.abs(), a)
        joined = torch.cat([z, a]).T[1:].flip(0).sum(1)
        return z * w.conj() + 2j, (1 - z) / w, z.sqrt(), z.log().imag, z @ w.mH, joined, torch.where(a > 0, z, 1) ** 2

    check(backend, as_pairs(forward), (randn(3, 4), randn(3, 4)))


@on_both
def test_functions_that_executorchs_kernels_lack_for_complex_numbers(backend):
    def forward(a, b):
        z = torch.complex(a, b) * (a > -1)
        steps, strided = torch.linspace(4.3, 1, 5, dtype=z.dtype), z.as_strided((2, 2), (1, 2), 1)
        filtered = nn.functional.conv1d(z, z[None, :, :2], z[0, :1])
        return (
            (z / 1e4).expm1().log1p() * 1e4,
            z.log1p(),
            (z * 50).tanh(),
            z.tan(),
            z.var(1),
            z.any(0),
            steps,
            strided,
            filtered,
        )

    check(backend, as_pairs(forward), (randn(3, 4), randn(3, 4)))
    with pytest.raises(PomonaError, match="can run"):
        lower(backend, export(lambda a: torch.view_as_real(torch.complex(a, a).prod()), [randn(3)]))


@on_both
def test_a_mask_picks_both_parts(backend):
    def forward(a, b):
        z = torch.complex(a, b)
        return z[a > 0].sum(), z.masked_select(b[0] > 0).sum(), z[:, torch.tensor([2, 0])]

    check(backend, as_pairs(forward), (randn(3, 4), randn(3, 4)))


@on_both
@pytest.mark.slow
def test_transforms_of_any_length_over_any_axes(backend, on_metal_path):
    def forward(x, long, prime):
        spectrum = fft.rfftn(x, dim=(0, 2), norm="ortho")
        back = fft.irfftn(spectrum * 1j, (3, 7), (0, 2))
        return spectrum, back, fft.ifft(fft.fft(x, dim=1), 6, 0), fft.hfft(spectrum), fft.rfft(long), fft.fft(prime)

    check(backend, as_pairs(forward), (randn(3, 5, 8), randn(2, 1200), randn(521)), tolerance=2e-4)


@on_both
@pytest.mark.slow
def test_a_transform_of_dynamic_length(backend):
    calls = [(randn(2, n),) for n in (10, 7, 600)]
    check(backend, lambda x: fft.rfft(x).abs(), *calls, dynamic=[{1: Dim.DYNAMIC(min=4, max=600)}], tolerance=2e-4)


@on_both
@pytest.mark.slow
def test_a_signal_survives_its_spectrogram_unless_the_windows_leave_gaps(backend):
    def forward(x, window):
        return torch.istft(torch.stft(x, 16, 4, window=window, return_complex=True) * 0.5, 16, 4, window=window)

    x = randn(2, 48)
    check(backend, forward, (x, torch.hann_window(16)), Rejected((x, torch.eye(16)[3])))


@on_both
@pytest.mark.slow
def test_complex_inputs_weights_and_results(backend, on_metal_path):
    weight = nn.Parameter(randn(4, 2, dtype=torch.complex64))
    model, z = Function(lambda m, z: (z @ m.weight).exp(), weight=weight), randn(3, 4, dtype=torch.complex64)
    lowered = lower(backend, export(model, [z]))
    outside = {refusal.operator for refusal in lowered.refusals}
    assert outside == (set() if backend == "mlx" else {"aten.view_as_real.default", "pomona.as_complex.default"})
    assert_same(lowered.load()(z), model(z))


@on_both
def test_a_complex_rope_reaches_the_fused_kernel(backend, on_metal_path):
    def forward(m, x, positions):
        angles = positions[..., None].float() * m.frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns[:, :, None]).flatten(3)

    model = Function(forward, frequencies=torch.rand(4))
    inputs = randn(2, 5, 3, 8), torch.arange(2, 7)[None]
    program, _ = partitioner(backend).prepare(export(model, inputs))
    assert ROPE_AT in {node.target for node in program.graph.nodes}
    lowered = check(backend, model, inputs)
    if backend == "mlx":
        assert metal.read(lowered.load(), *inputs).kernels["RoPE"] == 1
