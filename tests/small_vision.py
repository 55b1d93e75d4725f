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
_STANDARD = {"bos_token", "eos_token", "pad_token", "add_bos_token", "add_eos_token"}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
_WITH_MROPE = "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 glm46v glm4v glm4v_moe glm_ocr glmga paddleocr_vl"
_WITH_MROPE += " cosmos3_edge cosmos3_omni"
# Families with no processor of their own.
_KIN = {"cosmos3_omni": "qwen3_vl", "qwen3_vl_moe": "qwen3_vl", "glm4v_moe": "glm4v", "glm_ocr": "glm46v"}
_KIN |= {"glmga": "glm46v", "fast_vlm": "llava"}
_TILED = {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}}
_CLIP = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_ANYRES = {"image_grid_pinpoints": [[TILE, 2 * TILE], [2 * TILE, TILE], [2 * TILE, 2 * TILE]]}
_WINDOWS = {"vision_config": {"window_size": 4 * PATCH, "fullatt_block_indexes": [1]}}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": PATCH,
}
_FOUR = {"image_seq_length": 4}
_MERGED = {"spatial_merge_size": 2}
# What the rules below cannot know: settings of the configuration, the image processor and the processor.
_CONFIGS = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "cohere2_vision": {"alignment_intermediate_size": 64},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": _MROPE | {"mrope_section": [3, 3, 2]}}},
    "exaone4_5": _WINDOWS,
    "gemma3": {"mm_tokens_per_image": 16},
    "gemma4": {"text_config": {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": VOCABULARY}}
    | {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}},
    "glm5_next": {"text_config": {"index_kpool": 2}},
    "granite_docling": {"vision_config": {"scale_factor": 2}},
    "hyperclovax_vision_v2": _WINDOWS,
    "internvl": _FOUR,
    "janus": {"vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 8}},
    "kimi_k25": {"projection_hidden_size": 32},
    "llama4": {"vision_config": {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}},
    "llava_next": _ANYRES,
    "llava_next_video": _ANYRES,
    "llava_onevision": _ANYRES,
    "mllama": {"vision_config": {"intermediate_layers_indices": [0], "vision_output_dim": 64, "num_global_layers": 1}},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "ovis2_5": {"vision_config": {"window_size": 4 * PATCH}},
    "qwen2_5_vl": _WINDOWS,
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0, 1]}},
    "vipllava": {"vision_feature_layer": [-2, -1]},
}
_IMAGES = dict.fromkeys(["idefics3", "smolvlm"], _TILED)
_IMAGES |= dict.fromkeys(["llava_next", "llava_next_video", "llava_onevision"], _ANYRES)
_IMAGES |= {
    "gemma4": {"max_soft_tokens": 70},
    "lfm2_vl": {"encoder_patch_size": PATCH, "tile_size": TILE, "min_image_tokens": 4, "max_image_tokens": 16},
    "mistral3": {"patch_size": {"height": PATCH, "width": PATCH}},
    "paligemma": {"image_seq_length": 16},
}
_PROCESSORS = {family: {"image_seq_len": 4} for family in ("idefics3", "smolvlm", "granite_docling")}
_PROCESSORS |= dict.fromkeys(["llava", "vipllava", "llava_next", "llava_next_video"], _CLIP)
_PROCESSORS |= {family: {"num_image_tokens": 16} for family in ("deepseek_vl", "janus")}
_PROCESSORS |= {
    "aya_vision": {"img_size": TILE, "patch_size": 2 * PATCH},
    "gemma3": {"image_seq_length": 16},
    "internvl": _FOUR,
    "llava_onevision": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    "mistral3": _MERGED,
    "mistral_large4": _MERGED,
    "ovis2": {"image_seq_length": 16},
}


def picture(height, width, seed=0):
    colors = torch.randint(256, (6, 6, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return PIL.Image.fromarray(colors.numpy()).resize((width, height), PIL.Image.Resampling.BICUBIC)


def _tokenizer(kind):
    """Of bytes, with each special token that the processor's source writes out or asks its tokenizer for."""
    source = inspect.getsource(inspect.getmodule(kind))
    written = sorted(set(re.findall(r"""["'](<[^\s"'{}<>]+>|\[[A-Z_]+\])["']""", source)))
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - _STANDARD
    optional = set(re.findall(r'attr\(tokenizer, "(\w+_token)"', source))
    needed = asked - optional | ({"audio_token", "boa_token", "eoa_token"} if "Gemma4" in kind.__name__ else set())
    named = {name: f"<{name}>" for name in sorted(needed)}
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(["<pad>", *alphabet])}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *written])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": named}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)


def _image_processor(key, own):
    kind = IMAGE_PROCESSOR_MAPPING[key]["torchvision"]
    usual, square = kind().to_dict(), {"height": TILE, "width": TILE}
    settings = {name: PATCH for name in ["patch_size"] if isinstance(usual.get(name), int)}
    for name in ("size", "crop_size"):
        keys = set(usual.get(name) or ())
        if keys == {"shortest_edge", "longest_edge"} and "merge_size" in usual:
            settings[name] = {"shortest_edge": TILE**2, "longest_edge": 6 * TILE**2}  # In pixels.
        elif keys:
            settings[name] = square if "height" in keys else dict.fromkeys(keys, TILE)
    return kind(**settings | own)


def _processor(family):
    key = transformers.CONFIG_MAPPING[_KIN.get(family, family)]
    kind = transformers.PROCESSOR_MAPPING[key]
    parts = {"tokenizer": _tokenizer(kind), "image_processor": _image_processor(key, _IMAGES.get(family, {}))}
    takes = inspect.signature(kind.__init__).parameters
    if "video_processor" in takes:
        parts["video_processor"] = VIDEO_PROCESSOR_MAPPING[key]["torchvision"]()
    if "feature_extractor" in takes:
        parts["feature_extractor"] = transformers.FEATURE_EXTRACTOR_MAPPING[key]()
    processor = kind(**parts, **({"patch_size": PATCH} if "patch_size" in takes else {}) | _PROCESSORS.get(family, {}))
    processor.chat_template = _TEMPLATE.replace("MARKER", repr(getattr(processor, "image_token", "<image>")))
    return processor


def saved(folder, family):
    """The model and its processor. Every weight is random, also those that start as zeros or ones."""
    rope = {"text_config": {"rope_parameters": _MROPE}} if family in _WITH_MROPE.split() else {}
    config = small_config(family, **rope | _CONFIGS.get(family, {}))
    processor, text = _processor(family), config.get_text_config()
    text.vocab_size, text.max_position_embeddings = VOCABULARY, 1024
    if hasattr(getattr(config, "vision_config", None), "image_size"):
        config.vision_config.image_size = TILE if isinstance(config.vision_config.image_size, int) else [TILE, TILE]
    if family == "internvl":
        config.vision_config.patch_size = [PATCH, PATCH]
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
