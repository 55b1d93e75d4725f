"""Where Core AI's own kernels and compiler differ from eager, and what reaches it as a composite."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from coreai_samples import program_text
from harness import Function, Rejected, assert_same, check, export, lower
from torch import arange, nn, randn, tensor
from torch.export import Dim

from pomona import PomonaError
from pomona.backends.coreai import register_lowering

ODD = tensor([-math.inf, -2.5, -0.0, 1e-7, 1.5, math.nan, math.inf])
LOWEST = -(2**31)


def composites(lowered):
    return set(re.findall(r'composite_declaration<"(\w+)"', program_text(lowered)))


def test_casts_wrap_and_round_as_in_eager():
    def model(i, h):
        small = i.to(torch.int8), i.to(torch.uint8).int(), i.to(torch.int8).to(torch.uint8).to(torch.int8)
        return *small, i.clamp(-(2**30), 2**30).float().int(), (h.bfloat16().half() - h) * 1000

    check("coreai", model, [tensor([300, -200, 2**24 + 1, LOWEST]).int(), tensor([1.001, 3.003]).half()])


def test_nan_and_infinity():
    def model(x):
        order = x.sort(descending=True, stable=True)
        return x == x, x >= x, x <= 0, x.floor(), x.ceil(), *order, *x.topk(2), x.expm1() * 1e7, x.log1p() * 1e7, x**0.5

    check("coreai", model, [ODD])


def test_integer_division_never_ends_the_process():
    def model(a, b):
        return a // b, a % b, a.abs(), ~a, a >> b.abs(), a << b.abs(), a**3, b ** b.abs()

    a = tensor([LOWEST + 1, 2**31 - 1, -7, 7]).int()
    check("coreai", model, [a, tensor([-1, 3, 2, -31]).int()], Rejected([a, tensor([1, 0, 1, 1]).int()]))
    loaded = lower("coreai", export(torch.remainder, [a, a + 0])).load()
    assert_same(loaded(torch.full([4], LOWEST).int(), -torch.ones(4).int()), torch.zeros(4).int())


def test_integer_overflow_wraps_or_raises_and_never_ends_the_process():
    large = torch.full([3], 2**30 + 1).int()
    check("coreai", lambda a: (a[None] @ a[:, None], a.sum(dtype=torch.int32), a.prod(dtype=torch.int32)), [large])
    for model in (lambda a: a.cumsum(0, dtype=torch.int32), lambda a: a.scatter_add(0, tensor([0, 0]), a)):
        with pytest.raises(PomonaError, match="may outgrow 32 bits"):
            check("coreai", model, [large // 8]).load()(large)


def test_a_product_is_right_after_an_axis_of_one_comes_or_goes():
    def model(a, b, c):
        square = b[..., 0]
        return a @ square, square.T @ square.relu(), F.linear(a, square.T), a @ c[..., None], a[:1] @ square

    check("coreai", model, [torch.randn(3, 3), torch.randn(3, 3, 1), torch.randn(3, 3)])


def test_a_product_is_right_after_a_reshape_that_keeps_its_inner_size():
    def model(a, b, c):
        return (a[None] @ b.reshape(1, 5, 4))[..., None], a @ b.reshape(1, 4, 5, 1).reshape(1, 5, 4), a @ c.squeeze(0)

    check("coreai", model, [randn(4, 5), randn(4, 5, 1), randn(1, 3, 5, 4)])


def test_equal_running_sums_of_a_dynamic_size_do_not_end_the_process():
    def model(x):
        first, second = ((x * tensor(3.0) @ x.T).cumsum(1).cumsum(0) for _ in range(2))
        return first, second.sum(1)

    check("coreai", model, [randn(5, 4)], [randn(3, 4)], dynamic=[{0: Dim("n", max=9)}])


def test_a_constant_does_not_equal_an_infinity():
    def model(x):
        two = torch.scalar_tensor(2.0)
        return (
            x * two.hypot(two),
            torch.view_as_real(2.0 ** torch.complex(x, x)),
            x / 0 == -torch.inf,
            x / 0 != torch.inf,
        )

    check("coreai", model, [torch.tensor([-1.0, 0, 2])])


def test_half_precision_sums_do_not_stall():
    def model(m, x):
        return m.layer(x), x @ x.T, x[None] @ x.T[None], x.cumsum(1), F.avg_pool1d(x, 3000)

    layer = nn.Linear(3000, 64).half()
    nn.init.ones_(layer.weight)
    lowered = check("coreai", Function(model, layer=layer), [torch.ones(1, 3000).half()])
    assert len(lowered.program.buffer) < 1.3 * layer.weight.nbytes


def test_a_mask_hides_even_the_largest_scores():
    def model(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask), F.scaled_dot_product_attention(q, q, q, is_causal=True)

    check("coreai", model, [arange(1.0, 17).reshape(1, 1, 4, 4) * 50, torch.eye(4).bool()])


def test_norms_and_attention_are_composites():
    def model(m, x):
        written_out = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        x = m.group(m.instance(m.batch(m.layer(written_out))))
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    norms = {"layer": nn.LayerNorm(8), "batch": nn.BatchNorm2d(4), "instance": nn.InstanceNorm2d(4)}
    lowered = check("coreai", Function(model, group=nn.GroupNorm(2, 4), **norms), [randn(2, 4, 3, 8)])
    names = {"rms_norm", "layer_norm", "batch_norm", "instance_norm", "group_norm", "scaled_dot_product_attention"}
    assert composites(lowered) == names


def test_a_llama_is_one_delegate_of_composites():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    net = LlamaModel(LlamaConfig(num_hidden_layers=1, vocab_size=20, **sizes))
    calls = [[torch.randint(20, (1, n))] for n in (5, 1, 9)]
    model = Function(lambda m, ids: m.net(ids, use_cache=False)[0], net=net)
    lowered = check("coreai", model, *calls, dynamic=[{1: Dim("n", min=1, max=16)}])
    assert composites(lowered) == {"rms_norm", "rope", "scaled_dot_product_attention"}
    assert re.search(r'tensor<1x2x\?x8xf32> {coreai.name = "key"}', program_text(lowered))


def test_batch_norm_is_folded_into_a_convolution():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    model(randn(4, 2, 5, 5) * 3)
    assert composites(check("coreai", model, [randn(1, 2, 5, 5)])) == set()


def test_only_the_branch_that_runs_can_have_a_bad_index():
    def model(x, i):
        return torch.cond(x.sum() > 0, lambda x, i: x[i] * 2, lambda x, i: x[:2] - 1, (x, i))

    x, good, bad = torch.ones(4), tensor([3, -1]), tensor([4, 0])
    check("coreai", model, [x, good], [-x, bad], Rejected([x, bad]))


def test_a_loop_carries_an_int64_counter_and_stops_at_a_bad_index():
    def model(x, n):
        def step(i, total):
            return i + 1, total + x.index_select(0, i[None])[0]

        return torch.while_loop(lambda i, total: i < n, step, (tensor(0), tensor(0.0)))

    loaded = lower("coreai", export(model, [randn(4), tensor(3)])).load()
    assert_same(loaded(arange(4.0), tensor(4)), (tensor(4), tensor(6.0)))
    with pytest.raises(PomonaError, match="out of range"):
        loaded(randn(4), tensor(10**6))


def test_values_that_loops_and_branches_hand_on_unchanged_stay_apart():
    def model(x):
        zero, other_zero = torch.zeros((), dtype=torch.int32), torch.zeros((), dtype=torch.int32)

        def turn(count, last, a, b):
            return count + 1, count.clone(), b.clone(), a.clone()

        turned = torch.while_loop(lambda count, *_: count < 3, turn, (zero, other_zero, x.clone(), x * 2))
        branches = (lambda x: (x.clone(), x + 1, x + 1)), (lambda x: (torch.ones_like(x), x.clone(), x.clone()))
        return turned, torch.cond(x.sum() > 0, *branches, (x,))

    check("coreai", model, [torch.rand(3)], [-torch.rand(3)])


def test_a_number_read_from_a_tensor_places_a_slice():
    def write(m, x, at):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start <= 4)
        m.cache.narrow(0, start, 2).copy_(x)
        return m.cache * 2

    calls = [(tuple if 0 <= at <= 4 else Rejected)([randn(2), tensor(at)]) for at in (1, 5, 4, -9, 0)]
    check("coreai", Function(write, cache=torch.zeros(6)), *calls)


def test_masks_select_and_assign():
    def model(x):
        return x[x > 0], (x > 0).nonzero(), x.masked_select(x[0] > 0), x.index_put((x[:, 0] > 0,), tensor(7.0))

    check("coreai", model, [randn(3, 4)], [-torch.ones(3, 4)])
    check("coreai", lambda x: (x[x > 0].sum() + 1, torch.where(x > 0)), [randn(5, 2)], [-torch.ones(5, 2)])


@torch.library.custom_op("coreai_test::squash", mutates_args=())
def squash(x: torch.Tensor, gain: float) -> torch.Tensor:
    return (x * gain).tanh() + 1


squash.register_fake(lambda x, gain: torch.empty_like(x))


def test_a_users_operator_lowers_in_a_few_lines():
    register_lowering(squash)(lambda g, x, gain: (x * gain).map(g.ops.tanh) + 1)
    check("coreai", lambda x: squash(x, 0.5), [randn(3)])
    register_lowering(squash)(lambda g, x, gain: g.unsqueeze(x, 0))
    with pytest.raises(PomonaError, match=r"squash.* gave \[1, 3\] for the shape \[3\]"):
        lower("coreai", export(lambda x: squash(x, 0.5), [randn(3)]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.bool], ids=str)
def test_each_family_in_the_narrow_types(dtype):
    def model(x, i):
        image, rows = x[None, None], i[:, None].expand(-1, 4)
        moved = x[i], x[:, i], x.flip(0), x.gather(0, rows), x.scatter(0, rows[:2], x), F.pad(x, (1, -1), value=1)
        added = x.index_put((i,), x[:3], accumulate=True), x.scatter_reduce(0, rows, x, "amax"), x.cumsum(1), x.sum(0)
        ordered = *x.max(1), *x.sort(stable=True, descending=True), x.amin(), x.any(0), x.maximum(x.T), x >= x.T
        general = x + x.T, x * 3, x / 2, x.sign(), x.exp().isinf(), torch.full_like(x, 1), x.logical_xor(x.T), x.isnan()
        if dtype == torch.bool:
            return moved, added, ordered, general, ~x, x & x.T
        signed = x - x.T, -x, x.abs(), x // 3, x % 3, x.clamp(1, 5), x**2, x.relu(), x @ x, x.argmin(1), x.floor()
        if not dtype.is_floating_point:
            return moved, added, ordered, general, signed, ~x, x << 2, x >> 1
        norms = (
            F.layer_norm(x, [4]),
            F.rms_norm(x, [4]),
            F.group_norm(image, 1),
            F.instance_norm(image),
            x.log_softmax(0),
        )
        pools = F.max_pool2d(image, 3, 1, 1), F.avg_pool2d(image, 2), F.adaptive_avg_pool2d(image, 2)
        resized = F.interpolate(image, scale_factor=2), F.interpolate(image, scale_factor=2, mode="bilinear")
        layers = F.conv2d(image, image, padding=1), F.conv_transpose2d(image, image), F.pad(image, [1] * 4, "reflect")
        attended = F.scaled_dot_product_attention(image, image, image, x > 0)
        curves = F.gelu(x), F.hardswish(x), F.elu(x), F.leaky_relu(x), x.abs().log2(), x.atan2(x.T), x.softmax(1)
        return moved, added, ordered, general, signed, norms, pools, resized, layers, attended, curves

    values = randn(4, 4) if dtype.is_floating_point else torch.randint(-100, 100, (4, 4)) * (randn(4, 4) > -0.5)
    check("coreai", model, [values.to(dtype), tensor([2, 0, 2])])


def test_a_static_split_is_one_operation_in_every_dtype():
    kinds = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int16, torch.uint8, torch.bool]

    def pieces(*tensors):
        return [part for x in tensors for part in (*x.split([1, 3, 2], -1)[::2], x.chunk(2, 1)[1].flatten())]

    text = program_text(check("coreai", pieces, [torch.randint(4, (4, 3, 6)).to(kind) for kind in kinds]))
    assert (text.count("coreai.split "), text.count("coreai.slice ")) == (2 * len(kinds), 0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8])
def test_an_integer_quotient_is_truncated_between_constant_factors(dtype):
    def model(x):
        return x.div(16, rounding_mode="trunc") * 16, (x * 3).div(2, rounding_mode="trunc"), x // 16 * 16

    check("coreai", model, [torch.tensor([5, 40, -33, 0, -16], dtype=dtype)])
