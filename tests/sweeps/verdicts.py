"""The driver of a sweep over transformers' model classes. It records a verdict for each, and writes a page of docs."""

import argparse
import itertools
import json
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import transformers

REFUSED, WRONG, NOT_BUILT = "Refused", "Incorrect", "Not testable at a small size"


@dataclass(frozen=True)
class Sweep:
    name: str  # Of its page in docs/, and of its verdicts in this folder.
    classes: Mapping[str, str]  # The class of each model type.
    judge: Callable  # From a model type to its verdict, and its traits or what went wrong.
    introduction: Callable  # From the count of each verdict to the page's title and first paragraphs.
    correct: tuple[str, ...]  # The verdicts that pass. Each verdict is the title of a section.
    traits: str  # The heading of their first column.

    @property
    def model_types(self):
        """Some classes have several, and the first stands for them."""
        first = {}
        for model_type, name in self.classes.items():
            first.setdefault(name, model_type)
        return list(first.values())

    @property
    def record(self):
        return Path(__file__).with_name(f"{self.name}.json")

    @property
    def page(self):
        return Path(__file__).parents[2] / f"docs/{self.name}.md"

    def recorded(self):
        return json.loads(self.record.read_text())

    def counts(self):
        return Counter(verdict for verdict, _ in self.recorded().values())

    def markdown(self):
        title, *paragraphs = self.introduction(self.counts())
        parts = [f"# {title}", *(textwrap.fill(each, 120) for each in paragraphs)]
        for section in (*self.correct, REFUSED, WRONG, NOT_BUILT):
            found = sorted((detail, name) for name, (verdict, detail) in self.recorded().items() if verdict == section)
            rows = [
                f"| {detail} | {', '.join(f'`{name}`' for _, name in group)} |"
                for detail, group in itertools.groupby(found, lambda row: row[0])
            ]
            head = f"| {self.traits if section in self.correct else 'Reason'} | Model types |\n| --- | --- |"
            parts += [f"## {section}", "\n".join([head, *rows])] if rows else []
        return "\n\n".join(parts) + "\n"

    def save(self, verdicts):
        lines = [f"{json.dumps(name)}: {json.dumps(verdicts[name])}" for name in self.model_types if name in verdicts]
        self.record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        self.page.write_text(self.markdown())

    def main(self, description):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("model_types", nargs="*", help="Judge only these again.")
        chosen = parser.parse_args().model_types or self.model_types
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        transformers.logging.disable_progress_bar()
        for model_type in chosen:
            verdict, detail = self.judge(model_type)
            self.save(self.recorded() | {model_type: (verdict, _brief(verdict, detail))})
            print(f"{model_type:28}{verdict:32}{detail}", flush=True)
        return self.counts()[WRONG] > 0


def _brief(verdict, detail):
    """A library's own message goes on for long, and can hold a path."""
    if verdict == NOT_BUILT:
        return "The shrunken model does not run in transformers, or is still too large."
    if verdict not in (REFUSED, WRONG):
        return detail
    brief = re.sub(r"^\w+(?= keeps no state)", "the model", re.split(r": |\. ", detail)[0].rstrip("."))
    return f"{brief[0].upper()}{brief[1:]}."
