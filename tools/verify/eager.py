"""An exported program run by PyTorch, on state of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node


class Eager:
    """Takes and returns flat values. The program's own buffers are never written."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._signature = program, program.graph_signature
        self._stored = {**program.constants, **program.state_dict}
        self.buffers = {name: self._stored[name].detach().clone() for name in self._signature.buffers}

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        arguments = self._arguments(inputs)
        outputs = []
        with torch.no_grad():
            for spec, value in zip(self._signature.output_specs, self._run(arguments), strict=True):
                if spec.kind == OutputKind.BUFFER_MUTATION:
                    self.buffers[spec.target] = value.clone()
                elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                    arguments[[each.arg.name for each in self._signature.input_specs].index(spec.target)].copy_(value)
                elif spec.kind == OutputKind.USER_OUTPUT:
                    outputs.append(value)
        return outputs

    def values(self, inputs: Sequence[Any]) -> dict[Node, Any]:
        """What each node of a functional program holds in the next call. The state does not move."""
        interpreter = Interpreter(self._program.graph_module, garbage_collect_values=False)
        with torch.no_grad():
            interpreter.run(*self._arguments(inputs))
        return interpreter.env

    def _run(self, arguments: list[Any]) -> Sequence[Any]:
        return self._program.graph_module(*arguments)

    def _arguments(self, inputs: Sequence[Any]) -> list[Any]:
        given = iter(inputs)

        def value(spec: Any) -> Any:
            if spec.kind == InputKind.USER_INPUT:
                return next(given)
            if spec.kind == InputKind.TOKEN:
                return torch.tensor([])
            return (self.buffers if spec.kind == InputKind.BUFFER else self._stored)[spec.target]

        return [value(spec) for spec in self._signature.input_specs]


def copied(values: Sequence[Any]) -> list[Any]:
    """Dense copies, for a model that may write to its inputs."""
    dense = torch.contiguous_format
    return [each.detach().clone(memory_format=dense) if isinstance(each, torch.Tensor) else each for each in values]
