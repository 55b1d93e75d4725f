import functools

import pytest
import torch
import transformers
from harness import BACKENDS, assert_same, lower
from small_families import small_model

from pomona.backends.coreai.palettes import best_values, palettize
from pomona.frontends.hub import compression, import_pretrained, language, traceable
from pomona.frontends.quantization.loss import SAMPLE, surprise
from pomona.frontends.quantization.tables import Tables

from ...tools import tiny_models
from .language.test_state import KINDS

EXPERTS = {**tiny_models.DECODER, **tiny_models.IDS, "num_hidden_layers": 1, "num_experts_per_tok": 2, "head_dim": 16}
MIXTURES = {"qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32}, "gpt_oss": {"num_local_experts": 4}}


def small(folder, **settings):
    model = tiny_models.language_model(folder, num_hidden_layers=1, **settings)
    tiny_models.byte_tokenizer(folder)
    return model


def perplexity(imported):
    """Of the program itself, a token at a time."""
    ids = torch.tensor([imported.tokenizer.encode(SAMPLE)[: imported.loss.tokens]])
    run = imported.program.module()
    logits = torch.cat([run(ids[:, at : at + 1], torch.tensor([at])) for at in range(ids.shape[1])], 1)
    return torch.tensor(surprise(logits, ids) / (ids.shape[1] - 1)).exp().item()


def test_calibrating_loses_less_and_gives_the_same_bytes_every_time(tmp_path):
    small(tmp_path)
    plain = import_pretrained(tmp_path, quantize="int3", calibration=False)
    first, second = (import_pretrained(tmp_path, quantize="int3") for _ in range(2))
    assert first.loss.relative_error < 0.95 * plain.loss.relative_error
    assert plain.quantized.calibration is None and "own text" in first.quantized.calibration
    assert_same(first.program.state_dict, second.program.state_dict, 0)
    assert first.loss.perplexity == pytest.approx(perplexity(first), rel=1e-3)


def test_calibrated_palettes_lose_less_and_hold_the_calibrated_weights_exactly(tmp_path):
    small(tmp_path)
    bits = 3

    def exactly(module):
        before = {name: each.weight.clone() for name, each in module.named_modules() if name.endswith("up_proj")}
        palettize(module, bits, min_elements=1)
        assert before and all(module.get_submodule(name).weight.equal(weight) for name, weight in before.items())

    options = {"dtype": torch.float16, "max_context": 64}
    plain = import_pretrained(tmp_path, compress=lambda module: palettize(module, bits, min_elements=1), **options)
    calibrated = import_pretrained(
        tmp_path, compress=exactly, tables=Tables(functools.partial(best_values, bits), 16, 1), **options
    )
    assert calibrated.loss.relative_error < 0.95 * plain.loss.relative_error


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        pytest.param(family, backend, marks=() if (family, backend) == ("gpt_oss", "mlx") else pytest.mark.slow)
        for family in MIXTURES
        for backend in BACKENDS
    ],
)
def test_experts_are_quantized_and_their_router_is_not(tmp_path, family, backend):
    tiny_models.save(tmp_path, transformers.AutoModelForCausalLM, family, **EXPERTS, **MIXTURES[family])
    tiny_models.byte_tokenizer(tmp_path)
    imported = import_pretrained(tmp_path, max_context=16, quantize="int4", bits={"down_proj": 5})
    left = [each for each in imported.quantized.left if not each.name.endswith("bias")]
    assert len(left) == 1 and "router" in left[0].reason and set(imported.quantized.parameters) == {4, 5}
    lowered, example = lower(backend, imported.program), imported.program.example_inputs[0]
    assert lowered.calls == (1, 0) and (b"gather_qmm" in lowered.program.buffer) == (backend == "mlx")
    assert_same(lowered.load()(*example), imported.program.module()(*example))
    assert imported.loss.perplexity == pytest.approx(perplexity(imported), rel=1e-3)


@pytest.mark.parametrize("kind", [*KINDS, "long RoPE"])
@torch.no_grad()
def test_every_kind_of_state_writes_and_reads_a_batch_of_texts(tmp_path, kind):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    long = {"original_max_position_embeddings": 30, "rope_parameters": rope} if kind not in KINDS else {}
    model, second = (small_model(KINDS.get(kind, "phi3"), **long) for _ in range(2))
    loaded = language.prepare(str(tmp_path), model, traceable.Limits(40, 1))
    with compression._in_batches(loaded.module):
        ids = compression._written(loaded, 3, 24)
        assert_same(compression._call(loaded, ids)(), second(input_ids=ids, use_cache=False).logits, 2e-4)
    traceable.require_faithful(kind, loaded.module, loaded.trials)


def test_a_text_encoder_is_calibrated_on_a_file(tmp_path):
    tiny_models.save(tmp_path, transformers.AutoModel, "bert", **tiny_models.SIZES, initializer_range=0.2)
    tiny_models.byte_tokenizer(tmp_path)
    (notes := tmp_path / "notes.txt").write_text(SAMPLE * 2)
    imported = import_pretrained(tmp_path, quantize="int4", calibration=notes)
    assert imported.quantized.calibration.endswith("tokens of notes.txt")
    assert 0 < imported.loss.relative_error < 0.5 and "on the end of notes.txt move by" in str(imported.loss)
