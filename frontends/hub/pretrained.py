"""Find a Hugging Face model's class through transformers' own mappings, and hand it to the module of its task."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pomona.compile_specs.task import TEXT_GENERATION, Task
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import images, language, text
from pomona.frontends.hub.checkpoint import Config, Pretrained, read_config, read_weights
from pomona.frontends.hub.traceable import Limits, Traceable

Prepare = Callable[[str, Pretrained, Limits], Traceable]


@dataclass(frozen=True)
class Kind:
    mapping: Any  # From a configuration's class to a model's, or to several.
    prepare: Prepare

    def classes(self, config: Config) -> tuple[type[Pretrained], ...]:
        found = self.mapping.get(type(config), ())
        return found if isinstance(found, tuple) else (found,)


_FEATURES = "feature-extraction"
_MULTIMODAL: Any = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
# By the names of transformers' pipelines.
TASKS = {
    TEXT_GENERATION: Kind(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, language.prepare),
    "image-classification": Kind(transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, images.prepare),
    "text-classification": Kind(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, text.prepare),
    "token-classification": Kind(transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, text.prepare),
    "question-answering": Kind(transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING, text.prepare),
    "fill-mask": Kind(transformers.MODEL_FOR_MASKED_LM_MAPPING, text.prepare),
    _FEATURES: Kind(transformers.MODEL_MAPPING, text.prepare),
}


def load(name: str, task: str | None, dtype: torch.dtype | None, limits: Limits) -> tuple[Traceable, Task]:
    if task is not None and task not in TASKS:
        raise PomonaError(f"The task must be one of {', '.join(TASKS)}, not {task!r}.")
    config = read_config(name)
    kind, chosen = _choose(name, config, task)
    model, missing = read_weights(kind, name, dtype)
    if task is None and _has_lost_its_head(model, missing):
        return load(name, _FEATURES, dtype, limits)
    if missing := [key for key in missing if not (text.is_headless(model) and key.startswith("pooler."))]:
        raise PomonaError(f"{name} lacks {len(missing)} weight(s) of {kind.__name__}, such as {missing[0]}.")
    with reported_as(f"{name} fails on a sample input"), torch.no_grad():
        traceable = TASKS[chosen].prepare(name, model, limits)
    return traceable, _described(chosen, config, traceable)


def _described(task: str, config: Config, traceable: Traceable) -> Task:
    names = config.id2label if task.endswith("classification") else {}
    others = [key for key in config.sub_configs if getattr(config, key) not in (None, config.get_text_config())]
    left_out = [key.removesuffix("_config") for key in others] if config.get_text_config() is not config else []
    labels = [str(names[place]) for place in sorted(names)]
    return Task(task, config.model_type, traceable.decoding, labels, left_out=left_out if traceable.decoding else [])


def _choose(name: str, config: Config, task: str | None) -> tuple[type[Pretrained], str]:
    """The class to load, and its task."""
    architecture = (config.architectures or [""])[0]
    if task is None and config.model_type == "timm_wrapper":
        task = "image-classification"
    elif task is None and not architecture:
        task = _FEATURES
    found = [
        (kind, each)
        for each in ([task] if task else TASKS)
        for kind in TASKS[each].classes(config)
        if task or _head(kind.__name__) == _head(architecture)
    ]
    named: Pretrained = getattr(transformers, architecture, None)
    # A multimodal model is called with text alone. Its text half, saved by itself, has a configuration in no mapping.
    is_multimodal = named and named is _MULTIMODAL.get(type(config), None)
    if task in (None, TEXT_GENERATION) and (
        is_multimodal or architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    ):
        found.insert(0, (named, TEXT_GENERATION))
    # A head of one family's own, such as DPR's or ELECTRA's discriminator, is in none of those mappings.
    if not task and named and not named.can_generate() and _head(architecture) != "ForMultipleChoice":
        found.append((named, _FEATURES))
    for kind, each in found:
        takes_other = TASKS[each].prepare is text.prepare and kind.main_input_name != "input_ids"
        if not (config.is_encoder_decoder or takes_other):
            return kind, each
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
