import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from harness import assert_same, on_both, partitioner

import pomona
from pomona import PomonaError
from pomona.compile_specs.task import Task
from pomona.frontends.hub import import_pretrained
from pomona.tools.lowering import lower_to_file

KINDS = ["full", "sliding", "recurrent"]
ON_BOTH = ["mlx", pytest.param("coreai", marks=pytest.mark.slow)]
PROMPT = list(range(20, 90))


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_is_read_in_chunks_and_only_where_it_is_new(exported, kind):
    file = exported(kind)
    model = pomona.load(file.path)

    def reused(prompt, count=24):
        done = pomona.generate(model, prompt, max_tokens=count, speculate=False)
        assert done.tokens == file.greedy(prompt, count) and done.prompt_tokens == len(prompt)
        return done.reused_tokens

    first = pomona.generate(model, PROMPT, max_tokens=24, speculate=False)
    assert (first.reused_tokens, first.passes) == (0, 3 + (kind == "recurrent") + len(first.tokens) - 1)
    assert reused(PROMPT) == 69
    assert reused([*PROMPT, *first.tokens, 7], 2) == 70 + len(first.tokens) - 1
    assert reused([*PROMPT[:30], 7]) == (30 if kind == "full" else 0)


@pytest.mark.parametrize("backend", ON_BOTH)
@pytest.mark.parametrize("kind", KINDS)
def test_two_chats_each_read_only_their_new_tokens(exported, kind, backend):
    file = exported(kind, backend)
    model = pomona.load(file.path)
    chats = pomona.Chat(model), pomona.Chat(model, system="the dog")
    for turn, text in enumerate(["the fox", "over", "lazy"]):
        for chat in chats:
            history = chat.messages[:-1]
            done = chat.send(text, max_tokens=8)
            assert done.tokens == file.greedy(chat.messages[:-1], 8)
            assert chat.messages[-1] == done.message == {"role": "assistant", "content": done.text}
            assert not turn or done.reused_tokens >= len(file.tokenizer.apply_chat_template(history)["input_ids"])
        pomona.generate(model, [5, 6], max_tokens=2)


def test_core_ai_prefills_in_calls_of_one_length_and_pads_the_last(exported):
    file = exported("full", "coreai")
    for length, passes in ((3, 3), (20, 2), (32, 1), (70, 4), (250, 7 + 2), (253, 7 + 2)):
        prompt = (PROMPT * 4)[:length]
        done = pomona.generate(pomona.load(file.path), prompt, max_tokens=3, speculate=False)
        assert (done.tokens, done.passes) == (file.greedy(prompt, 3), passes + 2)


def test_a_chat_keeps_what_was_said_when_a_turn_fails_or_is_cut_short(exported):
    chat = pomona.Chat(pomona.load(exported().path))
    with pytest.raises(PomonaError, match="--max-context"):
        chat.send("z" * 300)
    assert chat.messages == []
    piece = next(chat.stream("the fox"))
    assert chat.messages == [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": piece}]
    assert chat.send("dog", max_tokens=4).tokens == exported().greedy(chat.messages[:-1], 4)


def test_a_stream_that_is_closed_gives_its_cache_to_the_next_answer(exported):
    model = pomona.load(exported().path)
    stream = pomona.stream(model, PROMPT)
    next(stream.steps)
    stream.close()
    assert stream.result is None and pomona.generate(model, PROMPT, max_tokens=1).reused_tokens == len(PROMPT) - 1
    with pytest.raises(PomonaError, match="closed before its end"):
        stream.finish()


def test_answers_on_several_threads_equal_those_on_one(exported):
    model, prompts = pomona.load(exported().path), [PROMPT[start:] for start in range(0, 60, 10)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda prompt: pomona.generate(model, prompt, max_tokens=16).tokens, prompts))
    assert answers == [exported().greedy(prompt, 16) for prompt in prompts]


def test_streams_that_overlap_give_the_text_of_generate(exported):
    model = pomona.load(exported().path)
    prompts, pieces = ("the fox", "a lazy dog"), ([], [])
    streams = [pomona.stream(model, prompt, max_tokens=20) for prompt in prompts]
    while not all(each.result for each in streams):
        for found, each in zip(pieces, streams, strict=True):
            found.append(next(each, ""))
    for prompt, found, each in zip(prompts, pieces, streams, strict=True):
        tokens = exported().greedy(exported().tokenizer.encode(prompt), 20)
        assert "".join(found) == each.result.text == exported().tokenizer.decode(tokens, skip_special_tokens=True)
        assert len(found) > 1 and each.result.text


