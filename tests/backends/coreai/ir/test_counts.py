"""Sizes that come from the data stay in the delegate, also where they are 0."""

import torch
from harness import Rejected, check, on_both
from torch import randn, tensor

SOME, NONE = tensor([True, False, True, True]), torch.zeros(4, dtype=torch.bool)


def test_no_rows_give_eagers_results():
    def forward(x, first, second):
        a, b = x[first], x[second].exp()
        joined = torch.cat([a, b, a])
        places = first.nonzero()[:, 0]
        return joined, a.reshape(-1) + 1, b.sum(0), b.mean(0), b.T @ b, x.index_add(0, places, a), b[b[:, 0] > 1]

    masks = (SOME, ~SOME), (NONE, SOME), (SOME, NONE), (NONE, NONE.clone())
    check("coreai", forward, *[(randn(4, 3), *pair) for pair in masks])


def test_only_the_faults_of_real_rows_raise():
    def forward(x, ids, mask):
        return x[(ids * 1)[mask]].amax(0), x[ids[~mask]]

    x, ids = randn(3, 2), tensor([9, 0, 1, 2])
    fine = x, ids.roll(1).clamp(max=2), SOME
    check("coreai", forward, fine, Rejected((x, ids, SOME)), Rejected((x, ids * 0, NONE)))
    check("coreai", lambda x, ids, mask: x[ids[mask]], (x, ids, ~SOME), (x, ids, NONE))


@on_both
def test_the_best_few_of_any_number(backend):
    def forward(x):
        passed = x[x > 0]
        return passed.topk(torch.sym_min(passed.shape[0], 3)).values * 2, passed[:2], passed[1:].sum()

    check(backend, forward, *[(torch.arange(6.0) - shift,) for shift in (0, 4, 9)])
