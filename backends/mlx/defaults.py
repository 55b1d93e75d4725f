"""The passes and the compile configuration that suit MLX."""

from executorch.exir import EdgeCompileConfig

from pomona.backends import passes


def get_default_passes() -> list[passes.RulePass]:
    """The passes that preprocess runs on each partition. They also fit `transform_passes=`."""
    return [kind() for kind in passes.DEFAULT_PASSES]


def get_default_compile_config() -> EdgeCompileConfig:
    """Skips ExecuTorch's check of the edge graph, which saves time. The result is that of the bare call."""
    return EdgeCompileConfig(_check_ir_validity=False)


def fusions() -> list[passes.RulePass | passes.ProgramPass]:
    """What runs before decomposition. Constants are folded later, in each partition, once decomposed."""
    kinds = (passes.RemoveNoOpsPass, passes.CSEPass, *passes.FUSIONS)
    return [kind() for kind in kinds if kind is not passes.FoldConstantsPass]
