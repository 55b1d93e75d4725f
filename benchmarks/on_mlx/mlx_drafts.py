"""Whole answers of SmolLM2-135M with drafting on, against mlx-lm."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import measuring
import mlx.core as mx
import torch
from measuring import LANGUAGE_MODEL, report
from mlx_language import peer
from mlx_lm.generate import generate_step, generation_stream

import pomona
from pomona.frontends.hub import import_pretrained

TOKENS = 64
TEXTS = (
    "The orchard on the north slope was planted in 1962. It has forty rows of trees, and most of them still bear "
    "fruit. Pickers arrive in the second week of September, and the last crates leave before the first frost.",
    "Dear tenants, the water will be turned off on Tuesday between nine and noon while we replace a valve in the "
    "basement. Please fill a few bottles beforehand. We are sorry for the trouble, and thank you for your patience.",
)
CODE = (
    "def total(items):\n    result = 0\n    for item in items:\n        if item.price > 0:\n"
    "            result += item.price * item.count\n    return result\n",
    "class Queue:\n    def __init__(self):\n        self.items = []\n\n    def push(self, item):\n"
    "        self.items.append(item)\n\n    def pop(self):\n        return self.items.pop(0)\n",
)
ON_TEXT = ("Correct any spelling mistakes in this text", "Quote this text exactly", "Put each sentence on a line")
ON_CODE = ("Add type hints to this code", "Add a docstring to this code", "Rename items to entries in this code")
PROMPTS = {
    "that edit, quote or reformat": [
        f"{task}:\n\n{given}" for task, given in (*itertools.product(ON_TEXT, TEXTS), *itertools.product(ON_CODE, CODE))
    ],
    "of free text": ["Why is the sky blue?", "Tell a story about a fox.", "How is bread made?", "Describe Lisbon."],
}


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
