"""Trace code that reads tensors' values in Python, by giving it the values that it read in an eager call.

That is only right where those values follow from the image's size. The trials on other images show whether they do.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_Result = TypeVar("_Result")
_READS = {"tolist", "item", "numpy", "__bool__", "__int__", "__index__", "__float__"}
_SIZED_BY_VALUES = {"nonzero", "unique", "unique_consecutive"}
_TAKES_SIZES = {"arange", "view", "reshape", "expand", "repeat", "zeros", "ones", "full", "interpolate", "linspace"}


class Replay:
    def __init__(self) -> None:
        self._read: dict[object, list[Any]] = {}  # By the line that read them.

    def __call__(self, function: Callable[[], _Result]) -> _Result:
        """Run it eagerly and record, or under torch.export replay the last recording."""
        is_tracing = torch.compiler.is_exporting()
        with _Mode(self._read if is_tracing else None) as mode:
            result = function()
        if not is_tracing:
            self._read = {line: [*values] for line, values in mode.read.items()}
        return result


class _Mode(TorchFunctionMode):
    def __init__(self, recorded: dict[object, list[Any]] | None) -> None:
        super().__init__()
        self.is_recording = recorded is None
        self.read = defaultdict(deque, {line: deque(values) for line, values in (recorded or {}).items()})

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__", "").startswith("torch."):
            caller = caller.f_back
        values = self.read[caller.f_code, caller.f_lineno, name]

        def known(read: Callable[[], Any]) -> Any:
            if self.is_recording:
                values.append(read())
                return values[-1]
            return values.popleft() if values else read()

        def as_number(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(as_number, value))
            if isinstance(value, slice):
                return slice(*map(as_number, (value.start, value.stop, value.step)))
            return known(value.item) if isinstance(value, Tensor) and value.ndim == 0 else value

        if name == "tolist" and self.is_recording:  # A traced tensor makes its list item by item.
            self.read[caller.f_code, caller.f_lineno, "item"] += args[0].flatten().tolist()
        if name in _READS or name in _SIZED_BY_VALUES:
            return known(lambda: func(*args, **kwargs))
        if name in _TAKES_SIZES:
            first = args[:1] if name in ("view", "reshape", "expand", "repeat", "interpolate") else ()
            args, kwargs = (*first, *as_number(args[len(first) :])), {k: as_number(v) for k, v in kwargs.items()}
        elif name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if name == "__getitem__" and len(index) == 1 and _is_mask(index[0]) and known(lambda: bool(index[0].all())):
                return args[0].flatten(0, index[0].ndim - 1)
            parts = [known(lambda x=x: x.nonzero().unbind(1)) if _is_mask(x) else [as_number(x)] for x in index]  # type: ignore[misc]
            args = (args[0], tuple(each for part in parts for each in part), *args[2:])
        elif name == "repeat_interleave" and any(isinstance(x, Tensor) for x in (*args[1:], kwargs.get("repeats"))):
            dim = kwargs.get("dim", args[2] if args[2:] else 0)
            kwargs = {**kwargs, "output_size": known(lambda: func(*args, **kwargs).shape[dim or 0])}
        elif name == "split" and len(args) > 1 and isinstance(args[1], list) and len(args[1]) == 1:
            return (args[0],)  # The one image's size may then differ from call to call.
        elif (
            name == "scaled_dot_product_attention"
            and "attn_mask" in kwargs
            and known(lambda: kwargs["attn_mask"] is None)
        ):
            kwargs["attn_mask"] = None  # transformers leaves out a mask that hides nothing, but not while tracing.
        return func(*args, **kwargs)


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim > 0
