"""A small random checkpoint of a family that takes images, with its own processor."""

import inspect
import re

import PIL.Image
import tokenizers
import torch
import transformers
from small_families import small_config
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING

TILE, PATCH, VOCABULARY = 32, 8, 448
_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
    "{{ '(' ~ MARKER ~ ')' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}a:"
)
_TILED = {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
_QWEN = {"config": {"text_config": {"rope_parameters": _MROPE}}}
# What the rules below cannot know, for the configuration, the image processor and the processor.
_SETTINGS = {
    "idefics3": {"images": _TILED, "processor": {"image_seq_len": 4}},
    "llava": {"processor": {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}},
    "gemma3": {"config": {"mm_tokens_per_image": 16}, "processor": {"image_seq_length": 16}},
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": {
        "config": _QWEN["config"] | {"vision_config": {"window_size": 4 * PATCH, "fullatt_block_indexes": [1]}}
    },
    "qwen3_vl": {"config": _QWEN["config"] | {"vision_config": {"deepstack_visual_indexes": [0, 1]}}},
    "qwen3_5": _QWEN,
}


def picture(height, width, seed=0):
    colors = torch.randint(256, (6, 6, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return PIL.Image.fromarray(colors.numpy()).resize((width, height), PIL.Image.Resampling.BICUBIC)


def _tokenizer(kind):
    """Of bytes, with each special token that the processor's source writes out or asks its tokenizer for."""
    source = inspect.getsource(inspect.getmodule(kind))
    written = sorted(set(re.findall(r"""["'](<[^\s"'{}<>]+>|\[[A-Z_]+\])["']""", source)))
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - {"bos_token", "eos_token", "pad_token"}
    optional = set(re.findall(r'attr\(tokenizer, "(\w+_token)"', source))
    named = {name: f"<{name}>" for name in sorted(asked - optional)}
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(["<pad>", *alphabet])}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *written])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": named}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)


def _image_processor(config, own):
    kind = IMAGE_PROCESSOR_MAPPING[type(config)]["torchvision"]
    usual, square = kind().to_dict(), {"height": TILE, "width": TILE}
    settings = {name: PATCH for name in ["patch_size"] if isinstance(usual.get(name), int)}
    for name in ("size", "crop_size"):
        keys = set(usual.get(name) or ())
        if keys == {"shortest_edge", "longest_edge"} and "merge_size" in usual:
            settings[name] = {"shortest_edge": TILE**2, "longest_edge": 6 * TILE**2}  # In pixels.
        elif keys:
            settings[name] = square if "height" in keys else dict.fromkeys(keys, TILE)
    return kind(**settings | own)


def _processor(config, own):
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    parts = {"tokenizer": _tokenizer(kind), "image_processor": _image_processor(config, own.get("images", {}))}
    takes = inspect.signature(kind.__init__).parameters
    if "video_processor" in takes:
        parts["video_processor"] = VIDEO_PROCESSOR_MAPPING[type(config)]["torchvision"]()
    processor = kind(**parts, **({"patch_size": PATCH} if "patch_size" in takes else {}) | own.get("processor", {}))
    processor.chat_template = _TEMPLATE.replace("MARKER", repr(getattr(processor, "image_token", "<image>")))
    return processor


def saved(folder, family):
    """The model and its processor. Every weight is random, also those that start as zeros or ones."""
    own = _SETTINGS.get(family, {})
    config = small_config(family, **own.get("config", {}))
    processor, text = _processor(config, own), config.get_text_config()
    text.vocab_size, text.max_position_embeddings = VOCABULARY, 1024
    if hasattr(getattr(config, "vision_config", None), "image_size"):
        config.vision_config.image_size = TILE
    if getattr(processor, "image_token", None):
        ids = processor(text=[processor.image_token], images=[[picture(TILE, TILE)]], return_tensors="pt").input_ids
        config.image_token_id = int(ids[0].mode().values)
    for name in vars(config):  # So that none of them is a letter.
        if re.fullmatch(r"(?!image_token|[be]os|pad).*token_(id|index)", name):
            setattr(config, name, getattr(processor, name, None) or VOCABULARY - 1)
    kind = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if (count := kind.from_config(config).num_parameters()) > 1e7:
            raise ValueError(f"It still has {count} parameters.")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.15 * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    for each in (model, processor):
        each.save_pretrained(folder)
    return model, processor


def question(*parts):
    """A user's message, of texts and images."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


def greedy(model, processor, messages, count=6, **processor_kwargs):
    """transformers' answer, as its tokens and their log probabilities."""
    as_parts = [
        x | {"content": question(x["content"])["content"]} if isinstance(x["content"], str) else x for x in messages
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": processor_kwargs}
    inputs = processor.apply_chat_template(as_parts, add_generation_prompt=True, **options)
    made = model.generate(**inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True)
    tokens = made.sequences[0, inputs["input_ids"].shape[1] :]
    return tokens.tolist(), torch.cat(made.logits).log_softmax(-1).gather(1, tokens[:, None])[:, 0].tolist()
