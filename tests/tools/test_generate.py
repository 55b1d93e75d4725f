import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from harness import assert_same, on_both

import pomona
from pomona.frontends.hub import export_pretrained
from pomona.tasks.generation import Sampling, generate_tokens
from pomona.tools.cli.app import main
from pomona.tools.flags import Backend, LoweringFlags
from pomona.tools.flags.partitioners import make_partitioner
from pomona.tools.reports import printable

from . import tiny_models


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A .pte whose model's folder is gone, and that model with its tokenizer."""
    folder, path = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("file") / "m.pte"
    model, tokenizer = tiny_models.language_model(folder, num_hidden_layers=1), tiny_models.byte_tokenizer(folder)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(folder), "--backend", "mlx", "--max-context", "48", "-o", str(path)])
    shutil.rmtree(folder)
    return path, model, tokenizer


def greedy(model, tokenizer, prompt, count, **options):
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_text_is_transformers(cli, exported, penalty):
    path, model, tokenizer = exported
    line = "generate", path, "-p", "the fox é", "--temperature", 0, "--max-tokens", 12, "--repetition-penalty", penalty
    tokens = greedy(model, tokenizer, "the fox é", 12, repetition_penalty=penalty)
    data, streamed = cli(*line, "--json", status=0).data, cli(*line, status=0)
    assert (data["tokens"], data["text"]) == (tokens, tokenizer.decode(tokens, skip_special_tokens=True))
    assert streamed.out == printable(data["text"]) + "\n" and "tokens/s" in streamed.err


def test_it_stops_at_the_end_of_the_context(cli, exported):
    data = cli("generate", exported[0], "-p", "the", "--no-chat", "--temperature", 0, "--json", status=0).data
    assert (data["prompt_tokens"] + len(data["tokens"]), data["stopped_by"]) == (48, "end of context")
    cli("generate", exported[0], "-p", "z" * 48).assert_refused("--max-context")


def test_it_stops_at_a_stop_token(exported):
    model = pomona.load(exported[0])
    tokens = list(generate_tokens(model, [5, 6, 7], 8))
    assert list(generate_tokens(model, [5, 6, 7], 8, stop_ids=[tokens[3]])) == tokens[: tokens.index(tokens[3]) + 1]


def test_a_seed_repeats_the_draws(cli, exported):
    line = "generate", exported[0], "-p", "the", "--temperature", 2, "--max-tokens", 10, "--json", "--seed"
    first, again, other = (cli(*line, seed, status=0).data["tokens"] for seed in (1, 1, 2))
    assert first == again != other


def test_inspect_shows_the_cache(cli, exported):
    shown = cli("inspect", exported[0], status=0).out
    assert "input_ids: int64[1, 1..48]" in shown and "key_cache: float32[1, 2, 48, 8]" in shown


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.6), (4, 0.8), (0, 1e-9)])
def test_draws_follow_transformers_distribution(top_k, top_p):
    logits = torch.tensor([[1.0, 2.5, -1.0, 2.0, 0.5, 1.5, -50.0]])
    scores = transformers.TopKLogitsWarper(top_k or 7)(None, logits / 1.5)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]
    sampling, random = Sampling(1.5, top_k, top_p), np.random.default_rng(0)
    counts = Counter(sampling.choose(logits[0].numpy(), [], random) for _ in range(4000))
    assert set(counts) == {token for token in range(7) if expected[token] > 1e-6}
    assert [counts[token] / 4000 for token in range(7)] == pytest.approx(expected.tolist(), abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["-b coreai --palettize 6", "-b mlx --dtype bfloat16 --quantize int4", "-b coreai --dtype float16 --quantize int8"],
)
def test_a_compressed_model_is_smaller_and_reports_its_loss(cli, tmp_path, flags):
    model = tiny_models.language_model(tmp_path / "model", num_hidden_layers=1, vocab_size=8192, hidden_size=128)
    tiny_models.byte_tokenizer(tmp_path / "model")
    report = cli("export", "model", "-o", "m.pte", *flags.split(), "--json", status=0).data
    assert report["size"] < 0.6 * 2 * model.num_parameters() and report["operators_outside"] == 0
    assert 0 < report["loss"]["relative_error"] < 0.5 and report["loss"]["perplexity"] > 1
    assert cli("generate", "m.pte", "-p", "the", "--max-tokens", 3, "--json", status=0).data["tokens"]


@pytest.mark.slow
@pytest.mark.apple
def test_a_language_model_lowers_to_core_ml(cli, tmp_path):
    model = tiny_models.language_model(tmp_path / "model", num_hidden_layers=1)
    assert cli("export", "model", "-b", "coreml", "-o", "m.pte", "--json", status=0).data["partitions"] == 1
    # Core ML runs only on Apple systems, so check what it is given.
    program, ids = export_pretrained("model"), torch.randint(2, 288, (1, 5))
    rewritten = make_partitioner(Backend.COREML, LoweringFlags(), program).transform_for_pre_decomposition(program)
    assert_same(rewritten.module()(ids, torch.arange(5)), model(ids).logits[:, -1:])


@pytest.mark.slow
def test_bench_gives_a_language_models_rates(cli, exported):
    (result,) = cli("bench", exported[0], "--runs", 2, "--json", status=0).data["results"]
    assert result["decode_tokens_per_second"] == pytest.approx(1000 / result["median_ms"])
    assert result["prefill_tokens_per_second"] > 0


@pytest.mark.slow
@on_both
def test_smollm2_gives_transformers_greedy_text(cli, backend):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    cli("export", name, "--backend", backend, "-o", "m.pte", status=0)
    out = cli("generate", "m.pte", "--prompt", prompt, "--temperature", 0, "--max-tokens", 32, status=0).out
    assert out == tokenizer.decode(greedy(model, tokenizer, prompt, 32), skip_special_tokens=True) + "\n"
