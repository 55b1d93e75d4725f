"""The docs and examples say what the code does."""

import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower

import pomona
from pomona.runtime_bridge.registry import LINKED_VERSIONS, native

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert pomona.load("model.pte").assets == ["portable"]


def test_the_devtools_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/devtools.md").read_text(), re.DOTALL)[1], names := {})
    assert names["table"].set_index("event_name").op_types["DELEGATE_CALL"] == ["aten.linear.default"]


@pytest.mark.parametrize("kind", [pomona.MLXPartitioner, pomona.CoreAIPartitioner])
def test_the_inspector_tells_delegates_from_the_operators_between_them(tmp_path, kind):
    inspector = runpy.run_path(str(ROOT / "examples/devtools.py"))["profile"](
        kind(exclude=["aten.tanh.default"]), tmp_path
    )
    calls = [event for block in inspector.event_blocks for event in block.events if event.name.endswith("_CALL")]
    assert [event.name for event in calls] == ["DELEGATE_CALL", "OPERATOR_CALL", "DELEGATE_CALL"]
    assert calls[1].op_types == ["aten.tanh.default"] and all(event.perf_data.avg > 0 for event in calls)


def test_the_operator_page_is_current_and_a_custom_operator_reaches_both_delegates():
    # In one process of their own, because registering an operator changes the tables.
    script = (
        "import runpy\n"
        "table = runpy.run_path('docs/operator_table.py')\n"
        "assert table['page']() == table['PAGE'].read_text(), 'Run make docs.'\n"
        "runpy.run_path('examples/custom_operator.py', run_name='__main__')"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.count("equals eager, with 0 operators outside") == 2


def test_the_speed_chart_is_current():
    drawing = runpy.run_path(str(ROOT / "docs/speed_chart.py"))
    assert drawing["chart"]() == drawing["CHART"].read_text(), "Run make docs."


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Of the headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_messages_under_troubleshooting_are_in_the_source():
    folders = ("backends", "compile_specs", "frontends", "runtime_bridge", "tasks", "tools")
    files = [file for folder in folders for kind in ("py", "cpp", "h") for file in (ROOT / folder).rglob(f"*.{kind}")]
    # A string literal may go on in the next line.
    sources = [re.sub(r"""["']\s*\n\s*f?["']""", "", file.read_text()) for file in files]
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    patterns = [".{1,80}".join(map(re.escape, message.split("…"))) for message in messages]
    assert patterns and [each for each in patterns if not any(re.search(each, text) for text in sources)] == []


def test_the_linked_versions_are_pinned_and_checked(monkeypatch):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for name, version in LINKED_VERSIONS.items():
        for pins in (settings["project"]["dependencies"], settings["build-system"]["requires"]):
            assert {re.search(r"==([\d.]+)", pin)[1] for pin in pins if pin.startswith(name)} == {version}
    assert f'"swiftpm-{LINKED_VERSIONS["executorch"]}"' in (ROOT / "Package.swift").read_text()
    monkeypatch.setitem(LINKED_VERSIONS, "mlx", "0.1.0")
    with pytest.raises(pomona.PomonaError, match=r"built against mlx 0\.1\.0"):
        native.__wrapped__()


@pytest.mark.slow
def test_the_demo_ranks_alike_on_both_delegates(capsys):
    runpy.run_path(str(ROOT / "examples/semantic_search.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("1 partition(s), 0 operators outside") == 2
    assert max(map(float, re.findall(r"from eager (\S+)", printed))) < 1e-5


def test_the_example_of_several_methods_runs(tmp_path, monkeypatch):
    class Tally(torch.nn.Module):
        def step(self, x):
            return self.sum.add_(x) * 2

        def total(self):
            return self.sum

        def clear(self):
            self.sum.zero_()

    monkeypatch.chdir(tmp_path)
    names = {
        "torch": torch,
        "pomona": pomona,
        "to_edge_transform_and_lower": to_edge_transform_and_lower,
        "tally": Tally(),
    }
    names["tally"].register_buffer("sum", torch.ones(4))
    exec(
        re.search(r"## Several methods.*?```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1], names
    )
    assert names["model"].run("total").tolist() == [2] * 4
    assert names["model"].run("clear") is None
    assert not names["model"].run("total").any()


def test_the_nightly_workflow_runs_each_group_of_test_all_and_the_docs_list_it():
    groups = re.search(r"^GROUPS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    groups += ["mlx-paths", "swift"]
    assert f"group: [{', '.join(groups)}]" in (ROOT / ".github/workflows/nightly.yml").read_text()
    assert re.findall(r"^\| `make test-(?!all)(.*?)`", (ROOT / "docs/architecture.md").read_text(), re.M) == groups
