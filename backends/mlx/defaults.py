"""The passes and the compile configuration that suit MLX."""

from executorch.exir import EdgeCompileConfig

from pomona.backends import passes


def get_default_passes() -> list[passes.RulePass]:
    """The passes that preprocess runs on each partition. They also fit `transform_passes=`."""
    return [
        passes.FuseRMSNormPass(),
        passes.CanonicalizePermutePass(),
        passes.CollapsePermutePass(),
        passes.CollapseViewCopyPass(),
        passes.CollapseDtypeConversionPass(),
        passes.RemoveNoOpsPass(),
        passes.CSEPass(),
    ]


def get_default_compile_config() -> EdgeCompileConfig:
    """Skips ExecuTorch's check of the edge graph, which saves time. The result is that of the bare call."""
    return EdgeCompileConfig(_check_ir_validity=False)


def fusions() -> list[passes.RulePass | passes.ProgramPass]:
    """What runs before decomposition, while the patterns are still whole."""
    return [
        passes.RemoveNoOpsPass(),
        passes.CSEPass(),
        passes.FuseRMSNormPass(),
        passes.FuseLayerNormPass(),
        passes.FuseAttentionPass(),
        passes.FuseGroupedHeadsPass(),
        passes.FuseRoPEPass(),
        passes.FuseSwiGLUPass(),
        passes.FuseSiblingLinearsPass(),
        passes.FoldBatchNormPass(),
    ]
