"""The options of a Core AI delegate: typed, checked when they are made, and carried as a compile spec."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, TypeVar

from pomona.errors import PomonaError

OPTIONS_KEY = "pomona.coreai.options"
FIRST_VERSION = 27


class Platform(StrEnum):
    IOS = "iOS"
    MACOS = "macOS"
    WATCHOS = "watchOS"
    VISIONOS = "visionOS"
    TVOS = "tvOS"


class ComputeUnit(StrEnum):
    GPU = "gpu"
    NEURAL_ENGINE = "neural-engine"
    NONE = "none"


class Compute(StrEnum):
    """What a graph is shaped for, and what it is loaded on."""

    GPU = "gpu"
    NEURAL_ENGINE = "neural-engine"
    CPU = "cpu"

    @classmethod
    def named(cls, given: object) -> "Compute":
        return _choice(cls, "compute", given)


Choice = TypeVar("Choice", Platform, ComputeUnit, Compute)


def _choice(kind: type[Choice], name: str, given: Any) -> Choice:
    for each in kind:
        if isinstance(given, str) and given.lower().replace("_", "-") == each.lower():
            return each
    raise PomonaError(f"{name} must be one of {', '.join(kind)}, not {given!r}.")


def _architectures(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not names or not all(isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) for name in names):
        raise PomonaError(f'architectures takes names such as ["h13g", "h16c"], or None for all, not {given!r}.')
    return tuple(sorted({name.lower() for name in names}))


@dataclass(frozen=True)
class AOTCompileConfig:
    """Asks for one compiled `.aimodelc` bundle for each architecture. Letter case does not matter in a name.

    With no `platform` it is macOS, with no `preferred_compute` the compiler chooses, and with no `architectures`
    the compiler builds all that it knows. `expect_frequent_reshapes` is on for a model with dynamic shapes.
    """

    platform: Platform | str | None = None
    preferred_compute: ComputeUnit | str | None = None
    architectures: Iterable[str] | None = None
    expect_frequent_reshapes: bool | None = None
    keep_portable: bool = True

    def __post_init__(self) -> None:
        platform = Platform.MACOS if self.platform is None else self.platform
        compute = ComputeUnit.NONE if self.preferred_compute is None else self.preferred_compute
        object.__setattr__(self, "platform", _choice(Platform, "platform", platform))
        object.__setattr__(self, "preferred_compute", _choice(ComputeUnit, "preferred_compute", compute))
        object.__setattr__(self, "architectures", _architectures(self.architectures))
        for name, kind in (("expect_frequent_reshapes", bool | None), ("keep_portable", bool)):
            if not isinstance(getattr(self, name), kind):
                raise PomonaError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    def for_model(self, compute: Compute, is_dynamic: bool) -> "AOTCompileConfig":
        """With what was left open settled. A graph that is shaped for the Neural Engine is compiled for it."""
        follows = self.preferred_compute == ComputeUnit.NONE and compute == Compute.NEURAL_ENGINE
        reshapes = is_dynamic if self.expect_frequent_reshapes is None else self.expect_frequent_reshapes
        preferred = ComputeUnit.NEURAL_ENGINE if follows else self.preferred_compute
        return replace(self, preferred_compute=preferred, expect_frequent_reshapes=reshapes)


def deployment_version(given: Any) -> str:
    """27, "27" or "27.0" as "27.0". None is the first version that has Core AI."""
    text = str(FIRST_VERSION if given is None else given)
    found = re.fullmatch(r"([0-9]{1,3})(?:\.([0-9]{1,3}))?(?:\.([0-9]{1,3}))?", text)
    if not found:
        raise PomonaError(f'min_deployment_version must look like 27, "27" or "27.0", not {given!r}.')
    major, minor, patch = (int(part or 0) for part in found.groups())
    if major < FIRST_VERSION:
        raise PomonaError(
            f"min_deployment_version is {given}, but Core AI starts at OS {FIRST_VERSION}. For older systems use "
            "Core ML, through ExecuTorch's CoreMLPartitioner."
        )
    return f"{major}.{minor}" + (f".{patch}" if patch else "")


@dataclass(frozen=True)
class AssetOptions:
    """How an asset is built and stored. Partitions with equal options become functions of one asset."""

    uses_sidecar: bool = False
    aot: AOTCompileConfig | None = None
    min_deployment_version: str = deployment_version(None)
    compute: Compute = Compute.GPU


@dataclass(frozen=True)
class CoreAIOptions:
    asset: AssetOptions = AssetOptions()
    enumerations: dict[str, list[int]] = field(default_factory=dict)  # The listed values of each symbol.

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "CoreAIOptions":
        try:
            given = json.loads(data)
            aot = given["asset"]["aot"] and AOTCompileConfig(**given["asset"]["aot"])
            version = deployment_version(given["asset"]["min_deployment_version"])
            compute = Compute.named(given["asset"].get("compute", Compute.GPU))  # Stored files may lack it.
            return cls(AssetOptions(given["asset"]["uses_sidecar"], aot, version, compute), given["enumerations"])
        except (ValueError, TypeError, KeyError) as error:
            raise PomonaError(f"The Core AI compile spec is damaged: {error!r}.") from error
