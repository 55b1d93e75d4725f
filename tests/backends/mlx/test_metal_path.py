"""The Metal code path: its compiled kernels, its attention, its precision, and what each call costs."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import metal
import mlx.core as mx
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import Function, Rejected, assert_same, check, export, lower
from small_families import small_model
from torch import randn
from torch.export import Dim

import pomona
from pomona.backends.mlx import register_lowering
from pomona.backends.mlx.ops.attention import scalable
from pomona.compile_specs.envelope import MLX_PAYLOAD
from pomona.frontends.hub import export_pretrained

from .test_kernels import kernels

pytestmark = pytest.mark.usefixtures("on_metal_path")


def loaded(model, *inputs, dynamic=None):
    lowered = lower("mlx", export(model, inputs, dynamic))
    assert lowered.calls == (1, 0)
    return lowered.load()


def test_a_thread_never_runs_the_kernel_of_a_deleted_model(tmp_path):
    x, y, functions = randn(3), randn(3), [lambda x, y: (x + y) * y, lambda x, y: (x - y) * y]
    for number, function in enumerate(functions):
        pomona.save(lower("mlx", export(function, [x, y])).program, tmp_path / f"{number}.pte")
    with ThreadPoolExecutor(1) as worker:
        for turn in range(40):
            model = pomona.load(tmp_path / f"{turn % 2}.pte")
            assert_same(worker.submit(model, x, y).result(), functions[turn % 2](x, y))
            del model
            gc.collect()


def test_a_chain_is_compiled_once_for_each_way_to_broadcast_whatever_the_sizes_and_threads():
    def chain(x, y, other):
        gate = y + y
        return (x + gate) * gate, gate, other + other

    rows, length = Dim("rows", min=0, max=999), Dim("length", min=0, max=999)
    model = loaded(chain, randn(3, 4), randn(1, 4), randn(2, 4), dynamic=[{0: rows}, None, {0: length}])

    def call(*sizes):
        for n, m in sizes:
            inputs = randn(n, 4), randn(1, 4), randn(m, 4)
            assert_same(model(*inputs), chain(*inputs))

    first = metal.read(call, (1, 1), (4, 4), (0, 3), (5, 2), (1, 3), (3, 1))
    assert first.traces == 5
    assert metal.read(call, *((n, 999 - n) for n in range(1000))).traces == 0
    with ThreadPoolExecutor(1) as worker:
        assert metal.read(lambda: worker.submit(call, (7, 7)).result()).traces == 0


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("llama")
    config = transformers.LlamaConfig(num_hidden_layers=3, vocab_size=50, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return lower("mlx", export_pretrained(str(folder), max_context=200))


def test_a_token_compiles_nothing_starts_early_and_waits_once(llama):
    model, token = llama.load(), torch.tensor([[3]])
    model(token, torch.tensor([0]))
    for position in range(1, 140):
        calls = metal.read(model, token, torch.tensor([position]))
        assert (calls.traces, calls.early_starts, calls.waits, calls.on_host.total()) == (0, 1, 1, 0)
    assert [calls.kernels[name] for name in ("Matmul", "AddMM", "RMSNorm", "ScaledDotProductAttention")] == [7, 6, 7, 3]
    assert calls.kernels.total() <= 3 * 11 + 4


def test_queries_and_keys_share_their_norm_and_their_rope(tmp_path):
    eager, tokens = small_model("qwen3"), torch.tensor([[3, 1, 4, 1, 5]])
    for name, weight in eager.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 2)
    eager.save_pretrained(tmp_path)
    lowered, layers = lower("mlx", export_pretrained(str(tmp_path), max_context=50)), eager.config.num_hidden_layers
    assert (kernels(lowered)["rope"], kernels(lowered)["rms_norm"]) == (layers, 3 * layers + 1)
    assert_same(lowered.load()(tokens, torch.arange(5)), eager(tokens).logits[:, -1:].detach())


def test_an_encoder_repairs_rows_only_in_a_call_that_hides_a_whole_text():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    bert, tokens = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)), torch.randint(9, (2, 5))
    assert "any" not in kernels(check("mlx", Function(lambda m, x: m.bert(x)[0], bert=bert), [tokens]))

    calls = [[tokens, (torch.arange(5) < torch.tensor([[5], [length]])).long()] for length in (3, 0)]
    model = check("mlx", Function(lambda m, x, shown: m.bert(x, shown)[0], bert=bert), *calls).load()
    costs = [metal.read(model, *call) for call in calls]
    assert [(each.kernels["Select"], each.waits) for each in costs] == [(0, 1), (2, 1)]


@pytest.mark.parametrize(("factor", "products"), [(0.125, 0), (0.3, 1), (2, 1), (-0.5, 1)])
def test_attention_takes_over_a_scale_of_its_queries_that_rounds_nothing(factor, products):
    def attend(x, keys):
        return F.scaled_dot_product_attention((x * factor).view(1, 5, 2, 8).transpose(1, 2), keys, keys)

    assert kernels(check("mlx", attend, [randn(5, 16), randn(1, 2, 3, 8)]))["multiply"] == products


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_a_falling_sort_gathers_only_its_result_and_keeps_ties_and_nans_in_order(dtype):
    values = [0.0, -0.0, 1, -1, 1, math.inf, -math.inf, math.nan, -math.nan, 0.0, 1e-40]
    x = torch.tensor(values, dtype=dtype) if dtype.is_floating_point else torch.tensor([0, -(2**63), 2**63 - 1, 0, 1])
    lowered = check("mlx", lambda x: x.sort(descending=True, stable=True), [torch.stack([x, x.flip(0)])])
    assert not kernels(lowered)["take"]


def test_a_choice_of_state_by_a_position_copies_nothing():
    def model(m, x, at):
        found = torch.where(at == 0, 0, torch.where(at > 0, m.last, m.earlier))
        m.earlier.copy_(found)
        m.last.copy_((found.T @ x).T)
        m.kept.copy_(x.T)  # A view of the caller's memory.
        return found + m.kept

    model = Function(model, **{name: randn(40, 40) for name in ("last", "earlier", "kept")})
    calls = [[randn(40, 40) / 6, torch.tensor([at])] for at in (1, 2, -1, 3, 0, 1)]
    assert "Select" not in metal.read(check("mlx", model, *calls).load(), *calls[0]).kernels


def test_rope_over_several_grids_and_a_cached_convolution_reach_metals_quick_kernels(tmp_path):
    small_model("qwen3_5_text").save_pretrained(tmp_path)
    lowered = lower("mlx", export_pretrained(str(tmp_path), max_context=50))
    steps = [step for payload in lowered.payloads for step in MLX_PAYLOAD.open(payload)["steps"]]
    assert {(*arguments[3], *arguments[4]) for name, _, arguments, *_ in steps if name == "convolution"} == {(0, 0)}
    assert kernels(lowered)["rope"] and not kernels(lowered)["cos"] and not kernels(lowered)["contiguous"]


def test_a_graph_that_starts_early_keeps_its_state_in_place_and_whole():
    def model(m, x, at, scores):
        for cache, layer in zip((m.first, m.second), (m.layers[:8], m.layers[8:]), strict=True):
            x = layer(cache.index_copy_(0, at, x)[:2])
        return x, m.table(scores.long())

    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(20)))
    caches = {name: torch.zeros(2**15, 256) for name in ("first", "second")}
    late = Function(model, layers=layers, table=torch.nn.Embedding(2, 2), **caches)
    good, bad = ([randn(2, 256), torch.tensor([0, 1]), torch.tensor([score])] for score in (1.0, 2.0))
    assert kernels(check("mlx", late, good, Rejected(bad), good))["submit"] == 0  # Its last check comes too late.

    good[2] = good[2].long()
    early = Function(
        lambda m, x, at, ids: (m.table(ids), model(m, x, at, ids)), layers=layers, table=late.table, **caches
    )
    loaded = check("mlx", early, good, Rejected([*good[:2], good[2] + 1]), good).load()
    loaded(*good)
    mx.reset_peak_memory()
    assert metal.read(loaded, *good).early_starts == 2
    assert mx.get_peak_memory() < mx.get_active_memory() + caches["first"].nbytes / 2


def test_reading_a_value_that_the_device_computes_is_one_more_wait():
    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    assert metal.read(loaded(model, randn(3)), randn(3)).waits == 2


def test_what_metal_lacks_goes_to_the_host():
    inputs = randn(3).double(), torch.arange(3), torch.tensor([1, 1]), randn(3)
    model = loaded(lambda x, counts, at, y: (x * x, counts.index_add(0, at, at), -y), *inputs)
    calls = metal.read(model, *inputs)
    assert calls.kernels == {"Negative": 1}
    assert (calls.on_host["Multiply"], calls.on_host["Scatter Sum"]) == (1, 1)


@torch.library.custom_op("metal_path::misplaced", mutates_args=())
def misplaced(x: torch.Tensor) -> torch.Tensor:
    return x.index_add(0, x, x)


@torch.library.custom_op("metal_path::scalable", mutates_args=())
def scalable_mask(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


misplaced.register_fake(lambda x: torch.empty_like(x))
scalable_mask.register_fake(lambda x: torch.empty_like(x))
register_lowering(torch.ops.metal_path.scalable.default)(scalable)


@register_lowering(torch.ops.metal_path.misplaced.default)
def _on_the_device(g, x):
    result = g.emit("scatter_add", x, [x], g.reshape(x, (*x.shape, 1)), [0], dtype=x.dtype, shape=x.shape)
    result.step.on_host = False
    return result


def test_the_reading_fails_on_what_metal_has_no_kernel_for():
    model = loaded(misplaced, torch.arange(3))
    with pytest.raises(AssertionError, match=r"Metal has no kernel for.*Scatter Sum.*int64"):
        metal.read(model, torch.arange(3))


def test_float32_is_whole_unless_tf32_is_asked_for(monkeypatch):
    x = randn(4, 4)
    model = loaded(torch.mm, x, x)

    def allows_tf32():
        return [evaluation.allows_tf32 for evaluation in metal.read(model, x, x).evaluations]

    monkeypatch.delenv("MLX_ENABLE_TF32", raising=False)
    assert allows_tf32() == [False]
    assert mx.config.get("MLX_ENABLE_TF32", 1) == 1  # The caller's own MLX code keeps MLX's default.
    monkeypatch.setenv("MLX_ENABLE_TF32", "1")
    assert allows_tf32() == [True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_added_mask_survives_metals_scaling_in_its_order(dtype):
    lowest = torch.finfo(dtype).min
    mask = torch.tensor([-math.inf, lowest, lowest * 0.9, lowest / 2, -1e37, -1e4, -0.3, 0, 5], dtype=dtype)
    given = loaded(scalable_mask, mask)(mask)
    assert (given.float() * math.log2(math.e)).isfinite().tolist() == mask.isfinite().tolist()
    assert (given.diff() > 0).all()
    assert_same(given[4:], mask[4:], 0)


def test_a_row_masked_wholly_with_the_lowest_float_is_a_mean():
    x, mask = randn(1, 2, 10, 64), torch.zeros(10, 10)
    mask[:3], mask[1, 4:], mask[2, :5] = torch.finfo().min, -math.inf, torch.finfo().min * 0.75
    found = kernels(check("mlx", lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), [x, mask]))
    assert found["maximum"] == 1


@pytest.mark.parametrize(("queries", "heads"), [(1, 40), (8, 8), (12, 2)])
def test_half_precision_scores_do_not_overflow_where_mlx_has_no_kernel(queries, heads):
    q, k = (torch.full((1, *shape, 64), 200.0).half() for shape in ((heads, queries), (1, 4)))
    check("mlx", lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True), [q, k, randn(k.shape).half()])


def test_exp_and_erf_are_one_step_and_right_at_their_edges(like_metal):
    x = torch.tensor([-100, -88.5, -1e-3, 0, 1e-20, 1e-6, 0.09, 0.11, 2, 88.5, 89, math.nan])
    lowered = lower("mlx", export(lambda x: (x.exp(), x.erf()), [x]))
    assert kernels(lowered) == {"fused": 1, "exp": 1, "erf": 1}
    torch.testing.assert_close(lowered.load()(x), (x.exp(), x.erf()), rtol=1e-5, atol=1e-43, equal_nan=True)


def test_a_position_beyond_the_rope_kernel_is_an_error():
    def rotated(m, x, positions):
        angles = positions[:, None].float() * m.rates
        angles = torch.cat([angles, angles], -1)
        return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()

    model, x = Function(rotated, rates=torch.tensor([2.0**-28, 2.0**-30])), randn(1, 1, 2, 4)
    lowered = check("mlx", model, [x, torch.tensor([2**31 - 1, -(2**31)])])
    assert kernels(lowered)["rope"] == 1
    for position in (2**31, -(2**31) - 1):
        with pytest.raises(pomona.PomonaError, match=f"RoPE: the position {position} is out of range"):
            lowered.load()(x, torch.tensor([0, position]))


def test_a_transpose_that_becomes_state_is_stored_row_by_row():
    model = Function(lambda m, x: m.kept.copy_((x * 2).T).sum(), kept=torch.zeros(8, 4))
    assert kernels(check("mlx", model, (torch.randn(4, 8),)))["contiguous"] == 1
