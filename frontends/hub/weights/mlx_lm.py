"""Undo how mlx-lm renames and reshapes the weights of a transformers model."""

import re
from typing import Any

import torch
import transformers
from torch import Tensor

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Config

# The families that come back from mlx-lm with every weight as it was, which a test shows for each. Some others have
# their weights scaled, split or quantized along another axis, and would load without an error and be wrong.
FAMILIES = frozenset(
    """
    afmoe cohere cohere2 dots1 ernie4_5 falcon_mamba gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe gpt_oss
    granite granitemoe helium hunyuan_v1_dense internlm3 jamba lfm2 lfm2_moe llama mamba mamba2 ministral3 mistral
    mixtral nemotron nemotron_h olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next seed_oss smollm3 stablelm starcoder2
    """.split()  # noqa: SIM905
)
# mlx-lm's RMS norm multiplies by its weight, and these families' by one more than theirs.
_ADDS_ONE_TO_NORMS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_NORMS = (
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    "q_norm.weight",
    "k_norm.weight",
)
_EXPERTS = re.compile(
    r"(?P<block>.*?)\.(switch_mlp|experts\.switch_glu|experts)\.(?P<layer>\w+_proj|fc[12])\.(?P<part>weight|bias)"
)


def config_for(name: str, config: Config) -> Config:
    """mlx-lm keeps only the language model of a multimodal checkpoint, but all of its configuration."""
    text = config.get_text_config(decoder=True)
    if getattr(config, "model_file", None):
        raise PomonaError(f"{name} needs its own remote code, which pomona never runs.")
    if text.model_type not in FAMILIES:
        raise PomonaError(
            f"{name} was converted by mlx-lm, which rearranges weights in a way that pomona cannot undo for the family "
            f"{text.model_type}. Export the original checkpoint, with --quantize for small weights."
        )
    if text is not config:
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text)]
        text.architectures = [kind.__name__]
    return text


def renamed(key: str, family: str) -> str:
    """A name in transformers, for all but experts."""
    key = key.removeprefix("language_model.")
    if family == "lfm2_moe":
        for layer, own in (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
            key = key.replace(f"feed_forward.{layer}", f"feed_forward.{own}")
    return key


def restore(tensors: dict[str, Tensor], config: Config) -> None:
    """Change `tensors` in place, and `config` where they contradict it."""
    family = config.model_type
    for key in list(tensors):
        tensor = tensors.pop(key)
        if re.search(r"conv(1d)?\.weight$", key) and tensor.ndim == 3 and tensor.shape[-1] == 1:  # Channels last.
            tensor = tensor.mT.contiguous()
        elif family in _ADDS_ONE_TO_NORMS and key.endswith(_NORMS):
            tensor = tensor - 1
        tensors[renamed(key, family)] = tensor
    join_experts(tensors, family)
    if "lm_head.weight" in tensors:  # mlx-lm stores a head only if it uses it.
        config.tie_word_embeddings = False


def join_experts(tensors: dict[str, Tensor], family: str) -> None:
    """mlx-lm has a gate and an up projection for the experts of a layer, where transformers has one."""
    for found in [found for key in tensors if (found := _EXPERTS.fullmatch(key))]:
        if found["layer"] == "gate_proj":
            continue
        layer, tensor = (
            {"fc1": "up_proj", "fc2": "down_proj"}.get(found["layer"], found["layer"]),
            tensors.pop(found[0]),
        )
        if found["layer"] == "up_proj":
            layer, tensor = (
                "gate_up_proj",
                torch.cat([tensors.pop(found[0].replace(".up_proj.", ".gate_proj.")), tensor], 1),
            )
            if family == "gpt_oss":  # Its gates and ups take turns.
                tensor = tensor.index_select(1, torch.arange(tensor.shape[1]).view(2, -1).T.flatten())
        if found["part"] == "bias":
            layer += "_bias"
        elif family == "gpt_oss":
            tensor = tensor.mT.contiguous()
        tensors[f"{found['block']}.experts.{layer}"] = tensor
