"""MiniLM through PomonaCoreAI, against the same model converted and run with Apple's packages directly."""

import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import coreai_torch
import measuring
import torch
import transformers
from coreai.authoring import AIModelAsset
from coreai.runtime import NDArray
from executorch.exir import to_edge_transform_and_lower

import pomona

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 32


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.net(ids, mask)[0]


def convert_directly(exported: torch.export.ExportedProgram, path: Path) -> None:
    converter = coreai_torch.TorchConverter(mode=coreai_torch.TorchConverter.Mode.RELEASE)
    decomposed = exported.run_decompositions(coreai_torch.get_decomp_table())
    converter.add_exported_program(decomposed, input_names=["ids", "mask"], output_names=["hidden"])
    converter.to_coreai().save_asset(path)


def main() -> None:
    ids = torch.randint(1000, 20000, (1, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(LENGTH) < LENGTH - 2).long()[None]
    exported = torch.export.export(Encoder().eval(), (ids, mask))
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        edge = to_edge_transform_and_lower(exported, partitioner=[pomona.CoreAIPartitioner()])
        pomona.save(edge.to_executorch(), Path(folder, "model.pte"))
        model = pomona.load(Path(folder, "model.pte"))

        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the row of the report.
            convert_directly(exported, Path(folder, "model.aimodel"))
        scope = contextlib.AsyncExitStack()
        loaded = runner.run(scope.enter_async_context(AIModelAsset.load(Path(folder, "model.aimodel")).executable()))
        function, arrays = loaded.load_function("main"), {"ids": ids.int().numpy(), "mask": mask.int().numpy()}

        def peer() -> Any:
            return runner.run(function({name: NDArray(array) for name, array in arrays.items()}))["hidden"].numpy()

        torch.testing.assert_close(model(ids, mask), torch.tensor(peer()), atol=1e-3, rtol=1e-3)
        ours, theirs = measuring.interleaved(lambda: model(ids, mask), peer, rounds=30)
        runner.run(scope.aclose())
    detail = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms"
    measuring.report("MiniLM on Core AI, time against Apple's packages", ours / theirs, detail, at_most=1.05)


if __name__ == "__main__":
    main()
