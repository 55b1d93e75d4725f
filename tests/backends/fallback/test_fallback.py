"""What stays outside the delegate equals eager too, or lowering says why it cannot."""

import math

import pytest
import torch
from harness import Function, Rejected, assert_same, check, every_entry_point, export, lower, on_both
from torch import randn, tensor
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.nn import functional

import pomona

aten = torch.ops.aten

HUGE = tensor([[2**62 + 1, -(2**53) - 3, 2**24 + 1], [-7, 5, -1]])


def check_outside(function, *inputs):
    lowered = check(
        "mlx", Function(lambda m, *x: m.part(*x), part=Function(function)), inputs, whole=False, exclude="part"
    )
    assert lowered.calls[1]


def test_a_view_outside_may_be_larger_than_its_operand_at_the_largest_sizes():
    def model(x, marks):
        marked = x[marks]
        torch._check(marked.shape[0] // x.shape[0] >= 1)
        torch._check(marked.shape[0] % x.shape[0] == 0)
        return marked.view(x.shape[0], -1, 32)[:, -1] * 2

    calls = [(randn(n, 64, 32), (torch.arange(64) % 9 == 0).expand(n, -1).clone()) for n in (2, 8, 1)]
    check("coreai", model, *calls, dynamic=[{0: torch.export.Dim("n", max=8)}] * 2, whole=False)


@on_both
def test_a_view_survives_a_decomposition_that_changes_its_operands_strides(backend):
    check(backend, lambda x: x.repeat(3, 3, 1, 1).view(3, 3, 1, 9), [randn(3, 1, 3, 1)])


@on_both
def test_what_stays_outside_is_still_right(backend):
    def model(m, i, x):
        m.total.add_(x.sum())
        return (
            i + 0.5,
            (i > 0) + 2,
            i % 3,
            i % -3,
            i % (i * 0 - 4),
            x.double() + 0.1,
            x.half() * 1e5 / 1e5,
            m.total * 1,
            (i.view(2, 5) > 0).nonzero() + 1,
        )

    calls = [[torch.arange(-5, 5), randn(3) * 0.1] for _ in range(2)]
    outside = [aten.remainder, aten.add, aten.mul, aten.div, aten.nonzero]
    check(backend, Function(model, total=torch.tensor(7.0)), *calls, whole=False, exclude=outside)


@on_both
def test_an_operator_with_no_kernel_anywhere_is_named_at_lowering(backend):
    with pytest.raises(pomona.PomonaError, match=r"(?s)aten.linalg_matrix_exp.default at .*\.py:\d+: .* no lowering"):
        lower(backend, export(lambda x: torch.linalg.matrix_exp(x + 1), [randn(3, 3)]))


def test_int64_arithmetic_that_core_ai_refuses_is_exact():
    def model(i, n):
        rounded = i.floor(), i.ceil(), i.round(), i.trunc()
        divided = i % n, i % 1000, i.fmod(n), i.div(n, rounding_mode="trunc"), i.div(-7, rounding_mode="trunc")
        shifted = i << n, i >> n, i << 40, i >> 63, i >> 64, 1 << n
        return *rounded, *divided, *shifted, i.sum(0), i.sum(-1, keepdim=True), i**3, i**n, 3**n, i.cummin(1).values

    check("coreai", model, (HUGE, tensor([3, -2, 41])), whole=False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_the_lowest_integer_over_minus_one_does_not_end_the_process(dtype):
    def model(i, n):
        return i // n, i // -1, i // n[0], i // n[0].item(), i[0] // n, i % n, i % -1, i.fmod(n)

    inputs = tensor([torch.iinfo(dtype).min, 7, -7], dtype=dtype), tensor([-1, -1, 2], dtype=dtype)
    check_outside(model, *inputs)
    check("coreai", model, inputs, whole=False)


@pytest.mark.parametrize(
    "model",
    [
        lambda i, x: (i.median(), i.median(0)),
        lambda i, x: x.gather(1, i.argsort(1)),
        lambda i, x: x.gather(1, i.topk(2).indices),
        lambda i, x: x[i.max(0).indices],
    ],
)
def test_an_int64_input_is_no_index_just_because_its_order_is_one(model):
    check("coreai", model, (HUGE, randn(2, 3)), whole=False)


def test_a_sort_outside_is_stable():
    def model(i, x):
        return i.sort(dim=0, stable=True), x.sort(dim=1, descending=True, stable=True), x.argsort(stable=True)

    x = torch.randint(3, (2, 40)).double().where(torch.rand(2, 40) < 0.8, math.nan)
    check("coreai", model, (torch.randint(3, (40, 2)) + 2**60, x), whole=False)


@on_both
def test_a_size_from_the_data_needs_a_maximum(backend):
    def model(x, repeats, most=8):
        repeated = x.repeat_interleave(repeats, 0)
        if most:
            torch._check(repeated.shape[0] <= most)
        return repeated, repeated.sum(0)

    calls = [(randn(3, 2), tensor(repeats)) for repeats in ([1, 0, 3], [2, 2, 4], [0, 0, 0], [9, 0, 0])]
    calls[3] = Rejected(calls[3])
    check(backend, model, *calls, whole=backend == "mlx")
    with pytest.raises(pomona.PomonaError, match="Give it a maximum"):
        lower(backend, export(lambda x, repeats: model(x, repeats, None), calls[0]))


def test_float64_that_core_ai_refuses_keeps_its_digits():
    def model(x):
        resized = functional.interpolate(x, (5, 3), mode="bilinear"), functional.adaptive_avg_pool2d(x, 3)
        return *resized, x.sum(1), x % 0.3, functional.group_norm(x + 1e5, 2), x[x > 0], torch.var_mean(x, 2)

    check("coreai", model, [randn(1, 2, 4, 4, dtype=torch.float64)], whole=False)


def test_the_corners_that_portable_kernels_get_wrong():
    def model(x, one, index):
        empty = x[0, :, :0]
        products = empty @ empty.T, torch.addmm(x[0], empty, empty.T), empty[None] @ empty.T[None]
        indexed = x.gather(0, index), x.scatter(0, index, 2.0), x.scatter_add(0, index, x)
        return *products, *indexed, x.sign(), functional.max_pool2d(x, 2), one.sum(0), one.cumsum(0)

    image = tensor([[[1, math.nan], [-2, 3]]])
    check_outside(model, image, tensor(2.0), torch.zeros(1, 2, 2, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_the_sign_of_a_zero_is_read_outside(dtype):
    x = tensor([-math.inf, -2, -1e-300, -0.0, 0, 1e-300, 3], dtype=dtype)
    check_outside(lambda x, i: (x.signbit(), i.signbit(), i.copysign(x)), x, torch.arange(-3, 4))


def test_scans_and_scatter_reductions_run_outside_core_ai():
    def model(x, index):
        scattered = [x[:, :3].scatter_reduce(1, index, x, how) for how in ("amax", "amin", "prod")]
        return *scattered, x.cumprod(1), x.logcumsumexp(1)

    calls = [(randn(2, n, dtype=torch.float64), torch.randint(3, (2, n))) for n in (7, 4, 33)]
    calls[0][0][0, 5] = math.nan
    past_end = Rejected((calls[1][0], torch.full((2, 4), 3)))
    check("coreai", model, *calls, past_end, dynamic=[{1: torch.export.Dim("n", min=4, max=40)}] * 2, whole=False)


def test_rewrites_keep_the_dtype_and_the_layout():
    def model(i, flags):
        return functional.hardtanh(i), flags.square(), flags.nonzero(as_tuple=True)

    check_outside(model, tensor([0, 1, 200], dtype=torch.uint8), tensor([True, False, True]))


def test_hints_and_scalars_that_portable_kernels_reject():
    def model(i):
        return i.to("cpu", torch.float64, non_blocking=True), functional.margin_ranking_loss(i, i * 2, i, margin=0.5)

    check_outside(model, torch.arange(4))


@on_both
def test_a_spectrogram_runs_with_its_fft_outside(backend):
    def model(x):
        return torch.stft(x, 8, window=torch.hann_window(8), return_complex=True).abs().log1p()

    check(backend, model, [randn(80)], [torch.zeros(80)], whole=False, exclude="aten.stft")


@on_both
def test_a_dtype_that_nothing_takes_is_named_at_lowering(backend):
    with pytest.raises(pomona.PomonaError, match=r"aten._to_copy.default at .* has no uint32"):
        lower(backend, export(lambda x: x.to(torch.uint32).float(), [randn(3)]))


@on_both
def test_a_slice_may_take_its_bounds_from_the_data(backend):
    def model(x, cuts):
        return *torch.tensor_split(x, cuts), x[cuts[0].item() :: 2]

    calls = [(randn(5, 2), tensor(cuts)) for cuts in ([1, 3], [-2, 9], [4, 2])]
    check(backend, model, *calls, whole=backend == "mlx")


@on_both
def test_an_inner_size_from_the_data_has_to_be_known_not_to_be_0(backend):
    def model(x, mask, is_never_empty=True):
        kept = x[:, mask]
        if is_never_empty:
            torch._check(kept.shape[1] >= 1)
        return kept * 2

    inputs = randn(2, 3), tensor([True, False, True])
    check(backend, model, inputs, whole=backend == "mlx")
    with pytest.raises(pomona.PomonaError, match=r"torch._check\(size >= 1\)"):
        lower(backend, export(lambda x, mask: model(x, mask, False), inputs))


def test_a_loop_outside_may_view_its_operands():
    def model(x, weight):
        def step(state, now):
            return (functional.linear(state, weight.view(4, 4)) + now.view(4)).tanh(), state[:].view(2, 2) * now

        return scan(step, x.new_ones(4), x), map_rows(lambda row, w: row.view(4) @ w.view(4, 4), x, weight)

    check("mlx", model, *[(randn(5, 2, 2), randn(16)) for _ in range(2)], whole=False)


@pytest.mark.parametrize(("backend", "exclude"), [("coreai", []), ("mlx", ["conv", aten.sum, aten.add])])
def test_channels_last_tensors_run_outside(backend, exclude):
    def last(*shape, dtype=torch.float32):
        return randn(shape, dtype=dtype).to(memory_format=torch.channels_last)

    def model(m, x, y):
        rows = m.conv(x).permute(0, 2, 3, 1).view(-1, 3)
        turned = y.double().flip(1).contiguous(memory_format=torch.channels_last) + 1
        return rows, m.total.add_(y).sum(1), turned.cumsum(2), turned.as_strided((2, 3), (1, 2)), y.mul_(2) + 1

    conv = torch.nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
    parts = Function(model, conv=conv, total=last(2, 3, 4, 4, dtype=torch.float64))
    check(backend, parts, *[(last(2, 3, 4, 4), last(2, 3, 4, 4)) for _ in range(2)], whole=False, exclude=exclude)


@pytest.mark.parametrize(
    ("dtype", "side"), [(torch.float32, 1024), (torch.float16, 128), (torch.bfloat16, 32)], ids=str
)
def test_long_sums_outside_do_not_drift(dtype, side):
    def model(x):
        flat = x.flatten(1)
        sums = x.sum(), x.mean(), x.mean((2, 3)), flat.T.sum(0), x.var() * 100, flat.cumsum(1)[:, -1], x.norm()
        norms = functional.instance_norm(x), functional.group_norm(x, 1), functional.layer_norm(x, x.shape[2:])
        pools = functional.avg_pool2d(x, side // 2), functional.adaptive_avg_pool2d(x, 2)
        return *sums, *norms, *pools, flat.softmax(1) * side * side, flat.log_softmax(1)

    page = torch.full((1, 1, side, side), 0.9)
    page[..., : side // 8, : side // 4] = 0.1
    page = page.to(dtype)
    lowered = lower("mlx", export(Function(lambda m, x: m.part(x), part=Function(model)), [page]), exclude="part")
    assert_same(lowered.load()(page), [each.to(dtype) for each in model(page.double())])


def test_a_short_sum_outside_is_one_kernel():
    assert lower("mlx", export(lambda x: x.mean(1), [randn(2000, 64)]), exclude=aten.mean).calls == (0, 1)


def test_sums_outside_may_have_a_dynamic_length():
    def model(x):
        pooled = functional.adaptive_avg_pool2d(x[None, None], 1)
        return x.mean(), x.sum(1), x.var(1), x.softmax(1), x.cumsum(1), functional.instance_norm(x[None]), pooled

    parts = Function(lambda m, x: m.part(x), part=Function(model))
    length = [{1: torch.export.Dim("length", min=2, max=100_000)}]
    check("mlx", parts, [randn(2, 5)], [torch.rand(2, 3000)], dynamic=length, whole=False, exclude="part")


def test_a_wider_tensor_of_rank_0_does_not_widen_the_result():
    def model(x, y, n):
        return x.sum() + y, y * x.sum(), y.half() / x.sum(), torch.sub(n.int(), n.sum(), alpha=2), n.int() / n.sum()

    check(
        "mlx",
        Function(lambda m, *xs: m.inner(*xs), inner=Function(model)),
        [randn(3).double(), randn(3), tensor([1, 5])],
        whole=False,
        exclude="inner",
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: torch.complex(x, x).view(2, 2).acos().abs(), "aten.acos.* on complex numbers"),
        (lambda x, n: x.repeat_interleave(n).view(-1, 1), "part of repeat_interleave, and the data decides"),
    ],
    ids=["complex", "unbounded"],
)
def test_what_nothing_can_run_is_named_in_the_users_terms(function, message):
    with pytest.raises(pomona.PomonaError, match=message) as caught:
        lower("mlx", export(function, [randn(4), torch.arange(4)]))
    assert "aten.view" not in str(caught.value)


@every_entry_point
def test_a_singular_matrix_raises_outside_a_delegate():
    good, singular = torch.eye(2).double() + 1, torch.ones(2, 2).double()
    check("coreai", torch.linalg.inv, [good], Rejected([singular]), [good], whole=False)


@pytest.mark.parametrize("holds", [lambda n: n > 1, lambda n: n != 1, lambda n: (n < 1) | (n > 1)])
def test_a_check_of_a_number_from_the_data_raises_outside_a_delegate(holds):
    def model(x):
        torch._check(holds(x.sum().item()))
        return x * 2

    part = Function(lambda m, x: m.part(x), part=Function(model))
    check("mlx", part, [tensor([2, 3])], Rejected([tensor([0, 1])]), whole=False, exclude="part")


def test_a_check_outside_gives_its_message():
    def step(m, x):
        torch._assert_async(torch.erf(x).sum() > 0, "too low")
        return m.total.add_(x) * 2

    model = Function(step, total=torch.zeros(2))
    loaded = lower("mlx", export(model, [torch.ones(2)]), exclude=[aten.erf, aten.sum, aten.gt]).load()
    with pytest.raises(pomona.PomonaError, match="too low"):
        loaded(-torch.ones(2))
    loaded.reset()
    assert_same(loaded(torch.ones(2)), model(torch.ones(2)))


@on_both
@every_entry_point
@pytest.mark.parametrize("exclude", [(), ["aten.unflatten.int"]])
def test_a_size_that_equals_a_stride_of_an_input(backend, exclude):
    def model(x, y):
        return x + 1, torch.cat([y, y, y, y]).unflatten(0, (-1, 1))

    size = torch.export.Dim("size", max=8)
    calls = [(torch.randn(2, 4, n), torch.randn(n)) for n in (3, 5)]
    check(backend, model, *calls, dynamic=[{2: size}, {0: size}], whole=not exclude, exclude=exclude)
