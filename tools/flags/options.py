"""The options of `export`, in Python and on the command line. Other commands take the parts that apply to them.

Each class's docstring is the heading of its flags in `--help`.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from pomona.compile_specs.options import AOTCompileConfig, Compute
from pomona.errors import PomonaError
from pomona.frontends.options import ImportOptions, Option, Options


class Backend(StrEnum):
    COREAI = "coreai"
    MLX = "mlx"
    COREML = "coreml"


_LACKS = {
    Backend.COREAI: (),
    Backend.MLX: ("compute", "min_deployment_version", "input_enumerations"),
    Backend.COREML: ("compute", "uses_sidecar", "input_enumerations"),
}


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ImportOptions):
    """Model"""

    palettize: Annotated[int | None, Option("Core AI's float16 palettes, with this many bits.", "BITS")] = None
    rank: Annotated[int | None, Option("The replica that will run an HLO program.", least=0)] = None
    plugin: Annotated[
        list[Path] | None, Option("A Python file to run first, for your operators and lowerings.", "FILE")
    ] = None

    @property
    def files(self) -> list[Path]:
        """Those that are read besides the model."""
        return [*(self.plugin or ()), *([self.calibration] if self.calibration else ())]


@dataclass(frozen=True, kw_only=True)
class LoweringOptions(ModelOptions):
    """Partitioner"""

    backend: Annotated[
        str | None,
        Option(
            "--compute implies coreai. coreml is for systems before OS 27.",
            flags=("--backend", "-b"),
            choices=tuple(Backend),
        ),
    ] = None
    compute: Annotated[
        str | None,
        Option("Core AI: what to shape the graph for. gpu by default.", choices=tuple(Compute), parse=Compute.named),
    ] = None
    exclude: Annotated[list[str] | None, Option("A module path or an operator to keep outside. Repeatable.")] = None
    uses_sidecar: Annotated[
        bool, Option("Put the weights or assets beside the .pte.", flags=("--uses-sidecar", "--sidecar"))
    ] = False
    take_over_constant_data: Annotated[bool, Option("Keep the weights in the delegate.")] = True
    take_over_mutable_buffer: Annotated[bool, Option("Keep the state in the delegate.")] = True
    min_deployment_version: Annotated[
        str | None, Option("The oldest OS: from 27 for Core AI, and as iOS counts for Core ML.", "N", parse=str)
    ] = None
    input_enumerations: Annotated[
        list[str] | None,
        Option("Core AI: the only sizes of a dimension, as in input_ids:1=16,64. Repeatable.", "SIZES"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backend and (unknown := self.flags_given(*_LACKS[self.target])):
            raise PomonaError(f"{unknown[0]} does not apply to --backend {self.backend}.")
        if self.backend == Backend.COREML:
            self.rule_out_draft_head("--backend coreml")
        if self.input_enumerations or self.compute == Compute.NEURAL_ENGINE:
            self.rule_out_draft_head("--input-enumerations" if self.input_enumerations else "--compute neural-engine")

    @property
    def target(self) -> Backend:
        """The backend that is named or implied."""
        if self.backend is None and self.compute is None:
            raise PomonaError(f"Missing option --backend: one of {', '.join(Backend)}.")
        return Backend(self.backend or Backend.COREAI)


@dataclass(frozen=True, kw_only=True)
class CompileOptions(Options):
    """Compiling ahead of time"""

    platform: Annotated[str | None, Option("macOS (the default), iOS, watchOS, visionOS or tvOS.")] = None
    preferred_compute: Annotated[str | None, Option("gpu, neural-engine or none (the default).")] = None
    architecture: Annotated[list[str] | None, Option("Such as h16c. Repeatable. All by default.")] = None
    expect_frequent_reshapes: Annotated[bool | None, Option("The shapes change often. On for dynamic shapes.")] = None
    keep_portable: Annotated[bool, Option("Keep the asset that runs on any chip.")] = True

    def compile_config(self) -> AOTCompileConfig:
        return AOTCompileConfig(
            self.platform, self.preferred_compute, self.architecture, self.expect_frequent_reshapes, self.keep_portable
        )


@dataclass(frozen=True, kw_only=True)
class ExportOptions(CompileOptions, LoweringOptions):
    """Export"""

    aot: Annotated[bool, Option("Add compiled bundles, on a Mac.", flags=("--aot",))] = False
    check: Annotated[bool, Option("Compare the file with eager before it is put in place.")] = True
    tolerance: Annotated[
        float | None, Option("The error to allow. By default it follows eager's own rounding.", least=0)
    ] = None
    speculate: Annotated[bool, Option("Give a language model the method that speculative decoding needs.")] = True
    tokens_per_call: Annotated[int, Option("Core AI: add a method that makes N tokens.", "N", least=1)] = 1
    shards: Annotated[int | None, Option("MLX: split a language model between N ranks.", "N", least=1)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target != Backend.COREAI and self.aot_config:
            raise PomonaError("Compiling ahead of time needs --backend coreai.")
        if self.shards and self.target != Backend.MLX:
            raise PomonaError("--shards needs --backend mlx, which alone has collectives.")
        if not self.speculate:
            self.rule_out_draft_head("--no-speculate")

    @property
    def aot_config(self) -> AOTCompileConfig | None:
        """Any option of the compiler implies `aot`."""
        return self.compile_config() if self.flags_given("aot", *vars(CompileOptions())) else None
