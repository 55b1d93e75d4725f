"""Lowering SmolLM2 to Core AI at a static length of 8, against ExecuTorch's own Core AI delegate.

Each lowering runs in a fresh process, from the exported program to the saved .pte. The peer gets its default
passes and compile config, without which it splits the model. Peak memory is that of the whole process.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import measuring
import torch
import transformers
from executorch.exir import to_edge_transform_and_lower

import pomona

ROUNDS = 2


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = transformers.AutoModelForCausalLM.from_pretrained(measuring.LANGUAGE_MODEL, dtype=torch.float32)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.net(ids, use_cache=False)[0]


def arguments(side: str) -> dict[str, Any]:
    if side == "ours":
        return {"partitioner": [pomona.CoreAIPartitioner()]}
    from executorch.backends.apple import coreai

    defaults = {"transform_passes": coreai.get_default_passes(), "compile_config": coreai.get_default_compile_config()}
    return {"partitioner": [coreai.CoreAIPartitioner()], **defaults}


def lower_once(side: str, folder: Path) -> None:
    net, ids, options = Logits().eval(), torch.arange(1000, 1008)[None], arguments(side)
    exported = torch.export.export(net, (ids,))
    start, busy = time.perf_counter(), time.process_time()
    program = to_edge_transform_and_lower(exported, **options).to_executorch()
    pomona.save(program, folder / "model.pte")
    figures = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - busy}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if side == "ours":  # The peer's file has no runtime to run on here.
        torch.testing.assert_close(pomona.load(folder / "model.pte")(ids), net(ids), atol=2e-3, rtol=2e-3)
    partitions = len(program.executorch_program.execution_plan[0].delegates)
    (folder / "figures.json").write_text(json.dumps({**figures, "peak": peak, "partitions": partitions}))


def measure(side: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, side, folder], check=True, stdout=sys.stderr)
        return json.loads(Path(folder, "figures.json").read_text())


def main() -> None:
    runs = [(measure("ours"), measure("peer")) for _ in range(ROUNDS)]
    ours, peer = ({key: min(run[key] for run in side) for key in side[0]} for side in zip(*runs, strict=True))
    work = "Lowering SmolLM2 to Core AI, {} against ExecuTorch's delegate"
    detail = (
        f"{ours['seconds']:.1f} s against {peer['seconds']:.1f} s, of CPU {ours['cpu']:.1f} against {peer['cpu']:.1f}"
    )
    detail += f", {ours['partitions']} partition(s) against {peer['partitions']}"
    measuring.report(work.format("time"), ours["seconds"] / peer["seconds"], detail, at_most=0.85)
    detail = f"{ours['peak'] / 1e9:.2f} GB against {peer['peak'] / 1e9:.2f} GB"
    measuring.report(work.format("peak memory"), ours["peak"] / peer["peak"], detail, at_most=0.7)


if __name__ == "__main__":
    lower_once(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
