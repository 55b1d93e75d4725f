"""The passes and the compile configuration that suit Core AI."""

from executorch.exir import EdgeCompileConfig

from pomona.backends import passes
from pomona.compile_specs.options import Compute


def get_default_passes() -> list[passes.RulePass]:
    """What preprocess runs on each partition, and `transform_passes=` takes. Core AI folds constants by itself."""
    return [kind() for kind in passes.DEFAULT_PASSES]


def get_default_compile_config() -> EdgeCompileConfig:
    """The bare call's result in less time, without ExecuTorch's check of the edge graph."""
    return EdgeCompileConfig(_check_ir_validity=False)


def fusions(may_rewrite_weights: bool, compute: Compute) -> list[passes.RulePass | passes.ProgramPass]:
    """The patterns that Core AI has a composite for, found before decomposition takes them apart."""
    found: list[passes.RulePass | passes.ProgramPass] = [passes.RemoveNoOpsPass(), passes.CSEPass()]
    found += [passes.FuseRMSNormPass(), passes.FuseLayerNormPass(), passes.FuseAttentionPass()]
    found += [passes.FuseGroupedHeadsPass(), passes.FuseCachedAttentionPass(), passes.FuseRoPEPass()]
    if may_rewrite_weights:
        found.append(passes.FoldBatchNormPass())
    if may_rewrite_weights and compute == Compute.GPU:  # Fewer kernels. The CPU runtime gains nothing from it.
        found.append(passes.FuseSiblingLinearsPass())
    return found
