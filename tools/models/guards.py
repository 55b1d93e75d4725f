"""Keep a command from writing over its inputs, and from leaving half-written files behind."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pomona.compile_specs.files import destination
from pomona.errors import PomonaError
from pomona.frontends.locations import ADAPTER_CONFIG, Source
from pomona.tools.flags.options import ModelOptions

_SIDECARS = (".ptd", ".aimodel", ".aimodelc")


def require_writable(path: Path | None, *sources: Path) -> None:
    """Never write over what the command reads. A source may be a folder."""
    if path is None or not destination(path).exists():
        return
    if any(file.exists() and path.samefile(file) for source in sources for file in _files(source)):
        raise PomonaError(f"Cannot write {path}: it is an input of this command.")


def _files(source: Path) -> Iterator[Path]:
    """A .pte in a model's folder is an earlier result, and no part of the model."""
    yield source
    yield from (file for file in source.rglob("*") if file.suffix.lower() != ".pte")


def model_sources(name: str, options: ModelOptions) -> list[Path]:
    """A model's file or folder, and for a Hugging Face id its folder in the cache."""
    found = [*options.files]
    base = Source.of(name).base if Path(name, ADAPTER_CONFIG).is_file() else None
    for each in filter(None, (name, base, options.adapter, options.drafter)):
        found.append(Path(each))
        if not Path(each).exists():
            from huggingface_hub.constants import HF_HUB_CACHE

            found.append(Path(HF_HUB_CACHE, "--".join(["models", *each.split("/")])))
    return found


def sidecars_near(file: Path, sidecar_dir: Path | None) -> list[Path]:
    return [each for suffix in _SIDECARS for each in (sidecar_dir or file.parent).glob(f"*{suffix}")]


@contextmanager
def cleanup_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block as Ctrl-C does, and then end the process as they would have.

    A signal that is ignored, as under nohup, or that the program handles itself, is left alone.
    """
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not cut the cleanup short.
            raise KeyboardInterrupt

    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    handled = fatal if threading.current_thread() is threading.main_thread() else []
    try:
        for each in handled:
            signal.signal(each, interrupt)
        yield
    finally:
        for each in handled:
            signal.signal(each, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
