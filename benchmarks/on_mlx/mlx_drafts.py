"""Whole answers of SmolLM2-135M with drafting on, against mlx-lm."""

import time
from collections.abc import Sequence
from typing import Any

import measuring
import mlx.core as mx
import torch
from measuring import LANGUAGE_MODEL, report
from mlx_language import peer
from mlx_lm.generate import generate_step, generation_stream
from prompts import PROMPTS

import pomona
from pomona.frontends.hub import import_pretrained

TOKENS = 64


def answers(model: pomona.Model, other: Any, prompts: Sequence[list[int]]) -> tuple[float, float, float]:
    """Tokens a pass, and each one's tokens a second. All three leave out the prompt's pass and its token."""
    tokens = passes = mine = theirs = 0.0
    for ids in prompts:
        answer = pomona.generate(model, ids, max_tokens=TOKENS, temperature=0, repetition_penalty=1)
        steps = (int(token) for token, _ in generate_step(mx.array(ids), other, max_tokens=len(answer.tokens)))
        chosen, since = [next(steps)], time.perf_counter()
        chosen += steps
        theirs += time.perf_counter() - since
        mx.synchronize(generation_stream)
        assert chosen == answer.tokens, "The greedy tokens differ from mlx-lm's."
        tokens, passes = tokens + len(chosen) - 1, passes + answer.passes - 1
        mine += (len(chosen) - 1) / (answer.decode_tokens_per_second or 1)
    return tokens / passes, tokens / mine, tokens / theirs


def main() -> None:
    imported, (other, tokenizer) = import_pretrained(LANGUAGE_MODEL, dtype=torch.float32, max_context=1024), peer()
    path = measuring.lowered(imported.methods(), imported.constant_methods)
    for way in measuring.each_way():
        model = pomona.load(path)
        for (kind, prompts), target in zip(PROMPTS.items(), (1.4, 1.0), strict=True):
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
            per_pass, mine, theirs = answers(model, other, ids)
            work, detail = f"{len(prompts)} prompts {kind}", f"{mine:.1f} against {theirs:.1f} tokens/s"
            report(f"{work}, rate against mlx-lm, {way}", mine / theirs, detail, at_least=target)
            report(f"{work}, tokens a pass, {way}", per_pass, "", at_least=2.0 if target > 1 else 1.0)


if __name__ == "__main__":
    main()
