"""SmolLM2-135M as `mlx_lm.convert -q` writes it: its logits on both backends, its file's size, and its decoding."""

import contextlib
import sys
from pathlib import Path

import measuring
import mlx_lm
import numpy as np
from huggingface_hub import snapshot_download
from measuring import LANGUAGE_MODEL, report
from mlx_language import decode, peer_prefill, step

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export


def converted(bits: int, dtype: str) -> Path:
    folder = measuring.new_path().with_name("checkpoint")
    source = snapshot_download(LANGUAGE_MODEL, allow_patterns=["*.json", "*.safetensors"])
    with contextlib.redirect_stdout(sys.stderr):
        mlx_lm.convert(source, folder, quantize=True, q_bits=bits, dtype=dtype)
    return folder


def size() -> None:
    imported, path = import_pretrained(folder := converted(4, "bfloat16")), measuring.new_path()
    written = export(imported, pomona.MLXPartitioner(), path)
    assert written.ok and imported.tokenizer
    ours = written.size - imported.tokenizer.to_tensor().numel()
    theirs = (folder / "model.safetensors").stat().st_size
    detail = f"{ours / 1e6:.1f} MB without the tokenizer against {theirs / 1e6:.1f} MB"
    report("4-bit checkpoint, size of the MLX file against it", ours / theirs, detail, at_most=1.05)


def logits_and_speed(bits: int, is_timed: bool) -> None:
    """In float32, because MLX's CPU kernels sum in the model's dtype, where Metal's always sum in float32."""
    other, tokenizer = mlx_lm.load(str(folder := converted(bits, "float32")))[:2]
    prompt = tokenizer.encode("The history of the apple begins in the mountains of")
    imported, expected = import_pretrained(folder, max_context=512), peer_prefill(other, prompt)
    for name, partitioner in (("Core AI", pomona.CoreAIPartitioner), ("MLX", pomona.MLXPartitioner)):
        export(imported, partitioner(), path := measuring.new_path(), check=False, speculate=False)
        error = np.abs(step(pomona.load(path), prompt, 0) - expected).max()
        report(f"{bits}-bit checkpoint on {name}, largest difference from mlx-lm's logits", error, "", at_most=2e-3)
    for way in measuring.each_way() if is_timed else ():
        mine, theirs, same = decode(pomona.load(path), other, prompt, 12)
        assert same, "The greedy tokens differ from mlx-lm's."
        detail = f"{1 / mine:.2f} against {1 / theirs:.2f} tokens/s"
        report(f"Decode, the same 4-bit checkpoint, rate against mlx-lm, {way}", theirs / mine, detail, at_least=1.0)


def main() -> None:
    size()
    logits_and_speed(4, is_timed=True)
    logits_and_speed(8, is_timed=False)


if __name__ == "__main__":
    main()
