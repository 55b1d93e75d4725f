"""The flags that several commands share. Nothing here imports torch, so that `--help` is quick."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from pomona.compile_specs.options import AOTCompileConfig, Compute
from pomona.errors import PomonaError

if TYPE_CHECKING:
    from pomona.tasks.generation import Options


class Backend(StrEnum):
    COREAI = "coreai"
    MLX = "mlx"
    COREML = "coreml"


class DType(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


class Quantization(StrEnum):
    INT3 = "int3"
    INT4 = "int4"
    INT5 = "int5"
    INT6 = "int6"
    INT8 = "int8"


def option(text: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _model(text: str, *names: str, **settings: Any) -> Any:
    return option(text, *names, panel="Model", **settings)


def _lowering(text: str, *names: str, **settings: Any) -> Any:
    return option(text, *names, panel="Partitioner", **settings)


def _sampling(text: str, **settings: Any) -> Any:
    return option(text, panel="Sampling (by default the model's own)", **settings)


def _aot(text: str, *names: str, **settings: Any) -> Any:
    return option(text, *names, panel="Compiling ahead of time", **settings)


ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .pt2, an HLO or StableHLO file, or a Hugging Face id or folder.")
]
PteFile = Annotated[Path, typer.Argument(metavar="FILE", help="A .pte.")]
BackendFlag = Annotated[
    Backend | None,
    option(
        "Needed, unless --compute implies coreai. coreml is for systems before OS 27.",
        "--backend",
        "-b",
        case_sensitive=False,
    ),
]
SidecarDir = Annotated[Path | None, option("Where the sidecars are, if not beside the file.", metavar="DIR")]
System = Annotated[str | None, option("The system message.")]
Tolerance = Annotated[float | None, option("The error to allow. By default it follows eager's own rounding.", min=0)]


@dataclass(frozen=True)
class ModelFlags:
    task: Annotated[str | None, _model("Another head than the model's own, such as feature-extraction.")] = None
    dtype: Annotated[DType | None, _model("By default the checkpoint's.", case_sensitive=False)] = None
    max_context: Annotated[int | None, _model("The most tokens. By default 1024, or more if that is cheap.", min=2)] = (
        None
    )
    max_batch: Annotated[int | None, _model("Of a model that is called once. 8 by default.", min=1)] = None
    image_size: Annotated[str | None, _model("Take only this size, as in 224 or 480x640.", metavar="HxW")] = None
    max_seconds: Annotated[float | None, _model("The longest sound of a call. 60 by default.", min=1)] = None
    quantize: Annotated[Quantization | None, _model("Linears, embeddings, experts.", case_sensitive=False)] = None
    group_size: Annotated[int | None, _model("For --quantize: 32 (the default), 64 or 128.")] = None
    bits: Annotated[
        list[str] | None,
        _model("For --quantize: another width, as in lm_head=8 or layers.0=float. Repeatable.", metavar="MODULE=BITS"),
    ] = None
    calibration: Annotated[
        Path | None, _model("Your own text, to calibrate compressed weights and measure their loss on.", metavar="FILE")
    ] = None
    calibrate: Annotated[
        bool, _model("For --quantize and --palettize. Rounding to nearest is quicker, and loses more.")
    ] = True
    palettize: Annotated[int | None, _model("Core AI's float16 palettes, with this many bits.", metavar="BITS")] = None
    rank: Annotated[int | None, _model("The replica that will run an HLO program.", min=0)] = None
    plugin: Annotated[
        list[Path] | None, _model("A Python file to run first, for your operators and lowerings.", metavar="FILE")
    ] = None

    @property
    def files(self) -> list[Path]:
        """Those that are read besides the model."""
        return [*(self.plugin or ()), *([self.calibration] if self.calibration else ())]


@dataclass(frozen=True)
class LoweringFlags:
    compute: Annotated[
        Compute | None, _lowering("Core AI: what to shape the graph for. gpu by default.", case_sensitive=False)
    ] = None
    exclude: Annotated[list[str] | None, _lowering("A module path or an operator to keep outside. Repeatable.")] = None
    uses_sidecar: Annotated[
        bool, _lowering("Put the weights or assets beside the .pte.", "--uses-sidecar", "--sidecar")
    ] = False
    take_over_constant_data: Annotated[bool, _lowering("Keep the weights in the delegate.")] = True
    take_over_mutable_buffer: Annotated[bool, _lowering("Keep the state in the delegate.")] = True
    min_deployment_version: Annotated[
        str | None, _lowering("The oldest OS: from 27 for Core AI, and as iOS counts for Core ML.", metavar="N")
    ] = None
    input_enumerations: Annotated[
        list[str] | None,
        _lowering("Core AI: the only sizes of a dimension, as in input_ids:1=16,64. Repeatable.", metavar="SIZES"),
    ] = None

    def backend(self, given: Backend | None) -> Backend:
        if given is None and self.compute is None:
            raise PomonaError(f"Missing option --backend: one of {', '.join(Backend)}.")
        return given or Backend.COREAI


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[int | None, option("The most new tokens of an answer. 256 by default.", min=1)] = None
    stop: Annotated[list[str] | None, option("End the answer before this text. Repeatable.", metavar="TEXT")] = None
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.", min=0)] = None
    top_k: Annotated[int | None, _sampling("Draw from this many tokens. 0 is all.", min=0)] = None
    top_p: Annotated[float | None, _sampling("Draw from the likeliest tokens that have this much probability.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Above 1, tokens that have occurred get less likely.")] = None
    seed: Annotated[int | None, _sampling("Makes the draws repeatable.", min=0)] = None
    speculate: Annotated[bool, option("Guess tokens ahead where that saves time. The text stays the same.")] = True
    draft: Annotated[Path | None, option("A smaller model that makes the guesses.", metavar="FILE")] = None

    def options(self) -> "Options":
        from pomona.tools.calling import open_file

        return cast("Options", {**vars(self), "draft": self.draft and open_file(self.draft, None)})


@dataclass(frozen=True)
class CompileFlags:
    platform: Annotated[str | None, _aot("macOS (the default), iOS, watchOS, visionOS or tvOS.")] = None
    preferred_compute: Annotated[str | None, _aot("gpu, neural-engine or none (the default).")] = None
    architecture: Annotated[list[str] | None, _aot("Such as h16c. Repeatable. All by default.")] = None
    expect_frequent_reshapes: Annotated[bool | None, _aot("The shapes change often. On for dynamic shapes.")] = None
    keep_portable: Annotated[bool, _aot("Keep the asset that runs on any chip.")] = True

    def config(self) -> AOTCompileConfig:
        return AOTCompileConfig(
            self.platform, self.preferred_compute, self.architecture, self.expect_frequent_reshapes, self.keep_portable
        )
