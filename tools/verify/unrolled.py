"""Compare the method that makes several tokens with eager, one token at a time."""

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from pomona.compile_specs.task import UNROLLED
from pomona.runtime_bridge.model import Model
from pomona.tools.verify.check import Check
from pomona.tools.verify.oracle import Oracle


def check_unrolled(model: Model, forward: ExportedProgram, tolerance: float | None) -> Iterator[Check]:
    """Up to the first mismatch. Eager reads the tokens that the model chose, since rounding may tip a near tie."""
    first, oracle = forward.example_inputs[0][0][:, :1], Oracle(forward, tolerance)
    logits, drafts = model.run(UNROLLED, first, torch.tensor([0]))
    for position, token in enumerate(torch.cat([first, drafts], 1).split(1, 1)):
        oracle.expect([token, torch.tensor([position])])
        found = oracle.judge([logits[:, position : position + 1]])
        yield Check(
            f"{UNROLLED}: token {position + 1}", [[1, 1], [1]], found.error, found.ok, found.detail, found.allowed
        )
        if not found.ok:
            return
