"""Running Core AI payloads. The native module opens one engine for each delegate."""

from pomona.runtime_bridge.coreai.engine import Engine, copy_state, open_engine

__all__ = ["Engine", "copy_state", "open_engine"]
