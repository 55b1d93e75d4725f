"""Whether one trace of a model can stand for pictures of several sizes."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


class _Steps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def takes_one_path(*calls: Callable[[], object]) -> bool:
    """Whether all the calls work, and run the same operators. If not, no one trace can stand for them."""
    found = set()
    for call in calls:
        try:
            with _Steps() as steps:
                call()
        except (ValueError, RuntimeError, AssertionError):
            return False
        found.add(tuple(steps.names))
    return len(found) == 1
