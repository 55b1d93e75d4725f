"""Graph passes that never change a result, for ATen and edge graphs."""

from pomona.backends.fx.fused_ops import PLAIN_FORMS
from pomona.backends.passes.aten_to_dialect import AtenToDialectPass, DialectNodeSpec
from pomona.backends.passes.cleanup.casts import CollapseDtypeConversionPass
from pomona.backends.passes.cleanup.cse import CSEPass
from pomona.backends.passes.cleanup.no_ops import RemoveNoOpsPass
from pomona.backends.passes.cleanup.permutes import CanonicalizePermutePass, CollapsePermutePass
from pomona.backends.passes.cleanup.views import CollapseViewCopyPass, FuseViewCopyTransform
from pomona.backends.passes.engine import PassGroup, ProgramPass, Rule, RulePass, fuse, rule
from pomona.backends.passes.fusions.attention import FuseAttentionPass
from pomona.backends.passes.fusions.caches import FuseCachedAttentionPass
from pomona.backends.passes.fusions.delta_rule import FuseDeltaRulePass
from pomona.backends.passes.fusions.experts import FuseExpertsPass
from pomona.backends.passes.fusions.grouped_heads import FuseGroupedHeadsPass
from pomona.backends.passes.fusions.masks import TrimMasksPass
from pomona.backends.passes.fusions.norms import FuseLayerNormPass, FuseRMSNormPass
from pomona.backends.passes.fusions.rope import FuseRoPEPass
from pomona.backends.passes.fusions.swiglu import FuseSwiGLUPass
from pomona.backends.passes.rewriter import Rewriter
from pomona.backends.passes.weights.batch_norm import FoldBatchNormPass
from pomona.backends.passes.weights.folding import FoldConstantsPass
from pomona.backends.passes.weights.linears import FuseSiblingLinearsPass

# What pays on an edge graph, where decomposition has left chains of views, permutes and casts.
DEFAULT_PASSES = (
    FuseRMSNormPass,
    CanonicalizePermutePass,
    CollapsePermutePass,
    CollapseViewCopyPass,
    CollapseDtypeConversionPass,
    RemoveNoOpsPass,
    CSEPass,
)
# What pays before decomposition, while the patterns are whole.
FUSIONS = (
    FuseRMSNormPass,
    FuseLayerNormPass,
    FuseAttentionPass,
    FuseGroupedHeadsPass,
    FuseCachedAttentionPass,
    TrimMasksPass,
    FuseRoPEPass,
    FuseSwiGLUPass,
    FuseExpertsPass,
    FuseDeltaRulePass,
    FuseSiblingLinearsPass,
    FoldBatchNormPass,
    FoldConstantsPass,
)
