import json
import shutil

import peft
import pytest
import torch
import transformers
from harness import BACKENDS, assert_same
from small_families import small_model

import pomona
from pomona import PomonaError
from pomona.frontends.hub import import_pretrained
from pomona.frontends.quantization.packed_tensor import PackedTensor

from ....tools import tiny_models
from ....tools.conftest import cli  # noqa: F401
from ..encoders.test_sentences import embedder
from .checkpoints import (
    IDS,
    assert_gives,
    converted,
    edit_config,
    edit_tensors,
    for_mlx_lm,
    llama,
    loaded,
    logits_in_mlx,
    mlx_lm,
)
from .test_formats import repacked
from .test_mlx_lm import saved

KIND = transformers.LlamaForCausalLM
with_and_without_dora = pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])


def tuned(model, base, folder, targets=("q_proj", "v_proj", "down_proj"), **settings):
    """peft's model, with every trainable weight changed."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=list(targets), **settings))
    for weight in model.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    edit_config(folder, "adapter_config.json", base_model_name_or_path=str(base))
    return model.eval().requires_grad_(False)


def tuned_in_mlx(base, folder, method, keys=None):
    model, parameters = mlx_lm().load(str(base))[0], {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys}
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model.freeze()
    linear_to_lora_layers(model, 1, parameters, method == "dora")
    mx.random.seed(0)
    weights = {key: x + 0.1 * mx.random.normal(x.shape) for key, x in tree_flatten(model.trainable_parameters())}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    settings = {"model": str(base), "fine_tune_type": method, "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return logits_in_mlx(mlx_lm().load(str(base), adapter_path=str(folder))[0])


@with_and_without_dora
def test_an_adapter_is_merged_wherever_it_lies(tmp_path, use_dora):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    expected = tuned(llama(base), base, adapter, use_dora=use_dora, use_rslora=True)(IDS).logits
    shutil.copytree(adapter, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    for given in ((base, KIND, adapter), (adapter, KIND), (tmp_path / "both", KIND), (adapter, KIND, adapter)):
        model, checkpoint = loaded(*given)
        assert_same(model(IDS).logits, expected)
        assert len(checkpoint.load_report.adapters) == 1 and not checkpoint.load_report.left_out
    shutil.move(adapter, base)
    assert loaded(base, KIND)[1].load_report.left_out == ["adapter/"]


def test_a_setting_from_a_newer_peft_is_named(tmp_path, caplog):
    expected = tuned(llama(tmp_path), tmp_path, tmp_path / "a")(IDS).logits
    edit_config(tmp_path / "a", "adapter_config.json", use_magic=True, magic_config=None)
    assert_same(loaded(tmp_path / "a", KIND)[0](IDS).logits, expected)
    assert "settings that peft does not know: use_magic." in caplog.text


def test_a_term_for_a_tied_table_does_not_reach_the_head(tmp_path):
    model = tuned(llama(tmp_path, tie_word_embeddings=True), tmp_path, tmp_path / "a", ["embed_tokens"])
    assert_same(loaded(tmp_path / "a", KIND)[0](IDS).logits, model(IDS).logits)


def test_the_command_names_the_adapter_and_takes_its_chat_template(cli, tmp_path):  # noqa: F811
    expected = tuned(llama("base"), "base", tmp_path / "my adapter")(IDS).logits
    tiny_models.byte_tokenizer("base")
    tiny_models.byte_tokenizer("my adapter", "{{ messages[0].content }} tuned")
    line = "export", "base", "--adapter", "my adapter", "-b", "mlx", "-o", "m.pte", "--max-context", 8, "--no-speculate"
    assert "Adapter my adapter (LoRA, merged)" in " ".join(cli(*line, status=0).out.split())
    assert_same(pomona.load("m.pte")(IDS, torch.arange(8)), expected[:, -1:])
    cli("export", "my adapter", "-b", "mlx", "-o", "base/config.json").assert_refused("it is an input")
    cli("inspect", "m.pte", "--extract", "out", status=0)
    assert "tuned" in (tmp_path / "out/tokenizer_config.json").read_text()


@pytest.mark.parametrize("use_dora", [pytest.param(False, marks=pytest.mark.slow), True], ids=["LoRA", "DoRA"])
def test_an_encoder_gets_the_head_that_its_adapter_was_trained_with(tmp_path, use_dora):
    tiny_models.save(
        tmp_path, transformers.AutoModelForPreTraining, "bert", **tiny_models.SIZES | {"num_hidden_layers": 1}
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    model = tuned(model, tmp_path, tmp_path / "a", ["query", "value"], task_type="SEQ_CLS", use_dora=use_dora)
    program, ones = import_pretrained(tmp_path / "a", max_context=8).program, torch.ones_like(IDS)
    assert_same(program.module()(IDS, ones, 0 * ones), model(IDS).logits)


@pytest.mark.slow
def test_an_embedder_takes_the_adapter_that_sentence_transformers_saved(tmp_path):
    model = embedder(tmp_path)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False))
    model.save(str(tmp_path / "a"))
    edit_config(tmp_path / "a", "adapter_config.json", base_model_name_or_path=str(tmp_path))
    imported, inputs = import_pretrained(tmp_path / "a"), (IDS, torch.ones_like(IDS), torch.zeros_like(IDS))
    named = dict(zip(("input_ids", "attention_mask", "token_type_ids"), inputs, strict=True))
    assert imported.load_report.adapters
    assert_same(imported.program.module()(*inputs), model.eval()(named)["sentence_embedding"])


@with_and_without_dora
def test_whisper_takes_an_adapter(tmp_path, use_dora):
    original, inputs = (
        tiny_models.whisper(tmp_path)[0],
        {"input_features": torch.randn(1, 16, 200), "decoder_input_ids": IDS},
    )
    kind, model = type(original), tuned(original, tmp_path, tmp_path / "a", ["q_proj", "fc1"], use_dora=use_dora)
    assert_same(loaded(tmp_path / "a", kind)[0](**inputs).logits, model(**inputs).logits, 1e-3)


@pytest.mark.parametrize("use_dora", [pytest.param(False, marks=pytest.mark.slow), True], ids=["LoRA", "DoRA"])
def test_on_quantized_weights_an_adapter_stays_a_separate_term(tmp_path, use_dora):
    model = tuned(repacked(tmp_path, "awq"), tmp_path, tmp_path / "a", use_dora=use_dora)
    assert isinstance(loaded(tmp_path / "a", KIND)[0].model.layers[0].self_attn.q_proj.weight, PackedTensor)
    imported = assert_gives(tmp_path / "a", BACKENDS, model(IDS).logits)
    assert "kept beside the quantized weights" in imported.load_report.adapters[0]


@pytest.mark.parametrize("method", ["lora", "dora"])
@pytest.mark.parametrize("quantize", [False, True])
def test_an_adapter_from_mlx_lm_gives_its_logits(tmp_path, method, quantize):
    llama(tmp_path, num_hidden_layers=2)
    expected = tuned_in_mlx(converted(tmp_path, quantize=quantize), tmp_path / "a", method)
    assert_same(loaded(tmp_path / "a", KIND)[0](IDS).logits, expected, 1e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_an_adapter_from_mlx_lm_may_have_terms_for_experts(tmp_path, family):
    (model := small_model(family)).save_pretrained(tmp_path)
    for_mlx_lm(tmp_path)
    expected = tuned_in_mlx(tmp_path, tmp_path / "a", "lora")
    assert_same(loaded(tmp_path / "a", type(model))[0](IDS).logits, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_terms_for_quantized_experts_stay_separate(tmp_path, family):
    saved(tmp_path, family)
    expected = tuned_in_mlx(converted(tmp_path, quantize=True, q_group_size=32), tmp_path / "a", "lora")
    program = assert_gives(tmp_path / "a", BACKENDS, expected, 1e-3).program
    assert sum(name.endswith("down_proj_data") for name in program.state_dict) == 2


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
@pytest.mark.parametrize("library", ["peft", "mlx-lm"])
def test_an_adapter_for_another_base_is_refused(tmp_path, other, library):
    model = llama(base := tmp_path / "base", num_hidden_layers=2)
    for_mlx_lm(base)
    tuned(model, base, tmp_path / "a") if library == "peft" else tuned_in_mlx(base, tmp_path / "a", "lora")
    llama(tmp_path / "other", **{"num_hidden_layers": 2} | other)
    with pytest.raises(PomonaError, match=f"is for another base model than .*other: .* It was trained on {base}"):
        import_pretrained(tmp_path / "other", adapter=tmp_path / "a")


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "MAGIC"}, {}, "the peft_type 'MAGIC'"),
        ({"r": "4"}, {}, "has r='4'"),
        ({"base_model_name_or_path": None}, {}, "does not name its base"),
        ({"base_model_name_or_path": "/gone/base"}, {}, "an adapter for /gone/base, which cannot be found"),
        ({}, {"base_model.model.model.norm.extra": torch.ones(1)}, "no layer for .*model.norm.extra"),
    ],
)
def test_a_bad_adapter_is_refused(tmp_path, settings, tensors, message):
    tuned(llama(tmp_path), tmp_path, adapter := tmp_path / "a")
    edit_config(adapter, "adapter_config.json", **settings)
    edit_tensors(adapter, tensors, "adapter_model.safetensors")
    with pytest.raises(PomonaError, match=message):
        import_pretrained(adapter)
