"""A profile, as data, as tables and as a trace."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rich.console import Group, RenderableType

from pomona.compile_specs.files import replacing
from pomona.tools.reports import Report, counted, facts, plain, table, text

Key = Literal["module", "operator", "source"]

_KEYS: tuple[Key, ...] = ("module", "operator", "source")
_ROWS = 10


@dataclass(frozen=True)
class Step:
    """One step of an MLX graph, computed and waited for by itself."""

    module: str
    operator: str
    source: str
    host_ms: float  # To build its part of the graph.
    compute_ms: float
    kernels: list[str]

    @property
    def ms(self) -> float:
        return self.host_ms + self.compute_ms


@dataclass(frozen=True)
class Total:
    name: str
    ms: float
    share: float  # Of all steps' time.
    kernels: int


@dataclass(frozen=True)
class Event:
    """A stretch of the trace, in seconds."""

    name: str
    track: str
    start: float
    seconds: float
    details: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Profile(Report):
    """The figures before `steps` are those of ordinary calls. All but the time are only for MLX."""

    method: str
    runs: int
    median_ms: float
    host_share: float | None  # Of the call, in which it does not wait for MLX.
    kernels: int | None
    waits: int | None
    steps: list[Step]
    note: str | None
    events: list[Event] = field(repr=False)

    def by(self, key: Key) -> list[Total]:
        """The steps' totals by "module", "operator" or "source", with the slowest first."""
        groups = defaultdict(list)
        for step in self.steps:
            groups[getattr(step, key)].append(step)
        whole, totals = sum(step.ms for step in self.steps), []
        for name, steps in groups.items():
            ms = sum(step.ms for step in steps)
            totals.append(Total(name, ms, ms / whole, sum(len(step.kernels) for step in steps)))
        return sorted(totals, key=lambda total: -total.ms)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), **{f"by_{key}": plain(self.by(key)) for key in _KEYS}}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """In Chrome's JSON format, which Perfetto opens."""
        tracks = {name: number for number, name in enumerate(dict.fromkeys(each.track for each in self.events), 1)}
        entries: list[dict[str, object]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
            for name, number in tracks.items()
        ]
        for each in self.events:
            times = {"ts": 1e6 * each.start, "dur": 1e6 * each.seconds}
            entries.append(
                {"ph": "X", "name": each.name, "pid": 1, "tid": tracks[each.track], **times, "args": each.details}
            )
        with replacing(Path(path)) as file:
            file.write(json.dumps({"traceEvents": entries, "displayTimeUnit": "ms"}).encode())

    def __rich__(self) -> RenderableType:
        summary = {
            "Call": f"{self.median_ms:.3f} ms for {self.method}, the median of {counted(self.runs, 'run')}",
            "Host": self.host_share is not None and f"{self.host_share:.0%} of that does not wait for MLX",
            "Work": self.kernels is not None
            and f"{counted(self.kernels, 'kernel')}, {counted(self.waits or 0, 'wait')}",
            "Steps": self.steps and f"{sum(step.ms for step in self.steps):.3f} ms when each is waited for by itself",
            "Note": self.note,
        }
        parts: list[RenderableType] = [facts(summary)]
        for key in _KEYS if self.steps else ():
            totals = self.by(key)
            rows = [
                (each.name or "(none)", f"{each.ms:.3f}", f"{each.share:.1%}", each.kernels) for each in totals[:_ROWS]
            ]
            if rest := totals[_ROWS:]:
                ms, share, kernels = (sum(getattr(each, name) for each in rest) for name in ("ms", "share", "kernels"))
                rows.append((f"{len(rest)} more", f"{ms:.3f}", f"{share:.1%}", kernels))
            parts += [text(""), table([key.capitalize(), "ms", "Share", "Kernels"], rows)]
        return Group(*parts)
