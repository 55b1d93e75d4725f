"""Scans and recurrent layers as loops."""

import metal
import pytest
import torch
from harness import Function, check, export, lower, on_both
from torch import nn, randn
from torch._higher_order_ops import associative_scan, scan
from torch.export import Dim, _patches

LENGTH = [{0: Dim("length", min=1, max=2000)}]


@on_both
@pytest.mark.slow
def test_recurrent_layers_take_any_length(backend):
    def forward(m, x):
        with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
            return m.lstm(x), m.gru(x)

    model = Function(forward, lstm=nn.LSTM(3, 5, proj_size=2), gru=nn.GRU(3, 4, bidirectional=True))
    check(backend, model, *[(randn(n, 2, 3),) for n in (5, 1, 9)], dynamic=LENGTH)


@on_both
@pytest.mark.slow
def test_stacked_layers_without_biases_from_a_given_state(backend):
    model = Function(
        lambda m, x, h: (m.gru(x, h), m.plain(x[0])),
        gru=nn.GRU(3, 4, 2, bias=False, batch_first=True),
        plain=nn.RNN(3, 2, nonlinearity="relu"),
    )
    check(backend, model, (randn(2, 40, 3), randn(2, 2, 4)))


@pytest.mark.slow
def test_the_payload_of_an_lstm_does_not_grow_with_its_length():
    model = nn.LSTM(3, 4)
    short, long = (len(lower("mlx", export(model, [randn(n, 1, 3)])).payloads[0]) for n in (4, 100))
    assert long <= short + 16


@on_both
@pytest.mark.slow
def test_scans_of_any_length_with_integers_and_no_wait_in_a_turn(backend, on_metal_path):
    def forward(x):
        def step(carried, row):
            total, count = carried[0] * 0.5 + row, carried[1] + (row > 0).sum()
            return (total, count), total.argmax()

        def combine(a, b):
            return a[0] * b[0], a[1] * b[0] + b[1]

        return (
            scan(step, (x.new_zeros(3), torch.zeros((), dtype=torch.int64)), x, reverse=True),
            associative_scan(combine, (x.sigmoid(), x), 0),
        )

    lowered = check(backend, forward, *[(randn(n, 3),) for n in (4, 1, 1100)], dynamic=LENGTH)
    if backend == "mlx":
        assert metal.read(lowered.load(), randn(50, 3)).waits == 1


def delta_rule(x, state, repeats=1):
    def step(state, now):
        q, k, v, decay, beta = now
        state = state * decay[..., None]
        change = (v - (state * k.unsqueeze(-1)).sum(-2)) * beta[..., None]
        state = state + k[..., None] * change[..., None, :]
        return state, (state * q[..., None]).sum(-2)

    keys, values = state.shape[2:]
    q, k, v, beta, decay = x.tensor_split([keys, 2 * keys, 2 * keys + values, 2 * keys + values + 1], -1)
    q, k = (
        each.transpose(0, 1)[:, :, ::repeats].repeat_interleave(repeats, 2).transpose(0, 1) for each in (q, k / keys)
    )
    return scan(step, state, (q, k, v, (-decay.abs().transpose(0, 1)).exp().transpose(0, 1), beta[..., 0].sigmoid()))


@on_both
@pytest.mark.parametrize("gates", [1, 4])
def test_the_gated_delta_rule_is_a_composite_or_a_loop_of_products(backend, gates, on_metal_path):
    calls = [(randn(n, 2, 3, 14 + gates), randn(2, 3, 4, 5)) for n in (6, 1)]
    lowered = check(backend, delta_rule, *calls, dynamic=LENGTH)
    if backend == "mlx":
        assert metal.read(lowered.load(), *calls[0]).kernels["Matmul"] == 2 * 6
    else:
        assert (b"gated_delta_update" in bytes(lowered.program.buffer)) == (gates == 1)


@pytest.mark.parametrize(("heads", "repeats", "gates"), [(48, 3, 1), (16, 2, 128)])
def test_the_gated_delta_rule_reaches_metals_kernel_with_heads_shared_or_repeated(heads, repeats, gates, on_metal_path):
    """Metal has a kernel for 16 heads of keys with 48 of values, and for 16 with 16, but none for 48 or 8 of keys."""
    calls = [(randn(n, 1, heads, 385 + gates), randn(1, heads, 128, 128)) for n in (3, 1)]
    lowered = check("mlx", lambda x, state: delta_rule(x, state, repeats), *calls, dynamic=LENGTH)
    assert metal.read(lowered.load(), *calls[0]).kernels["GatedDeltaUpdate"] == 1
