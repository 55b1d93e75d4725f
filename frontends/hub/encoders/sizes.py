"""Keep a picture's size open while a model is traced, where the model's own code would fix it for no need."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def always_interpolate(model: nn.Module) -> None:
    """A vision transformer skips that at the size that it was trained on, which the trace would then have to refuse.

    Interpolating changes nothing there, and transformers does so too for `torch.jit`.
    """
    for module in model.modules():
        if inspect.ismethod(own := getattr(module, "interpolate_pos_encoding", None)):
            setattr(module, own.__name__, mock.patch("torch.jit.is_tracing", lambda: True)(own))


class _LikeInt(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int | torch.SymInt)

    def __call__(cls, *args: Any) -> Any:
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args)


@contextlib.contextmanager
def symbolic_ints(model: nn.Module) -> Iterator[None]:
    """Models write `int(height)`, which gives the example's. In their files, it now leaves a symbolic size as it is."""
    files = {name for each in model.modules() if (name := type(each).__module__).startswith("transformers.models.")}
    with contextlib.ExitStack() as patches:
        for name in files:
            patches.enter_context(mock.patch.object(sys.modules[name], "int", _LikeInt("int", (), {}), create=True))
        yield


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
