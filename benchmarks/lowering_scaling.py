"""How the time to lower a Llama grows with its layers, on both backends."""

import functools

import measuring
import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram

import pomona


def llama(layers: int) -> ExportedProgram:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=256, use_cache=False, **sizes)
    return torch.export.export(transformers.LlamaModel(config).eval(), (torch.arange(8)[None],))


def lower(exported: ExportedProgram, partitioner: type) -> None:
    to_edge_transform_and_lower(exported, partitioner=[partitioner()]).to_executorch()


def main() -> None:
    programs = llama(4), llama(40)
    for name, partitioner in (("MLX", pomona.MLXPartitioner), ("Core AI", pomona.CoreAIPartitioner)):
        few, many = measuring.interleaved(*(functools.partial(lower, each, partitioner) for each in programs), rounds=1)
        detail = f"{many:.1f} s against {few:.1f} s"
        measuring.report(f"Lowering 40 layers to {name}, time against 4", many / few, detail, at_most=12)


if __name__ == "__main__":
    main()
