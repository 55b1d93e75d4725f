"""Write a lowered program, and its .ptd files, to disk."""

import glob
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pomona.compile_specs.files import replacing
from pomona.errors import PomonaError

_OURS = "pomona-"  # The MLX backend names its sidecar by content, and finds it by that name.


def save(program: Any, path: str | os.PathLike[str]) -> None:
    """Write the result of `to_executorch()` to `path`, with any .ptd beside it. A failure leaves the old files."""
    if not hasattr(program, "write_to_file"):
        raise PomonaError(f"save() takes the result of to_executorch(), not {type(program).__name__}.")
    path = Path(path)
    with ExitStack() as files:  # Renamed in reverse order, so the .pte comes last.
        program.write_to_file(files.enter_context(replacing(path)))
        for tag, data in (program._tensor_data or {}).items():
            name = tag.removesuffix(".ptd")
            if Path(name).name != name:
                raise PomonaError(f"The external data {tag!r} would be written outside {path.parent}.")
            name = name if name.startswith(_OURS) else f"{path.name}.{name}"
            data.write_to_file(files.enter_context(replacing(path.parent / f"{name}.ptd")))


def external_constants(path: Path, folder: Path) -> list[Path]:
    """The .ptd files in `folder` that `save` wrote for ExecuTorch's own `external_constants`."""
    return sorted(folder.glob(f"{glob.escape(path.name)}.*.ptd"))
