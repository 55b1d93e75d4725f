"""Small checkpoints in each format, and what pomona makes of them."""

import json

import torch
from harness import assert_same, lower
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.frontends.hub.checkpoint import read_config
from pomona.frontends.hub.weights import Checkpoint
from pomona.frontends.locations import Source

from ....tools import tiny_models

IDS = torch.arange(3, 11)[None]


def llama(folder, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "tie_word_embeddings": False}
    return tiny_models.language_model(folder, **sizes | settings).requires_grad_(False)


def edit_config(folder, file="config.json", **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


def edit_tensors(folder, changes, file="model.safetensors"):
    """None removes a tensor."""
    tensors = {key: each for key, each in (load_file(folder / file) | changes).items() if each is not None}
    save_file({key: each.clone().contiguous() for key, each in tensors.items()}, folder / file, {"format": "pt"})


def loaded(folder, kind, adapter=None):
    """The model in transformers, and the checkpoint."""
    source = Source.of(str(folder), adapter and str(adapter))
    with source.for_libraries() as name:
        checkpoint = Checkpoint(source, name, read_config(name))
        model, missing = checkpoint.load(kind, None, False)
    assert not missing
    checkpoint.adapt(model)
    return model.requires_grad_(False), checkpoint


def assert_gives(folder, backends, expected, tolerance=None, **options):
    """`expected` are the logits for IDS. A prefill and a decoding step give them, fully delegated."""
    imported = import_pretrained(folder, max_context=16, **options)
    for backend in backends:
        lowered = lower(backend, imported.program)
        model = lowered.load()
        assert lowered.calls == (1, 0)
        for start, stop in ((0, 7), (7, 8)):
            logits = model(IDS[:, start:stop], torch.arange(start, stop))
            assert_same(logits.float(), expected[:, stop - 1 : stop], tolerance)
    return imported


def in_mxfp4(folder, model):
    """Store random experts as gpt-oss does. They and `model` get the values that transformers reads."""
    changes, expected = {}, {}
    for key, weight in model.named_parameters():
        if key.endswith("_proj") and weight.ndim == 3:
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(119, 125, shape).byte()
            changes |= {key: None, f"{key}_blocks": blocks, f"{key}_scales": scales}
            expected[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    model.load_state_dict(expected, strict=False)
    return expected


def mlx_lm():
    pomona.register_backends()  # Before mlx is imported.
    import mlx_lm

    return mlx_lm


def for_mlx_lm(folder):
    """mlx-lm needs a tokenizer, and reads some settings under the names that published checkpoints use."""
    tiny_models.byte_tokenizer(folder)
    config = json.loads((folder / "config.json").read_text())
    for each in (config, config.get("text_config") or {}):
        rope = each.get("rope_parameters") or {}
        each.setdefault("rope_theta", rope.get("rope_theta") or rope.get("full_attention", {}).get("rope_theta", 1e4))
        each.setdefault("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0))
        if "full_attention" not in rope:
            each.setdefault("rope_scaling", rope if rope.get("rope_type") == "yarn" else None)
        if "num_attention_heads" in each and "hidden_size" in each:
            each.setdefault("head_dim", each["hidden_size"] // each["num_attention_heads"])
        if "num_local_experts" in each:
            each.setdefault("num_experts", each["num_local_experts"])
        if "time_step_limit" in each:
            each["time_step_limit"] = [0.0, 1e30]
    (folder / "config.json").write_text(json.dumps(config))


def converted(folder, **options):
    for_mlx_lm(folder)
    mlx_lm().convert(str(folder), str(folder / "mlx"), **options)
    return folder / "mlx"


def logits_in_mlx(model):
    import mlx.core as mx

    return torch.tensor(model(mx.array(IDS.tolist())).astype(mx.float32).tolist())
