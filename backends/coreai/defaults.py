"""The passes and the compile configuration that suit Core AI."""

from executorch.exir import EdgeCompileConfig

from pomona.backends import passes


def get_default_passes() -> list[passes.RulePass]:
    """What preprocess runs on each partition, and `transform_passes=` takes. Core AI folds constants by itself."""
    return [kind() for kind in passes.DEFAULT_PASSES]


def get_default_compile_config() -> EdgeCompileConfig:
    """The bare call's result in less time, without ExecuTorch's check of the edge graph."""
    return EdgeCompileConfig(_check_ir_validity=False)


def fusions(may_rewrite_weights: bool) -> list[passes.RulePass | passes.ProgramPass]:
    """The patterns that Core AI has a composite for, found before decomposition takes them apart."""
    composites = [passes.FuseRMSNormPass(), passes.FuseLayerNormPass(), passes.FuseAttentionPass()]
    composites += [passes.FuseGroupedHeadsPass(), passes.FuseCachedAttentionPass(), passes.FuseRoPEPass()]
    return [
        passes.RemoveNoOpsPass(),
        passes.CSEPass(),
        *composites,
        *[passes.FoldBatchNormPass()] * may_rewrite_weights,
    ]
