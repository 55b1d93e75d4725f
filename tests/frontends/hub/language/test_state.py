"""Each kind of layer state gives transformers' uncached logits, or refuses the call."""

import random

import pytest
import torch
from harness import assert_same, lower, on_both
from small_families import VOCABULARY, WINDOW, small_model

from pomona import PomonaError
from pomona.frontends.hub import import_pretrained, language, traceable
from pomona.frontends.hub.language.state import ROLLBACK

CONTEXT = 60
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "original_max_position_embeddings": 2048,
}
KINDS = {
    "full": "llama",
    "sliding, with sinks and experts": "gpt_oss",
    "capped": "gemma2",
    "chunked": "llama4_text",
    "shared": "gemma3n_text",
    "latent": "deepseek_v3",
    "convolution": "lfm2",
    "gated delta rule": "qwen3_5_text",
    "delta rule by feature": "kimi_linear",
    "selective scan": "mamba",
    "state space": "bamba",
    "attention of its own": "bloom",
    "positions of its own": "roberta",
}


def assert_serves_or_refuses(run, model, decoding, failure, calls):
    """Random calls. The file's descriptor has to say exactly which are served, and a refused one changes nothing."""
    draw, text, last_start, furthest = random.Random(0), [], 0, 0
    for _ in range(calls):
        back = [max(len(text) - draw.choice([1, 3, ROLLBACK, ROLLBACK + 1]), 0)] * 2
        start = draw.choice([*[len(text)] * 4, *back, last_start, len(text) + 1, 0])
        new = draw.choices(range(3, VOCABULARY), k=draw.choice([1, 1, 2, 7, ROLLBACK + 1, 25]))
        inputs = torch.tensor([new]), torch.arange(start, start + len(new))
        is_held = start in (len(text), last_start) if decoding.is_recurrent else start <= len(text)
        is_lost = decoding.ring and furthest > decoding.ring and start < furthest - decoding.rollback
        if start + len(new) > CONTEXT or (start and (is_lost or not is_held)):
            with pytest.raises(failure, match=r"cache_position|out of range"):
                run(*inputs)
            continue
        text[start:] = new
        last_start, furthest = start, max(furthest, len(text)) if start else len(text)
        assert_same(run(*inputs), model(input_ids=torch.tensor([text]), use_cache=False).logits[:, -1:], 2e-4)
    for positions in ([0, 2], [1, 0], [-1, 0], [2**32, 2**32 + 1]):
        with pytest.raises(failure):
            run(torch.tensor([[3, 4]]), torch.tensor(positions))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_any_call_is_right_or_refused(tmp_path, kind):
    ours = language.prepare(str(tmp_path), small_model(KINDS[kind]), traceable.Limits(CONTEXT, 1))
    assert_serves_or_refuses(ours.module, small_model(KINDS[kind]), ours.decoding, RuntimeError, 60)


@on_both
@pytest.mark.parametrize(
    "family",
    ["mistral", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt_oss", "qwen3_5_text", "jamba"))],
)
@torch.no_grad()
def test_so_is_any_call_of_the_lowered_model(tmp_path, backend, family):
    (model := small_model(family)).save_pretrained(tmp_path)
    imported = import_pretrained(tmp_path, max_context=CONTEXT)
    lowered = lower(backend, imported.program)
    assert lowered.calls == (1, 0), lowered.refusals
    assert_serves_or_refuses(lowered.load(), model, imported.task.decoding, PomonaError, 40)


@torch.no_grad()
def prepared(folder, family, **settings):
    return language.prepare(str(folder), small_model(family, **settings), traceable.Limits(None, 1))


def test_a_sliding_layer_stores_about_its_window_and_a_sharing_one_nothing(tmp_path):
    state = prepared(tmp_path, "gemma3n_text").module.state
    assert [layer.key_cache.shape[2] for layer in state.layers.values()] == [WINDOW + ROLLBACK, 64]


@pytest.mark.parametrize(
    ("family", "settings", "context"),
    [
        ("llama", {"max_position_embeddings": 3000}, 3000),
        ("llama", {"head_dim": 256}, 4096),  # 32 MiB of cache.
        ("llama", {"head_dim": 2048}, 1024),
        ("mistral", {"head_dim": 2048}, 32768),
        ("phi3", {"original_max_position_embeddings": 2048, "rope_parameters": LONG_ROPE}, 2048),
    ],
)
def test_the_default_context_grows_where_that_costs_little(tmp_path, family, settings, context):
    decoding = prepared(tmp_path, family, **{"max_position_embeddings": 10**5, **settings}).decoding
    assert (decoding.context, decoding.chunk) == (context, 1024)


def test_a_file_has_the_checkpoints_dtype_its_sampling_and_only_its_text_half(tmp_path):
    model = small_model("gemma3", vision_config={"intermediate_size": 2**14}).bfloat16()
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 5])
    model.save_pretrained(tmp_path)
    imported = import_pretrained(tmp_path)
    assert imported.task.left_out == ["vision"] and imported.task.decoding.stop_ids == [2, 5]
    assert imported.task.decoding.sampling == {
        "temperature": 0.6,
        "top_k": 50,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
    }
    assert {each.dtype for each in imported.program.parameters()} == {torch.bfloat16}
    assert sum(each.numel() for each in imported.program.parameters()) < model.num_parameters() / 10
