import torch
from harness import check, on_both


@on_both
def test_each_run_of_equal_elements_gives_one(backend):
    calls = [(torch.tensor(each),) for each in ([[1.0, 1, 2], [2, 1, 3]], [[5.0] * 3] * 2)]
    check(backend, torch.unique_consecutive, *calls)
