"""The tutorials run as they are written."""

import io
import re
import shlex
from pathlib import Path

import pytest
from coreai_samples import stand_in_xcrun

from . import tiny_models

DOCS = Path(__file__).parents[2] / "docs"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def follow(cli, steps, skip=None):
    """Runs a page's Python and commands in order. Returns its variables, and the outputs of each command."""
    names, printed = {}, {}
    for kind, code in steps:
        if kind == "python":
            exec(code, names)
        for _, command, *arguments in map(shlex.split, code.splitlines() if kind == "sh" else []):
            if command != skip:
                printed.setdefault(command, []).append(cli(command, *arguments, status=0).out)
    return names, printed


@pytest.mark.parametrize("skip", ["bench", pytest.param(None, marks=pytest.mark.slow)], ids=["no_bench", "whole"])
def test_a_pytorch_model_is_lowered_compiled_and_timed(cli, monkeypatch, tmp_path_factory, skip):
    for name, value in stand_in_xcrun(tmp_path_factory.mktemp("xcrun")).items():
        monkeypatch.setenv(name, value)
    names, printed = follow(cli, blocks("tutorial-pytorch.md"), skip)
    explanation = names["pomona"].explain(names["exported"], names["pomona"].CoreAIPartitioner())
    assert len(explanation.partitions) == 1 and not explanation.refusals
    assert {path.suffix for path in Path("assets").iterdir()} >= {".aimodel", ".aimodelc"}
    if not skip:
        of_file, of_backends = printed["bench"]
        assert "First load" in of_file and "Core AI" in of_backends and "MLX" in of_backends


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        ("tiny", "mlx"),
        pytest.param("tiny", "coreai", marks=pytest.mark.slow),
        pytest.param(CHAT_MODEL, "mlx", marks=pytest.mark.slow),
    ],
)
def test_a_chat_model_is_exported_and_answers(cli, monkeypatch, model, backend):
    tiny_models.language_model("tiny", num_hidden_layers=1, max_position_embeddings=512)
    tiny_models.byte_tokenizer("tiny")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    steps = [
        (kind, code.replace(f"{CHAT_MODEL} --backend mlx", f"{model} --backend {backend}"))
        for kind, code in blocks("tutorial-chat.md")
    ]
    names, printed = follow(cli, steps)
    plain, quantized = printed["export"]
    assert "matches eager" in plain and "perplexity" in quantized.lower()
    assert printed["generate"][0].strip() and printed["chat"][0].strip()
    assert 0 < names["answer"].reused_tokens < names["answer"].prompt_tokens


def test_the_chat_tutorial_shows_the_swift_code_of_the_manual():
    (shown,) = [block for block in blocks("tutorial-chat.md") if block[0] == "swift"]
    assert shown in blocks("swift.md")
