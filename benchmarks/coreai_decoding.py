"""Answers on Core AI with drafts and with four tokens in a call, against one call for each token of the same file."""

import tempfile
from collections.abc import Sequence
from typing import Any

import measuring
import torch
import transformers
from prompts import PROMPTS

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1, "num_hidden_layers": 4}
GREEDY = {"max_tokens": 64, "temperature": 0, "repetition_penalty": 1}


def loaded(name: str) -> pomona.Model:
    imported, path = import_pretrained(name, dtype=torch.float32, max_context=1024), measuring.new_path()
    export(imported, pomona.CoreAIPartitioner(), path, check=False, tokens_per_call=4)
    return pomona.load(path)


def compare(work: str, model: pomona.Model, prompts: Sequence[Any]) -> None:
    """The prompt's own calls and its token are left out."""
    pomona.generate(model, prompts[0], **GREEDY)  # Core AI specializes for each shape.
    tokens, passes, seconds = 0, 0, {True: 0.0, False: 0.0}
    for prompt in prompts:
        pomona.generate(model, prompt, max_tokens=1)  # Now one call reads it.
        first = pomona.generate(model, prompt, **GREEDY)
        answers = {drafts: pomona.generate(model, prompt, speculate=drafts, **GREEDY) for drafts in seconds}
        assert answers[True].tokens == answers[False].tokens == first.tokens, "Drafts changed a token."
        tokens, passes = tokens + len(first.tokens) - 1, passes + answers[True].passes - 1
        for drafts, answer in answers.items():
            seconds[drafts] += (len(answer.tokens) - 1) / (answer.decode_tokens_per_second or 1)
    drafted, plain = tokens / seconds[True], tokens / seconds[False]
    detail = f"{drafted:.1f} against {plain:.1f} tokens/s, {tokens / passes:.2f} tokens a pass"
    measuring.report(f"Core AI, {work}, rate against a call for each token", drafted / plain, detail, at_least=1)


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(initializer_range=0.2, eos_token_id=None, vocab_size=512, **NARROW)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        compare("a Llama of 4 layers and width 64", loaded(folder), torch.randint(512, (12, 3)).tolist())
    model = loaded(measuring.LANGUAGE_MODEL)
    for kind, prompts in PROMPTS.items():
        compare(f"{len(prompts)} prompts {kind}", model, [[{"role": "user", "content": each}] for each in prompts])


if __name__ == "__main__":
    main()
