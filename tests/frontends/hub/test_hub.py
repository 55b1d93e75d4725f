import json

import pytest
import torch
import transformers
from harness import BACKENDS, assert_same, lower
from torch import arange

from pomona import PomonaError
from pomona.frontends.hub import export_pretrained, import_pretrained

from ...tools import tiny_models

QUICK = {("llama", "coreai")}  # The tests of the command run Llama on MLX.
FAMILIES = [
    pytest.param(family, backend, marks=() if (family, backend) in QUICK else pytest.mark.slow)
    for family in tiny_models.LANGUAGE_MODELS
    for backend in BACKENDS
]


def assert_follows(run, model):
    """Prefill, decode, go back to an earlier position with other tokens, and fill the whole context."""
    first = torch.randint(2, 288, (1, 16))
    second = torch.cat([first[:, :3], torch.randint(2, 288, (1, 13))], 1)
    for ids, start, stop in [(first, 0, 6), (first, 6, 7), (first, 7, 10), (second, 3, 4), (second, 0, 16)]:
        assert_same(run(ids[:, start:stop], arange(start, stop)), model(ids[:, :stop]).logits[:, -1:])


@pytest.mark.parametrize(("family", "backend"), FAMILIES)
def test_a_language_model_is_one_delegate_with_transformers_logits(tmp_path, family, backend):
    model = tiny_models.language_model(tmp_path, family)
    lowered = lower(backend, export_pretrained(tmp_path, max_context=16))
    assert lowered.calls == (1, 0), lowered.refusals
    assert_follows(lowered.load(), model)


@pytest.mark.parametrize("family", tiny_models.LANGUAGE_MODELS)
def test_the_cache_gives_transformers_logits(tmp_path, family):
    from pomona.frontends.hub import pretrained

    model = tiny_models.language_model(tmp_path, family)
    with torch.no_grad():
        assert_follows(pretrained.load(tmp_path, torch.float32, 16, 1).module, model)


@pytest.mark.parametrize("backend", ["mlx", pytest.param("coreai", marks=pytest.mark.slow)])
def test_int4_stays_packed_and_a_tied_embedding_is_stored_once(tmp_path, backend):
    model = tiny_models.language_model(tmp_path, vocab_size=16384, num_hidden_layers=1)
    tiny_models.byte_tokenizer(tmp_path)
    imported = import_pretrained(tmp_path, max_context=16, quantize="int4")
    lowered = lower(backend, imported.program)
    assert lowered.calls == (1, 0)
    assert len(lowered.program.buffer) < 0.21 * 4 * model.num_parameters()
    assert 0.01 < imported.loss.relative_error < 0.5 and imported.loss.tokens == 16
    example = imported.program.example_inputs[0]
    assert_same(lowered.load()(*example), imported.program.module()(*example))


@pytest.mark.parametrize(
    ("auto", "family"),
    [("AutoModelForMaskedLM", "bert"), ("AutoModelForSequenceClassification", "roberta")],
)
def test_a_text_encoder_takes_any_batch_and_length(tmp_path, auto, family):
    model = tiny_models.save(
        tmp_path, getattr(transformers, auto), family, **tiny_models.SIZES, max_position_embeddings=34
    )
    reference, longest = (model.bert, 34) if family == "bert" else (model, 32)
    program = export_pretrained(tmp_path)
    assert sorted(each.upper for each in program.range_constraints.values()) == [8, longest]
    for shape in [(1, 1), (8, longest)]:
        ids, mask = torch.randint(2, 288, shape), (arange(shape[1]) < 20).long().expand(shape)
        assert_same(program.module()(ids, mask), reference(ids, mask)[0])


def test_an_image_classifier_takes_any_batch(tmp_path):
    settings = {**tiny_models.SIZES, "image_size": 16, "patch_size": 8}
    model = tiny_models.save(tmp_path, transformers.AutoModelForImageClassification, "vit", **settings)
    images = torch.randn(5, 3, 16, 16)
    assert_same(export_pretrained(tmp_path).module()(images), model(images).logits)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_remote_code_is_never_run(tmp_path):
    tiny_models.language_model(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(PomonaError, match="remote code"):
        export_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_hidden_layers": 3}, {}, "lacks 9 weight"),
        ({"is_encoder_decoder": True}, {}, "not a causal language model"),
        ({}, {"max_context": 65}, "from 2 to 64 tokens"),
        ({}, {"quantize": "int3"}, "int4 or int8"),
        ({}, {"quantize": "int4", "group_size": 7}, "32, 64, 128"),
    ],
)
def test_what_cannot_be_exported_says_why(tmp_path, changes, options, message):
    tiny_models.language_model(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(PomonaError, match=message):
        export_pretrained(tmp_path, **options)
