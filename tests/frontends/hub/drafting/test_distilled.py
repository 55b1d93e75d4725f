"""A distilled head saves forward passes on text that does not repeat itself, and changes no token."""

import functools
import itertools

import pytest
import torch
from harness import on_both, partitioner

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.frontends.hub.drafting import training
from pomona.tools.export import export

from ....tools import tiny_models

OPTIONS = {"draft_head": "distill", "distill_minutes": 5}


@pytest.fixture(scope="module", autouse=True)
def little_work():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_TOKENS_A_MINUTE", 1024)
        patch.setattr(training, "_STEPS_A_MINUTE", 16)
        patch.setattr(training, "_CHAINS", (256, 128, 64, 32))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose next token follows mostly from the last, on one cycle through 200 tokens."""
    path = tmp_path_factory.mktemp("model")
    model = tiny_models.language_model(path, tie_word_embeddings=False, max_position_embeddings=128, hidden_size=64)
    embedding = model.get_input_embeddings().weight.data.mul_(20)
    model.lm_head.weight.data.zero_()[20:220] = embedding[20:220].roll(1, 0) / 8
    model.save_pretrained(path)
    tiny_models.byte_tokenizer(path)
    return path


@pytest.fixture(scope="module")
def imported(folder):
    return import_pretrained(folder, **OPTIONS)


def passes_with_whole_drafts(model, prompt, answer):
    """After the prefill, by the file's own methods."""
    text, at, passes = torch.tensor([prompt + answer]), len(prompt), 0
    while at + 1 < text.shape[1]:
        model(text[:, :at], torch.arange(at))
        draft = model.run("draft", text[:, at : at + 1], torch.tensor([at]))[0][0].tolist()
        hits = (x == y for x, y in zip(draft, text[0, at + 1 :].tolist(), strict=False))
        at, passes = at + 1 + len(list(itertools.takewhile(bool, hits))), passes + 1
    return passes


@on_both
def test_the_engine_drafts_with_the_head(imported, backend, tmp_path):
    report = export(imported, partitioner(backend), tmp_path / "m.pte")
    assert report.ok and report.draft_head.tokens_per_pass > 2 and "tokens a pass" in str(report)
    model, prompt = pomona.load(tmp_path / "m.pte"), [30]
    generate = functools.partial(pomona.generate, model, prompt, max_tokens=61)
    plain, fixed, default = generate(speculate=False), generate(num_draft_tokens=4), generate()
    assert plain.tokens == fixed.tokens == default.tokens and len(set(plain.tokens)) == 61
    assert fixed.passes - 1 == passes_with_whole_drafts(model, prompt, plain.tokens) < 30
    sampled = functools.partial(generate, temperature=4, seed=1, max_tokens=200)  # To the context's end.
    assert sampled(speculate=False).tokens == sampled(num_draft_tokens=3).tokens == sampled().tokens


def test_it_is_seeded_and_shows_progress(folder, imported):
    torch.manual_seed(5)
    shown = {}
    again = import_pretrained(folder, **OPTIONS, progress=lambda label, done=None: shown.update({label: done}))
    first, second = (each.methods()["draft"].state_dict for each in (imported, again))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert shown["Writing text to distill a draft head on"] == 1 and shown["Training the draft head"] > 0.9


def test_a_time_budget_cuts_it_short_and_a_head_is_quantized_with_its_model(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_TOKENS_A_MINUTE", 10**9)
    monkeypatch.setattr(training, "_STEPS_A_MINUTE", 10**9)
    (text := tmp_path / "own.txt").write_text("the quick brown fox jumps over the lazy dog. " * 80)
    options = {"draft_head": "distill", "distill_minutes": 0.002, "calibration": text, "quantize": "int8"}
    report = pomona.export(folder, tmp_path / "m.pte", "mlx", **options)
    assert "cut short" in str(report.draft_head) and not report.quantized.left
    model = pomona.load(tmp_path / "m.pte")
    assert (
        pomona.generate(model, [30], num_draft_tokens=4).tokens == pomona.generate(model, [30], speculate=False).tokens
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"distill_minutes": 3}, "--distill-minutes needs --draft-head distill"),
        ({"draft_head": "distill", "distill_minutes": 0}, "more than 0"),
        ({"draft_head": "distill", "speculate": False}, "--no-speculate rules out"),
        ({"draft_head": "distill", "shards": 2}, "--shards rules out"),
        ({"draft_head": "Distill", "task": "feature-extraction"}, "Only a causal language model"),
        ({"draft_head": "distill", "max_context": 16}, "--max-context of at least"),
    ],
)
def test_a_head_that_cannot_be_made_or_used_is_refused_before_the_work(folder, tmp_path, options, cause):
    with pytest.raises(pomona.PomonaError, match=cause):
        pomona.export(folder, tmp_path / "m.pte", "mlx", **options)


def test_muon_computes_in_float32_on_a_cpu_without_bfloat16(folder, monkeypatch):
    dtypes, addmm = set(), torch.addmm
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(torch, "addmm", lambda x, *args, **kwargs: dtypes.add(x.dtype) or addmm(x, *args, **kwargs))
    import_pretrained(folder, draft_head="distill", distill_minutes=1)
    assert dtypes == {torch.float32}


def test_an_answer_is_measured_up_to_its_first_repeated_run():
    assert training.before_repeat([*range(20), *range(3, 11), 0]) == 20
    assert training.before_repeat([*range(20), *range(3, 10), 0]) == 28
