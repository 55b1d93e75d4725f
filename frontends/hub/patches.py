"""Every change that pomona makes to transformers or torch to trace a model, where neither offers a public way.

Each lasts for one call, and has a test that fails when the library changes what it relies on.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def _replaced(names: Mapping[ModuleType, Mapping[str, object]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, values in names.items():
            for name, value in values.items():
                if name in vars(module):
                    undo.callback(setattr, module, name, vars(module)[name])
                else:
                    undo.callback(delattr, module, name)
                setattr(module, name, value)
        yield


def _sources(model: nn.Module) -> set[ModuleType]:
    names = {type(each).__module__ for each in model.modules()}
    return {sys.modules[name] for name in names if name.startswith("transformers.")}


def kernels(model: nn.Module, ours: Mapping[str, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """Replace the functions of these names in the model's files. transformers' own hook takes only Hub kernels."""
    return _replaced({each: {name: ours[name] for name in ours.keys() & vars(each)} for each in _sources(model)})


class _LikeInt(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int | torch.SymInt)

    def __call__(cls, *args: Any) -> Any:
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args)


def symbolic_ints(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Models write `int(height)`, which gives the example's. In their files, it now leaves a symbolic size as it is."""
    files = (each for each in _sources(model) if each.__name__.startswith("transformers.models."))
    return _replaced({each: {"int": _LikeInt("int", (), {})} for each in files})


def always_interpolate(model: nn.Module) -> None:
    """A vision transformer skips that at the size that it was trained on, which the trace would then have to refuse.

    Interpolating changes nothing there, and transformers does so too when it believes that `torch.jit` is tracing.
    """
    for module in model.modules():
        if inspect.ismethod(own := getattr(module, "interpolate_pos_encoding", None)):
            setattr(module, own.__name__, _replaced({torch.jit: {"is_tracing": lambda: True}})(own))
