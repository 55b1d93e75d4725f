"""Tokens become the right text, and messages the right tokens."""

import json
import random

import pytest
import transformers

import pomona
from pomona.frontends.hub.checkpoint import read_tokenizer
from pomona.frontends.hub.generation.templates import end_of_turn, response_markers

from ..tools import tiny_models
from .reciting import TURNS, Reciter, sentencepiece

QUESTION = [{"role": "user", "content": "Any news?"}]
WORDS = "▁Once", "▁upon", "▁a", "▁time", "Rain", "musing", "[END]"
PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
CHANNELS = "<|start|>", "<|end|>", "<|channel|>", "<|message|>"


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    template = TURNS.replace("{% endif %}", "{% if messages[-1].content == 'Think.' %}<think>\n{% endif %}{% endif %}")
    tokenizer = sentencepiece(*WORDS, special=["<|mark|>"], added=["<think>", "</think>"], template=template)
    return Reciter(tmp_path_factory.mktemp("reciter"), tokenizer, eos_token_id=tokenizer.convert_tokens_to_ids("[END]"))


def spelled(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def test_a_continuation_keeps_its_first_space_and_a_message_has_none(reciter):
    for prompt in ("Once upon", reciter.tokenizer.encode("Once upon")):
        assert pomona.generate(reciter.saying("▁a", "▁time"), prompt).text == " a time"
    assert pomona.generate(reciter.saying(*spelled("世"), "▁a"), "世界").text == "世 a"
    assert pomona.generate(reciter.saying("▁a", "▁time"), QUESTION).text == "a time"
    assert pomona.generate(reciter.saying("▁a", "▁time"), [1]).text == "a time"


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ([*spelled("é"), "<0xE2>", "▁a"], "é\ufffd a"),
        (["<0x0A>", "<0xF0>", "▁a"], "\n\ufffd a"),
        (["▁a", "<0xF0>", "<0x9F>"], " a\ufffd\ufffd"),
        ([*spelled("🍎\0世"), "▁", "▁a"], "🍎\0世  a"),
        (["▁a", "<|mark|>", "▁time", "[END]", "▁a"], " a time"),
    ],
)
def test_bytes_special_tokens_and_stop_tokens(reciter, tokens, text):
    assert "".join(pomona.stream(reciter.saying(*tokens), "Once")) == text


@pytest.mark.parametrize(
    ("stop", "text"), [("<|mark|>", " a"), ("a<|mark|> t", " "), ("a time", " "), ("mark", None), ("<|mark|> a", None)]
)
def test_a_stop_string_may_hold_a_special_token(reciter, stop, text):
    answer = pomona.generate(reciter.saying("▁a", "<|mark|>", "▁time"), "Once", stop=stop)
    assert (answer.text, answer.stopped_by) == ((text, "stop string") if text else (" a time", "stop token"))


def test_an_answer_ends_at_the_tokenizers_end_token_and_at_the_end_of_its_turn(reciter):
    for end in ("</s>", "<|done|>", "[END]"):
        answer = pomona.generate(reciter.saying("Rain", end, "▁a"), QUESTION)
        assert (answer.text, len(answer.tokens), answer.stopped_by) == ("Rain", 2, "stop token")


def test_reasoning_is_apart_from_the_answer(reciter):
    thought = ["<0x0A>", "musing", "▁a", "<0x0A>", "</think>", *spelled("\n\n"), "Rain"]
    for question, opening in (("Any news?", ["<think>"]), ("Think.", [])):
        chat = pomona.Chat(reciter.saying(*opening, *thought))
        steps = list(chat.stream(question).steps)
        assert ("".join(x.reasoning for x in steps), "".join(x.text for x in steps)) == ("musing a", "Rain")
        assert chat.messages[-1] == {"role": "assistant", "content": "Rain", "reasoning_content": "musing a"}
    assert pomona.generate(reciter.saying("<think>", "Rain"), "Once").text == "<think>Rain"


def test_reasoning_on_a_channel_is_apart_from_the_answer(tmp_path):
    reciter = Reciter(tmp_path, sentencepiece(*WORDS, special=CHANNELS))
    analysis, final = (["<|channel|>", *spelled(each), "<|message|>"] for each in ("analysis", "final"))
    model = reciter.saying(*analysis, "musing", "<|end|>", "<|start|>", *spelled("assistant"), *final, "Rain")
    assert ((answer := pomona.generate(model, QUESTION)).reasoning, answer.text) == ("musing", "Rain")


