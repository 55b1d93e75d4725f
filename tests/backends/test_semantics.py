"""Corners of eager's meaning that a lowering can miss. Each case groups several, to keep the suite quick."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import Function, Rejected, check, every_entry_point, on_both
from torch import arange, nn, randn, tensor
from torch.export import Dim

attention = F.scaled_dot_product_attention
ODD = [-math.inf, -2.5, -1.0, -0.5, 0.0, 0.1, 1.0, 1.5, 2.5, math.nan, math.inf]


def masks():
    shown = torch.rand(2, 1, 3, 5) > 0.3
    shown[:, :, 1] = False
    return shown, randn(2, 1, 3, 5).masked_fill(~shown, -math.inf)


CASES = {
    "casts that lose something": (
        lambda x: (
            x.int().float(),
            (x.half().float() - x) * 1e4,
            x.bool().float(),
            (x * 100).to(torch.int8),
            torch.where(x > 0, x.half(), x.bfloat16()),
        ),
        lambda: [tensor([0.3, 1.2, -0.4, -1.1, 0.0])],
    ),
    "numbers beside half precision": (
        lambda x: (x * 1e5, x / 1e-5, F.softplus(x * 100), torch.sub(x, x * 3, alpha=5)),
        lambda: [tensor([0.1, -0.2, 0.5]).half()],
    ),
    "functions at their far ends": (
        lambda x: (
            x.exp(),
            x.erf() / x,
            x.erfc().log().clamp(min=-80),
            x.sigmoid(),
            F.gelu(x),
            F.mish(x),
            x.tanh() / x,
        ),
        lambda: [tensor([-200, -20, -1e-6, 1e-8, 0.09, 1.4, 1.6, 6, 88.5, 200])],
    ),
    "a hypotenuse whose squares overflow, a leak and idle dropout": (
        lambda x: (x.hypot(x.flip(0) * 1e30), x.hypot(x * 0), F.leaky_relu(x, 3), *torch.native_dropout(x, 0.5, False)),
        lambda: [tensor(ODD)],
    ),
    "attention whose scores are too large for half precision": (
        lambda q: attention(q, q, q),
        lambda: [(randn(1, 2, 4, 64) * 100).half()],
    ),
    "integer division and its signs": (
        lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y, x // -3, x % -3, x.sum()),
        lambda: [arange(-6, 6, dtype=torch.int32), tensor([-1, 4, -4] * 4, dtype=torch.int32)],
    ),
    "rounding and ordering of odd floats": (
        lambda x: (
            x.round(),
            x.trunc(),
            x // 0.1,
            x % -2,
            x.sign(),
            x.argmax(),
            x.argmin(),
            x.max(),
            x.sort()[0],
            x.relu(),
        ),
        lambda: [tensor(ODD)],
    ),
    "ties keep their order": (
        lambda x: (
            *x.sort(stable=True, descending=True),
            *x.max(0),
            *x.cummax(0),
            *F.max_pool1d(x[None], 2, return_indices=True),
        ),
        lambda: [tensor([1.0, 3, 3, 0, 1, 1, 3, 3])],
    ),
    "attention with dead rows, groups and a short causal query": (
        lambda q, k, shown, bias: (
            attention(q, k, k, shown, enable_gqa=True),
            attention(q, k, k, bias, scale=0.3, enable_gqa=True),
            attention(q, k, k, is_causal=True, enable_gqa=True),
            attention(k[0], q[0, :2], q[0, :2], is_causal=True),
        ),
        lambda: [randn(2, 4, 3, 8), randn(2, 2, 5, 8), *masks()],
    ),
    "indexing apart, with duplicates and by mask": (
        lambda x, i: (
            x[i, :, i],
            x[:, i, i],
            x.index_put((i,), x[:1], accumulate=True),
            x.masked_fill(x > 0, 2),
            x.index_fill(1, i, 2),
            x.flip(1).cumsum(1),
        ),
        lambda: [randn(3, 4, 5), tensor([1, -1, 1])],
    ),
    "bags whose last offset comes early": (
        lambda i, w, at: [F.embedding_bag(i, w, at, mode=m, include_last_offset=True) for m in ("sum", "mean", "max")],
        lambda: [tensor([1, 2, 3, 4]), randn(5, 2), tensor([0, 1, 3])],
    ),
    "strided views of views": (
        lambda x: (x[1:].t().as_strided([2, 2], [1, 3]) + 1, x.t().unfold(0, 2, 1) + 1, x.diagonal(1) * 2),
        lambda: [randn(4, 4)],
    ),
    "empty tensors and rank 0": (
        lambda x, s: (torch.cat([x, s.expand(1, 3)]), x.sum(0) + s, x.T @ x, s.softmax(0), s.cumsum(0), x * 2),
        lambda: [randn(0, 3), tensor(2.0)],
    ),
    "pooling and resizing": (
        lambda x: (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 3, 1, dilation=2),
            F.adaptive_avg_pool2d(x, (4, 3)),
            *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
            F.interpolate(x, size=(3, 4), mode="bilinear", antialias=True),
            F.pad(x, (2, 1, 0, 3), "reflect"),
        ),
        lambda: [randn(1, 2, 6, 7)],
    ),
}


@on_both
@pytest.mark.parametrize("name", CASES)
def test_equals_eager(backend, name):
    function, inputs = CASES[name]
    lowered = check(backend, function, inputs(), whole=backend == "mlx")
    assert lowered.calls[0] >= 1


@on_both
def test_64_bits_are_never_computed_in_32(backend):
    def model(i, x):
        return i + 1, i * 2654435761 % 13, (x + 1e-10 - x) * 1e10, x.exp(), (x * 0.1).sqrt(), 0.1 - x

    check(backend, model, [tensor([2**40, -(2**31), 7]), randn(3).double().abs()], whole=False)


@on_both
def test_convolutions(backend):
    layers = nn.ModuleList(
        [
            nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular", groups=2),
            nn.ConvTranspose1d(4, 2, 2, stride=3, padding=3, output_padding=1),
            nn.Conv2d(4, 6, 1, stride=2),
            nn.Conv2d(4, 3, (3, 2), stride=(1, 2), padding=(3, 1), dilation=(2, 3)),
            nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
            nn.Conv3d(4, 4, 2, dilation=2, groups=2),
        ]
    )
    model = Function(
        lambda m, x: [layer(x[(..., *[0] * (5 - layer.weight.dim()))]) for layer in m.layers], layers=layers
    )
    check(backend, model, [randn(2, 4, 5, 5, 5)])


@on_both
def test_one_weight_serves_transposed_convolutions_of_different_groups(backend):
    model = Function(lambda m, x: [F.conv_transpose2d(x, m.w, groups=n) for n in (1, 2)], w=randn(4, 3, 2, 2))
    check(backend, model, [randn(1, 4, 3, 3)])


@on_both
@pytest.mark.parametrize(("dtype", "shape"), [(torch.float16, (2, 1, 1, 5, 5)), (torch.float64, (5, 5))], ids=str)
def test_attention_in_another_dtype_takes_a_float32_mask(backend, dtype, shape):
    inputs = [randn(2, 3, 2, 5, 8, dtype=dtype), randn(shape)]
    check(backend, lambda q, bias: attention(q, q, q, bias), inputs, whole=dtype == torch.float16)


@on_both
def test_recurrent_layers(backend):
    layers = {"lstm": nn.LSTM(3, 4, bidirectional=True), "gru": nn.GRU(3, 4, num_layers=2)}
    check(backend, Function(lambda m, x: (m.lstm(x), m.gru(x)), **layers), [randn(2, 2, 3)])


@on_both
def test_arithmetic_on_sizes(backend):
    def model(x, y):
        n = x.shape[1]
        return (
            torch.cat([x.reshape(2, -1), x.new_ones(2, n * 2)], 1) / n,
            y[n:] + x[0, :, 0],
            x[:, -1],
            x[:, 1::2] * n**0.5,
        )

    n = Dim("n", min=4, max=32)
    check(backend, model, *[(randn(2, k, 3), randn(2 * k)) for k in (6, 4, 32, 7)], dynamic=[{1: n}, {0: 2 * n}])


@on_both
def test_a_split_leaves_the_batch_dynamic(backend):
    model = Function(lambda m, x: (m.gru(x), x.chunk(3, 2)), gru=nn.GRU(3, 4, batch_first=True))
    check(backend, model, *[[randn(n, 2, 3)] for n in (5, 2, 8)], dynamic=[{0: Dim("n", min=2, max=8)}])


@on_both
def test_gathering_operators_take_any_size(backend):
    def model(x, grid):
        sampled = F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
        pooled = F.avg_pool2d(x, 3, 2, 1), F.max_pool2d(x, 3, 1, 1)
        return sampled, *pooled, x.diagonal(1, 2, 3), x.unfold(3, 3, 2), x.repeat(1, 2, 1, 3), x.roll(2, 3)

    calls = [(randn(1, 2, 4, n), randn(1, 2, 3, 2)) for n in (9, 6, 16)]
    check(backend, model, *calls, dynamic=[{3: Dim("n", min=6, max=16)}])


@on_both
def test_images_of_any_size(backend):
    def model(m, x):
        y = F.max_pool2d(m.norm(m.conv(x)), 2)
        return (
            F.interpolate(y, size=x.shape[2:], mode="bilinear"),
            F.interpolate(y, scale_factor=2),
            F.adaptive_avg_pool2d(y, 2),
        )

    module = Function(model, conv=nn.Conv2d(2, 4, 3, padding=1), norm=nn.GroupNorm(2, 4))
    sizes = {2: 2 * Dim("h", min=4, max=16), 3: 2 * Dim("w", min=4, max=16)}
    check(
        backend,
        module,
        *[[randn(1, 2, *size)] for size in ((10, 14), (8, 32))],
        dynamic=[sizes],
        whole=backend == "mlx",
    )


@on_both
def test_bad_indices_raise_and_the_model_carries_on(backend):
    def model(m, ids, at, scores):
        return m.table(ids), scores.gather(0, at), scores[at - 2], m.table(scores.long())

    good = [tensor([0, 7]), tensor([2]), tensor([0.5, 3.0, 7.9])]
    spoiled = [(0, [8, 0]), (0, [-1, 0]), (0, [2**32 + 1, 0]), (1, [-1]), (1, [3]), (2, [0.0, 8.0, 1.0])]
    calls = [Rejected(tensor(values) if i == place else x for i, x in enumerate(good)) for place, values in spoiled]
    check(backend, Function(model, table=nn.Embedding(8, 4)), good, *calls, good, whole=backend == "mlx")


@on_both
def test_integer_division_by_zero_raises(backend):
    calls = [[tensor([7, -9], dtype=torch.int32), tensor(y, dtype=torch.int32)] for y in ([2, -1], [0, 1], [3, 3])]
    check(backend, lambda x, y: (x // y, x % y), calls[0], Rejected(calls[1]), calls[2])


@on_both
@every_entry_point
def test_cond_takes_either_branch(backend):
    def model(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.layer(x).cumprod(1), lambda x: x.cos() * 2, (x,)) + 1

    check(backend, Function(model, layer=nn.Linear(3, 3)), [torch.rand(2, 3)], [-torch.rand(2, 3)])


@on_both
@every_entry_point
def test_while_loop_runs_as_often_as_the_data_says(backend):
    def model(x):
        start = torch.zeros((), dtype=torch.int32)
        twins = torch.while_loop(lambda a, b: a.sum() < 9, lambda a, b: (a + 1, b + a), (x * 0, x * 0))
        return twins, torch.while_loop(lambda i, y: y.sum() < 100, lambda i, y: (i + 1, y * 2 + x), (start, x.clone()))

    check(backend, model, [torch.rand(3)], [torch.full((3,), 50.0)], [torch.rand(3) / 100])


@on_both
def test_an_index_of_rank_0(backend):
    def model(m, x, i):
        m.rows[i] = x[0]
        return x[i] * 2, x[:, x[0].argmax()], m.rows + 1

    calls = [(randn(3, 4), tensor(i)) for i in (1, -1, 3, 0)]
    calls[2] = Rejected(calls[2])
    check(backend, Function(model, rows=randn(3, 4)), *calls, whole=backend == "mlx")


@every_entry_point
def test_sizes_that_depend_on_the_data():
    def model(x, n):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        return x[x > 0] * 2, x.nonzero(), x[:count].sum(0)

    calls = [(randn(4, 3).relu() * scale, tensor(n)) for scale, n in ((1, 2), (0, 0), (1, 5), (1, 4))]
    check("mlx", model, *calls[:2], Rejected(calls[2]), calls[3])
