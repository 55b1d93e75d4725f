"""The peak memory of `pomona export --no-check` above the imports, for a random checkpoint of 3 GB."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import measuring
import psutil
import torch
import transformers

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 6, "vocab_size": 24000}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}


def growth(folder: str) -> int:
    """Bytes, at the peak, with the pages of the mapped checkpoint. It runs in a new process."""
    before = psutil.Process().memory_info().rss
    assert export(import_pretrained(folder), pomona.MLXPartitioner(), Path(folder, "model.pte"), check=False).ok
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) - before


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
        # Through a shell that forks, because on Linux a process starts with the peak of the one that it replaces.
        added = int(subprocess.check_output(["sh", "-c", '"$@"; exit', "sh", sys.executable, __file__, folder]))
    detail = f"{added / 1e9:.2f} GB for {size / 1e9:.2f} GB"
    measuring.report("Peak memory of an export, against the checkpoint", added / size, detail, at_most=2)


if __name__ == "__main__":
    print(growth(sys.argv[1])) if sys.argv[1:] else main()
