"""Find a Hugging Face model's class through transformers' own mappings, and hand it to the module of its task."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pomona.compile_specs.task import CAUSAL, EMBEDDING, IMAGE_TEXT_TO_TEXT, TEXT_GENERATION, Task
from pomona.errors import PomonaError
from pomona.frontends.failures import offering_text_alone, reported_as
from pomona.frontends.hub import encoders, language, seq2seq, vision
from pomona.frontends.hub.checkpoint import Config, Pretrained, has_image_processor, read_config
from pomona.frontends.hub.encoders import sentences
from pomona.frontends.hub.traceable import Limits, Traceable
from pomona.frontends.hub.weights import Checkpoint
from pomona.frontends.locations import Source

Prepare = Callable[[str, Pretrained, Limits], Traceable]


@dataclass(frozen=True)
class Kind:
    task: str
    mapping: Any  # From a configuration's class to a model's, or to several.
    prepare: Prepare

    def classes(self, config: Config) -> tuple[type[Pretrained], ...]:
        found = self.mapping.get(type(config), ())
        return found if isinstance(found, tuple) else (found,)


_FEATURES, _SPEECH = "feature-extraction", "automatic-speech-recognition"
_MULTIMODAL: Any = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
_CALLED_ONCE = {
    "text-classification": ["SEQUENCE_CLASSIFICATION"],
    "token-classification": ["TOKEN_CLASSIFICATION"],
    "question-answering": ["QUESTION_ANSWERING"],
    "fill-mask": ["MASKED_LM"],
    "image-classification": ["IMAGE_CLASSIFICATION"],
    "object-detection": ["OBJECT_DETECTION"],
    "image-segmentation": [f"{each}_SEGMENTATION" for each in ("IMAGE", "SEMANTIC", "INSTANCE", "UNIVERSAL")],
    "depth-estimation": ["DEPTH_ESTIMATION"],
    "zero-shot-image-classification": ["ZERO_SHOT_IMAGE_CLASSIFICATION"],
    "backbone": ["BACKBONE"],
    "audio-classification": ["AUDIO_CLASSIFICATION"],
    _SPEECH: ["CTC"],
}
# By the names of transformers' pipelines.
KINDS = [
    Kind(TEXT_GENERATION, transformers.MODEL_FOR_CAUSAL_LM_MAPPING, language.prepare),
    Kind(IMAGE_TEXT_TO_TEXT, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, vision.prepare),
    Kind("text2text-generation", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, seq2seq.prepare_text),
    Kind(_SPEECH, {transformers.WhisperConfig: transformers.WhisperForConditionalGeneration}, seq2seq.prepare_speech),
    *(
        Kind(task, getattr(transformers, f"MODEL_FOR_{head}_MAPPING"), encoders.prepare)
        for task, heads in _CALLED_ONCE.items()
        for head in heads
    ),
    Kind(_FEATURES, transformers.MODEL_MAPPING, encoders.prepare),
    Kind(_FEATURES, transformers.MODEL_FOR_TEXT_ENCODING_MAPPING, encoders.prepare),  # T5's encoder by itself.
]
TASKS = list(dict.fromkeys([*(kind.task for kind in KINDS), EMBEDDING]))
_LABELLED = ("classification", "detection", "segmentation")
_FOR_TRAINING = ("masked_spec_embed", "mask_token")  # Checkpoints often lack these.


def load(
    name: str,
    task: str | None,
    dtype: torch.dtype | None,
    limits: Limits,
    adapter: str | None = None,
    is_lossy: bool = False,
) -> tuple[Traceable, Task, Checkpoint]:
    """`is_lossy` says that the weights are about to be compressed."""
    if task is not None and task not in TASKS:
        raise PomonaError(f"The task must be one of {', '.join(TASKS)}, not {task!r}.")
    source = Source.of(name, adapter)
    with source.for_libraries() as folder:
        checkpoint = Checkpoint(source, folder, read_config(folder))
        return *_prepared(folder, checkpoint, task, dtype, limits, is_lossy), checkpoint


def _prepared(
    name: str, checkpoint: Checkpoint, task: str | None, dtype: torch.dtype | None, limits: Limits, is_lossy: bool
) -> tuple[Traceable, Task]:
    config = checkpoint.config
    if task in (None, EMBEDDING) and sentences.is_embedder(name):
        whole, theirs = sentences.read(name, dtype)
        checkpoint.config = theirs.config
        model, missing = checkpoint.load(type(theirs), dtype, is_lossy)
        whole[0].model = model  # The library's own loading accounts for nothing.
        prepare, task = functools.partial(sentences.prepare, name, whole.to(model.dtype)), EMBEDDING
    else:
        for adapter in checkpoint.adapters:
            task = task or adapter.task
            if adapter.labels not in (None, config.num_labels):
                config.num_labels = adapter.labels
        chosen, kind = _choose(name, config, task)
        model, missing = checkpoint.load(chosen, dtype, is_lossy)
        if task is None and _has_lost_its_head(model, missing):
            return _prepared(name, checkpoint, _FEATURES, dtype, limits, is_lossy)
        prepare, task = functools.partial(kind.prepare, name), kind.task
    if encoders.is_headless(model) and any(key.startswith("pooler.") for key in missing):
        # It is a leftover of pretraining, and often not stored. A text encoder's is never returned anyway.
        model.pooler = model.pooler if model.main_input_name == "input_ids" else None
        missing = [key for key in missing if not key.startswith("pooler.")]
    if missing := [key for key in missing if not key.endswith(_FOR_TRAINING)]:
        raise PomonaError(f"{name} lacks {len(missing)} weight(s) of {type(model).__name__}, such as {missing[0]}.")
    checkpoint.adapt(model)
    advice = offering_text_alone(name, task == IMAGE_TEXT_TO_TEXT)
    with advice, reported_as(f"{name} fails on a sample input"), torch.no_grad():
        traceable = prepare(model, limits)
    return traceable, _described(task, config, traceable)


def _described(task: str, config: Config, traceable: Traceable) -> Task:
    names = config.id2label if task.endswith(_LABELLED) and not task.startswith("zero-shot") else {}
    labels = traceable.labels or [str(names.get(place, "")) for place in range(max(names, default=-1) + 1)]
    left_out = []
    if task in CAUSAL and config.get_text_config() is not config:
        others = [key for key in config.sub_configs if getattr(config, key) not in (None, config.get_text_config())]
        left_out = [key.removesuffix("_config") for key in others]
        left_out = [each for each in left_out if task == TEXT_GENERATION or re.search("audio|speech|sound", each)]
    decoding, encoding = traceable.decoding, traceable.encoding
    return Task(
        task, config.model_type, decoding, labels, traceable.preprocessing, left_out, encoding, traceable.vision
    )


def _choose(name: str, config: Config, task: str | None) -> tuple[type[Pretrained], Kind]:
    """The class to load, and its kind."""
    architecture = (config.architectures or [""])[0]
    if task is None and config.model_type == "timm_wrapper":
        task = "image-classification"
    elif task is None and not architecture:
        task = _FEATURES
    found = [
        (each, kind)
        for kind in KINDS
        for each in kind.classes(config)
        if (kind.task == task if task else _head(each.__name__) == _head(architecture))
    ]
    named: Pretrained = getattr(transformers, architecture, None)
    # A multimodal model is called with text alone. Its text half, saved by itself, has a configuration in no mapping.
    is_multimodal = named and named is _MULTIMODAL.get(type(config), None)
    if task in (None, TEXT_GENERATION) and (
        is_multimodal or architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    ):
        found.insert(0, (named, KINDS[0]))
    if task is None and named in KINDS[1].classes(config) and has_image_processor(name):
        found.insert(0, (named, KINDS[1]))
    # A head of one family's own, such as DPR's or ELECTRA's discriminator, is in none of those mappings.
    if not task and named and not named.can_generate() and _head(architecture) != "ForMultipleChoice":
        found.append((named, KINDS[-1]))
    for each, kind in found:
        if not (config.is_encoder_decoder and _needs_an_answer(each, kind)):
            return each, kind
    raise PomonaError(
        f"{name} is a {architecture or config.model_type}, and {f'for {task} ' if task else ''}not a model that "
        "pomona can take whole. Name another task with --task, or export it with torch.export and give the .pt2."
    )


def _needs_an_answer(each: type[Pretrained], kind: Kind) -> bool:
    """Of an encoder-decoder: whether this class would be half of it, or could not be called with a source alone."""
    if kind.prepare is not encoders.prepare:
        return kind.task in CAUSAL
    is_bare = kind.task == _FEATURES and "decoder_input_ids" in inspect.signature(each.forward).parameters
    return is_bare or (each.can_generate() and kind.task != "fill-mask")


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
