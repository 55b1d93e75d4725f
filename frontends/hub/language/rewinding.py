"""A recurrent model's method that takes its state back to any token of the draft that it has just verified.

`score` records the inputs of each recurrence, and `rewind` replays those that were accepted. That reads no weight.
"""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from pomona.compile_specs.task import MOST_SCORED, REWIND
from pomona.frontends.hub.language.cached import CachedLanguageModel
from pomona.frontends.hub.language.state import RECORDED, State


class _Rewind(nn.Module):
    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state

    def forward(self, cache_position: Tensor) -> Tensor:
        """The positions are those to keep, from the first of the last call of `score`. It returns the text's length."""
        cursor, end = self.state.cursor, cache_position[-1:].int() + 1
        steps = torch.arange(cache_position.shape[0], dtype=torch.int32)
        fits = (cache_position == steps + cursor.last_start) & (end <= cursor.length)
        torch.ops.aten._assert_async.msg(fits.all(), "cache_position has to be the start of the last call's.")
        for name in self.state.layers:
            self.state.layer(name).replay(steps)
        cursor.length.copy_(end)
        return end


@torch.no_grad()
def start_recording(module: nn.Module) -> dict[str, ExportedProgram]:
    """Have a recurrent model record its inputs, and return the method that replays them. Any other gets none."""
    if not (isinstance(module, CachedLanguageModel) and module.state.is_recurrent):
        return {}
    module.state.is_recording = True
    module.make_buffers()
    if not module.state.is_recording:
        return {}
    tokens = Dim("tokens", min=1, max=MOST_SCORED)
    return {REWIND: torch.export.export(_Rewind(module.state), (torch.arange(2),), dynamic_shapes=({0: tokens},))}


def stop_recording(program: ExportedProgram) -> None:
    """`score` has been made from `program`, which as `forward` would record for nothing."""
    buffers = program.graph_signature.inputs_to_buffers
    for node in program.graph.find_nodes(op="placeholder"):
        if RECORDED in buffers.get(node.name, ""):
            for write in list(node.users):
                program.graph.erase_node(write)
    program.graph_module.recompile()
