"""Which int64 values go to Core AI, and that none of them ever wraps around."""

import pytest
import torch
from harness import Function, assert_same, check, export, lower
from torch import arange, nn, randn, tensor

from pomona import PomonaError
from pomona.backends.coreai.int64.bounds import of_tensor
from pomona.backends.coreai.int64.intervals import Interval
from pomona.backends.coreai.int64.narrowing import Analysis
from pomona.backends.partition.plan import calls

HUGE = tensor([2**40 + 3, -(2**33), 2**32, 5])


def test_indices_positions_and_masks_stay_in_one_delegate():
    def model(m, ids, mask, lengths, step):
        positions = (mask.cumsum(-1) - 1).masked_fill(mask == 0, 1)
        hidden = m.embed(ids) + m.embed(positions) + (step[:, None] * m.rates).sin()
        scores = hidden @ hidden.mT + (1.0 - mask[:, None].float()) * -1e9
        return scores.softmax(-1) * (arange(4) < lengths[:, None]), hidden.argmax(-1) * 3 + 1, mask.sum()

    model = Function(model, embed=nn.Embedding(9, 2), rates=randn(2))
    check("coreai", model, [tensor([[1, 8, 0, 2]]), tensor([[1, 1, 1, 0]]), tensor([3]), tensor([70])])


def test_other_int64_work_stays_exact_outside():
    def model(m, x, y):
        looked_up = m.embed(x % 7), m.embed(x.clamp(0, 6)), m.embed(x - y)
        return *looked_up, x > 4, x.float() * 2, x.bool(), x.int(), torch.where(x == 0, 1, x), torch.zeros_like(x)

    assert check("coreai", Function(model, embed=nn.Embedding(7, 2)), [HUGE, HUGE - 2], whole=False).calls[0] >= 1


def test_a_computed_value_that_decides_a_where_is_no_mask():
    check("coreai", lambda i, x: torch.where((i * i).abs().flip(0) != 25, x, -x), (HUGE, torch.randn(4)), whole=False)


def test_results_that_may_outgrow_32_bits_stay_exact():
    def model(x, i):
        top = x.argmax(-1)
        return x.long(), top * 2**31, top + 2**31 - 1, i.long() * i, i.sum(), (x > 0).sum() < 2**32

    check("coreai", model, [tensor([[1.0, 3e10], [2.0, 1.0]]), tensor([2**31 - 1] * 2).int()], whole=False)


def test_a_large_int64_constant_stays_exact():
    model = Function(lambda m, x: (m.small[x.argmax()] + 1, m.large[x.argmax(0, True)]), small=arange(4), large=HUGE)
    lowered = check("coreai", model, [tensor([9.0, 1, 2, 3])], whole=False)
    assert [refusal.operator for refusal in lowered.refusals] == ["aten.index.Tensor"]


def test_a_position_beyond_32_bits_is_an_error_and_not_a_wrapped_one():
    loaded = lower("coreai", export(lambda x, at: x[at + 1], [randn(4), tensor([1])])).load()
    assert_same(loaded(arange(4.0), tensor([-3])), tensor([2.0]))
    with pytest.raises(PomonaError, match="has the value 4294967297"):
        loaded(randn(4), tensor([2**32 + 1]))


def test_only_the_input_that_needs_a_tight_limit_gets_one():
    def model(x, ids, mask):
        return x[ids], x[mask.cumsum(0)]

    check("coreai", model, [torch.zeros(2**21, dtype=torch.bool), tensor([2**21 - 1]), torch.ones(1000).long()])


def test_a_counter_that_serves_as_a_position_is_state():
    def write(m, x):
        m.cache.index_copy_(0, m.count + arange(x.shape[0]), x)
        m.count.add_(2)
        return m.cache * 1, m.count * 1

    model, (first, last) = Function(write, cache=torch.zeros(5), count=tensor(1)), randn(2, 2)
    loaded = lower("coreai", export(model, [first], [{0: torch.export.Dim("n", min=2, max=4)}])).load()
    assert_same(loaded(first), model(first))
    for _ in range(2):
        with pytest.raises(PomonaError, match="out of range for a dimension of size 5"):
            loaded(randn(3))
    assert_same(loaded(last), model(last))


def test_bounds_hold_for_every_value_that_eager_computes():
    def model(a, b, x):
        c = b.abs() + 1
        return (
            *(a + b, torch.sub(a, b, alpha=3), a * b, a // c, a // -c, a % c, a % -c, a.fmod(c), -a, ~a, a**3),
            *(a & b, a & 5, a | b, a ^ b, a.abs() ^ c, a << 2, a >> 1, a.clamp(-2, 3), a.maximum(b), a.relu()),
            *(a.sum(), a.cumsum(0), torch.where(a > b, a, c * 9), torch.cat([a, c * 7]), a.argmax(), a.sort()[1]),
            *((x.clamp(-3, 7) * 2.5).floor().long(), (x.sin() * 100).long(), (a / c).long(), arange(3, 50, 7)),
            a.scatter_add(0, c, b),
            (a * 100).to(torch.int8).long(),
        )

    a, b = (each.flatten() for each in torch.meshgrid(arange(-9, 8), arange(-4, 7), indexing="ij"))
    inputs = a, b, randn(len(a)) * 10
    program = export(model, inputs).run_decompositions()
    given = dict(zip(program.graph.find_nodes(op="placeholder"), map(of_tensor, inputs), strict=True))
    known = Analysis(given.__getitem__).run(calls(program.graph), narrowing=False).known
    for node, result in zip(program.graph.output_node().args[0], model(*inputs), strict=True):
        assert of_tensor(result).within(known[node]), node
        assert known[node].within(Interval(-5000, 5000)), node
