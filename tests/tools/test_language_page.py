"""The examples of docs/language.md run."""

import io
import re
import shlex
from pathlib import Path

import pytest

from . import tiny_models

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = Path(__file__).parents[2] / "docs/language.md"


@pytest.mark.parametrize("model", ["tiny", pytest.param(NAME, marks=pytest.mark.slow)])
def test_the_examples_run(cli, monkeypatch, model):
    tiny_models.language_model("tiny", num_hidden_layers=1, max_position_embeddings=512)
    tiny_models.byte_tokenizer("tiny")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    names = {}
    for kind, code in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text().replace(NAME, model), re.DOTALL):
        if kind == "python":
            exec(code, names)
        else:
            assert all(cli(*shlex.split(line)[1:], status=0).out for line in code.splitlines())
    assert names["logits"].shape[:2] == (1, 1) and names["answer"].tokens
