"""Random language models with no drafting, against mlx-lm: one where overhead is all, experts, and recurrent layers."""

import tempfile
from pathlib import Path

import measuring
import mlx_lm
import torch
import transformers
from mlx_language import decode

import pomona
from pomona.frontends.hub import export_pretrained

NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MODELS = {
    "a Llama of 30 layers and width 64": ("llama", {**NARROW, "num_hidden_layers": 30}, 2.0),
    "a small mixture of experts": ("qwen3_moe", {**SMALL, **EXPERTS, "num_hidden_layers": 4}, 1.0),
    "a small Qwen3.5": ("qwen3_5_text", {**SMALL, **RECURRENT, "num_hidden_layers": 4}, 1.0),
}


def compare(name: str, family: str, sizes: dict[str, int], target: float) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.2, eos_token_id=None, vocab_size=512, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        path = measuring.lowered(export_pretrained(folder, max_context=1024))
        # What mlx-lm reads under other names than transformers writes.
        spelled = {"model_type": family.removesuffix("_text"), "rope_theta": config.rope_parameters["rope_theta"]}
        other = mlx_lm.utils.load_model(Path(folder), model_config={**sizes, **spelled})[0]
    for way in measuring.each_way():
        mine, theirs, same = decode(pomona.load(path), other, [1, 2, 3], 40)
        assert same, "The greedy tokens differ from mlx-lm's."
        detail = f"{1 / mine:.0f} against {1 / theirs:.0f} tokens/s"
        measuring.report(f"Decode, {name}, rate against mlx-lm, {way}", theirs / mine, detail, at_least=target)


if __name__ == "__main__":
    for name, model in MODELS.items():
        compare(name, *model)
