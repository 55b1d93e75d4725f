"""A language model's method that makes several tokens in one call, for a device on which each call costs a wait."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from pomona.compile_specs.task import MOST_UNROLLED, Decoding
from pomona.errors import PomonaError


class _Unrolled(nn.Module):
    def __init__(self, step: nn.Module, count: int) -> None:
        super().__init__()
        self.step, self.count = step, count

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> tuple[Tensor, Tensor]:
        rows, drafts = [self.step(input_ids, cache_position)], []
        for later in range(1, self.count):
            drafts.append(rows[-1].argmax(-1))
            rows.append(self.step(drafts[-1], cache_position[-1:] + later))
        return torch.cat(rows, 1), torch.cat(drafts, 1)


def unrolled_program(program: ExportedProgram, decoding: Decoding | None, count: int) -> ExportedProgram:
    """`program` so many times, on the same weights and state. Each step reads the likeliest token of the last.

    It is no loop, because Core AI's does not compile for a GPU. Its length is dynamic only so that one function serves
    for any length of the cache.
    """
    if decoding is None:
        raise PomonaError("Only a causal language model makes several tokens in a call.")
    if decoding.is_recurrent:
        raise PomonaError("A recurrent model cannot take back tokens, so it makes only one in a call.")
    most = min(MOST_UNROLLED, decoding.chunk - 1)
    if not isinstance(count, int) or not 2 <= count <= most:
        raise PomonaError(f"A call of this model can make from 1 to {most} tokens, not {count!r}.")
    length, example = Dim("tokens", min=1, max=2), [each[..., :2].clone() for each in program.example_inputs[0]]
    with torch.no_grad():
        module = _Unrolled(program.module(check_guards=False), count)
        return torch.export.export(module, tuple(example), dynamic_shapes=({1: length}, {0: length}))
