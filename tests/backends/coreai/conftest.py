import json

import pytest
from coreai_samples import stand_in_xcrun


@pytest.fixture
def xcrun(tmp_path_factory, monkeypatch):
    """Puts the stand-in on PATH, with an empty cache. Calling this gives the options of each compile so far."""
    folder = tmp_path_factory.mktemp("xcrun")
    for name, value in stand_in_xcrun(folder).items():
        monkeypatch.setenv(name, value)
    return lambda: [json.loads(line) for line in (folder / "log").read_text().splitlines()]
