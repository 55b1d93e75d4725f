import math

import torch
from harness import check, on_both


@on_both
def test_logcumsumexp_takes_any_length_and_huge_terms(backend):
    huge = torch.tensor([[-math.inf, -math.inf, 1000, 1000, -1000], [0, math.inf, 1, math.inf, 2]])
    dynamic = [{1: torch.export.Dim("n", max=40)}]
    check(backend, lambda x: x.logcumsumexp(1), [torch.randn(2, 33)], [huge], dynamic=dynamic)
