"""What int4 costs SmolLM2-135M in perplexity, against mlx-lm's plain int4, and the size of its file."""

import functools
import math
import pydoc_data.topics

import measuring
import mlx.core as mx
import mlx.nn
import mlx_lm
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from measuring import LANGUAGE_MODEL, report
from torch import Tensor

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.frontends.quantization.loss import surprise
from pomona.frontends.quantization.rounding import Packed
from pomona.tools.export import export

_TOPICS = ("objects", "execmodel", "naming", "exceptions", "types")
_PASSAGES, _LENGTH = 8, 512

Weights = dict[str, Tensor]


def ours(stored: Weights) -> Weights:
    names = [name.removesuffix("_codes") for name in stored if name.endswith("_codes")]
    packed = {name: Packed(*(stored[f"{name}_{part}"] for part in ("codes", "scale", "zero")), 4) for name in names}
    return {name.removeprefix("model."): each.unpack().float() for name, each in packed.items()}


def theirs() -> Weights:
    """In groups of 32 like ours, which lose less than its default of 64."""
    model = mlx_lm.load(snapshot_download(LANGUAGE_MODEL, allow_patterns=["*.json", "*.safetensors"]))[0]
    mlx.nn.quantize(model, group_size=32, bits=4)
    layers = {name: each for name, each in model.named_modules() if "scales" in each}
    rows = {name: mx.dequantize(each.weight, each.scales, each.biases, 32, 4) for name, each in layers.items()}
    return {f"{name}.weight": torch.from_numpy(np.array(each.astype(mx.float32))) for name, each in rows.items()}


@torch.no_grad()
def main() -> None:
    imported = import_pretrained(LANGUAGE_MODEL, quantize="int4")
    path = measuring.new_path()
    size = export(imported, pomona.MLXPartitioner(), path, check=False).size
    report("int4 file, size against 86 MB", size / 86e6, f"{size / 1e6:.1f} MB", at_most=1)

    # One float32 model in PyTorch scores all three sets of weights. MLX's CPU kernels would take an hour.
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    text = " ".join(word for topic in _TOPICS for word in pydoc_data.topics.topics[topic].split())
    assert imported.tokenizer
    passages = torch.tensor(imported.tokenizer.encode(text)[: _PASSAGES * _LENGTH]).view(_PASSAGES, 1, _LENGTH)

    def logits(weights: Weights, ids: Tensor) -> Tensor:
        return torch.func.functional_call(model, weights, ids).logits

    def perplexity(weights: Weights) -> float:
        return math.exp(sum(surprise(logits(weights, ids), ids) for ids in passages) / (_PASSAGES * (_LENGTH - 1)))

    mine, start = ours(imported.program.state_dict), passages[0, :, :8]
    actual = pomona.load(path)(start, torch.arange(8))[0, -1].float().softmax(-1)
    distance = functools.partial(torch.dist, actual, p=1)
    to_mine, to_float = (distance(logits(weights, start)[0, -1].softmax(-1)) for weights in (mine, {}))
    assert to_mine < to_float / 2, f"The file is {to_mine} from the weights that are scored, and {to_float} from float."

    exact, rounded, other = map(perplexity, ({}, mine, theirs()))
    detail = f"{exact:.2f} to {rounded:.2f} against {other:.2f}, on {passages.numel()} tokens of Python's manual"
    report("int4, rise in perplexity against mlx-lm's", (rounded - exact) / (other - exact), detail, at_most=0.5)


if __name__ == "__main__":
    main()
