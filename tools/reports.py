"""Reports are data that also prints well. Whatever a model or a user wrote stays text in them."""

import dataclasses
import io
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

# Control characters, those that turn the direction of text, and bytes that were no UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Report:
    """Base of a dataclass with a `__rich__`."""

    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, width: int = 200) -> str:
        page = io.StringIO()
        Console(file=page, width=width, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value) if each.repr}
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, Path | complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)  # JSON has no infinity.
    return value


def printable(value: object) -> str:
    """`value` with an escape in place of each character that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def text(value: object, style: str = "") -> Text:
    """Rich would read a plain string as markup."""
    return Text(printable(value), style, overflow="fold")


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(*(Column(text(each)) for each in headings), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        result.add_row(*(text("" if cell is None else cell) for cell in row))
    return result


def facts(rows: Mapping[str, object]) -> Table:
    """A label and a value on each line. Those with no value are left out."""
    result = Table.grid(padding=(0, 2))
    for label, value in rows.items():
        if value:
            result.add_row(text(label, "bold"), text(value))
    return result


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def in_bytes(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 3)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"
