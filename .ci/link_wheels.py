"""Link the wheels whose headers and libraries Package.swift uses into build/wheels, as it cannot ask Python."""

import importlib.metadata
from pathlib import Path

folder = Path(__file__).resolve().parents[1] / "build" / "wheels"
folder.mkdir(parents=True, exist_ok=True)
for name in ("executorch", "mlx", "nlohmann_json"):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(str(importlib.metadata.distribution(name).locate_file(name)))
