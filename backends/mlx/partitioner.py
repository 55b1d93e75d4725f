"""The partitioner for MLX."""

from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from pomona.backends import passes
from pomona.backends.mlx.ops.collectives import describe_groups
from pomona.backends.mlx.preprocess import SIDECAR_KEY, PomonaMLX
from pomona.backends.mlx.table import TABLE
from pomona.backends.partition.partitioner import DelegatePartitioner, flag
from pomona.backends.passes.rewriter import Derived


class MLXPartitioner(DelegatePartitioner):
    """Claims what MLX computes exactly. With `uses_sidecar`, the weights go to a .ptd beside the .pte."""

    backend = PomonaMLX
    backend_id = PomonaMLX.__name__
    table = TABLE

    def __init__(
        self,
        *,
        uses_sidecar: bool = False,
        take_over_constant_data: bool = True,
        take_over_mutable_buffer: bool = True,
        exclude: object = (),
    ) -> None:
        super().__init__(
            take_over_constant_data=take_over_constant_data,
            take_over_mutable_buffer=take_over_mutable_buffer,
            exclude=exclude,
        )
        self.uses_sidecar = flag("uses_sidecar", uses_sidecar)

    def fuse(self, program: ExportedProgram, derived: Derived | None = None) -> None:
        describe_groups(program)
        super().fuse(program, derived)

    def fusions(self) -> list[type[passes.RulePass | passes.ProgramPass]]:
        """Constants are folded later, in each partition, once decomposed."""
        return [kind for kind in passes.FUSIONS if kind is not passes.FoldConstantsPass]

    def compile_specs(self, program: ExportedProgram) -> list[CompileSpec]:
        return [CompileSpec(SIDECAR_KEY, b"1")] if self.uses_sidecar else []