def test_its_state_is_apart_from_the_models_and_ends_with_the_model(exported):
    model, ids = pomona.load(exported().path), torch.tensor([[9, 8, 7]])
    model(ids[:, :2], torch.arange(2))
    pomona.generate(model, PROMPT, max_tokens=1)
    assert_same(model(ids[:, 2:], torch.tensor([2])), exported().model(ids).logits[:, -1:])
    assert pomona.generate(model, PROMPT, max_tokens=3).tokens == exported().greedy(PROMPT, 3)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "has 0 tokens"),
        ([[1, 2]], {}, "flat list"),
        (b"bytes", {}, "must be text"),
        ([{"role": "user"}], {}, "a role and a content"),
        ([5, 288], {}, "288 is out of range"),
        ("a", {"max_tokens": 0}, "1 or more"),
        ("a", {"stop": ["b", ""]}, "not empty"),
        ("a", {"temperature": "hot"}, "must be a number"),
        ("a", {"top_p": 0}, "top_p must be above 0"),
        ("a", {"temperature": float("nan")}, "temperature must be 0 or more, not nan"),
        ("a", {"repetition_penalty": 1e-50}, "repetition_penalty must be from"),
        ("a", {"seed": -1}, "seed must be a whole number"),
        ("a", {"logit_bias": {288: 1}}, "Token 288 is out of range"),
        ("a", {"logit_bias": {"the": 1}}, "must be a token id"),
        ("a", {"num_beams": 2, "top_k": 3}, "does not sample"),
        ([2**70], {}, "token id .* is out of range"),
        ([-1], {}, "token id -1 is out of range"),
        ([{1: 2}], {}, "a role and a content"),
        ([{"role": "user", "content": 3}], {}, "must be text or a list of parts"),
        ([{"role": "user", "content": [{"type": "video"}]}], {}, "takes only text"),
        ("\udc80", {}, "not UTF-8"),
        ("a", {"beams": 2}, "no option 'beams'"),
    ],
)
def test_bad_input_says_why_and_spoils_nothing(exported, prompt, options, message):
    model = pomona.load(exported().path)
    with pytest.raises(PomonaError, match=message):
        pomona.generate(model, prompt, **options)
    assert pomona.generate(model, [5, 6], max_tokens=2).tokens == exported().greedy([5, 6], 2)


@pytest.mark.parametrize("name", ["mlx_v1_language.pte", "coreai_v2_language.pte"])
def test_a_file_of_0_2_still_generates(name):
    """The tokens are those that 0.2 gave."""
    chat = pomona.Chat(pomona.load(Path(__file__).parents[1] / "formats" / name))
    assert chat.send("the fox", max_tokens=8).tokens == [73, 137, 72, 72, 72, 72, 72, 72]


def test_files_with_the_first_task_descriptor_keep_their_rules_and_their_task():
    """The results are those that 0.3 gave."""
    paths = [Path(__file__).parents[1] / f"formats/task_v1_{name}.pte" for name in ("translation", "speech")]
    translator, whisper = map(pomona.load, paths)
    assert pomona.generate(translator, "the fox", max_tokens=10).tokens == [9, 184, 52, 184, 50, 184, 184, 2, 184, 1]
    heard = pomona.transcribe(whisper, torch.sin(torch.arange(50000.0) / 9) / 3)
    assert (heard, heard.language, heard.segments[3].start) == ("ccccccccccc hkkggggg", "de", 2.06)
    first, second = (Task.from_bytes(each.run("task").numpy().tobytes()) for each in (translator, whisper))
    assert (first.decoding.rules.forced_first, second.encoding.speech.task_id) == (9, 30)


@pytest.mark.parametrize("backend", ON_BOTH)
@pytest.mark.parametrize("kind", KINDS)
def test_executorchs_own_runner_runs_a_file(exported, kind, backend):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    file, text = exported(kind, backend), "the quick brown fox jumps over the lazy dog, " * 4
    pomona.register_backends()
    runner = TextLLMRunner(str(file.path), str(file.path.with_name("tokenizer.json")))
    tokens = file.greedy(file.tokenizer.encode(text), 3)
    for _ in range(2):
        pieces = []
        runner.generate(text, GenerationConfig(echo=False, max_new_tokens=3, temperature=0), pieces.append)
        assert "".join(pieces) == file.tokenizer.decode(tokens)
        runner.reset()


@pytest.mark.slow
@on_both
def test_three_turns_with_smollm2_give_transformers_greedy_text(tmp_path, backend):
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "m.pte"
    imported = import_pretrained(name, dtype=torch.float32)
    lower_to_file(imported.program, partitioner(backend), path, imported.constant_methods)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, chat, held = transformers.AutoTokenizer.from_pretrained(name), pomona.Chat(pomona.load(path)), 0
    for text in ("Name one fruit.", "What colour is it?", "Where does it grow?"):
        done = chat.send(text, max_tokens=20)
        inputs = tokenizer.apply_chat_template(chat.messages[:-1], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, done.prompt_tokens :]
        assert done.text == tokenizer.decode(ids, skip_special_tokens=True)
        assert done.reused_tokens in (held, held + 1)  # A pass that was queued ahead has read the stop token too.
        held = done.prompt_tokens + len(done.tokens) - 1  # The last one was chosen, and not yet read.
