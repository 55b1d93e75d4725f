"""The fusions that suit Core AI."""

from pomona.backends import passes
from pomona.backends.coreai.int64.unchosen import MaskUnchosenIntegersPass
from pomona.compile_specs.options import Compute


def fusions(may_rewrite_weights: bool, compute: Compute) -> list[passes.RulePass | passes.ProgramPass]:
    """The patterns that Core AI has a composite for, found before decomposition takes them apart."""
    found: list[passes.RulePass | passes.ProgramPass] = [passes.RemoveNoOpsPass(), passes.CSEPass()]
    found += [passes.FuseRMSNormPass(), passes.FuseLayerNormPass(), passes.FuseAttentionPass()]
    found += [passes.FuseGroupedHeadsPass(), passes.FuseCachedAttentionPass(), passes.FuseRoPEPass()]
    found += [passes.FuseExpertsPass(), passes.FuseDeltaRulePass(), MaskUnchosenIntegersPass()]
    if may_rewrite_weights:
        found.append(passes.FoldBatchNormPass())
    if may_rewrite_weights and compute == Compute.GPU:  # Fewer kernels. The CPU runtime gains nothing from it.
        found.append(passes.FuseSiblingLinearsPass())
    return found
