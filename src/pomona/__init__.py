"""ExecuTorch delegates for Apple silicon. Names load on first use, so importing this is quick."""

import importlib
from typing import Any

from pomona.errors import PomonaError as PomonaError

__version__ = "0.4.0"

_HOMES = {
    "AOTCompileConfig": "compile_specs.options",
    "Chat": "tasks.chat",
    "CoreAIPartitioner": "backends.coreai",
    "DO_NOT_DELEGATE_TAG": "backends.fx.tags",
    "Generation": "tasks.generation",
    "MLXPartitioner": "backends.mlx",
    "Model": "runtime_bridge.model",
    "ToolCall": "tasks.structured",
    "coreai_sidecar_dir": "backends.coreai",
    "do_not_delegate": "backends.fx.tags",
    "embed": "tasks.embeddings",
    "explain": "tools.explain.explanation",
    "export": "tools.models.exporting",
    "generate": "tasks.generation",
    "import_hlo": "frontends.hlo",
    "import_jax": "frontends.hlo",
    "load": "runtime_bridge.model",
    "lower": "backends.lowering",
    "profile": "tools.profile.timing",
    "read_audio": "tasks.audio",
    "register_backends": "runtime_bridge.registry",
    "save": "runtime_bridge.saving",
    "stream": "tasks.generation",
    "transcribe": "tasks.transcription",
    "verify": "tools.verify.check",
}

__all__ = ["PomonaError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pomona' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"pomona.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
