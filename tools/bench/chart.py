"""Draw a benchmark as bars, one panel for each measure."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pomona.compile_specs.files import replacing
from pomona.errors import PomonaError
from pomona.frontends.failures import require_extra
from pomona.tools.reports import printable

if TYPE_CHECKING:
    from pomona.tools.bench.timing import Benchmark, Timing

_FORMATS = ("png", "svg", "pdf")
_PANELS: dict[str, Callable[["Timing"], float | None]] = {
    "Median latency, ms (line to p95)": lambda each: each.median_ms,
    "Prefill, tokens/s": lambda each: each.prefill_tokens_per_second,
    "Later load, ms": lambda each: each.later_load_seconds and 1000 * each.later_load_seconds,
    "Peak memory, MB": lambda each: each.peak_memory_bytes and each.peak_memory_bytes / 1e6,
}


def format_of(path: Path) -> str:
    """Call it before the benchmark too, so that a wrong name costs no time."""
    require_extra("plot", "matplotlib", "Plotting")
    if (suffix := path.suffix.lower()[1:]) not in _FORMATS:
        raise PomonaError(f"{path} must end in .png, .svg or .pdf.")
    return suffix


def plot(benchmark: "Benchmark", path: Path) -> None:
    suffix, results = format_of(path), benchmark.results
    import matplotlib.figure

    panels = {title: [read(each) for each in results] for title, read in _PANELS.items() if any(map(read, results))}
    with matplotlib.rc_context({"text.parse_math": False}), replacing(path) as file:
        figure = matplotlib.figure.Figure((3.2 * len(panels) + 1, 1.5 + 0.45 * len(results)), layout="constrained")
        figure.suptitle(printable(f"{benchmark.model}: {benchmark.workload}\n{benchmark.machine.facts['Machine']}"))
        names = [printable(each.name) + " (mismatch)" * (each.matches is False) for each in results]
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            tails = [[0] * len(results), [each.p95_ms - each.median_ms for each in results]] if axes is row[0] else None
            bars = axes.barh(names, [value or 0 for value in values], 0.6, xerr=tails, color="#1f6fb2")
            labels = [f"{value:,.{2 if value < 10 else 0}f}" if value else "" for value in values]
            for bar, label in zip(bars, labels, strict=True):  # bar_label would put each at the end of its line.
                end = bar.get_width(), bar.get_center()[1]
                axes.annotate(label, end, (4, 3 if tails else -3), textcoords="offset points")
            axes.set_title(title, fontsize=10)
            axes.margins(x=0.2)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].invert_yaxis()
        figure.savefig(file, format=suffix, dpi=150)
