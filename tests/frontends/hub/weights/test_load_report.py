import json

import pytest
import torch
import transformers
from harness import assert_same

from pomona import PomonaError
from pomona.frontends.hub import import_pretrained

from ....tools import tiny_models
from .checkpoints import IDS, edit_config, edit_tensors, llama, loaded

KIND, UP = transformers.LlamaForCausalLM, "model.layers.0.mlp.up_proj"


def test_what_the_export_does_not_use_is_named(tmp_path, caplog):
    tiny_models.save(
        tmp_path, transformers.AutoModelForPreTraining, "bert", **tiny_models.SIZES | {"num_hidden_layers": 1}
    )
    (tmp_path / "extra head.safetensors").touch()
    left_out = import_pretrained(tmp_path, task="feature-extraction", max_context=8).load_report.left_out
    assert {"extra head.safetensors", "cls.seq_relationship.weight", "cls.predictions.bias"} < set(left_out)
    assert not any("encoder" in key or "embeddings" in key for key in left_out) and "cls.predictions" in caplog.text


def test_tensors_that_transformers_ignores_without_a_word_are_named(tmp_path):
    llama(tmp_path)
    edit_tensors(tmp_path, {(key := "model.layers.0.self_attn.rotary_emb.inv_freq"): torch.ones(8)})
    assert loaded(tmp_path, KIND)[1].load_report.left_out == [key]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight_scale": torch.ones(())}, f"stores {UP}.weight_scale"),
        ({f"{UP}.bias": torch.ones(128)}, f"stores {UP}.bias"),
        ({f"{UP}.lora_A.weight": torch.ones(2, 64)}, f"stores {UP}.lora_A.weight"),
        ({f"{UP}.weight": torch.ones(128, 64, dtype=torch.int8)}, "as integers"),
        ({f"{UP}.weight": torch.ones(128, 8)}, r"as \[128, 8\], but its config.json implies \[128, 64\]"),
    ],
)
def test_a_tensor_that_would_change_a_weight_is_refused(tmp_path, changes, message):
    llama(tmp_path)
    edit_tensors(tmp_path, changes)
    with pytest.raises(PomonaError, match=message):
        import_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model-00002-*", lambda data: data[:-9], r"model-00002-of-\d+.safetensors of .* is truncated"),
        ("model-00002-*", None, "lacks model-00002"),
        ("model-00001-*", lambda data: b"version https://git-lfs", "Git LFS pointer"),
        ("config.json", lambda data: data.replace(b"{", b"{,", 1), "config.json of .* line 1"),
        ("generation_config.json", lambda data: data[:-9], "generation_config.json of .* cannot be read"),
        ("generation_config.json", lambda data: b'{"eos_token_id": [1.0]}', r"eos_token_id=\[1.0\], but ids are"),
        ("config.json", lambda data: data.replace(b"silu", b"SILU"), "'SILU' is unknown"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, change, message):
    llama(tmp_path / "whole").save_pretrained(tmp_path, max_shard_size="100KB")
    (path,) = tmp_path.glob(file)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(PomonaError, match=message):
        import_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["model.Q4_K_M.gguf"], "GGUF format.*Export the original checkpoint"),
        (["config.json", "adapter_model.safetensors"], "no adapter_config.json"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(tmp_path, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(PomonaError, match=message):
        import_pretrained(tmp_path)


def test_json_files_may_start_with_a_byte_order_mark(tmp_path):
    model, tokenizer = llama(tmp_path), tiny_models.byte_tokenizer(tmp_path)
    edit_config(tmp_path, "generation_config.json", eos_token_id=[1, 7])
    for path in (*tmp_path.glob("*.json"), *tmp_path.glob("*.jinja")):
        encoding = "utf-16" if path.name == "tokenizer_config.json" else "utf-8-sig"
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    imported = import_pretrained(tmp_path, max_context=8)
    assert_same(imported.program.module()(IDS, torch.arange(8)), model(IDS).logits[:, -1:])
    assert imported.tokenizer.chat_template == tokenizer.chat_template and 7 in imported.task.decoding.stop_ids
    edit = json.loads((tmp_path / "config.json").read_bytes()) | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(edit))
    with pytest.raises(PomonaError, match=f"^{tmp_path} lacks"):  # By the user's name for it.
        import_pretrained(tmp_path)
