import json
import os
import shlex
import sys
from pathlib import Path

import pytest


@pytest.fixture
def xcrun(tmp_path_factory, monkeypatch):
    """Puts the stand-in on PATH, with an empty cache. Calling this gives the options of each compile so far."""
    folder = tmp_path_factory.mktemp("xcrun")
    command = shlex.join([sys.executable, str(Path(__file__).with_name("stand_in_xcrun.py"))])
    (folder / "xcrun").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "xcrun").chmod(0o755)
    (folder / "log").touch()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_LOG", str(folder / "log"))
    monkeypatch.setenv("STAND_IN_CALLER", str(os.getpid()))
    monkeypatch.setenv("POMONA_CACHE_DIR", str(folder / "cache"))
    return lambda: [json.loads(line) for line in (folder / "log").read_text().splitlines()]
