"""Encoders and an LSTM, small and large, through `Model` and ExecuTorch's `Runtime`, against the same in plain MLX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import measuring
import mlx.core as mx
import mlx.nn
import numpy as np
import torch
import transformers
from executorch.runtime import Runtime
from torch import Tensor, nn

import pomona

Layer = Callable[[mx.array], mx.array]
Case = tuple[str, nn.Module, Layer, Tensor]


def array(weight: Tensor) -> mx.array:
    return mx.array(weight.detach().contiguous().numpy())


def linear(module: nn.Linear) -> Layer:
    layer = mlx.nn.Linear(module.in_features, module.out_features, bias=module.bias is not None)
    return layer.update({name: array(weight) for name, weight in module.named_parameters()})


def norm(module: nn.LayerNorm) -> Layer:
    return functools.partial(mx.fast.layer_norm, weight=array(module.weight), bias=array(module.bias), eps=module.eps)


def convolution(module: nn.Conv1d | nn.Conv2d) -> Layer:
    weight, bias = array(module.weight.movedim(1, -1)), array(module.bias)
    return lambda x: mx.conv_general(x, weight, module.stride, module.padding) + bias


def block(module: nn.Module, heads: int, norms_first: bool) -> Layer:
    """Each of these models declares its layers in this order."""
    named = {name: each for name, each in module.named_modules() if isinstance(each, nn.Linear)}
    *projections, out, up, down = named
    q, k, v = (linear(named[next(n for n in projections if n.split(".")[-1][0] == letter)]) for letter in "qkv")
    out, up, down = (linear(named[name]) for name in (out, up, down))
    first, second = (norm(each) for each in module.modules() if isinstance(each, nn.LayerNorm))

    def attend(x: mx.array) -> mx.array:
        parts = [part(x).reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3) for part in (q, k, v)]
        mixed = mx.fast.scaled_dot_product_attention(*parts, scale=parts[0].shape[-1] ** -0.5)
        return out(mixed.transpose(0, 2, 1, 3).reshape(x.shape))

    def forward(x: mx.array) -> mx.array:
        if norms_first:
            x = x + attend(first(x))
            return x + down(mlx.nn.gelu(up(second(x))))
        x = first(x + attend(x))
        return second(x + down(mlx.nn.gelu(up(x))))

    return forward


def blocks(model: Any, heads: int, norms_first: bool) -> Layer:
    layers = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    steps = [block(each, heads, norms_first) for each in layers]
    return lambda x: functools.reduce(lambda x, step: step(x), steps, x)


def minilm(model: Any) -> Layer:
    own = model.embeddings
    words, places = array(own.word_embeddings.weight), array(own.position_embeddings.weight)
    kind, first = array(own.token_type_embeddings.weight[0]), norm(own.LayerNorm)
    body = blocks(model, model.config.num_attention_heads, False)
    return lambda ids: body(first(words[ids] + kind + places[: ids.shape[1]]))


def vit(model: Any) -> Layer:
    own, body = model.embeddings, blocks(model, model.config.num_attention_heads, True)
    patches, last = convolution(own.patch_embeddings.projection), norm(model.layernorm)
    token, places = array(own.cls_token), array(own.position_embeddings)

    def forward(images: mx.array) -> mx.array:
        x = patches(images.transpose(0, 2, 3, 1)).flatten(1, 2)
        return last(body(mx.concatenate([mx.repeat(token, len(x), 0), x], 1) + places))

    return forward


def whisper(model: Any) -> Layer:
    first, second, places = convolution(model.conv1), convolution(model.conv2), array(model.embed_positions.weight)
    body, last = blocks(model, model.config.encoder_attention_heads, True), norm(model.layer_norm)
    return lambda mel: last(body(mlx.nn.gelu(second(mlx.nn.gelu(first(mel.transpose(0, 2, 1))))) + places))


def lstm(model: Any) -> Layer:
    layer = mlx.nn.LSTM(model.input_size, model.hidden_size)
    weights = {"Wx": model.weight_ih_l0, "Wh": model.weight_hh_l0, "bias": model.bias_ih_l0 + model.bias_hh_l0}
    layer.update({name: array(weight) for name, weight in weights.items()})
    return lambda x: layer(x)[0]


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def cases() -> Iterator[Case]:
    load = functools.partial(transformers.AutoModel.from_pretrained, dtype=torch.float32)
    model = load("sentence-transformers/all-MiniLM-L6-v2")
    for shape in ((1, 12), (8, 256)):
        yield f"MiniLM on {shape[0]} by {shape[1]} tokens", model, minilm(model), torch.randint(30000, shape)
    model = load("google/vit-base-patch16-224", add_pooling_layer=False)
    for count in (1, 4):
        yield f"ViT-B on {count} image(s)", model, vit(model), torch.randn(count, 3, 224, 224)
    for size in ("tiny", "base"):
        model = load(f"openai/whisper-{size}").encoder
        yield f"The encoder of Whisper {size}", model, whisper(model), torch.randn(1, 80, 3000) / 2
    for batch, length, width in ((1, 24, 64), (8, 400, 512)):
        model = nn.LSTM(width, width, batch_first=True)
        yield (
            f"An LSTM of width {width} on {batch} by {length} steps",
            model,
            lstm(model),
            torch.randn(batch, length, width),
        )


def compare(name: str, eager: nn.Module, by_hand: Layer, x: Tensor) -> None:
    path, given = measuring.lowered(torch.export.export(FirstResult(eager).eval(), (x,))), x.numpy()
    for way in measuring.each_way():
        model, method = pomona.load(path), Runtime.get().load_program(path).load_method("forward")
        jobs = (lambda m=model: m(x), lambda m=method: m.execute([x])[0], lambda: np.array(by_hand(mx.array(given))))
        *mine, expected = (job() for job in jobs)
        for each in mine:
            np.testing.assert_allclose(each, expected, atol=2e-3 * abs(expected).max())
        *ours, theirs = measuring.interleaved(*jobs, rounds=3, calls=30 if x.numel() < 2000 else 1)
        for caller, seconds in zip(("Model", "Runtime"), ours, strict=True):
            work, detail = f"{name}, through {caller}", f"{seconds * 1e3:.3g} ms against {theirs * 1e3:.3g} ms"
            measuring.report(f"{work}, time against hand-written MLX, {way}", seconds / theirs, detail, at_most=1.0)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        for case in cases():
            compare(*case)
