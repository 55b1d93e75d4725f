"""Load a Hugging Face model, without its remote code, as a module with plain inputs and one output."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub.language import CachedLanguageModel

DEFAULT_CONTEXT = 1024
_EXAMPLE_TOKENS = 8
_TEXT_HEADS = ("ForSequenceClassification", "ForTokenClassification")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Pretrained:
    """The arguments of `torch.export.export`, and a language model's tokenizer."""

    module: nn.Module
    example: tuple[Tensor, ...]
    dynamic: tuple[dict[int, Any], ...]
    tokenizer: Tokenizer | None = None


class TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class ImageClassifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values=pixel_values)[0]


def load(name: str | os.PathLike[str], dtype: torch.dtype, max_context: int | None, max_batch: int) -> Pretrained:
    name = os.fspath(name)
    config = _config(name)
    architecture = (config.architectures or [""])[0]
    if config.is_encoder_decoder:
        pass
    elif architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return _language_model(name, _weights(transformers.AutoModelForCausalLM, name, dtype), max_context)
    elif architecture.endswith("ForImageClassification") or config.model_type == "timm_wrapper":
        if max_context is not None:
            raise PomonaError(f"{name} is an image classifier, which has no context to limit.")
        return _image_classifier(_weights(transformers.AutoModelForImageClassification, name, dtype), max_batch)
    elif hasattr(config, "vocab_size") and _is_text_encoder(config):
        head = next((head for head in _TEXT_HEADS if architecture.endswith(head)), "")
        return _text_encoder(_weights(getattr(transformers, f"AutoModel{head}"), name, dtype), max_context, max_batch)
    raise PomonaError(
        f"{name} is a {architecture or config.model_type}, and not a causal language model, a text encoder or an "
        "image classifier. Export it with torch.export, and give the .pt2."
    )


def _is_text_encoder(config: Any) -> bool:
    base = transformers.MODEL_MAPPING.get(type(config), None)
    return getattr(base, "main_input_name", None) == "input_ids"


def _config(name: str) -> Any:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise PomonaError(f"{name} is a folder with no config.json, so it is not a Hugging Face model.")
    where = "" if Path(name).is_dir() else " is no file or folder here, and as a Hugging Face id it"
    with reported_as(f"{name}{where} cannot be read"):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if "auto_map" in stored and stored.get("model_type") not in transformers.CONFIG_MAPPING:
            raise PomonaError(f"{name} needs its own remote code, which pomona never runs.")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _weights(auto: Any, name: str, dtype: torch.dtype) -> Any:
    with reported_as(f"The weights of {name} cannot be loaded"):
        model, found = auto.from_pretrained(name, dtype=dtype, trust_remote_code=False, output_loading_info=True)
    # transformers fills what is missing with random numbers. No output of ours reads a base model's pooler.
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise PomonaError(f"{name} lacks {len(missing)} weight(s) of {type(model).__name__}, such as {missing[0]}.")
    return model.eval()


def _context(asked: int | None, limit: int | None) -> int:
    if asked is not None and not 2 <= asked <= (limit or asked):
        raise PomonaError(f"max_context is {asked}, but this model takes from 2 to {limit or 'any number of'} tokens.")
    return asked or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def _ids(model: Any, *shape: int) -> Tensor:
    return torch.randint(
        model.get_input_embeddings().weight.shape[0], shape, generator=torch.Generator().manual_seed(0)
    )


def _batch(max_batch: int) -> tuple[int, dict[int, Any]]:
    """The example's batch size, and the dynamic dimension."""
    return (2, {0: Dim("batch", min=1, max=max_batch)}) if max_batch > 1 else (1, {})


def _language_model(name: str, model: Any, max_context: int | None) -> Pretrained:
    context = _context(max_context, getattr(model.config.get_text_config(), "max_position_embeddings", None))
    count, length = min(_EXAMPLE_TOKENS, context), Dim("tokens", min=1, max=context)
    example, tokenizer = (_ids(model, 1, count), torch.arange(count)), _tokenizer(name, model)
    return Pretrained(CachedLanguageModel(model, context).eval(), example, ({1: length}, {0: length}), tokenizer)


def _tokenizer(name: str, model: Any) -> Tokenizer | None:
    # With no files, transformers would make up an empty one.
    if Path(name).is_dir() and not any(Path(name, file).is_file() for file in _TOKENIZER_FILES):
        return None
    with reported_as(f"The tokenizer of {name} cannot be loaded"):
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return Tokenizer.of(loaded, model.generation_config)


def _text_encoder(model: Any, max_context: int | None, max_batch: int) -> Pretrained:
    limit = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if limit and (padding := getattr(table, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa counts its positions from there.
    context, (rows, dims) = _context(max_context, limit), _batch(max_batch)
    ids = _ids(model, rows, min(_EXAMPLE_TOKENS, context))
    mask = torch.ones_like(ids)
    mask[1:, -1:] = 0
    dims[1] = Dim("tokens", min=1, max=context)
    return Pretrained(TextEncoder(model).eval(), (ids, mask), (dims, dims))


def _image_classifier(model: Any, max_batch: int) -> Pretrained:
    size = getattr(model.config, "image_size", 224)
    shape = getattr(model.config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    shape = getattr(model.config, "pretrained_cfg", {}).get("input_size", shape)  # timm's.
    rows, dims = _batch(max_batch)
    images = torch.randn(rows, *shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    return Pretrained(ImageClassifier(model).eval(), (images,), (dims,))
