"""A sentence-transformers model with its pooling, dense layers and normalisation, run by its own library."""

from dataclasses import replace

import torch
from torch import Tensor

from pomona.compile_specs.task import Setting
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_extra
from pomona.frontends.hub import encoders
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.encoders import text
from pomona.frontends.hub.encoders.feed import Inputs
from pomona.frontends.hub.traceable import Limits, Traceable
from pomona.frontends.locations import read_json

_WITHOUT = "Pass --task feature-extraction for its hidden states."


def is_embedder(name: str) -> bool:
    """The library also saves rerankers and sparse encoders, whose head is in their transformer."""
    kind = (read_json(name, "config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
    return kind == "SentenceTransformer" and read_json(name, "modules.json") is not None


def read(name: str, dtype: torch.dtype | None) -> tuple[Pretrained, Pretrained]:
    """The whole model, and its transformer."""
    require_extra("hub", "sentence_transformers", f"Loading {name} with its pooling")
    from sentence_transformers import SentenceTransformer

    with reported_as(f"{name} cannot be loaded by sentence-transformers"):
        if not all(each["type"].startswith("sentence_transformers.") for each in read_json(name, "modules.json")):
            raise PomonaError(f"{name} needs its own remote code, which pomona never runs.")
        whole = SentenceTransformer(
            name, device="cpu", trust_remote_code=False, model_kwargs={"dtype": dtype or "auto"}
        )
    model = getattr(whole[0], "auto_model", None)
    if model is None or model.main_input_name != text.INPUT:
        raise PomonaError(f"{name} starts with a {type(whole[0]).__name__}, and no transformer of text alone.")
    if any(whole.prompts.values()) and not all(getattr(each, "include_prompt", True) for each in whole):
        raise PomonaError(f"{name} leaves its prompt out of the pooling, which tokens alone do not tell. {_WITHOUT}")
    return whole.to(model.dtype).eval(), model


def prepare(name: str, whole: Pretrained, model: Pretrained, limits: Limits) -> Traceable:
    limits.require_use(name, text=True)
    model.config.use_cache = False
    feed = text.feed_of(model, whole.tokenizer, limits)
    settings: dict[str, Setting] = {
        "max_seq_length": whole.max_seq_length,  # Where the library cuts a text off.
        "prompts": {key: prompt for key, prompt in whole.prompts.items() if prompt},
        "default_prompt_name": whole.default_prompt_name,
        "similarity": whole.similarity_fn_name,
    }
    settings = {**feed.settings, **{key: value for key, value in settings.items() if value}}
    return encoders.traceable(whole, _embeddings, model, [replace(feed, settings=settings)])


def _embeddings(whole: Pretrained, inputs: Inputs) -> Tensor:
    vectors = whole({**inputs})["sentence_embedding"]
    return vectors[:, : whole.truncate_dim] if whole.truncate_dim else vectors
