"""Tool calls in each family's format: prompts, parsing, constrained arguments and a conversation's history."""

import functools

import jsonschema
import pytest

import pomona

from .families import FAMILIES
from .schemas import DIGIT, FLAG, SCHEMAS, form, of

QUESTION = [{"role": "user", "content": "Weather?"}]
each_family = pytest.mark.parametrize("family", FAMILIES)


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "Größe <&>", "parameters": parameters}}


def weather(city: str, days: list[int], exact: bool = False):
    """Get the forecast.

    Args:
        city: Where.
        days: When.
        exact: How.
    """


TOOLS = [weather, tool("weather_now", form())]
ARGUMENTS = {"city": 'Zürich, "5" {a:[\n', "days": [1, 20], "exact": True}
CALLS = [("weather", ARGUMENTS), ("weather_now", {}), ("weather", {"city": "5", "days": []})]


def calling(calls, **fields):
    listed = [
        {"id": f"call{at:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls, 1)
    ]
    return {"role": "assistant", "content": "", **fields, "tool_calls": listed}


def as_written(speaker, message):
    """The answer's text in the template's own words, without the ids, which are the host's."""
    render = functools.partial(speaker.tokenizer.apply_chat_template, tools=TOOLS, tokenize=False)
    text = render([*QUESTION, message]).removeprefix(render(QUESTION, add_generation_prompt=True))
    for each in message.get("tool_calls", []):
        text = text.replace(f', "id": "{each["id"]}"', "")
    return text.removesuffix(speaker.tokenizer.convert_ids_to_tokens(speaker.stop_ids[-1]))


@each_family
def test_prompts_equal_those_of_transformers(speaker, family):
    call = calling(CALLS[:1], content=None, reasoning="Hm.")
    result = {"role": "tool", "tool_call_id": "call00001", "content": "12 °C <"}
    messages = [*QUESTION, call, result, {"role": "assistant", "content": "Cold."}, *QUESTION]
    for options in ({}, {"tools": TOOLS}, {"tools": [], "chat_template_kwargs": {"enable_thinking": False}}):
        assert speaker(family).prompt(messages, **options) == speaker(family).own_prompt(messages, **options)


@each_family
def test_calls_as_the_template_writes_them_are_parsed(speaker, family):
    is_single = family in ("llama", "gpt-oss")
    for calls in [[each] for each in CALLS] + ([] if is_single else [CALLS]):
        answer = speaker(family).answer(
            as_written(speaker(family), calling(calls)), QUESTION, tools=TOOLS, max_tokens=500
        )
        assert [(each.name, each.arguments) for each in answer.tool_calls] == calls
        assert (answer.text, answer.parsed, answer.message) == ("", None, calling(calls))


@pytest.mark.parametrize(
    ("family", "said", "reasoning", "text"),
    [
        (
            "hermes",
            '<think>Use <tool_call>.</think>\n\nI look.\n<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>',  # noqa: E501
            "Use <tool_call>.",
            "I look.",
        ),
        ("llama", '<|python_tag|>{"name": "weather_now", "parameters": {}}', "", ""),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.weather_now <|constrain|>json<|message|>{}",
            "Look.",
            "",
        ),
    ],
)
def test_calls_as_the_models_write_them_are_parsed(speaker, family, said, reasoning, text):
    stream = pomona.stream(speaker(family).saying(said, QUESTION, tools=TOOLS), QUESTION, tools=TOOLS)
    steps = [*stream.steps]
    assert ("".join(each.reasoning for each in steps), "".join(each.text for each in steps)) == (reasoning, text)
    assert stream.result.tool_calls == [pomona.ToolCall("weather_now", {}, "call00001")]


@each_family
def test_a_model_with_tools_may_answer_in_text(speaker, family):
    said = as_written(speaker(family), {"role": "assistant", "content": "a {b} <c>"}).removesuffix("<|return|>")
    answer = speaker(family).answer(said, QUESTION, tools=TOOLS)
    assert (answer.text, answer.tool_calls) == ("a {b} <c>", [])


