"""`pomona.lower`: from exported programs to the program that `pomona.save` writes."""

from collections.abc import Mapping
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from torch.export import ExportedProgram

from pomona.backends.partition import signatures
from pomona.backends.partition.backend import Progress, get_default_compile_config, in_our_words
from pomona.backends.partition.driver import Lowering
from pomona.backends.partition.partitioner import DelegatePartitioner
from pomona.backends.private.of_executorch import add_named_data, edge_program, forget_lowered
from pomona.errors import PomonaError


def lower(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    partitioner: DelegatePartitioner | Mapping[str, DelegatePartitioner],
    constant_methods: dict[str, Any] | None = None,
    *,
    progress: Progress | None = None,
) -> ExecutorchProgramManager:
    """Lower a program, or several by the names of their methods, and leave them as they were.

    `partitioner` serves every method, or is a dict with one for each. `constant_methods` maps the names of more methods
    to the values that they return. `progress` is called with each stage and its method, as in "Fusing forward".
    """
    exported = dict(program) if isinstance(program, Mapping) else {"forward": program}
    partitioners = partitioner if isinstance(partitioner, Mapping) else dict.fromkeys(exported, partitioner)
    _require_arguments(exported, partitioners, constant_methods or {})
    lowering, config = Lowering(exported, progress), get_default_compile_config()
    left = lowering.delegate(lowering.prepare(partitioners))
    lowering.announce(f"Emitting {', '.join(exported)}")
    with in_our_words("Emitting the program"):
        methods = {name: edge_program(each, config) for name, each in left.items()}
        for name, each in methods.items():
            signatures.require_dynamic(exported[name], each)
        edge = EdgeProgramManager(methods, constant_methods, config)
        add_named_data(edge, lowering.loose_signatures)
        result = edge.to_executorch()
    forget_lowered(edge)
    return result


def _require_arguments(exported: Mapping[str, object], partitioners: Mapping[str, object], constants: object) -> None:
    if not exported:
        raise PomonaError("lower() got no method to lower.")
    if not isinstance(constants, Mapping):
        raise PomonaError(f"constant_methods must be a dict, not {type(constants).__name__}.")
    for name, program in exported.items():
        if not isinstance(name, str) or not isinstance(program, ExportedProgram):
            raise PomonaError(
                "lower() takes the result of torch.export.export, or a dict of them by name, and "
                f"{name!r} is of type {type(program).__name__}."
            )
        if not isinstance(given := partitioners.get(name), DelegatePartitioner):
            raise PomonaError(
                f"lower() needs one MLXPartitioner() or CoreAIPartitioner() for {name!r}, not {type(given).__name__}. "
                "For other partitioners, or several in turn, call to_edge_transform_and_lower."
            )
        if name in constants:
            raise PomonaError(f"{name!r} names both a program and a constant method.")
