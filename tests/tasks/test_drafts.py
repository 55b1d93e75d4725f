"""Drafts change no token, save passes where a text repeats itself, and stop where they do not pay."""

import functools

import pytest
import torch
from harness import partitioner

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tasks.drafts import Costs, Lookup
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


@pytest.fixture
def free_drafts(monkeypatch):
    """So that no test depends on the clock."""
    monkeypatch.setattr(Costs, "_relative", lambda self, length: 1)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *((kind, "mlx") for kind in KINDS),
        ("full", "coreai"),
        *(pytest.param(kind, "coreai", marks=pytest.mark.slow) for kind in ("sliding", "recurrent")),
    ],
)
def test_drafts_change_no_token_whether_they_are_right_or_wrong(exported, kind, backend, free_drafts):
    source, path = exported(kind, backend)
    model, twin, other = pomona.load(path), pomona.load(path), pomona.load(exported("full", "mlx")[1])
    greedy = source.generate(torch.tensor([PROMPT]), max_new_tokens=50, do_sample=False)[0, len(PROMPT) :].tolist()
    for options in ({}, {"temperature": 0.7, "top_k": 4, "repetition_penalty": 1.1, "seed": 3}):
        plain = pomona.generate(model, PROMPT, speculate=False, **options)
        assert plain.passes >= len(plain.tokens) == 50
        assert options or plain.tokens == greedy
        for draft in (None, twin, other):
            drafted = pomona.generate(model, PROMPT, draft=draft, **options)
            assert drafted.tokens == plain.tokens
            assert options or draft is not twin or drafted.passes < 12


def test_an_answer_that_ends_inside_a_draft_can_be_carried_on(exported, free_drafts):
    path = exported("sliding", "mlx")[1]
    model, twin = pomona.load(path), pomona.load(path)
    whole = pomona.generate(twin, PROMPT, speculate=False).tokens
    first = pomona.generate(model, PROMPT, draft=twin, max_tokens=21).tokens
    assert first + pomona.generate(model, PROMPT + first).tokens == whole


def test_a_draft_goes_on_from_the_longest_ending_that_occurred_before():
    text = [1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3]
    assert Lookup(text, 20).draft(text, 3) == [4, 5, 9]
    assert Lookup([4, 1, 2, 1], 20).draft([4, 1, 2, 1], 5) == [2, 1, 2, 1, 2]
    assert Lookup([1, 2, 3], 20).chances([1, 2, 3], 7) == []


def test_drafting_follows_what_a_pass_costs_and_how_often_guesses_are_right():
    flat, steep = Costs(), Costs()
    for length in (0, 1, 3, 7) * 2:
        flat.note(length, 1 + length / 100)
        steep.note(length, 3 if length else 1)
    assert [costs.best_length([0.5] * 7, [1, 3, 7]) for costs in (flat, steep)] == [7, 0]
    assert steep.best_length([0.9] * 7, [1, 3, 7]) == 7

    text = [0, 1]
    lookup = Lookup(text, 99)
    for token in range(2, 40):  # After 0 comes a new token each time.
        for each in (0, token):
            text.append(each)
            lookup.note(text, None)
    text.append(0)
    lookup.note(text, None)
    assert lookup.chances(text, 1)[0] < 0.05


def test_a_bad_draft_model_is_named(exported):
    with pytest.raises(pomona.PomonaError, match="draft must be the result of"):
        pomona.generate(pomona.load(exported("full", "mlx")[1]), PROMPT, draft="small.pte")
