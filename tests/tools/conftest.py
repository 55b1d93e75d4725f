import json
from dataclasses import dataclass

import pytest
import torch
from torch.export import Dim

from pomona.tools.cli.app import main

from .models import Stack


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)

    def assert_refused(self, message):
        assert (self.status, self.out) == (2, ""), self.err
        assert message in self.err and self.err.count("error: ") == 1
        assert "Traceback" not in self.err and "--verbose shows" not in self.err


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments, status=None):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        outcome = Outcome(ended.value.code, *capfd.readouterr())
        assert status in (None, outcome.status), outcome
        return outcome

    return run


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """A module, and its .pt2 with a batch of 1 to 5."""
    torch.manual_seed(0)
    module, path = Stack(2).eval(), tmp_path_factory.mktemp("a folder") / "My Model.PT2"
    exported = torch.export.export(module, (torch.randn(3, 32),), dynamic_shapes=({0: Dim("b", min=1, max=5)},))
    with path.open("wb") as file:
        torch.export.save(exported, file)
    return module, path
