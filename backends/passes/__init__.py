"""Graph passes that never change a result, for ATen and edge graphs."""

from pomona.backends.passes.casts import CollapseDtypeConversionPass
from pomona.backends.passes.cse import CSEPass
from pomona.backends.passes.dialect import AtenToDialectPass, DialectNodeSpec
from pomona.backends.passes.engine import PassGroup, ProgramPass, Rule, RulePass, fuse, rule
from pomona.backends.passes.fused_ops import PLAIN_FORMS
from pomona.backends.passes.no_ops import RemoveNoOpsPass
from pomona.backends.passes.norms import FuseLayerNormPass, FuseRMSNormPass
from pomona.backends.passes.permutes import CanonicalizePermutePass, CollapsePermutePass
from pomona.backends.passes.rewriter import Rewriter
from pomona.backends.passes.views import CollapseViewCopyPass, FuseViewCopyTransform

__all__ = [
    "PLAIN_FORMS",
    "AtenToDialectPass",
    "CSEPass",
    "CanonicalizePermutePass",
    "CollapseDtypeConversionPass",
    "CollapsePermutePass",
    "CollapseViewCopyPass",
    "DialectNodeSpec",
    "FuseLayerNormPass",
    "FuseRMSNormPass",
    "FuseViewCopyTransform",
    "PassGroup",
    "ProgramPass",
    "RemoveNoOpsPass",
    "Rewriter",
    "Rule",
    "RulePass",
    "fuse",
    "rule",
]
