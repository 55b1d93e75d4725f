import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
import torch
from harness import export, lower

import pomona
from pomona.backends.mlx import PomonaMLX

from ..models import Layer, Stack, line_of

HOSTILE = "</script><img src=x onerror=alert(1)>[bold]\x1b[2J"


def test_equal_layers_make_one_row_and_nothing_is_converted(monkeypatch):
    monkeypatch.setattr(PomonaMLX, "convert", None)
    report = pomona.explain(export(Stack(30), [torch.randn(2, 32)]), pomona.MLXPartitioner(exclude="aten.tanh"))
    (group,) = report.refusals
    assert (group.operator, group.count, group.modules) == ("aten.tanh.default", 30, ["layers.*"])
    assert group.source.line == line_of(Layer.forward, "tanh") and "exclude" in group.remedy
    assert (report.operators, report.delegated, len(report.partitions)) == (90, 60, 31)
    assert len(str(report).splitlines()) < 25


def test_it_agrees_with_lowering_and_has_a_remedy_for_the_reason():
    exported = export(lambda x: (x.sin().double() * 0.1).float().cos(), [torch.randn(3)])
    report, lowered = pomona.explain(exported, pomona.CoreAIPartitioner()), lower("coreai", exported)
    assert len(report.partitions) == lowered.calls[0] == 2
    assert sum(group.count for group in report.refusals) == len(lowered.refusals)
    assert all("float32" in group.remedy for group in report.refusals)
    assert len(report.refusals) > 1 and str(report).count("Remedy") == 1  # They all come from one line.


def test_it_says_when_nothing_can_run_a_node():
    report = pomona.explain(export(torch.linalg.matrix_exp, [torch.randn(3, 3)]), pomona.MLXPartitioner())
    assert not report.refusals[0].has_fallback and "no portable kernel" in str(report)


@pytest.mark.slow
@pytest.mark.apple
def test_core_ml_is_explained_too(cli, stack):
    data = cli("explain", stack[1], "-b", "coreml", "--exclude", "aten.tanh.default", "--json", status=0).data
    assert len(data["partitions"]) == 3 and [group["count"] for group in data["refusals"]] == [2]


@pytest.fixture(scope="module")
def hostile():
    model = torch.nn.Sequential()
    model.add_module("first", Stack(14))
    model.add_module("second", Layer())
    exported = export(model, [torch.randn(2, 32)])
    for node in exported.graph.nodes:
        if "second" in str(node.meta.get("nn_module_stack")):
            node.meta["nn_module_stack"] = {"key": (HOSTILE, "Layer")}
    return pomona.explain(exported, pomona.MLXPartitioner(exclude=[HOSTILE]))


def test_names_stay_text_in_the_terminal(hostile):
    assert HOSTILE.replace("\x1b", "\\x1b") in str(hostile) and "\x1b" not in str(hostile)


# Appended to the page: it clicks as a user would, and leaves what it saw in the document.
VISIT = """<script>
const count = selector => document.querySelectorAll(selector).length;
const click = selector => document.querySelector(selector).dispatchEvent(new MouseEvent("click"));
const seen = {title: document.querySelector("h1").textContent, images: count("img"), closed: count(".box")};
click(".band.delegated");
Object.assign(seen, {opened: count(".box"), edges: count(".edge")});
click("#refusals button");
Object.assign(seen, {chosen: count(".box.outside.chosen"), details: document.querySelector("#selected").textContent});
const boxes = [...document.querySelectorAll(".box rect")].map(each => each.getBoundingClientRect());
seen.overlaps = boxes.filter((a, i) => boxes.slice(i + 1).some(
  b => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)).length;
seen.requests = performance.getEntriesByType("resource").length;
document.body.dataset.seen = encodeURIComponent(JSON.stringify(seen));
</script>"""


def test_the_page_works_in_a_browser(hostile, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    (tmp_path / "page.html").write_text(hostile.to_html(HOSTILE) + VISIT, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(unquote(re.search(r'data-seen="([^"]*)"', document)[1]))
    assert HOSTILE in seen.pop("details")
    # An input, an output, 42 delegated nodes, and 4 outside, where a linear is a permute and a product.
    counts = {"closed": 7, "opened": 48, "edges": 62, "chosen": 4, "overlaps": 0}
    assert seen == {"title": HOSTILE, "images": 0, "requests": 0, **counts}
