"""Lower a model to a file, and put the file in place only once it has been checked."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from executorch.exir.backend.partitioner import Partitioner
from rich.console import Group, RenderableType

from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import Imported
from pomona.frontends.quantization.loss import Loss
from pomona.runtime_bridge.model import load
from pomona.tools.contents import inspect_file
from pomona.tools.lowering import backend_name, lower_to_file, why_not_here
from pomona.tools.reports import Report, counted, facts, in_bytes, text
from pomona.tools.verify.check import Verification, check_model


@dataclass(frozen=True)
class Export(Report):
    ok: bool  # If not, the check found a mismatch and nothing was written.
    file: Path
    backend: str
    size: int
    sidecars: list[str]
    partitions: int
    operators_outside: int
    has_tokenizer: bool
    loss: Loss | None
    check: Verification | None
    not_checked: str | None  # Why there is no check.

    def __rich__(self) -> RenderableType:
        if self.check is not None and not self.ok:
            advice = (
                f"{self.file} was not written. `pomona verify` finds the operator, and --no-check writes it anyway."
            )
            return Group(self.check, text(advice))
        outside = (
            f"{counted(self.operators_outside, 'operator')} outside" if self.operators_outside else "nothing outside"
        )
        made = [each.call for each in self.check.checks if each.error is not None] if self.check else []
        return facts(
            {
                "Wrote": f"{self.file} ({in_bytes(self.size)}{', with its tokenizer' * self.has_tokenizer})",
                "Beside it": ", ".join(self.sidecars),
                "Delegated": f"{counted(self.partitions, 'partition')} on {self.backend}, {outside}",
                "Loss": self.loss,
                "Checked": "; ".join(made),
                "Result": self.check.verdict if self.check else None,
                "Not checked": self.not_checked,
            }
        )


def export(
    model: Imported,
    partitioner: Partitioner,
    path: Path,
    *,
    check: bool = True,
    tolerance: float | None = None,
    progress: Callable[[str], object] = len,
) -> Export:
    """The check leaves out the upper end of each dynamic range, which `verify` covers."""
    with reported_as(f"Cannot write {path}"):
        staging = tempfile.TemporaryDirectory(prefix=".pomona-", dir=path.parent)
    with staging as folder:
        staged = Path(folder, path.name)
        progress(f"Lowering to {backend_name(partitioner)}")
        lower_to_file(model.program, partitioner, staged, model.constant_methods)
        not_checked = why_not_here(partitioner) if check else "as asked"
        result = None
        if not not_checked:
            progress("Comparing with eager")
            result, _ = check_model(load(staged), model.program, partitioner, tolerance, largest=False)
        contents = inspect_file(staged)
        sidecars = sorted(each.name for each in Path(folder).iterdir() if each != staged)
        ok = result is None or result.ok
        if ok:
            _publish(Path(folder), sidecars, path)
    forward = next(method for method in contents.methods if method.name == "forward")
    counts = len(forward.delegates), sum(forward.operators_outside.values())
    name, has_tokenizer = backend_name(partitioner), model.tokenizer is not None
    return Export(ok, path, name, contents.size, sidecars, *counts, has_tokenizer, model.loss, result, not_checked)


def _publish(folder: Path, sidecars: list[str], path: Path) -> None:
    """The .pte goes last. Sidecars are named by their content, so the old file's own stay as they are."""
    try:
        for name in sidecars:
            if (folder / name).is_dir() and (path.parent / name).exists():  # A rename cannot replace a folder.
                (path.parent / name).rename(folder / f"{name}.old")
            (folder / name).replace(path.parent / name)
        (folder / path.name).replace(path)
    except OSError as error:
        raise PomonaError(f"Cannot write {path}: {error.strerror}.") from error
