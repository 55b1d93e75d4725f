"""The examples on the docs page."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "passes.md"


def test_the_examples_run_in_order_and_their_assertions_hold():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), str(PAGE), "exec"), {"__name__": "examples"})
