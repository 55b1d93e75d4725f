import pytest
import torch
import transformers
from harness import BACKENDS
from small_families import small_model

from pomona import PomonaError
from pomona.frontends.hub import import_pretrained
from pomona.frontends.hub.weights.mlx_lm import FAMILIES

from .checkpoints import assert_gives, converted, edit_config, in_mxfp4, llama, loaded, logits_in_mlx, mlx_lm

# What mlx-lm needs besides, or takes for granted.
_HYBRID = {"hidden_size": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
SETTINGS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _HYBRID),
    "gemma3_text": {"sliding_window": 16},
    "qwen3_moe": {"hidden_size": 64},  # Its router is always quantized in groups of 64.
    "gpt_oss": {"sliding_window": 16, "hidden_size": 64, "rope_parameters": {"rope_type": "default"}},
}
PUBLISHED = {
    "lfm2": {"block_dim": 32, "block_ff_dim": 64, "full_attn_idxs": [1]},
    "mamba2": {"intermediate_size": 64},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma4_text": {"global_head_dim": 16},
    **{each: {"full_attention_interval": 2} for each in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
}
# mlx-lm has these only as the language model of a multimodal checkpoint.
MULTIMODAL = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
QUICK = ("granitemoe", "qwen3_next")


def saved(folder, family, **settings):
    model = small_model(family, vocab_size=288, **SETTINGS.get(family, {}) | settings)
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe_text")
    edit_config(folder, **PUBLISHED.get(family, {}))
    if family == "gpt_oss":
        in_mxfp4(folder, model)
    if family in MULTIMODAL:
        edit_config(folder, model_type=MULTIMODAL[family], text_config=model.config.to_dict() | PUBLISHED[family])
    return model


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in sorted(FAMILIES)]
)
def test_every_weight_comes_back_as_it_was(tmp_path, family):
    original = saved(tmp_path, family)
    model, checkpoint = loaded(converted(tmp_path), type(original))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=3e-7)
    assert not checkpoint.load_report.left_out


def test_mixed_widths_and_a_tied_table_give_the_logits_of_mlx_lm(tmp_path):
    widths = {"embed_tokens": 6, "q_proj": 2, "k_proj": 4, "v_proj": 4, "o_proj": 3, "gate_proj": 5, "up_proj": 8}
    llama(tmp_path, tie_word_embeddings=True)

    def width(path, module):
        return {"bits": widths.get(path.rpartition(".")[2], 4), "group_size": 128 if "down" in path else 32}

    folder = converted(tmp_path, quantize=True, q_group_size=32, quant_predicate=width)
    imported = assert_gives(folder, BACKENDS, logits_in_mlx(mlx_lm().load(str(folder))[0]))
    held = sum(each.nbytes for each in imported.program.state_dict.values() if each.ndim == 2 and each.numel() > 64)
    assert held < (folder / "model.safetensors").stat().st_size and "in 3 bits" in imported.load_report.format


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("gpt_oss", "mxfp4"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("llama", "mxfp4"),
                ("gpt_oss", "affine"),
                ("qwen3_moe", "affine"),
                ("mixtral", "mxfp4"),
                ("mamba2", "affine"),
                ("qwen3_next", "affine"),
                ("qwen3_5_text", "affine"),
                ("lfm2", "affine"),
                ("gemma3_text", "affine"),
            ]
        ),
    ],
)
def test_experts_and_recurrent_layers_give_the_logits_of_mlx_lm(tmp_path, family, mode):
    saved(tmp_path, family)
    folder = converted(tmp_path, quantize=True, q_group_size=32, q_bits=4, q_mode=mode)
    assert_gives(folder, BACKENDS, logits_in_mlx(mlx_lm().load(str(folder))[0]), 1e-3)


@pytest.mark.slow
def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path):
    text = small_model("gemma3_text", vocab_size=288, sliding_window=16).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.to_dict(), vision_config=vision)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    edit_config(tmp_path, vocab_size=text.vocab_size, text_config=text.to_dict() | PUBLISHED["gemma3_text"])
    folder = converted(tmp_path, quantize=True, q_group_size=32)
    assert_gives(folder, ["mlx"], logits_in_mlx(mlx_lm().load(str(folder))[0]), 1e-3)


def test_a_family_whose_weights_mlx_lm_scales_is_refused_by_name(tmp_path):
    saved(tmp_path, "falcon_h1")
    edit_config(tmp_path, quantization={"bits": 4, "group_size": 32})
    with pytest.raises(PomonaError, match=r"converted by mlx-lm.*falcon_h1"):
        import_pretrained(tmp_path)
