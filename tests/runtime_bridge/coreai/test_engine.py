"""The engine's use of Core AI's runtime."""

import gc
from collections import Counter

import torch
from coreai_samples import FORMATS

import pomona


def test_a_call_leaves_no_output_behind():
    def arrays():
        gc.collect()
        return Counter(type(each).__name__ for each in gc.get_objects())["_NDArray"]

    model, ids = pomona.load(FORMATS / "coreai_v1.pte"), torch.tensor([4, 0])
    model(ids)
    before = arrays()
    for _ in range(100):
        model(ids)
    assert arrays() - before < 10
