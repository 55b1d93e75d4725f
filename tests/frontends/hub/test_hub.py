import json

import numpy as np
import pytest
import torch
import transformers
from harness import BACKENDS, assert_same, lower
from torch import arange

from pomona import PomonaError
from pomona.frontends.hub import export_pretrained, import_pretrained
from pomona.tools import arrays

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
    back = (first, 7, 8) if model.config.model_type == "mamba2" else (second, 3, 4)  # As far as a recurrence can.
    for ids, start, stop in [(first, 0, 6), (first, 6, 7), (first, 7, 10), back, (second, 0, 16)]:
        assert_same(run(ids[:, start:stop], arange(start, stop)), model(ids[:, :stop]).logits[:, -1:])


@pytest.mark.parametrize(("family", "backend"), FAMILIES)
def test_a_language_model_is_one_delegate_with_transformers_logits(tmp_path, family, backend):
    model = tiny_models.language_model(tmp_path, family)
    lowered = lower(backend, export_pretrained(tmp_path, max_context=16))
    assert lowered.calls == (1, 0), lowered.refusals
    assert_follows(lowered.load(), model)


@pytest.mark.parametrize("family", tiny_models.LANGUAGE_MODELS)
def test_the_cache_gives_transformers_logits(tmp_path, family):
    from pomona.frontends.hub import pretrained, traceable

    model = tiny_models.language_model(tmp_path, family)
    with torch.no_grad():
        assert_follows(pretrained.load(str(tmp_path), None, torch.float32, traceable.Limits(16, 1))[0].module, model)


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


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 5.0, 9.0]}


def long_rope(folder):
    settings = {"original_max_position_embeddings": 7, "rope_parameters": {**LONG_ROPE, "rope_theta": 100.0}}
    return tiny_models.language_model(folder, "phi3", **settings)


@pytest.mark.parametrize("backend", ["mlx", pytest.param("coreai", marks=pytest.mark.slow)])
def test_long_rope_is_right_across_its_original_length_in_both_directions(tmp_path, backend):
    model = long_rope(tmp_path)
    lowered = lower(backend, export_pretrained(tmp_path, max_context=16))
    assert lowered.calls == (1, 0), lowered.refusals
    assert_follows(lowered.load(), model)


def test_a_model_that_would_differ_past_a_threshold_is_refused(tmp_path, monkeypatch):
    long_rope(tmp_path)
    monkeypatch.setattr("pomona.frontends.hub.rotary.rotate_both_ways", lambda model: None)
    with pytest.raises(PomonaError, match="differ from transformers on token 8"):
        export_pretrained(tmp_path, max_context=16)


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 4.0}, LONG_ROPE])
def test_frequencies_that_cannot_change_within_the_context_cost_nothing(tmp_path, rope):
    rope = {**rope, "rope_theta": 100.0, "original_max_position_embeddings": 16}
    model = tiny_models.language_model(tmp_path, rope_parameters=rope, num_hidden_layers=1)
    program = export_pretrained(tmp_path, max_context=16)
    assert {len(value) for name, value in program.named_buffers() if name.endswith("_cache")} == {1}
    assert_follows(program.module(), model)


def encoder(folder, head, family="bert", **settings):
    sizes = {**tiny_models.SIZES, "num_hidden_layers": 1, "max_position_embeddings": 34, "initializer_range": 0.2}
    return tiny_models.save(folder, getattr(transformers, f"AutoModel{head}"), family, **sizes, **settings)


def tokens(*shape):
    mask, segments = arange(shape[1]) < 20, arange(shape[1]) > 2
    return torch.randint(2, 288, shape), mask.long().expand(shape), segments.long().expand(shape)


