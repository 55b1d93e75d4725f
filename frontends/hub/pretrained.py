"""Find a Hugging Face model's class through transformers' own mappings, and hand it to the module of its task."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import images, language, text
from pomona.frontends.hub.checkpoint import Config, Pretrained, read_config, read_weights
from pomona.frontends.hub.traceable import Limits, Traceable

Prepare = Callable[[str, Pretrained, Limits], Traceable]


@dataclass(frozen=True)
class Task:
    mapping: Any  # From a configuration's class to a model's, or to several.
    prepare: Prepare

    def classes(self, config: Config) -> tuple[type[Pretrained], ...]:
        found = self.mapping.get(type(config), ())
        return found if isinstance(found, tuple) else (found,)


_FEATURES = "feature-extraction"
# By the names of transformers' pipelines.
TASKS = {
    "text-generation": Task(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, language.prepare),
    "image-classification": Task(transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, images.prepare),
    "text-classification": Task(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, text.prepare),
    "token-classification": Task(transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, text.prepare),
    "question-answering": Task(transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING, text.prepare),
    "fill-mask": Task(transformers.MODEL_FOR_MASKED_LM_MAPPING, text.prepare),
    _FEATURES: Task(transformers.MODEL_MAPPING, text.prepare),
}


def load(name: str, task: str | None, dtype: torch.dtype, limits: Limits) -> Traceable:
    if task is not None and task not in TASKS:
        raise PomonaError(f"The task must be one of {', '.join(TASKS)}, not {task!r}.")
    config = read_config(name)
    kind, prepare = _choose(name, config, task)
    model, missing = read_weights(kind, name, dtype)
    if task is None and _has_lost_its_head(model, missing):
        return load(name, _FEATURES, dtype, limits)
    if missing := [key for key in missing if not (text.is_headless(model) and key.startswith("pooler."))]:
        raise PomonaError(f"{name} lacks {len(missing)} weight(s) of {kind.__name__}, such as {missing[0]}.")
    with reported_as(f"{name} fails on a sample input"), torch.no_grad():
        return prepare(name, model, limits)


def _choose(name: str, config: Config, task: str | None) -> tuple[type[Pretrained], Prepare]:
    architecture = (config.architectures or [""])[0]
    if task is None and config.model_type == "timm_wrapper":
        task = "image-classification"
    elif task is None and not architecture:
        task = _FEATURES
    found = [
        (kind, each.prepare)
        for each in ([TASKS[task]] if task else TASKS.values())
        for kind in each.classes(config)
        if task or _head(kind.__name__) == _head(architecture)
    ]
    # A head of one family's own, such as DPR's or ELECTRA's discriminator, is in none of those mappings.
    named = getattr(transformers, architecture, None)
    if not task and named and not named.can_generate() and _head(architecture) != "ForMultipleChoice":
        found.append((named, text.prepare))
    for kind, prepare in found:
        takes_more = prepare is language.prepare and not task and config.get_text_config() is not config
        takes_other = prepare is text.prepare and kind.main_input_name != "input_ids"
        if not (config.is_encoder_decoder or takes_more or takes_other):
            return kind, prepare
    raise PomonaError(
        f"{name} is a {architecture or config.model_type}, and {f'for {task} ' if task else ''}not a causal language "
        "model, a text encoder or an image classifier that pomona can take whole. "
        "Name another task with --task, or export it with torch.export and give the .pt2."
    )


def _head(architecture: str) -> str:
    """Without the family, which older checkpoints spell in their own way. A name that shows no head stays whole."""
    found = re.search(r"For[A-Z]\w*|LMHeadModel$", architecture)
    return found[0].replace("LMHeadModel", "ForCausalLM") if found else architecture


def _has_lost_its_head(model: Pretrained, missing: list[str]) -> bool:
    """An encoder that was saved alone often keeps the architecture that it was pretrained as."""
    is_pretraining = _head(type(model).__name__) in ("ForMaskedLM", "ForPreTraining")
    base = set(model.base_model.parameters())
    head = {key for key, weight in model.named_parameters() if weight not in base}
    return is_pretraining and bool(head) and head <= set(missing)
