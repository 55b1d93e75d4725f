"""The peak memory of `pomona export` above the imports, for a random checkpoint of 3 GB."""

import sys
import tempfile
from pathlib import Path

import measuring
import torch
import transformers

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 6, "vocab_size": 24000}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
# The mapped checkpoint counts 1, and so does the one copy of each weight. The rest is for graphs and activations.
CASES = {  # The partitioner, whether to check, how to quantize, and the target.
    "MLX with no check": (pomona.MLXPartitioner, False, None, 2),
    "MLX with the check": (pomona.MLXPartitioner, True, None, 2.25),
    "MLX in int4, not calibrated, with the check": (pomona.MLXPartitioner, True, "int4", 2.25),
    "Core AI with no check": (pomona.CoreAIPartitioner, False, None, 2.25),
    "Core AI with the check": (pomona.CoreAIPartitioner, True, None, 3.25),  # Apple's CPU runtime loads two copies.
    "Core AI in int4, not calibrated, with no check": (pomona.CoreAIPartitioner, False, "int4", 2.25),
}


def export_as(case: str, folder: str) -> None:
    partitioner, check, quantize, _ = CASES[case]
    imported = import_pretrained(folder, quantize=quantize, calibration=quantize is None)
    assert export(imported, partitioner(), Path(folder, "model.pte"), check=check).ok


def save_checkpoint(folder: str) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**LLAMA, **HEADS), dtype="bfloat16"
        )
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.02, 0.02)
    model.save_pretrained(folder)
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        size = save_checkpoint(folder)
        for case, (*_, target) in CASES.items():
            added = measuring.peak_in_new_process(__file__, case, folder)
            work, detail = f"Peak memory of an export to {case}", f"{added / 1e9:.2f} GB for {size / 1e9:.2f} GB"
            measuring.report(f"{work}, against the checkpoint", added / size, detail, at_most=target)


if __name__ == "__main__":
    measuring.print_peak(export_as, *sys.argv[1:]) if sys.argv[1:] else main()
