import getpass
import os
import subprocess
import sys
from pathlib import Path

from harness import BACKENDS

SCRIPT = """
import torch, harness, pomona
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(128, 4, 1024, batch_first=True)
table = torch.nn.Embedding(1000, 128)
parts = {"layer": layer, "table": table, "unused": torch.randn(10**5)}
model = harness.Function(lambda m, ids: m.layer(m.table(ids)) @ m.table.weight.T, **parts)
exported = harness.export(model, [torch.arange(6)[None]], [{1: torch.export.Dim("n", min=2, max=9)}])
for backend in harness.BACKENDS:
    pomona.save(harness.lower(backend, exported).program, backend + ".pte")
print(sum(weight.nbytes for weight in model.parameters()))
"""


def test_two_processes_in_two_folders_write_the_same_small_private_bytes(tmp_path):
    folders, tests = [tmp_path / "one", tmp_path / "another"], Path(__file__).parents[1]
    for seed, folder in enumerate(folders):
        folder.mkdir()
        (folder / "build.py").write_text(SCRIPT)
        environment = {**os.environ, "PYTHONHASHSEED": str(seed), "PYTHONPATH": str(tests)}
        weights = int(subprocess.check_output([sys.executable, "build.py"], cwd=folder, env=environment).split()[-1])
    for backend in BACKENDS:
        first, second = ((folder / f"{backend}.pte").read_bytes() for folder in folders)
        assert first == second
        assert weights < len(first) < 1.05 * weights
        for private in (tmp_path, tests.parent, sys.prefix, f"/{getpass.getuser()}/", "harness.py"):
            assert str(private).encode() not in first
