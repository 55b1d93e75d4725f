"""The options of importing a model, declared once for Python and the command line. Nothing here imports torch."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Self, get_args, get_origin

from pomona.errors import PomonaError

DEFAULT_BATCH, DEFAULT_GROUP_SIZE, DEFAULT_MINUTES = 8, 32, 20
AUTO, NONE, DISTILL = "auto", "none", "distill"  # What --draft-head takes, besides a drafter.
_TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "a string", Path: "a path"}


@dataclass(frozen=True)
class Option:
    """Annotates a field of `Options` with its help text and the values that it takes."""

    help: str
    metavar: str | None = None
    flags: tuple[str, ...] = ()  # In place of the field's name.
    least: float | None = None
    choices: Sequence[str] = ()
    parse: Callable[[Any], Any] | None = None  # From each form that users give to the field's type.
    typed: Any = None  # The type on the command line, if it is not the field's.

    def checked(self, name: str, kind: Any, value: Any) -> Any:
        kinds = get_args(kind) if isinstance(kind, UnionType) else (kind,)
        if value is None and NoneType in kinds:
            return None
        if self.parse:
            return self.parse(value)
        value = _converted(name, kinds[0], value)
        if self.choices and (value := value.lower()) not in self.choices:
            raise PomonaError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}.")
        if self.least is not None and not value >= self.least:
            raise PomonaError(f"{name} must be {self.least} or more, not {value!r}.")
        return value


def _converted(name: str, kind: Any, value: Any) -> Any:
    if get_origin(kind) is list:
        values = value if isinstance(value, list | tuple) else [value]
        return [_converted(name, get_args(kind)[0], each) for each in values]
    accepted: Any = {Path: str | os.PathLike, float: int | float}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise PomonaError(f"{name} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    return kind(value)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is annotated with an `Option`. It is a keyword in Python, and a flag on the command line."""

    def __post_init__(self) -> None:
        for each in fields(self):
            kind, option = get_args(each.type)
            object.__setattr__(self, each.name, option.checked(each.name, kind, vars(self)[each.name]))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From a user's keywords."""
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise PomonaError(f"There is no option {name!r}. {advice}")
        return cls(**given)

    def flags_given(self, *names: str) -> list[str]:
        """Those of the named options that are not at their defaults, as flags."""
        changed = (each.name for each in fields(self) if each.name in names and vars(self)[each.name] != each.default)
        return [f"--{'no-' if vars(self)[name] is False else ''}{name.replace('_', '-')}" for name in changed]


def _name(given: object) -> str:
    return os.fspath(given) if isinstance(given, os.PathLike) else _converted("adapter", str, given)


def _draft_head(given: object) -> str:
    name = os.fspath(given) if isinstance(given, os.PathLike) else _converted("draft_head", str, given)
    return name.lower() if name.lower() in (AUTO, NONE, DISTILL) else name


def _dtype(given: object) -> str:
    name = str(given).lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise PomonaError(f"dtype must be one of {', '.join(_DTYPES)}, not {given!r}.")
    return name


def _image_size(given: object) -> tuple[int, int]:
    text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given).replace(" ", "").lower()
    if not (sides := re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", text)):
        raise PomonaError(f"image_size must be a side, or a height and a width, as in 224 or 480x640, not {given!r}.")
    return int(sides[1]), int(sides[2] or sides[1])


def _bits(given: Any) -> dict[str, int | str]:
    if isinstance(given, Mapping):
        return dict(given)
    found: dict[str, int | str] = {}
    for entry in _converted("bits", list[str], given):
        module, _, width = (part.strip() for part in entry.rpartition("="))
        if not module:
            raise PomonaError(f"--bits takes MODULE=BITS, as in lm_head=8, not {entry!r}.")
        width = width.lower().removeprefix("int")
        found.pop(module, None)  # The last entry decides, so its place counts.
        found[module] = int(width) if width.isdecimal() else width
    return found


_DTYPES = ("float32", "float16", "bfloat16")
_QUANTIZATIONS = ("int3", "int4", "int5", "int6", "int8")


@dataclass(frozen=True, kw_only=True)
class ImportOptions(Options):
    """Model"""

    task: Annotated[str | None, Option("Another head than the model's own, such as feature-extraction.")] = None
    adapter: Annotated[
        str | None, Option("A LoRA adapter to merge, from peft or mlx-lm.", "ID_OR_FOLDER", parse=_name)
    ] = None
    dtype: Annotated[str | None, Option("By default the checkpoint's.", choices=_DTYPES, parse=_dtype)] = None
    max_context: Annotated[int | None, Option("The most tokens. By default 1024, or more if that is cheap.")] = None
    max_batch: Annotated[int | None, Option("Of a model that is called once. 8 by default.", least=1)] = None
    image_size: Annotated[
        tuple[int, int] | None,
        Option("Take only this size, as in 224 or 480x640.", "HxW", parse=_image_size, typed=str | None),
    ] = None
    max_seconds: Annotated[float | None, Option("The longest sound of a call. 60 by default.")] = None
    quantize: Annotated[str | None, Option("Linears, embeddings, experts.", choices=_QUANTIZATIONS)] = None
    group_size: Annotated[int | None, Option("For --quantize: 32 (the default), 64 or 128.")] = None
    bits: Annotated[
        dict[str, int | str] | None,
        Option(
            "For --quantize: another width, as in lm_head=8 or layers.0=float. Repeatable.",
            "MODULE=BITS",
            parse=_bits,
            typed=list[str] | None,
        ),
    ] = None
    calibration: Annotated[
        Path | None, Option("Your own text, to calibrate compressed weights or distill a draft head on.", "FILE")
    ] = None
    calibrate: Annotated[
        bool, Option("For --quantize and --palettize. Rounding to nearest is quicker, and loses more.")
    ] = True
    draft_head: Annotated[
        str,
        Option("auto (the checkpoint's own, if any), none, distill, or a drafter's id.", "SOURCE", parse=_draft_head),
    ] = AUTO
    distill_minutes: Annotated[float | None, Option("The most time for --draft-head distill. 20 by default.")] = None

    def __post_init__(self) -> None:
        if isinstance(self.calibration, bool):  # In Python, `calibration=False` says it in one word.
            object.__setattr__(self, "calibrate", self.calibration and self.calibrate)
            object.__setattr__(self, "calibration", None)
        super().__post_init__()
        if self.calibration and not self.calibrate:
            raise PomonaError("--calibration does not go with --no-calibrate.")
        if not self.quantize and self.bits:
            raise PomonaError("--bits needs --quantize.")
        if not self.quantize and self.group_size is not None:
            raise PomonaError("--group-size needs --quantize.")
        if self.distill_minutes is not None and self.draft_head != DISTILL:
            raise PomonaError("--distill-minutes needs --draft-head distill.")
        if self.distill_minutes is not None and not 0 < self.distill_minutes < math.inf:
            raise PomonaError(f"distill_minutes must be more than 0, not {self.distill_minutes}.")

    @property
    def drafter(self) -> str | None:
        """The id or folder that `draft_head` names, if it names one."""
        return None if self.draft_head in (AUTO, NONE, DISTILL) else self.draft_head

    def rule_out_draft_head(self, cause: str) -> None:
        """So that no time goes into a head that the file could not use."""
        if self.draft_head not in (AUTO, NONE):
            raise PomonaError(f"{cause} rules out --draft-head {self.draft_head}.")
        object.__setattr__(self, "draft_head", NONE)
