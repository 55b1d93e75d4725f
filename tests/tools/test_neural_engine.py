"""A language model for the Neural Engine, from `export` to `generate`, `bench` and `inspect`."""

import json
import re
from pathlib import Path

import tokenizers
import torch
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

import pomona

from . import tiny_models


def test_export_is_in_float16_by_default_and_says_what_runs_elsewhere(cli):
    tiny_models.language_model("model", num_hidden_layers=1, max_position_embeddings=16)
    done = cli("export", "model", "--compute", "neural-engine", "-o", "m.pte", status=0)
    assert pomona.load("m.pte").signature().outputs[0].dtype == "float16"
    assert re.search(r"Off the Neural Engine\s+lookups, masks and positions", done.out)
    assert "will not run on the Neural Engine" not in done.err


def test_sliding_windows_keep_no_layer_off_the_neural_engine(tmp_path):
    model = tiny_models.language_model(tmp_path, "mistral", num_hidden_layers=1, max_position_embeddings=40)
    report = pomona.export(tmp_path, tmp_path / "m.pte", compute="neural-engine")
    assert report.ok and [each.partition(",")[0] for each in report.off_neural_engine] == ["lookups"]
    prompt = torch.randint(2, 288, (1, 27))
    expected = model.generate(prompt, max_new_tokens=3, do_sample=False, eos_token_id=None)[0, 27:]
    assert pomona.generate(pomona.load(report.file), prompt[0], max_tokens=3).tokens == expected.tolist()


def test_export_picks_the_sizes_and_a_prompt_of_any_length_is_cut_to_them(cli):
    model = tiny_models.language_model("model", num_hidden_layers=1, max_position_embeddings=80)
    tokenizer = tiny_models.byte_tokenizer("model")
    done = cli("export", "model", "--compute", "neural-engine", "--dtype", "float32", "-o", "m.pte", status=0)
    assert "input_ids[1] in [1, 8, 64]" in done.out and "operators: the Neural Engine has no float32" in done.out
    loaded = pomona.load("m.pte")
    for length in (1, 7, 9, 75):
        prompt = torch.randint(2, 288, (1, length))
        expected = model.generate(prompt, max_new_tokens=3, do_sample=False, eos_token_id=None)[0, length:]
        assert pomona.generate(loaded, prompt[0], max_tokens=3).tokens == expected.tolist()

    # The runner hands Python each token as a string, which part of a character cannot be.
    texts = ("the quick brown fox jumps"[:end] for end in range(9, 25))
    text = next(each for each in texts if pomona.generate(loaded, each, max_tokens=1).text.isascii())
    runner = TextLLMRunner("m.pte", "model/tokenizer.json")
    runner.generate(text, GenerationConfig(echo=False, max_new_tokens=1, temperature=0), (pieces := []).append)
    assert pieces == [pomona.generate(loaded, text, max_tokens=1).text]

    cli("inspect", "m.pte", "--extract", "app", status=0)
    assert json.loads(Path("app/manifest.json").read_text())["forward"][0]["compute"] == "neural-engine"
    assert tokenizers.Tokenizer.from_file("app/tokenizer.json").encode("the fox").ids == tokenizer.encode("the fox")
    cli("inspect", "m.pte", "--extract", "model").assert_refused("exists, with other contents")
    cli("export", "model", "-b", "mlx", "--compute", "gpu", "-o", "x.pte").assert_refused("--compute does not apply")
    cli("export", "model", "-o", "x.pte").assert_refused("--backend")
