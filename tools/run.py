"""Run one method of a .pte on inputs from files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Group, RenderableType

from pomona.runtime_bridge.model import Model
from pomona.tools import arrays
from pomona.tools.calling import call_flat, signature_of
from pomona.tools.reports import Report, plain, text


@dataclass(frozen=True)
class Outputs(Report):
    saved_to: Path | None
    tensors: dict[str, torch.Tensor] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The values are in it unless they were saved."""
        outputs = [
            {"name": name, "dtype": _dtype(tensor), "shape": list(tensor.shape)}
            | ({} if self.saved_to else {"values": tensor.tolist()})
            for name, tensor in self.tensors.items()
        ]
        return plain({"saved_to": self.saved_to, "outputs": outputs})

    def __rich__(self) -> RenderableType:
        parts = []
        for name, tensor in self.tensors.items():
            parts.append(text(f"{name}: {_dtype(tensor)}{list(tensor.shape)}", "bold"))
            if not self.saved_to:
                parts.append(text(np.array2string(arrays.to_numpy(tensor), threshold=200, floatmode="unique")))
        return Group(*parts, *[text(f"Wrote {self.saved_to}")] * bool(self.saved_to))


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _tensor(value: torch.Tensor | float) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def run(model: Model, method: str, inputs: Sequence[Path], output: Path | None) -> Outputs:
    signature = signature_of(model, method)
    values = call_flat(model, arrays.read_inputs(inputs, signature), method)
    named = zip(arrays.named_outputs(signature), values, strict=True)
    numbers = torch.Tensor | int | float
    tensors = {slot.name: _tensor(value) for slot, value in named if isinstance(value, numbers)}
    if output:
        arrays.write_outputs(output, tensors)
    return Outputs(output, tensors)