@each_family
def test_a_random_model_s_arguments_are_valid(speaker, family):
    names = "form", "optional fields", "nesting", "non-ASCII", "string lengths", "tree", "map", "dates"
    schemas = {name.replace(" ", "_"): SCHEMAS[name] for name in names}
    schemas["mixed"] = form(a=of(["string", "null"]), b=SCHEMAS["enum"], c=of("string", pattern=r"\d"), d=DIGIT)
    model = speaker(family)
    never = {"<think>", "<|channel|>"} & model.tokenizer.get_added_vocab().keys()
    if family == "gpt-oss":  # It could also spell its way into reasoning, which it would never end.
        never.add("<")
    bias = (
        model.favouring('"]}>' if family in ("qwen-xml", "gemma") else '"]}', 3)
        | model.favouring("\\", -3)
        | {model.tokenizer.convert_tokens_to_ids(each): -30 for each in never}
    )
    if family == "qwen-xml":  # A random model would never spell the tag that ends a free string.
        schemas = {name: each for name, each in schemas.items() if name not in ("form", "string_lengths", "mixed")}
    for name, schema in schemas.items():
        options = {"tools": [tool(name, schema), TOOLS[1]], "tool_choice": name, "temperature": 1, "logit_bias": bias}
        answers = [pomona.generate(model.model, QUESTION, seed=seed, max_tokens=400, **options) for seed in range(3)]
        calls = [call for each in answers for call in each.tool_calls]
        assert 1 <= len(calls) == sum(each.stopped_by == "stop token" for each in answers), name
        for call in calls:
            assert call.name == name
            jsonschema.validate(call.arguments, schema)


@each_family
def test_tool_choice_requires_or_forbids_a_call(speaker, family):
    model, tools = speaker(family), [tool("switch", form(on=FLAG))]
    required = model.answer(" Hello there.", QUESTION, tools=tools, tool_choice="required", max_tokens=900)
    assert {each.name for each in required.tool_calls} == {"switch"}
    said = as_written(model, calling(CALLS[1:2]))
    forbidden = model.answer(said, QUESTION, tools=TOOLS, tool_choice="none", max_tokens=80)
    assert not forbidden.tool_calls and forbidden.tokens != model.answer(said, QUESTION, tools=TOOLS).tokens


@pytest.mark.parametrize("family", ["hermes", "llama"])
def test_with_a_schema_too_the_answer_is_a_call_or_a_value(speaker, family):
    options = {"tools": TOOLS, "schema": form(name=of("string"))}
    value = speaker(family).answer('{"name": "weather"}', QUESTION, **options)
    assert (value.parsed, value.tool_calls) == ({"name": "weather"}, [])
    call = speaker(family).answer(as_written(speaker(family), calling(CALLS[1:2])), QUESTION, **options)
    assert (call.parsed, len(call.tool_calls)) == (None, 1)


def test_a_call_that_is_cut_short_is_no_call(speaker):
    answer = speaker().answer(as_written(speaker(), calling(CALLS)), QUESTION, tools=TOOLS, max_tokens=30)
    assert (answer.stopped_by, answer.text, answer.tool_calls) == ("max tokens", "", [])


def test_a_chat_keeps_calls_and_their_results(speaker):
    mistral = speaker("mistral")
    chat = pomona.Chat(mistral.saying(as_written(mistral, calling(CALLS[:2])), QUESTION, tools=TOOLS), tools=TOOLS)
    first = chat.send("Weather?")
    results = [{"role": "tool", "content": text} for text in ("Rain", "Sun")]
    second = chat.send(results, tool_choice="weather_now")
    assert chat.messages == [*QUESTION, calling(CALLS[:2]), *results, second.message]
    named = [{**result, "tool_call_id": call.id} for result, call in zip(results, first.tool_calls, strict=True)]
    assert second.prompt_tokens == len(mistral.prompt([*chat.messages[:2], *named], TOOLS))
    assert second.reused_tokens > first.prompt_tokens and second.tool_calls[0].id == "call00003"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS, "tool_choice": "rain"}, r"a tool's name \(weather, weather_now\)"),
        ({"tool_choice": "required"}, "tool_choice needs tools"),
        ({"tools": [weather, weather]}, "Two tools have the name"),
        ({"tools": [{"type": "function"}]}, "one has no name"),
        ({"tools": [tool("a", of("string"))]}, "JSON Schema of an object"),
        ({"tools": [tool("a", form(b={"if": {}}))]}, "tool 'a' at #/properties/b has the keyword .if."),
        ({"tools": [lambda x: x]}, "cannot be a tool"),
        ({"tools": weather}, "tools must be"),
    ],
)
def test_bad_tools_are_refused(speaker, options, message):
    with pytest.raises(pomona.PomonaError, match=message):
        pomona.stream(speaker().model, QUESTION, **options)


def test_tools_need_messages_and_a_known_format(speaker, exported):
    with pytest.raises(pomona.PomonaError, match="need a list of messages"):
        pomona.stream(speaker().model, "Once", tools=TOOLS)
    with pytest.raises(pomona.PomonaError, match="no known format of tool calls"):
        pomona.stream(pomona.load(exported().path), QUESTION, tools=TOOLS)
