"""Write a lowered program, and its .ptd files, to disk."""

import itertools
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pomona.compile_specs.files import names_of, replacing
from pomona.errors import PomonaError

_OURS = "pomona-"  # The MLX backend names its sidecar by content, and finds it by that name.


def save(program: Any, path: str | os.PathLike[str]) -> None:
    """Write the result of `to_executorch()` to `path`, with any .ptd beside it. A failure leaves the old files."""
    if not hasattr(program, "write_to_file"):
        raise PomonaError(f"save() takes the result of to_executorch(), not {type(program).__name__}.")
    from pomona.compile_specs import checksums  # Loading a model needs no exir.

    path = Path(path)
    with ExitStack() as files:  # Renamed in reverse order, so the .pte comes last.
        program.write_to_file(pte := files.enter_context(replacing(path)))
        checksums.append_to_pte(pte)  # This flushes: a full disk has to show before any .ptd is replaced.
        for home, (tag, data) in itertools.product(names_of(path), (program._tensor_data or {}).items()):
            name = tag.removesuffix(".ptd")
            if Path(name).name != name:
                raise PomonaError(f"The external data {tag!r} would be written outside {path.parent}.")
            stem = name if name.startswith(_OURS) else f"{home.name}.{name}"
            file = files.enter_context(replacing(home.with_name(f"{stem}.ptd"), like=path))
            data.write_to_file(file)
            checksums.append_to_ptd(file, weights_have_checksums=name.startswith(_OURS))