@pytest.mark.parametrize(
    ("head", "family", "task", "result"),
    [
        ("ForMaskedLM", "bert", None, lambda model, *inputs: model(*inputs).logits),
        ("ForMaskedLM", "bert", "feature-extraction", lambda model, *inputs: model.bert(*inputs)[0]),
        ("ForPreTraining", "electra", None, lambda model, *inputs: model(*inputs).logits),
        ("ForSequenceClassification", "roberta", None, lambda model, *inputs: model(*inputs).logits),
    ],
)
def test_a_text_encoder_keeps_its_head_and_takes_any_batch_and_length(tmp_path, head, family, task, result):
    is_roberta = family == "roberta"
    model, longest = encoder(tmp_path, head, family, type_vocab_size=1 if is_roberta else 2), 32 if is_roberta else 34
    program = export_pretrained(tmp_path, task=task)
    assert sorted(each.upper for each in program.range_constraints.values()) == [8, longest]
    for shape in [(1, 1), (8, longest)]:
        inputs = tokens(*shape)[: 2 if is_roberta else 3]
        assert_same(program.module()(*inputs), result(model, *inputs))


@pytest.mark.parametrize("backend", ["mlx", pytest.param("coreai", marks=pytest.mark.slow)])
def test_a_model_takes_what_its_tokenizer_gives_and_answers_by_name(tmp_path, backend):
    model = encoder(tmp_path, "ForQuestionAnswering")
    tokenizer = transformers.BertTokenizer({"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "a": 4, "b": 5})
    tokenizer.save_pretrained(tmp_path)
    lowered = lower(backend, export_pretrained(tmp_path))
    inputs = tokenizer(["a b", "b"], ["b b a", "a"], padding=True, return_tensors="pt")
    assert lowered.calls == (1, 0) and inputs["token_type_ids"].any()
    ids, mask, run = inputs["input_ids"], inputs["attention_mask"], lowered.load()
    for ours, theirs in [
        (run(**inputs), model(**inputs)),
        (run(ids, mask), model(ids, mask)),
        (run(ids, token_type_ids=None, attention_mask=mask), model(ids, mask)),
    ]:
        assert_same([ours.start_logits, ours["end_logits"]], [theirs.start_logits, theirs.end_logits])
    with pytest.raises(PomonaError, match="takes 3 input"):
        run(ids)
    np.savez(tmp_path / "inputs.npz", attention_mask=mask, input_ids=ids)
    assert_same(arrays.read_inputs([tmp_path / "inputs.npz"], run.signature()), [ids, mask, torch.zeros_like(ids)])


def test_an_encoder_that_was_saved_without_its_head_gives_its_hidden_state(tmp_path):
    model, inputs = encoder(tmp_path, "", "xlm-roberta"), tokens(2, 5)
    edit_config(tmp_path, architectures=["XLMRobertaForMaskedLM"])
    assert_same(export_pretrained(tmp_path).module()(*inputs), model(*inputs).last_hidden_state)


@pytest.mark.parametrize(
    ("head", "family", "architecture", "message"),
    [
        ("ForMultipleChoice", "bert", "BertForMultipleChoice", "is a BertForMultipleChoice"),
        ("", "bert", "ColBERT", "is a ColBERT"),
        ("", "bert", "BertForQuestionAnswering", "such as qa_outputs"),
        ("", "layoutlm", "LayoutLMModel", "also takes bbox"),
    ],
)
def test_a_head_or_an_input_is_never_dropped(tmp_path, head, family, architecture, message):
    encoder(tmp_path, head, family)
    edit_config(tmp_path, architectures=[architecture])
    with pytest.raises(PomonaError, match=message):
        export_pretrained(tmp_path)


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
        ({"is_encoder_decoder": True}, {}, "not a model that pomona can take whole"),
        ({}, {"task": "poetry"}, "one of text-generation"),
        ({}, {"task": "fill-mask"}, "for fill-mask not"),
        ({}, {"max_context": 65}, "from 2 to 64 tokens"),
        ({}, {"quantize": "int7"}, "int3, int4, int5, int6, int8"),
        ({}, {"quantize": "int4", "group_size": 7}, "32, 64, 128"),
    ],
)
def test_what_cannot_be_exported_says_why(tmp_path, changes, options, message):
    tiny_models.language_model(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(PomonaError, match=message):
        export_pretrained(tmp_path, **options)
