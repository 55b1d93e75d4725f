"""The peak memory of `pomona export` above the imports, for a random checkpoint."""

import pydoc_data.topics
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
# Calibration takes far longer, so its checkpoint is smaller. It needs a tokenizer, and so that one's vocabulary.
SMALL_LLAMA = LLAMA | {"hidden_size": 2048, "intermediate_size": 7168, "vocab_size": 49152}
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
CALIBRATED = {"MLX in int4, calibrated, with no check": (pomona.MLXPartitioner, False, "int4", 3.25)}


def export_as(case: str, folder: str) -> None:
    partitioner, check, quantize, _ = (CASES | CALIBRATED)[case]
    calibration = Path(folder, "text.txt") if case in CALIBRATED else quantize is None
    imported = import_pretrained(folder, quantize=quantize, calibration=calibration)
    assert export(imported, partitioner(), Path(folder, "model.pte"), check=check).ok


def save_checkpoint(folder: str, sizes: dict[str, int]) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**sizes, **HEADS), dtype="bfloat16"
        )
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.02, 0.02)
    model.save_pretrained(folder)
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def report_peak(case: str, target: float, folder: str, size: int) -> None:
    added = measuring.peak_in_new_process(__file__, case, folder)
    work, detail = f"Peak memory of an export to {case}", f"{added / 1e9:.2f} GB for {size / 1e9:.2f} GB"
    measuring.report(f"{work}, against the checkpoint", added / size, detail, at_most=target)


def without_calibration() -> None:
    with tempfile.TemporaryDirectory() as folder:
        size = save_checkpoint(folder, LLAMA)
        for case, (*_, target) in CASES.items():
            report_peak(case, target, folder, size)


def with_calibration() -> None:
    with tempfile.TemporaryDirectory() as folder:
        size = save_checkpoint(folder, SMALL_LLAMA)
        transformers.AutoTokenizer.from_pretrained(measuring.LANGUAGE_MODEL).save_pretrained(folder)
        Path(folder, "text.txt").write_text("".join(pydoc_data.topics.topics.values()))
        for case, (*_, target) in CALIBRATED.items():
            report_peak(case, target, folder, size)


def main() -> None:
    without_calibration()
    with_calibration()


if __name__ == "__main__":
    measuring.print_peak(export_as, *sys.argv[1:]) if sys.argv[1:] else main()
