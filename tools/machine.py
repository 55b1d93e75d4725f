"""The chip, the system and the versions that a figure or a fault belongs to."""

import importlib.metadata
import os
import platform
from dataclasses import dataclass

import cpuinfo

import pomona

_PACKAGES = ("torch", "executorch", "mlx", "coreai-torch", "coreai-core", "coremltools")


@dataclass(frozen=True)
class Machine:
    chip: str
    cores: int | None
    system: str
    versions: dict[str, str]

    @classmethod
    def here(cls) -> "Machine":
        mac = platform.mac_ver()[0]
        system = f"macOS {mac}" if mac else f"{platform.system()} {platform.release()}"
        versions = {"pomona": pomona.__version__, "python": platform.python_version()} | {
            name: importlib.metadata.version(name) for name in _PACKAGES
        }
        return cls(cpuinfo.get_cpu_info().get("brand_raw", platform.machine()), os.cpu_count(), system, versions)

    @property
    def facts(self) -> dict[str, object]:
        return {
            "Machine": f"{self.chip}, {self.cores} cores, {self.system}",
            "Versions": ", ".join(f"{name} {version}" for name, version in self.versions.items()),
        }
