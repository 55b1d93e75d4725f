from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from pomona.tasks.sampling import Sampling


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.6), (4, 0.8), (0, 1e-9)])
def test_draws_follow_transformers_distribution(top_k, top_p):
    logits = torch.tensor([[1.0, 2.5, -1.0, 2.0, 0.5, 1.5, -50.0]])
    scores = transformers.TopKLogitsWarper(top_k or 7)(None, logits / 1.5)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]
    sampling, random = Sampling(1.5, top_k, top_p), np.random.default_rng(0)
    counts = Counter(sampling.choose(logits[0].numpy(), [], random) for _ in range(4000))
    assert set(counts) == {token for token in range(7) if expected[token] > 1e-6}
    assert [counts[token] / 4000 for token in range(7)] == pytest.approx(expected.tolist(), abs=0.03)


def test_what_is_asked_for_goes_before_the_models_own_settings():
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}
    assert Sampling.of(own, {"top_k": 0}) == Sampling(0.6, 0, 0.9)
    assert Sampling.of({}, {"seed": 1}).temperature == 0 and Sampling.of({}, {"top_p": 0.5}).temperature == 1
