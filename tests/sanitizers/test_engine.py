"""The generation engine under the sanitizers, with no Python in the process. It gives what it gives in Python."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import metal
import pytest
from harness import partitioner

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tasks.text import TextCodec
from pomona.tools.export import export

from ..frontends.hub.encoders.test_sentences import embedder
from ..tasks.test_transcription import noise
from ..test_cpp import built
from ..tools import tiny_models

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Its suppressions name .so files.")]

PROMPT, CHAT = [5, 6, 7, 8, 9, 10, 11] * 3, [{"role": "user", "content": "the fox, é"}]
ANSWERS = [
    ("generate", PROMPT, {"speculate": False, "max_tokens": 40}),
    ("generate", PROMPT, {"num_draft_tokens": 4, "max_tokens": 999}),
    ("generate", CHAT, {"top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 1}),
    ("generate", "the lazy dog", {"stop": ["e", "<end>"], "logprobs": 3, "logit_bias": {7: -2.0}}),
    ("generate", PROMPT[:9], {"num_beams": 3, "max_tokens": 8}),
    ("generate", [5, 999], {}),
]
REQUESTS = {
    "llama": [*ANSWERS, ("draft", PROMPT, {"num_draft_tokens": 3, "max_tokens": 20})],
    "mistral": ANSWERS,
    "mamba2": ANSWERS,
    "bart": ANSWERS[3:],
    "whisper": [("transcribe", noise(count), {}) for count in (100, 32000, 90001)],
    "embedder": [("embed", ["a b", "", "the of " * 40, *["b"] * 9], {})],
}
# The wheels' libraries are not instrumented, so the sanitizer sees neither their atomics nor their futures.
NOT_OURS = "".join(f"{kind}:{name}\n" for name in ("libmlx.so",) for kind in ("race", "mutex"))


def save(kind, folder):
    if kind in tiny_models.LANGUAGE_MODELS:
        tiny_models.language_model(folder, kind, num_hidden_layers=1, max_position_embeddings=64)
        tiny_models.byte_tokenizer(folder)
    elif kind == "bart":
        tiny_models.seq2seq(folder, kind, no_repeat_ngram_size=2, min_length=4, forced_bos_token_id=9, max_length=20)
    else:
        {"whisper": tiny_models.whisper, "embedder": embedder}[kind](folder)


def in_python(model, task, given, options):
    if task == "embed":
        return {"values": pytest.approx(pomona.embed(model, given).ravel().tolist(), abs=1e-5)}
    if task == "transcribe":
        return {"text": pomona.transcribe(model, given).text}
    try:
        answer = pomona.generate(model, given, draft=model if task == "draft" else None, **options)
    except pomona.PomonaError as error:
        return {"error": str(error)}
    return {"tokens": answer.tokens, "text": answer.text}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A file with its requests and the tokenizer's calls, and Python's results."""

    @functools.cache
    def make(kind):
        save(kind, folder := tmp_path_factory.mktemp(kind))
        path, calls = export(import_pretrained(folder), partitioner("mlx"), folder / "m.pte", check=False).file, []

        def record(self, *arguments, name, original):
            calls.append([[name, *arguments], result := original(self, *arguments)])
            return result

        with pytest.MonkeyPatch.context() as patch:
            for name in ("encode", "decode", "render"):
                patch.setattr(
                    TextCodec, name, functools.partialmethod(record, name=name, original=getattr(TextCodec, name))
                )
            model = pomona.load(path)
            expected = [in_python(model, *each) for each in REQUESTS[kind]]
        text = functools.partial(json.dumps, default=lambda array: array.tolist())
        requests = [
            {"task": task, "input": text(given), "options": text(options), "drafts": task == "draft"}
            for task, given, options in REQUESTS[kind]
        ]
        return json.dumps({"path": str(path), "calls": calls, "requests": requests}), expected

    return make


@functools.cache
def program(sanitizers):
    return built("tests/sanitizers", "run_engine", f"-DSANITIZERS={sanitizers}", name=sanitizers.partition(",")[0])


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_threads_share_an_engine_with_no_finding(recorded, sanitizers, kind, on_metal_path, tmp_path):
    given, expected = recorded(kind)
    Path(suppressions := tmp_path / "suppressions").write_text(NOT_OURS)
    settings = {**os.environ, metal.SWITCH: "1", "TSAN_OPTIONS": f"suppressions={suppressions}"}
    done = subprocess.run([program(sanitizers)], input=given, capture_output=True, text=True, env=settings, timeout=600)
    assert done.returncode == 0, [*re.findall("SUMMARY: .*", done.stderr), done.stderr[:9000]]
    results = [line.partition(" ")[::2] for line in done.stdout.split("\n")[:-1]]
    assert len(results) == 3 * len(expected)
    for number, result in results:
        wanted = expected[int(number)]
        assert {key: json.loads(result).get(key) for key in wanted} == wanted
