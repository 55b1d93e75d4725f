"""The report of `make bench-device` survives a step that hangs or fails."""

import runpy
import sys
from pathlib import Path

import psutil

report = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/report.py"))
Step, write_report = report["Step"], report["write_report"]


def python(code):
    return [sys.executable, "-c", code]


def test_a_hang_loses_nothing_and_its_children_are_killed(tmp_path):
    path, pid = tmp_path / "report.md", tmp_path / "pid"
    steps = [
        Step("First", python("print('one' * 2)"), 60),
        Step("Hangs", ["sh", "-c", f"echo begun; sleep 600 & echo $! > '{pid}'; wait"], 2),
        Step("So far", python(f"print(open({str(path)!r}).read().upper())"), 60),
        Step("Last", python("print('never' * 2)"), 60, needs=tmp_path / "missing.pte"),
    ]
    assert not write_report(steps, path)
    text = path.read_text()
    for part in ("oneone", "```\nbegun", "Stopped at its time limit of 2 s", "missing.pte was not written"):
        assert part in text
    assert "UNFINISHED" in text and "ONEONE" in text and "nevernever" not in text
    child = int(pid.read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_steps_past_the_reports_own_time_are_skipped(tmp_path):
    steps = [Step("Slow", ["sleep", "600"], 600), Step("Late", ["true"], 600)]
    write_report(steps, tmp_path / "report.md", total_seconds=0.2)
    assert "the report's time is up" in (tmp_path / "report.md").read_text()


def test_every_benchmark_is_a_step():
    folder = Path(__file__).parents[1] / "benchmarks"
    scripts = {path for path in folder.rglob("*.py") if "__main__" in path.read_text() and path.parent.name != "device"}
    assert {step.command[1] for step in report["benchmark_steps"]()} == scripts - {folder / "report.py"}
