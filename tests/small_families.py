"""A small random model of any family in transformers, made by shrinking its default configuration."""

import re

import torch
import transformers

VOCABULARY, WIDTH, HEADS, WINDOW = 128, 32, 2, 4
_LAYERS = r"(num_(hidden_|decoder_)?|n_|decoder_|encoder_)layers?|depth|num_blocks"
# The first pattern that matches a setting's whole name gives its value, if that is a number.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r".*(hidden_size_per_layer_input|lora_rank|laurel_rank|time_step_rank|dt_rank|low_rank.*)": 8,
    r".*(intermediate|ffn|mlp|ff|inner)(_hidden|_shared)?(_size|_dim|_size_mlp)?|dff": 2 * WIDTH,
    r"(out_)?hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|lru_width|projection_dim": WIDTH,
    r"rotary_dim|index(er)?_(topk|n_heads)": 8,
    r"mamba_(d_head|headdim)|(swa_)?qk_head_dim": 2 * WIDTH // HEADS,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r"index(er)?_kv_heads": 1,
    r".*head_(dim|size)|kv_channels": WIDTH // HEADS,
    r"d_head": WIDTH // HEADS,
    r".*heads?": HEADS,
    r".*experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r"(n|num)_shared_experts|.*n_?groups?|topk_group|num_expert_group": 1,
    r".*(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"sliding_window(_size)?|window_size|attention_(chunk|window)_size": WINDOW,
    r"local_attention|.*state_size|.*d_state|.*chunk_size|patch_size": 8,
    r"(original_)?max_position_embeddings|n_positions|max_(seq_len|target_positions)|context_length": 64,
    r"image_size": 16,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset|expert_layer_offset": 1,
    r"attn_layer_period": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
}
# What those rules cannot know: which settings have to go together, or are needed and have no default.
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_HYBRID = {"attention_head_dim": WIDTH, "hybrid_layer_ids": [1, 2], "num_hidden_layers": 3}
_HYBRID |= {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_SETTINGS = {
    "blt": {
        "encoder_hash_byte_group_vocab": 32,
        "encoder_config": {"hidden_size_global": WIDTH},
        "decoder_config": {"hidden_size_global": WIDTH},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
    "deepseek_v2": _EXPERTS,
    "dory": {"num_hidden_layers": 6, "layer_types": None}
    | {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots1": _EXPERTS,
    "gemma3n_text": _SHARING | {"intermediate_size": [64] * 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "mlp_only_layers": [0]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp": {
        "text_config": {
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 16,
            "indexer_budget": 8,
            "indexer_compress_ratio": 2,
        }
    },
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 8], "attention_head_size": 16},
    "rwkv": {"attention_hidden_size": WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def _kept_layers(settings, count, least):
    """One of each kind."""
    lists = [each for each in settings.values() if isinstance(each, list) and len(each) == count]
    kinds = [each for each in lists if all(isinstance(item, str) for item in each)]
    firsts = sorted({each.index(item) for each in kinds for item in each})
    return firsts if len(firsts) > 1 else list(range(min(least, count)))


def _shrunk(settings, least):
    found = {name: _shrunk(value, least) if isinstance(value, dict) else value for name, value in settings.items()}
    counts = {name: n for name, n in settings.items() if re.fullmatch(_LAYERS, str(name)) and type(n) is int}
    for name, count in counts.items():
        found[name] = len(kept := _kept_layers(settings, count, least))
        for key, each in settings.items():
            if isinstance(each, list) and len(each) == count > 3:
                found[key] = [each[place] for place in kept]
        own = found.get("per_layer_config") or {}
        by_place = {int(place): each for place, each in own.items()}
        found |= (
            {"per_layer_config": {new: by_place[old] for new, old in enumerate(kept) if old in by_place}} if own else {}
        )
    for name, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(name))), None)
        if size is not None and type(value) is int and value > 0:
            found[name] = size
        elif size is not None and isinstance(value, list) and all(type(each) is int for each in value):
            found[name] = [size] * len(found[name])
        elif re.search("token_(id|index)$", str(name)) and value is not None and not isinstance(value, dict):
            found[name] = 0 if name.startswith("pad") else 2
    if settings.get("num_key_value_heads") not in (None, settings.get("num_attention_heads")):
        found["num_key_value_heads"] = 1  # Grouped heads stay grouped.
    return found


def small_config(family, least_layers=2, **settings):
    kind, own = transformers.CONFIG_MAPPING[family], _SETTINGS.get(family, {})
    shrunk = _shrunk(kind().to_dict(), least_layers) | ({"is_decoder": True} if hasattr(kind(), "is_decoder") else {})
    return kind.from_dict(_merged(_merged(shrunk, own), settings))


def _merged(settings, changes):
    def merged(name):
        is_nested = isinstance(settings.get(name), dict) and isinstance(changes[name], dict)
        return _merged(settings[name], changes[name]) if is_nested else changes[name]

    return settings | {name: merged(name) for name in changes}


def small_model(family, **settings):
    """Every weight is random, also those that start as zeros or ones, so that each one counts."""
    config, kind = small_config(family, **settings), transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (count := kind.from_config(config).num_parameters()) > 5e6:
            raise ValueError(f"It still has {count} parameters.")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return model
