"""A private name of torch, ExecuTorch or Core AI is reached through one module for each."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ["backends", "compile_specs", "frontends", "runtime_bridge", "tasks", "tools"]

HOMES = {
    "backends/private/of_torch.py",
    "backends/private/of_executorch.py",
    "backends/private/spool.py",
    "backends/coreai/ir/bindings.py",
    # Their layers may not import `backends`.
    "compile_specs/checksums.py",
    "compile_specs/coreai_pte.py",
    "frontends/hlo/builder.py",
    "frontends/hlo/ops/custom_calls.py",
    "frontends/quantization/packed_tensor.py",
    "frontends/hub/scoring.py",
    "frontends/sources.py",
    "runtime_bridge/coreai/widening.py",
}
PRIVATE = re.compile(r"(?<![\w.\"])(?:torch|executorch|coreai|coreai_torch)(?:\.\w+)*?(?:\.| import )_[a-zA-Z]\w*")
# torch documents `_check`, operators keep their own names, and every layer needs export's trees.
EVERYWHERE = re.compile(r"torch\._check$|torch\.ops\.|torch\.utils(\.| import )_pytree")


def test_private_names_stay_in_their_homes():
    users = {
        path.relative_to(ROOT).as_posix()
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.py")
        if any(not EVERYWHERE.match(name) for name in PRIVATE.findall(path.read_text()))
    }
    assert users == HOMES
