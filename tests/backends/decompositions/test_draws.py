"""Random numbers have eager's distribution, differ from call to call, and follow a seed."""

import pytest
import torch
from harness import export, lower, on_both
from scipy import stats

import pomona

COUNT = 4000


def draws(x, weights):
    return (
        torch.rand_like(x),
        torch.rand(COUNT, dtype=torch.bfloat16),
        torch.randn_like(x) - torch.randn_like(x),
        torch.normal(x + 2, 0.5),
        torch.empty_like(x).uniform_(-3, 1),
        torch.empty_like(x).exponential_(2),
        torch.bernoulli(x + 0.2),
        torch.dropout(x + 1, 0.25, True),
        torch.randperm(COUNT)[: COUNT // 2],
        torch.randint(-2, 5, (COUNT,)),
        torch.multinomial(weights, COUNT, replacement=True),
        torch.multinomial(weights.expand(COUNT, -1), 2)[:, 1],
        torch.multinomial(weights.expand(COUNT, -1), 1)[:, 0],
    )


@on_both
def test_draws(backend, on_metal_path):
    inputs = torch.zeros(COUNT), torch.tensor([0, 1, 0, 3, 6, 0.0])
    lowered = lower(backend, export(draws, inputs))
    outside = {refusal.operator for refusal in lowered.refusals}
    assert (lowered.calls[0], outside) == (1, set() if backend == "mlx" else {"pomona.rand.default"})
    model = lowered.load()
    torch.manual_seed(1)
    first, second = model(*inputs), model(*inputs)
    torch.manual_seed(1)
    for one, other, again, eager in zip(first, second, model(*inputs), draws(*inputs), strict=True):
        assert one.dtype == eager.dtype
        assert torch.equal(one, again)
        assert not torch.equal(one, other)
        assert stats.ks_2samp(one.double(), eager.double()).pvalue > 1e-3
    assert set(torch.cat(first[-3:]).tolist()) == {1, 3, 4}
    with pytest.raises(pomona.PomonaError, match="element < 0"):
        model(inputs[0], inputs[1] - 1)
