"""A KV cache takes only the memory that its text needs, and attention over it widens as little as it can."""

import metal
import mlx.core as mx
import pytest
import torch
from harness import Function, Lowered, Rejected, assert_same, check, export, partitioner
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention

import pomona
from pomona.compile_specs.envelope import MLX_PAYLOAD
from pomona.frontends.hub import import_pretrained

from ...tools import tiny_models

SLOTS, TOKENS = 700, Dim("tokens", min=1, max=16)


def attention_over_cache(key_heads=1, width=64, dtype=torch.float32):
    def attend(m, q, k, v, at):
        keys, values = m.keys.index_copy_(2, at, k), m.values.index_copy_(2, at, v)
        return scaled_dot_product_attention(q, keys, values, torch.arange(SLOTS) <= at[:, None], enable_gqa=True)

    return Function(
        attend, **{name: torch.zeros(1, key_heads, SLOTS, width, dtype=dtype) for name in ("keys", "values")}
    )


def call(positions, heads=2, key_heads=1, width=64, dtype=torch.float32):
    q, k, v = (torch.randn(1, count, len(positions), width).to(dtype) for count in (heads, key_heads, key_heads))
    return [q, k, v, torch.tensor(list(positions))]


DYNAMIC = [{2: TOKENS}] * 3 + [{0: TOKENS}]


def stored_shapes(lowered):
    return [each["shape"] for each in MLX_PAYLOAD.open(lowered.payloads[0])["weights"] if "state" in each]


def test_a_cache_grows_to_any_slot_that_is_written_or_read():
    positions = [range(4), range(250, 260), [600], [3], range(690, 700), [699, 0]]
    lowered = check("mlx", attention_over_cache(), *map(call, positions), Rejected(call([700])), dynamic=DYNAMIC)
    assert stored_shapes(lowered) == [[1, 1, 256, 64]] * 2


@pytest.mark.parametrize(
    ("use", "start", "slots"),
    [
        (lambda rows: rows[590:] * 2, 0, SLOTS),
        (lambda rows: rows[300:690] * 2, 0, 256),
        (lambda rows: rows[300:690] * 2, 1, SLOTS),
        (lambda rows: rows.sum(0), 0, SLOTS),
        (lambda rows: rows[:, :1] * 2, 0, SLOTS),
    ],
)
def test_only_zeros_that_are_read_in_part_are_left_out(use, start, slots):
    model = Function(lambda m, x, at: use(m.rows.index_put_((at,), x)), rows=torch.full((SLOTS, 2), float(start)))
    calls = [[torch.randn(2, 2), torch.tensor(at)] for at in ([0, 1], [-20, 5], [400, 595])]
    assert stored_shapes(check("mlx", model, *calls)) == [[slots, 2]]


def test_a_method_that_needs_the_whole_buffer_gets_it_from_one_that_grows_it():
    rows = torch.zeros(SLOTS, 2)
    write = Function(lambda m, x, at: m.rows.index_copy_(0, at, x)[:9] * 2, rows=rows)
    read, inputs = Function(lambda m, x: m.rows + x, rows=rows), [torch.ones(1, 2), torch.tensor([7])]
    methods = {"forward": export(write, inputs), "read": export(read, inputs[:1])}
    loaded = Lowered(pomona.lower(methods, partitioner("mlx")), []).load()
    for at in (7, 300):
        assert_same(loaded(inputs[0], torch.tensor([at])), write(inputs[0], torch.tensor([at])))
        assert_same(loaded.run("read", inputs[0]), read(inputs[0]))


def test_pipelined_tokens_at_the_start_of_a_large_context_allocate_no_copy_of_the_cache(tmp_path, on_metal_path):
    context, layers = 32768, 2
    tiny_models.language_model(tmp_path, max_position_embeddings=context, head_dim=64, eos_token_id=None)
    imported = import_pretrained(tmp_path, max_context=context)
    model = Lowered(pomona.lower(imported.program, partitioner("mlx"), imported.constant_methods), []).load()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    assert len(pomona.generate(model, [5, 6, 7], max_tokens=100, speculate=False).tokens) == 100
    one_buffer = context * layers * 64 * 4
    assert 0 < mx.get_peak_memory() - before < one_buffer / 4


@pytest.mark.parametrize(
    ("heads", "width", "queries", "kernels"),
    [(7, 64, 4, 1), (7, 64, 5, 2), (16, 64, 7, 4), (2, 80, 1, 0), (2, 80, 5, 0)],
)
@pytest.mark.parametrize("is_in_order", [True, False])
def test_a_draft_reaches_the_fused_kernel_in_parts_or_widens_only_the_keys(heads, width, queries, kernels, is_in_order):
    sizes, positions = {"width": width, "dtype": torch.float16}, range(16, 16 + queries)[:: 1 if is_in_order else -1]
    calls = [call(each, 2 * heads, 2, **sizes) for each in (range(16), positions)]
    lowered = check("mlx", attention_over_cache(2, **sizes), *calls, dynamic=DYNAMIC)
    with metal.code_path(True), metal.watched():
        made = metal.read(lowered.load(), *calls[1])
    assert made.kernels["ScaledDotProductAttention"] == kernels
    matmuls = [each.inputs for one in made.evaluations for each in one.operations if each.name == "Matmul"]
    assert sorted(matmuls) == ([] if kernels else [["float16"] * 2, ["float32"] * 2])
