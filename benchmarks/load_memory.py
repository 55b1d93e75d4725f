"""The resident memory that a load and one call add: for SmolLM2-135M, and for a model that is one large weight."""

import sys
from pathlib import Path

import measuring
import torch

import pomona
from pomona.tools.lowering import lower_to_file

TOKEN, ROW = (torch.tensor([[1]]), torch.tensor([0])), (torch.ones(1, 8192),)


def load_and_call(path: str) -> None:
    model = pomona.load(path)
    assert model(*(TOKEN if model.signature("forward").state else ROW)).isfinite().all()


def measure(name: str, path: Path, target: float) -> None:
    added, weights = measuring.peak_in_new_process(__file__, path), sum(x.stat().st_size for x in path.parent.iterdir())
    work, detail = f"Peak memory of a load and one call, {name}", f"{added / 1e6:.0f} MB for {weights / 1e6:.0f} MB"
    measuring.report(f"{work}, against the weights", added / weights, detail, at_most=target)


def main() -> None:
    from pomona.frontends.hub import export_pretrained

    language = export_pretrained(measuring.LANGUAGE_MODEL, dtype=torch.float32)
    one_weight = torch.export.export(torch.nn.Linear(8192, 32768), ROW)
    paths = {
        "SmolLM2 inline": measuring.lowered(language),
        "SmolLM2 with a sidecar": measuring.lowered(language, uses_sidecar=True),
        "one weight": measuring.lowered(one_weight),
    }
    for name, path in paths.items():
        for way in measuring.each_way():
            measure(f"{name} on MLX, {way}", path, 1.3)
    lower_to_file(one_weight, pomona.CoreAIPartitioner(), path := measuring.new_path())
    measure("one weight on Core AI", path, 2.3)  # Apple's CPU runtime holds two copies while it compiles.


if __name__ == "__main__":
    measuring.print_peak(load_and_call, sys.argv[1]) if sys.argv[1:] else main()
