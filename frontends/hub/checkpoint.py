"""Read a Hugging Face model's configuration and processors, without its remote code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.locations import CONFIG, read_json

# Each has its own attributes, which transformers' base classes do not declare.
Config = Any
Pretrained = Any
Processor = Any

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SETTINGS_FILES = (CONFIG, "tokenizer_config.json", "special_tokens_map.json", *_PROCESSOR_FILES)


def read_config(name: str) -> Config:
    for file in _SETTINGS_FILES:  # The libraries would hide where one is wrong, or go on without it.
        if not isinstance(read_json(name, file), dict | None):
            raise PomonaError(f"{file} of {name} must hold a JSON object.")
    stored = read_json(name, CONFIG) or {}
    with reported_as(f"{CONFIG} of {name} cannot be read"):
        if "auto_map" in stored and stored.get("model_type") not in transformers.CONFIG_MAPPING:
            raise PomonaError(f"{name} needs its own remote code, which pomona never runs.")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def read_tokenizer(name: str) -> Processor | None:
    # With no files, transformers would make up an empty one.
    if Path(name).is_dir() and not any(Path(name, file).is_file() for file in _TOKENIZER_FILES):
        return None
    with reported_as(f"The tokenizer of {name} cannot be loaded"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    for file in ("chat_template.json", "processor_config.json"):  # Where a multimodal model's processor keeps it.
        tokenizer.chat_template = tokenizer.chat_template or (read_json(name, file) or {}).get("chat_template")
    return tokenizer


def portable(
    tokenizer: Processor | None, stop_ids: Sequence[int] = (), markers: dict[str, str] | None = None
) -> Tokenizer | None:
    """As the file holds it. One that is written in Python, as Marian's is, has no such form."""
    return Tokenizer.of(tokenizer, [*stop_ids], markers) if hasattr(tokenizer, "backend_tokenizer") else None


def read_image_processor(name: str, config: Config) -> Processor | None:
    if config.model_type != "timm_wrapper" and not _has_processor(name):  # timm's is in its configuration.
        return None
    with reported_as(f"The image processor of {name} cannot be loaded"):
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def read_feature_extractor(name: str) -> Processor | None:
    if not _has_processor(name):
        return None
    with reported_as(f"The feature extractor of {name} cannot be loaded"):
        return transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)


def has_image_processor(name: str) -> bool:
    stored = [read_json(name, file) or {} for file in _PROCESSOR_FILES]
    return any(each.keys() & {"image_processor", "image_processor_type", "image_mean"} for each in stored)


def _has_processor(name: str) -> bool:
    return any(read_json(name, file) is not None for file in _PROCESSOR_FILES)
