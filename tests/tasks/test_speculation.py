"""Speculative decoding changes no token, and saves forward passes where a text repeats itself."""

import functools
import itertools
import operator

import pytest
import torch
from harness import partitioner

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

from ..tools import tiny_models

PROMPT = [5, 6, 7, 8, 9, 10, 11] * 2
KINDS = {
    "full": ("llama", {}),
    "sliding": ("mistral", {}),
    "recurrent": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def make(kind, backend):
        folder, (family, settings) = tmp_path_factory.mktemp(kind), KINDS[kind]
        settings = {**tiny_models.DECODER, **tiny_models.LANGUAGE_MODELS.get(family, {}), **settings}
        auto = tiny_models.transformers.AutoModelForCausalLM
        source = tiny_models.save(folder, auto, family, **settings, eos_token_id=None)
        report = export(import_pretrained(folder), partitioner(backend), folder / "model.pte", check=kind == "full")
        assert (report.ok, report.partitions, report.operators_outside) == (True, 1, 0)
        return source, folder / "model.pte"

    return make


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *((kind, "mlx") for kind in KINDS),
        ("full", "coreai"),
        *(pytest.param(kind, "coreai", marks=pytest.mark.slow) for kind in ("sliding", "recurrent")),
    ],
)
def test_drafts_change_no_token_whether_they_are_right_or_wrong(exported, kind, backend):
    source, path = exported(kind, backend)
    model, second, other = pomona.load(path), pomona.load(path), pomona.load(exported("full", "mlx")[1])
    greedy = source.generate(torch.tensor([PROMPT]), max_new_tokens=50, do_sample=False)[0, len(PROMPT) :].tolist()
    for options in ({}, {"temperature": 0.7, "top_k": 4, "repetition_penalty": 1.1, "seed": 3}):
        plain = pomona.generate(model, PROMPT, speculate=False, **options)
        assert plain.passes >= len(plain.tokens) == 50
        assert options or plain.tokens == greedy
        for draft in (None, second, other):
            drafted = pomona.generate(model, PROMPT, draft=draft, num_draft_tokens=7, **options)
            assert drafted.tokens == plain.tokens
            assert options or draft is not second or drafted.passes < 15


def test_an_answer_that_ends_inside_a_draft_can_be_carried_on(exported):
    path = exported("sliding", "mlx")[1]
    model, second = pomona.load(path), pomona.load(path)
    whole = pomona.generate(second, PROMPT, speculate=False).tokens
    first = pomona.generate(model, PROMPT, draft=second, num_draft_tokens=7, max_tokens=21).tokens
    assert first + pomona.generate(model, PROMPT + first).tokens == whole


def passes_of_prompt_lookup(prompt, answer, length):
    """The forward passes after the prefill, if each draft goes on from the longest ending that occurred before."""
    text, whole, passes = [*prompt, answer[0]], prompt + answer, 0
    while len(text) < len(whole):
        matches = [
            (n, stop)
            for stop in range(1, len(text))
            for n in range(1, min(stop, 16) + 1)
            if text[stop - n : stop] == text[-n:]
        ]
        draft = itertools.islice(itertools.cycle(text[max(matches)[1] :]), length) if matches else ()
        accepted = len(list(itertools.takewhile(bool, map(operator.eq, draft, whole[len(text) :]))))
        text, passes = whole[: len(text) + accepted + 1], passes + 1
    return passes


@pytest.mark.parametrize("backend", ["mlx", "coreai"])
def test_prompt_lookup_saves_forward_passes_by_default(exported, backend):
    path, repeating = exported("full", backend)[1], {"logit_bias": {5: 30, 6: 30, 7: 30}, "max_tokens": 45}
    plain, default, fixed = (
        pomona.generate(pomona.load(path), PROMPT[:4], **repeating, **options)
        for options in ({"speculate": False}, {}, {"num_draft_tokens": 3})
    )
    assert plain.tokens == default.tokens == fixed.tokens and (prefill := plain.passes - 44) in (1, 4)
    assert default.passes - prefill < 40
    assert fixed.passes - prefill == passes_of_prompt_lookup(PROMPT[:4], plain.tokens, 3) < 35


def test_a_bad_draft_model_is_named(exported):
    with pytest.raises(pomona.PomonaError, match="draft must be the result of"):
        pomona.generate(pomona.load(exported("full", "mlx")[1]), PROMPT, draft="small.pte")
