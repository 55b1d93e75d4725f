"""On Core AI one call can make several tokens. They are the same tokens, and the file holds the same weights."""

import functools

import pytest
import torch
from harness import partitioner

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

from ..tools import tiny_models

PROMPT = [5, 6, 7, 8, 9, 10, 11]
WIDE = {"hidden_size": 256, "intermediate_size": 2048}  # So that the weights are most of the file.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(family, **more):
        folder, auto = tmp_path_factory.mktemp(family), tiny_models.transformers.AutoModelForCausalLM
        settings = {**tiny_models.DECODER, **tiny_models.LANGUAGE_MODELS.get(family, {}), **more}
        return folder, tiny_models.save(folder, auto, family, **settings, eos_token_id=None)

    return make


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("mistral", "qwen3_moe"))]
)
def test_a_call_makes_several_tokens_and_changes_none(saved, family):
    folder, source = saved(family)
    report = export(import_pretrained(folder), partitioner("coreai"), path := folder / "model.pte", tokens_per_call=3)
    assert report.ok and report.check.checks[-1].call == "unrolled: token 3"
    model = pomona.load(path)
    greedy = source.generate(torch.tensor([PROMPT]), max_new_tokens=50, do_sample=False)[0, len(PROMPT) :].tolist()
    stream = pomona.stream(model, PROMPT, max_tokens=50, num_draft_tokens=2)
    first = [next(stream.steps) for _ in range(2)]
    stream.close()
    assert pomona.generate(model, PROMPT + greedy[:9], max_tokens=1).reused_tokens == len(PROMPT) + 3  # Of one call.
    assert [step.token for step in first] == greedy[:2]
    for options in ({}, {"num_draft_tokens": 2}):
        assert pomona.generate(model, PROMPT, max_tokens=50, **options).tokens == greedy

    # An answer that ends inside a call can be carried on, and so can one that reaches the end of the context.
    first = pomona.generate(model, PROMPT, max_tokens=20, num_draft_tokens=2).tokens[:14]
    assert pomona.generate(model, PROMPT + first, max_tokens=999, num_draft_tokens=2).tokens[:36] == greedy[14:]

    options = {"temperature": 0.3, "top_k": 4, "repetition_penalty": 1.1, "seed": 3, "num_draft_tokens": 2}
    drawn, plain = (pomona.generate(model, PROMPT, speculate=each, **options) for each in (True, False))
    assert drawn.tokens == plain.tokens != greedy and drawn.passes > plain.passes


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_turns_share_their_weights(saved, quantize, tmp_path):
    imported = import_pretrained(saved("llama", **WIDE)[0], quantize=quantize, calibration=quantize is None)
    one, several = (export(imported, partitioner("coreai"), tmp_path / "model.pte", tokens_per_call=n) for n in (1, 3))
    assert several.ok and several.size < 1.1 * one.size


@pytest.mark.parametrize(
    ("family", "backend", "options", "cause"),
    [
        ("llama", "mlx", {}, "are for Core AI"),
        ("llama", "coreai", {"speculate": False}, "--no-speculate"),
        ("llama", "coreai", {"tokens_per_call": 9}, "from 1 to 8 tokens, not 9"),
        pytest.param("mamba", "coreai", {}, "recurrent", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_unrolled_is_refused(saved, family, backend, options, cause, tmp_path):
    imported = import_pretrained(saved(family)[0])
    with pytest.raises(pomona.PomonaError, match=cause):
        export(imported, partitioner(backend), tmp_path / "model.pte", **{"tokens_per_call": 2, **options})
    assert not list(tmp_path.iterdir())
