"""The partitioner for Core AI."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends import passes
from pomona.backends.coreai.assets import aot, storage
from pomona.backends.coreai.int64 import narrowing
from pomona.backends.coreai.int64.unchosen import MaskUnchosenIntegersPass
from pomona.backends.coreai.ir import counts, scalars
from pomona.backends.coreai.neural_engine.obstacles import obstacle
from pomona.backends.coreai.preprocess import PomonaCoreAI
from pomona.backends.coreai.shapes import enumerations
from pomona.backends.coreai.table import TABLE
from pomona.backends.fx.nodes import val
from pomona.backends.fx.shapes import tensors_in
from pomona.backends.fx.sizes import to_expression
from pomona.backends.partition.partitioner import DelegatePartitioner, flag
from pomona.backends.partition.plan import Partitions, calls, is_scalar
from pomona.backends.passes.weights.linears import FuseSiblingLinearsTransposedPass
from pomona.backends.reasons import Kind, Reason
from pomona.compile_specs.options import (
    OPTIONS_KEY,
    AOTCompileConfig,
    AssetOptions,
    Compute,
    ComputeUnit,
    CoreAIOptions,
    deployment_version,
)
from pomona.errors import PomonaError

logger = logging.getLogger("pomona")


class CoreAIPartitioner(DelegatePartitioner):
    """Claims what Core AI computes exactly.

    `compute` is what the graph is shaped for: "gpu", "neural-engine" or "cpu". By default it follows
    `aot_compile_config`, and else is "gpu". `uses_sidecar` puts the assets beside the .pte, and
    `aot_compile_config` adds compiled bundles.
    `input_enumerations`, such as `[{1: [16, 64]}, None]`, lists sizes for the inputs' dynamic dimensions.
    """

    backend = PomonaCoreAI
    backend_id = PomonaCoreAI.__name__
    table = TABLE

    def __init__(
        self,
        *,
        compute: str | None = None,
        uses_sidecar: bool = False,
        aot_compile_config: AOTCompileConfig | None = None,
        min_deployment_version: int | str | None = None,
        input_enumerations: Sequence[Mapping[int, Sequence[int]] | None] | None = None,
        take_over_constant_data: bool = True,
        take_over_mutable_buffer: bool = True,
        exclude: object = (),
    ) -> None:
        super().__init__(
            take_over_constant_data=take_over_constant_data,
            take_over_mutable_buffer=take_over_mutable_buffer,
            exclude=exclude,
        )
        if not isinstance(aot_compile_config, AOTCompileConfig | None):
            raise PomonaError(f"aot_compile_config must be a pomona.AOTCompileConfig, not {aot_compile_config!r}.")
        version = deployment_version(min_deployment_version)
        if compute is None:
            is_preferred = aot_compile_config and aot_compile_config.preferred_compute == ComputeUnit.NEURAL_ENGINE
            compute = Compute.NEURAL_ENGINE if is_preferred else Compute.GPU
        self.compute = Compute.named(compute)
        self.options = AssetOptions(flag("uses_sidecar", uses_sidecar), aot_compile_config, version, self.compute)
        self.input_enumerations = enumerations.checked(input_enumerations)
        self.off_neural_engine_counts = Counter[str]()  # Of the last lowering: the operators for each reason.

    def check(self, exported: ExportedProgram) -> None:
        self.off_neural_engine_counts.clear()
        if self.options.aot:
            aot.find_xcrun()
        if self.options.uses_sidecar:
            storage.sidecar_folder()
        enumerations.by_symbol(exported, self.input_enumerations)

    def fusions(self) -> list[type[passes.RulePass | passes.ProgramPass]]:
        """Those that Core AI has a composite for. Joined linears are fewer kernels, which only the GPU gains from."""
        idle = passes.FuseSwiGLUPass, passes.FoldConstantsPass, passes.FuseSiblingLinearsPass
        joining = [FuseSiblingLinearsTransposedPass] if self.compute == Compute.GPU else []
        return [*(kind for kind in passes.FUSIONS if kind not in idle), *joining, MaskUnchosenIntegersPass]

    def review(self, program: ExportedProgram, partitions: Partitions, reasons: dict[Node, str]) -> dict[Node, str]:
        stored = narrowing.stored_bounds(program) if self.take_over_constant_data else {}
        crossing = {node: why for nodes in partitions for node, why in _crossing_numbers(nodes).items()}
        return crossing or narrowing.refusals(program, partitions, stored)

    def off_neural_engine(self, program: ExportedProgram, nodes: Iterable[Node]) -> dict[Node, str]:
        """Which of the claimed `nodes` would run elsewhere, and why. None, unless the Neural Engine is asked for."""
        if self.compute != Compute.NEURAL_ENGINE:
            return {}
        listed = enumerations.by_symbol(program, self.input_enumerations)
        return {node: why for node in nodes if not is_scalar(node) and (why := obstacle(node, listed))}

    def compile_specs(self, program: ExportedProgram) -> list[CompileSpec]:
        claimed = (node for node in calls(program.graph) if node.meta.get("delegation_tag"))
        if found := self.off_neural_engine(program, claimed):
            self.off_neural_engine_counts.update(map(str, found.values()))
            logger.warning(
                "%d operator(s) will not run on the Neural Engine. First: %s. pomona.explain() lists all.",
                len(found),
                next(iter(found.values())),
            )
        options = CoreAIOptions(self.options, enumerations.by_symbol(program, self.input_enumerations))
        return [CompileSpec(OPTIONS_KEY, options.to_bytes())]


def _crossing_numbers(nodes: list[Node]) -> dict[Node, str]:
    """The nodes that need a number which follows from no tensor of their partition, or a count from outside."""
    inside, refused = set(nodes), dict[Node, str]()
    given = {node: [val(source) for source in node.all_input_nodes if source not in inside] for node in nodes}
    known = scalars.known_from(size for tensor in tensors_in([*given.values()]) for size in tensor.shape)
    for node in nodes:
        known |= scalars.known_from(scalars.made_by(node, TABLE.sized_by_data))
        if counts.counts_in(given[node]):
            refused[node] = Reason(Kind.DATA_DEPENDENT, "its operand comes from outside Core AI, and may be empty")
        for source in filter(is_scalar, node.all_input_nodes):
            if scalars.refusal(val(source)) or not scalars.is_derivable(to_expression(val(source)), known):
                refused[node] = Reason(
                    Kind.DYNAMIC, "it needs a symbolic number that would have to cross Core AI's boundary"
                )
    return refused
