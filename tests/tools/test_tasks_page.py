"""The examples of docs/tasks.md run, on tiny models of the same families."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers

from pomona.frontends.hub.pretrained import TASKS

from ..frontends.hub.encoders import test_encoders, test_sentences
from ..tasks.test_audio import write
from . import tiny_models

PAGE = (Path(__file__).parents[2] / "docs/tasks.md").read_text()
SHARED, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
FAMILIES = {"features": "dinov2", "classify": "resnet", "detect": "detr", "segment": "segformer"}
FAMILIES |= {"depth": "depth_anything", "clip": "clip", "letters": "wav2vec2"}
HEADS = {"rank": "SequenceClassification", "answer": "QuestionAnswering"}


def make(kind, folder):
    if kind in FAMILIES:
        test_encoders.saved(folder, FAMILIES[kind])
    if kind in HEADS:
        tiny_models.save(folder, getattr(transformers, f"AutoModelFor{HEADS[kind]}"), "bert", **tiny_models.SIZES)
    if kind in (*HEADS, "clip"):
        tokenizer = tiny_models.byte_tokenizer(folder, None)
        tokenizer.pad_token = "<pad>"
        tokenizer.save_pretrained(folder)
    if kind == "letters":
        (folder / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "A": 3}')
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    if kind == "translate":
        tiny_models.seq2seq(folder, "t5")
    if others := {"embed": test_sentences.embedder, "whisper": tiny_models.whisper}.get(kind):
        others(folder)


def test_every_task_is_listed():
    assert [task for task in TASKS if f"`{task}`" not in PAGE] == []


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES, ids=lambda code: re.search(r"(\w+)\.pte", code)[1])
def test_an_example_runs(cli, code):
    name, kind = re.search(r"export (\S+) .* (\w+)\.pte", code).groups()
    make(kind, Path(name))  # A folder comes before an id of the same name.
    test_encoders.pictures((60, 90))[0].save("photo.jpg")
    write("speech.wav", "pcm_s16le", 44100, "stereo")
    exec(SHARED, names := {})
    for line in code.splitlines():
        if line.startswith("!"):
            assert cli(*shlex.split(line)[1:], status=0).out.strip()
        else:
            exec(line, names)
    assert len(code.splitlines()) == 3 and isinstance(names["result"], str | float | torch.Tensor)
