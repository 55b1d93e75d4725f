"""The flags that several commands share. Nothing here imports torch, so that `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer


def option(text: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _sampling(text: str, **settings: Any) -> Any:
    return option(text, panel="Sampling (by default the model's own)", **settings)


ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .pt2, an HLO or StableHLO file, or a Hugging Face id or folder.")
]
PteFile = Annotated[Path, typer.Argument(metavar="FILE", help="A .pte.")]
FileOrModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .pte, or a Hugging Face id or folder, which is exported once.")
]
SidecarDir = Annotated[Path | None, option("Where the sidecars are, if not beside the file.", metavar="DIR")]
Images = Annotated[list[str] | None, option("An image that goes before the first message. Repeatable.", metavar="FILE")]
System = Annotated[str | None, option("The system message.")]
Tolerance = Annotated[float | None, option("The error to allow. By default it follows eager's own rounding.", min=0)]


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[
        int | None, option("The most new tokens of an answer. By default the model's own limit, or 256.", min=1)
    ] = None
    stop: Annotated[list[str] | None, option("End the answer before this text. Repeatable.", metavar="TEXT")] = None
    schema: Annotated[Path | None, option("A JSON Schema that each answer has to satisfy.", metavar="FILE")] = None
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.", min=0)] = None
    top_k: Annotated[int | None, _sampling("Draw from this many tokens. 0 is all.", min=0)] = None
    top_p: Annotated[float | None, _sampling("Draw from the likeliest tokens that have this much probability.")] = None
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest's probability.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Above 1, tokens that have occurred get less likely.")] = None
    seed: Annotated[int | None, _sampling("Makes the draws repeatable.", min=0)] = None
    num_beams: Annotated[int | None, _sampling("The width of a beam search. 1 turns it off.", min=1)] = None
    speculate: Annotated[bool, option("Use speculative decoding where it saves time. The text stays the same.")] = True
    num_draft_tokens: Annotated[int | None, option("A fixed draft length. By default it adapts.", min=0)] = None
    draft: Annotated[Path | None, option("A smaller model that drafts the tokens.", metavar="MODEL")] = None
