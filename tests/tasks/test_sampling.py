from collections import Counter

import pytest
import torch
import transformers

import pomona

PROMPT = [5, 6, 7]


def logits_of(file, ids):
    return file.model(torch.tensor([ids])).logits[0].detach()


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 1.0, 0), (3, 1.0, 0), (0, 0.3, 0), (8, 0.6, 0), (0, 1e-9, 0), (20, 0.9, 0.4)]
)
def test_draws_follow_transformers_distribution(exported, top_k, top_p, min_p):
    scores = transformers.TopKLogitsWarper(top_k or 288)(None, logits_of(exported(), PROMPT)[-1:] / 0.7)
    scores = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, scores))
    expected, model = scores.softmax(-1)[0], pomona.load(exported().path)
    options = {"temperature": 0.7, "top_k": top_k, "top_p": top_p, "min_p": min_p, "max_tokens": 1}
    counts = Counter(pomona.generate(model, PROMPT, seed=seed, **options).tokens[0] for seed in range(1500))
    assert {token for token in range(288) if expected[token] > 0.01} <= counts.keys()
    assert all(expected[token] > 0 for token in counts)
    assert [counts[token] / 1500 for token in range(288)] == pytest.approx(expected.tolist(), abs=0.04)


def test_an_error_of_rounding_size_in_the_logits_seldom_changes_a_seeded_token(exported):
    """A pass over several tokens rounds otherwise. This error moves about 0.5% of the probability."""
    model, error = pomona.load(exported().path), dict.fromkeys(range(144), 0.08)
    draws = [
        [pomona.generate(model, PROMPT, max_tokens=1, temperature=4, seed=seed, **bias).tokens for seed in range(300)]
        for bias in ({}, {"logit_bias": error})
    ]
    assert sum(first != second for first, second in zip(*draws, strict=True)) <= 9


def test_narrowing_the_draw_turns_sampling_on_and_a_seed_alone_does_not(exported):
    model, greedy = pomona.load(exported().path), exported().greedy(PROMPT, 12)
    assert pomona.generate(model, PROMPT, max_tokens=12, seed=1).tokens == greedy
    for option in ({"top_p": 0.9}, {"top_k": 50}, {"min_p": 0.01}):
        assert pomona.generate(model, PROMPT, max_tokens=12, seed=1, **option).tokens != greedy
    first, second = (pomona.generate(model, PROMPT, max_tokens=12, temperature=2).tokens for _ in range(2))
    assert first != second


def test_logprobs_are_the_models_own_after_the_bias(exported):
    model, greedy = pomona.load(exported().path), exported().greedy(PROMPT, 1)
    bias = {greedy[0]: -torch.inf, 9: 1.5}
    answer = pomona.generate(model, PROMPT, max_tokens=10, logprobs=2, logit_bias=bias, num_draft_tokens=2)
    logits = logits_of(exported(), PROMPT + answer.tokens)[len(PROMPT) - 1 : -1]
    logits[:, [*bias]] += torch.tensor([*bias.values()])
    expected = logits.log_softmax(-1).topk(2)
    assert answer.tokens == expected.indices[:, 0].tolist()
    assert answer.logprobs == pytest.approx(expected.values[:, 0].tolist(), abs=1e-4)
    torch.testing.assert_close(torch.tensor(answer.top_logprobs), torch.stack([*expected][::-1], -1), atol=1e-4, rtol=0)
    assert pomona.generate(model, PROMPT, max_tokens=1).logprobs is None


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_beam_search_gives_transformers_answer(exported, kind):
    file, differs = exported(kind), False
    model = pomona.load(file.path)
    for beams, prompt in ((2, PROMPT), (4, [9, 20, 31, 8])):
        ids = file.model.generate(torch.tensor([prompt]), max_new_tokens=24, num_beams=beams, use_cache=False)
        found = pomona.generate(model, prompt, max_tokens=24, num_beams=beams).tokens
        assert found == ids[0, len(prompt) :].tolist()
        differs |= found != file.greedy(prompt, 24)
    assert differs
