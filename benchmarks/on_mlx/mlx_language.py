"""SmolLM2-135M through PomonaMLX, against mlx-lm and against the memory's bandwidth."""

import functools
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import measuring
import mlx.core as mx
import mlx.nn
import mlx_lm
import numpy as np
import torch
from huggingface_hub import snapshot_download
from measuring import LANGUAGE_MODEL, interleaved, report
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.models.cache import make_prompt_cache

import pomona
from pomona.frontends.hub import export_pretrained


def ours(**options: Any) -> Path:
    return measuring.lowered(export_pretrained(LANGUAGE_MODEL, dtype=torch.float32, **options))


def peer(bits: int | None = None) -> tuple[Any, Any]:
    model, tokenizer = mlx_lm.load(snapshot_download(LANGUAGE_MODEL, allow_patterns=["*.json", "*.safetensors"]))[:2]
    model.set_dtype(mx.float32)
    if bits:
        mlx.nn.quantize(model, group_size=32, bits=bits)
    mx.eval(model.parameters())
    return model, tokenizer


def generate_tokens(model: pomona.Model, prompt: list[int], count: int) -> Iterator[int]:
    """Greedy, with one forward pass for each."""
    stream = pomona.stream(model, prompt, max_tokens=count, temperature=0, repetition_penalty=1, speculate=False)
    return (step.token for step in stream.steps)


def step(model: pomona.Model, ids: list[int], start: int) -> np.ndarray:
    return model(torch.tensor([ids]), torch.arange(start, start + len(ids))).numpy().ravel()


def peer_prefill(model: Any, ids: list[int]) -> np.ndarray:
    """As mlx-lm's own loop does it: fill the cache with all but one token, then take the last one's logits."""
    cache = make_prompt_cache(model)
    model(mx.array([ids[:-1]]), cache)
    mx.eval([layer.state for layer in cache])
    return np.array(model(mx.array([ids[-1:]]), cache)).ravel()


def loops(*starts: Callable[[], Iterator[int]]) -> tuple[list[float], bool]:
    """The median seconds for a token after the first, and whether all chose the same tokens.

    They take turns by whole answers, because each works a token ahead.
    """
    times, answers = [[] for _ in starts], set()
    for number in range(6):
        for index in range(len(starts))[:: -1 if number % 2 else 1]:
            tokens = starts[index]()
            first, since = next(tokens), time.perf_counter()
            rest = list(tokens)
            times[index].append((time.perf_counter() - since) / len(rest))
            mx.synchronize(generation_stream)
            answers.add((first, *rest))
    return [statistics.median(each[1:]) for each in times], len(answers) == 1  # The first round warms up.


def decode(model: pomona.Model, other: Any, prompt: list[int], count: int) -> tuple[float, float, bool]:
    """Seconds for a token in each one's own loop, and whether they chose the same tokens."""
    (mine, theirs), same = loops(
        lambda: generate_tokens(model, prompt, count),
        lambda: (int(token) for token, _ in generate_step(mx.array(prompt), other, max_tokens=count)),
    )
    return mine, theirs, same


def bare_calls(model: pomona.Model, prompt: list[int], count: int) -> Iterator[int]:
    ids, start = prompt, 0
    for _ in range(count):
        ids, start = [int(step(model, ids, start).argmax())], start + len(ids)
        yield ids[0]


def in_float32(model: pomona.Model, short: pomona.Model, prompt: list[int], text: list[int], way: str) -> None:
    other, _ = peer()
    mine, theirs, same = decode(model, other, prompt, 24)
    assert same, "The greedy tokens differ from mlx-lm's."
    detail = f"{1 / mine:.1f} against {1 / theirs:.1f} tokens/s"
    report(f"Decode, float32, rate against mlx-lm, {way}", theirs / mine, detail, at_least=1.15)

    np.testing.assert_allclose(step(model, text[:256], 0), peer_prefill(other, text[:256]), atol=2e-3)
    mine, theirs = interleaved(lambda: step(model, text[:256], 0), lambda: peer_prefill(other, text[:256]), rounds=7)
    detail = f"{256 / mine:.0f} against {256 / theirs:.0f} tokens/s"
    report(f"Prefill of 256 tokens, float32, rate against mlx-lm, {way}", theirs / mine, detail, at_least=1.0)

    size = model.path.stat().st_size
    matrix, vector = np.ones((size // 4 // 576, 576), np.float32), np.ones(576, np.float32)
    token = functools.partial(step, model, text[8:9], 8)
    # Long turns, because NumPy's own BLAS threads spin for a while after each of its.
    mine, limit = interleaved(token, lambda: matrix @ vector, rounds=4, calls=32)
    detail = f"{mine * 1e3:.1f} ms a token, {limit * 1e3:.1f} ms to read the weights"
    report(f"Decode, float32, share of NumPy's matrix-vector bandwidth, {way}", limit / mine, detail, at_least=0.5)

    step(short, text[:8], 0)
    np.testing.assert_allclose(token(), step(short, text[8:9], 8), atol=2e-3)
    mine, other_time = interleaved(token, lambda: step(short, text[8:9], 8), rounds=60)
    detail = f"{mine * 1e3:.1f} ms against {other_time * 1e3:.1f} ms"
    report(f"Decode near the start, context of 4096, time against 128, {way}", mine / other_time, detail, at_most=1.15)

    (mine, bare), same = loops(lambda: generate_tokens(model, prompt, 20), lambda: bare_calls(model, prompt, 20))
    assert same
    report(
        f"A token in generate's loop, time against a plain call of forward, {way}",
        mine / bare,
        f"{mine * 1e3:.1f} ms",
        at_most=1.05,
    )


def in_int4(model: pomona.Model, prompt: list[int], way: str) -> None:
    other, _ = peer(bits=4)
    mine, theirs, _ = decode(model, other, prompt, 12)  # The two round their weights differently.
    detail = f"{1 / mine:.2f} against {1 / theirs:.2f} tokens/s"
    report(f"Decode, int4, rate against mlx-lm, {way}", theirs / mine, detail, at_least=1.0)


def main() -> None:
    tokenizer = peer()[1]
    prompt = tokenizer.encode("The history of the apple begins in the mountains of")
    text = tokenizer.encode(" ".join(pydoc_data.topics.topics["objects"].split()))[:256]
    long, short = ours(max_context=4096), ours(max_context=128)
    packed = ours(max_context=512, quantize="int4", calibration=False)
    for way in measuring.each_way():
        in_float32(pomona.load(long), pomona.load(short), prompt, text, way)
        in_int4(pomona.load(packed), prompt, way)


if __name__ == "__main__":
    main()
