"""Running Core AI payloads. The native module opens one engine for each delegate."""

from pomona.runtime_bridge.coreai.engine import Engine, open_engine

__all__ = ["Engine", "open_engine"]
