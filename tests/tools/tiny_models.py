"""Small Hugging Face models with random weights, saved as folders."""

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.2}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
MIXER = {"vocab_size": 288, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.5}
LANGUAGE_MODELS = {
    "llama": {**DECODER, "tie_word_embeddings": True},
    "qwen2": {**DECODER, **MIXED, "use_sliding_window": True},
    "qwen3": {**DECODER, "head_dim": 16},
    "gemma": {**DECODER, "head_dim": 16},
    "gemma2": {**DECODER, **MIXED, "head_dim": 16, "attn_logit_softcapping": 1.0},
    "gemma3_text": {**DECODER, **MIXED, "head_dim": 16},
    "mistral": {**DECODER, "sliding_window": 4},
    "phi": DECODER,
    "phi3": DECODER,
    "mamba2": {**MIXER, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "gpt2": {"vocab_size": 288, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "initializer_range": 0.2},
}
TEMPLATE = (
    "{% for message in messages %}\n{% generation %}{{ message.role }}: {{ message.content }}{% endgeneration %}\n"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save(folder, auto, family, **settings):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    model.save_pretrained(folder)
    return model


def language_model(folder, family="llama", **settings):
    return save(folder, transformers.AutoModelForCausalLM, family, **{**LANGUAGE_MODELS[family], **IDS, **settings})


def byte_tokenizer(folder, template=TEMPLATE):
    backend = tokenizers.ByteLevelBPETokenizer()
    text = ["the quick brown fox jumps over the lazy dog and then sleeps through the afternoon"]
    backend.train_from_iterator(text, 288, min_frequency=1, special_tokens=["<pad>", "<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
