import io
import shutil

import pytest
import torch
import transformers
from harness import assert_same, on_both

import pomona
from pomona.frontends.hub import export_pretrained
from pomona.tools.cli.app import main
from pomona.tools.flags.options import LoweringOptions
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


def test_it_stops_before_a_stop_string(cli, exported):
    line = "generate", exported[0], "-p", "the", "--max-tokens", 20, "--json"
    text = cli(*line, status=0).data["text"]
    stop = next(text[at : at + 2] for at in range(2, len(text)) if text[at : at + 2].isalpha())
    data = cli(*line, "--stop", "never", "--stop", stop, status=0).data
    assert (data["text"], data["stopped_by"]) == (text[: text.index(stop)], "stop string")


def test_chat_answers_each_line_however_it_was_saved(cli, exported, monkeypatch):
    def talk(data, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli("chat", exported[0], "--max-tokens", 2, *flags)

    chat = pomona.Chat(pomona.load(exported[0]))
    answers = [chat.send(text, max_tokens=2).text for text in ("a", "b")]
    for data in (b"a\nb", b"\xef\xbb\xbfa\r\n\r\nb\r\n", b"a\rb\r"):
        assert talk(data, "--json").data["messages"] == chat.messages
    shown = talk(b"a\nb\n")
    assert shown.out == "".join(printable(each) + "\n" for each in answers) and "reused" in shown.err
    talk(b"\xff\n").assert_refused("not UTF-8")


def test_a_seed_repeats_the_draws(cli, exported):
    line = "generate", exported[0], "-p", "the", "--temperature", 2, "--max-tokens", 10, "--json", "--seed"
    first, again, other = (cli(*line, seed, status=0).data["tokens"] for seed in (1, 1, 2))
    assert first == again != other


def test_inspect_shows_the_cache(cli, exported):
    shown = cli("inspect", exported[0], status=0).out
    assert "input_ids: int64[1, 1..48]" in shown and "key_cache: float32[1, 2, 48, 8]" in shown
    assert "text-generation, llama, a context of 48 tokens" in shown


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
    rewritten = make_partitioner(LoweringOptions(backend="coreml"), program).transform_for_pre_decomposition(program)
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
    cli("export", name, "--backend", backend, "--dtype", "float32", "-o", "m.pte", status=0)
    out = cli("generate", "m.pte", "--prompt", prompt, "--temperature", 0, "--max-tokens", 32, status=0).out
    assert out == tokenizer.decode(greedy(model, tokenizer, prompt, 32), skip_special_tokens=True) + "\n"
