"""Every causal language model class in transformers does as docs/families.md says."""

import re

import pytest

from . import families


def documented():
    """The title of the section that each model type is in."""
    sections = re.split(r"^## ", families.PAGE.read_text(), flags=re.MULTILINE)[1:]
    return {name: each.partition("\n")[0] for each in sections for name in re.findall(r"`([\w.-]+)`", each)}


def test_the_page_has_every_class_with_none_wrong_and_most_whole():
    titles = list(documented().values())
    assert documented().keys() == set(families.CLASSES.values()) and families.TITLES[families.WRONG] not in titles
    built = len(titles) - sum(titles.count(families.TITLES[each]) for each in (families.NOT_BUILT, families.WAITING))
    assert titles.count(families.TITLES[families.WHOLE]) >= 0.8 * built


@pytest.mark.slow
@pytest.mark.parametrize("family", families.CLASSES.values())
def test_a_family_does_as_the_page_says(family):
    verdict, detail = families.judge(family)
    assert families.TITLES[verdict] == documented()[family], detail
