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


HALVES = {"vocab_size": 288, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.5}
HALVES |= {
    f"{half}_{size}": n for half in ("encoder", "decoder") for size, n in (("ffn_dim", 32), ("attention_heads", 2))
}
T5 = {
    "vocab_size": 288,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 1,
    "num_heads": 2,
    "initializer_factor": 2.0,  # With more, float32 itself is off by 1e-3.
}
T5 |= {"num_decoder_layers": 2}
BART = {**HALVES, "max_position_embeddings": 64}
SEQ2SEQ = {
    **dict.fromkeys(("t5", "mt5", "umt5"), T5),
    **dict.fromkeys(("bart", "mbart", "marian", "pegasus", "m2m_100"), BART),
}


def seq2seq(folder, family, **rules):
    settings = {**SEQ2SEQ[family], **IDS, "decoder_start_token_id": int(family == "m2m_100")}  # It skips padding.
    model = save(folder, transformers.AutoModelForSeq2SeqLM, family, **settings)
    model.generation_config.update(**rules)
    model.save_pretrained(folder)
    return model, byte_tokenizer(folder, None)


def whisper(folder):
    """Its window is 2 seconds. After the words come the special tokens, and then the timestamps."""
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    words = {f"{'Ġ' * (at % 2)}{letter}": at for at, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    tokenizer = transformers.WhisperTokenizer(words, [], extra_special_tokens=marks[1:])
    stop, start, english, german, task, plain = tokenizer.convert_tokens_to_ids(marks)
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    ids = {"pad_token_id": stop, "bos_token_id": stop, "eos_token_id": stop, "decoder_start_token_id": start}
    sizes = {"vocab_size": plain + 102, "num_mel_bins": 16, "max_source_positions": 100, "max_target_positions": 24}
    model = save(
        folder, transformers.AutoModelForSpeechSeq2Seq, "whisper", **{**HALVES, **sizes, **ids, "decoder_layers": 1}
    )
    model.generation_config = transformers.GenerationConfig(
        **ids,
        max_length=24,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"transcribe": task},
        no_timestamps_token_id=plain,
        max_initial_timestamp_index=5,
        suppress_tokens=[3, start, english, german, task],
        begin_suppress_tokens=[stop],
    )
    # Or the many timestamps would together always outweigh a word.
    model.get_output_embeddings().weight.data[plain + 1 :] *= 0.6
    model.save_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)
