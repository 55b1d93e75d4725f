"""The peak memory of `pomona export --no-check`, imports included, for 1 GB of 4-bit weights from mlx-lm."""

import resource
import sys
import tempfile
from pathlib import Path

import measuring
import torch
import transformers
from safetensors.torch import save_file

import pomona

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 7, "vocab_size": 32000}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
BITS, GROUP = 4, 64


def save_checkpoint(folder: str) -> int:
    settings = {"architectures": ["LlamaForCausalLM"], "quantization": {"bits": BITS, "group_size": GROUP}}
    config, tensors = transformers.LlamaConfig(**LLAMA, **HEADS, **settings), {}
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).named_parameters()}
    for name, (rows, *columns) in shapes.items():
        if not columns:
            tensors[name] = torch.ones(rows, dtype=torch.bfloat16)
            continue
        words = torch.empty(rows, columns[0] * BITS // 64, dtype=torch.int64).random_(-(2**63), None)
        scales = torch.empty(rows, columns[0] // GROUP, dtype=torch.bfloat16).uniform_(0.002, 0.003)
        parts = {"weight": words.view(torch.uint32), "scales": scales, "biases": scales * -7.5}
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    save_file(tensors, path := Path(folder, "model.safetensors"), {"format": "mlx"})
    return path.stat().st_size


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        size, peak = save_checkpoint(folder), measuring.peak_in_new_process(__file__, folder)
    detail = f"{peak / 1e9:.2f} GB for {size / 1e9:.2f} GB, imports included"
    measuring.report(
        "Peak memory of an export of a 4-bit checkpoint to MLX, against it", peak / size, detail, at_most=2.5
    )


def print_peak(folder: str) -> None:
    pomona.export(folder, Path(folder, "model.pte"), "mlx", check=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))


if __name__ == "__main__":
    print_peak(*sys.argv[1:]) if sys.argv[1:] else main()
