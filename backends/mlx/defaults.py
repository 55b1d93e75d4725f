"""The fusions that suit MLX."""

from pomona.backends import passes


def fusions() -> list[passes.RulePass | passes.ProgramPass]:
    """What runs before decomposition. Constants are folded later, in each partition, once decomposed."""
    kinds = (passes.RemoveNoOpsPass, passes.CSEPass, *passes.FUSIONS)
    return [kind() for kind in kinds if kind is not passes.FoldConstantsPass]