def test_the_history_keeps_the_special_tokens_between_the_parts_of_an_answer(reciter):
    chat = pomona.Chat(reciter.saying("<|mark|>", "musing", "<|mark|>", "Rain", "<|mark|>"))
    chat.send("Any news?")
    assert chat.messages[-1]["content"] == "<|mark|>musing<|mark|>Rain"


def test_a_turn_that_fails_midway_leaves_the_history(reciter):
    chat = pomona.Chat(reciter.saying("Rain", "▁a", -1), system="Be brief.")
    with pytest.raises(pomona.PomonaError, match="not finite"):
        chat.send("Any news?")
    assert chat.messages == [{"role": "system", "content": "Be brief."}]


def test_a_prompt_has_transformers_tokens_in_each_form(reciter):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Any "}, {"type": "text", "text": "news?"}]}]
    text = reciter.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    history = [*QUESTION, call, {"role": "tool", "content": "Wet."}]
    for prompt, same in ((QUESTION, QUESTION), (text, QUESTION), (parts, QUESTION), (history, history)):
        ids, model = reciter.tokenizer.apply_chat_template(same, add_generation_prompt=True).input_ids, reciter.saying()
        assert pomona.generate(model, prompt).prompt_tokens == len(ids) == pomona.generate(model, ids).reused_tokens + 1


def test_a_template_that_only_the_processor_has_and_that_takes_parts_gets_the_question(tmp_path):
    sentencepiece(template=None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TURNS.replace("{{ m.content }}", PARTS)}))
    reciter = Reciter(tmp_path, read_tokenizer(str(tmp_path)))
    ids = sentencepiece().apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert pomona.generate(reciter.saying("<|done|>", "▁"), QUESTION).prompt_tokens == len(ids)
    assert end_of_turn(reciter.tokenizer) == reciter.tokenizer.convert_tokens_to_ids("<|done|>")


def test_the_end_of_a_turn_and_the_reasoning_markers_are_learned_from_the_template():
    unclosed = sentencepiece(template=TURNS.replace("<|done|>", "\n"))
    assert end_of_turn(unclosed) == unclosed.convert_tokens_to_ids("<|turn|>")
    assert end_of_turn(sentencepiece(template="{% for m in messages %}{{ m.content }}\n{% endfor %}")) is None
    thought = (
        "{% if m.reasoning_content %}<|aside>thought\n{{ m.reasoning_content }}\n<aside|>{% endif %}{{ m.content }}"
    )
    thinker = sentencepiece(special=["<|aside>", "<aside|>"], template=TURNS.replace("{{ m.content }}", thought))
    assert response_markers(thinker) == {"<|aside>thought": "reasoning", "<aside|>": "text"}
    assert response_markers(unclosed) == {}


def test_the_pieces_end_before_the_first_stop_string_and_never_show_part_of_it(tmp_path):
    reciter, draw = Reciter(tmp_path, tiny_models.byte_tokenizer(tmp_path)), random.Random(0)
    for _ in range(150):
        text, stop = ("".join(draw.choices("the é🍎", k=count)) for count in (12, draw.randint(1, 3)))
        stream = pomona.stream(reciter.saying(*reciter.tokenizer.encode(text)), "é", stop=[stop, "never"])
        assert "".join(stream) == stream.result.text == text.partition(stop)[0]
        assert (stream.result.stopped_by == "stop string") == (stop in text)


def test_spaces_are_tidied_as_the_models_tokenizer_does(tmp_path):
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", ".", "▁,", "'", "▁n", "t", "s", "v", "e", "▁r"]
    theirs = transformers.T5Tokenizer([(each, -1.0) for each in pieces], extra_ids=0, clean_up_tokenization_spaces=True)
    reciter, draw, changed = Reciter(tmp_path, theirs), random.Random(0), 0
    for _ in range(150):
        tokens = [4, *draw.choices(range(3, len(pieces)), [5, 1, 1, 1, 4, 1, 1, 1, 1, 1, 1], k=60)]
        text = "".join(pomona.stream(reciter.saying(*tokens), [0]))
        assert text == theirs.decode(tokens)
        changed += text != theirs.backend_tokenizer.decode(tokens)
    assert changed > 100
