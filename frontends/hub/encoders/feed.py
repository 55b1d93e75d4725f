"""What one of a model's processors gives it: samples by name, and which of their sizes vary."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pomona.compile_specs.task import Setting
from pomona.compile_specs.tokenizer import Tokenizer
from pomona.frontends.hub.checkpoint import Processor

Inputs: TypeAlias = dict[str, Tensor]
Dims: TypeAlias = dict[str, dict[int, Any]]  # By input, and then by axis.


@dataclass(frozen=True)
class Feed:
    example: Inputs
    dynamic: Dims
    trials: dict[str, Inputs]  # By what they are.
    settings: dict[str, Setting] = field(default_factory=dict)  # What an app needs to make such inputs itself.
    tokenizer: Tokenizer | None = None
    labels: list[str] = field(default_factory=list)  # In place of the configuration's.


def tensors_of(given: Mapping[str, object], dtype: torch.dtype) -> Inputs:
    """A processor's output, with its floats as the model takes them."""
    tensors = {name: value.contiguous() for name, value in given.items() if isinstance(value, Tensor)}
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in tensors.items()}


def settings_of(processor: Processor | None) -> dict[str, Setting]:
    stored = json.loads(processor.to_json_string()) if processor else {}
    return {name: value for name, value in stored.items() if value is not None}
