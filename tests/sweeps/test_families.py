"""Each language model class in transformers, with images or without, gets the verdict that its sweep recorded."""

import random

import pytest

from . import families, image_families
from .verdicts import NOT_BUILT, WRONG

SWEEPS = {each.name: each for each in (families.SWEEP, image_families.SWEEP)}


def cases(name, sweep):
    """A seeded choice of one correct class is among the quick tests."""
    correct = sorted(each for each, (verdict, _) in sweep.recorded().items() if verdict in sweep.correct)
    quick = random.Random(0).choice(correct)
    return [pytest.param(name, each, marks=() if each == quick else pytest.mark.slow) for each in sweep.model_types]


@pytest.mark.parametrize(("name", "model_type"), [case for each in SWEEPS.items() for case in cases(*each)])
def test_a_class_gets_its_recorded_verdict(name, model_type):
    verdict, detail = SWEEPS[name].judge(model_type)
    assert verdict == SWEEPS[name].recorded()[model_type][0], detail


@pytest.mark.parametrize(("name", "share"), [("families", 0.8), ("image-families", 0.6)])
def test_the_record_has_every_class_with_none_wrong_and_most_correct(name, share):
    sweep = SWEEPS[name]
    counts = sweep.counts()
    assert list(sweep.recorded()) == sweep.model_types and not counts[WRONG]
    assert sum(counts[each] for each in sweep.correct) >= share * (counts.total() - counts[NOT_BUILT])


@pytest.mark.parametrize("name", SWEEPS)
def test_the_page_is_up_to_date(name):
    assert SWEEPS[name].page.read_text() == SWEEPS[name].markdown()
