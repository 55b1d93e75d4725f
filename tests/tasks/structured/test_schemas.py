"""An answer keeps to its schema or regex, and a schema that cannot be kept to is refused."""

import dataclasses
import datetime
import enum
import json
import random
import re
from decimal import Decimal

import jsonschema
import pydantic
import pytest

import pomona

from .schemas import CAT, DIGIT, FLAG, SCHEMAS, WORD, form, of

QUESTION = [{"role": "user", "content": "Well?"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def random_answers(model, bias, count, prompt=QUESTION, **options):
    """Those that ended by themselves, which most have to."""
    options = {"temperature": 1, "max_tokens": 200, "logit_bias": bias, **options}
    answers = [pomona.generate(model, prompt, seed=seed, **options) for seed in range(count)]
    finished = [each for each in answers if each.stopped_by == "stop token"]
    assert 2 * len(finished) >= count
    return finished


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("family", ["hermes", "mistral"])
def test_every_finished_answer_is_valid(speaker, family, name):
    random_model = speaker(family)
    validator = jsonschema.Draft202012Validator(SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    bias = random_model.favouring('"]}@.\\', 2.5)
    for answer in random_answers(random_model.model, bias, 12, schema=SCHEMAS[name], **NO_THINKING):
        assert answer.parsed == json.loads(answer.text.encode())
        validator.validate(answer.parsed)


@pytest.mark.parametrize("backend", ["mlx", "coreai"])
def test_a_transformer_keeps_to_every_schema_with_or_without_drafts(exported, backend):
    tiny = exported("full", backend)
    model, bias = pomona.load(tiny.path), dict.fromkeys(tiny.tokenizer.convert_tokens_to_ids([*'"]}@.']), 4)
    for name, schema in SCHEMAS.items():
        for answer in random_answers(model, bias, 2, schema=schema):
            jsonschema.validate(answer.parsed, schema, format_checker=jsonschema.FormatChecker())
        if name in ("form", "tree", "non-ASCII"):
            plain, drafted = (
                random_answers(model, bias, 1, schema=schema, **how)[0]
                for how in ({"speculate": False}, {"num_draft_tokens": 3})
            )
            assert plain.tokens == drafted.tokens
            assert drafted.reused_tokens == drafted.prompt_tokens - 1


@pytest.mark.parametrize(
    "pattern", [r"(yes|no)!", r"\d{3}-[a-f]{2,4}", r"[ a]{5}", r"0(\.\d+)?", r"^é.{2}[^a-z]$", "(?i)ok", ""]
)
@pytest.mark.parametrize("family", ["hermes", "mistral"])
@pytest.mark.parametrize("prompt", [QUESTION, "Once"])
def test_an_answer_matches_its_regex(speaker, family, pattern, prompt):
    options = NO_THINKING if prompt == QUESTION else {}
    for answer in random_answers(speaker(family).model, {}, 10, prompt, regex=pattern, **options):
        assert re.fullmatch(pattern, answer.text) and "\ufffd" not in answer.text


def random_regex(draw, depth):
    parts = [
        f"({random_regex(draw, depth - 1)})" if depth and draw.random() < 0.6 else draw.choice(["a", "b", "[bc]", "é"])
        for _ in range(draw.randint(1, 3))
    ]
    counts = "", "", "?", "??", "*", "+", "{2}", "{0,2}", "{0,}", "{1,}", "{2,}"
    return draw.choice(["", "|"]).join(each + draw.choice(counts) for each in parts)


def test_an_answer_matches_a_random_regex(speaker):
    draw, llama = random.Random(0), speaker("llama")
    for seed in range(150):
        pattern, bias = random_regex(draw, 1), {llama.stop_ids[0]: 1}
        answer = pomona.generate(llama.model, "a", regex=pattern, temperature=2, seed=seed, logit_bias=bias)
        assert answer.stopped_by == "stop token" and re.fullmatch(pattern, answer.text), pattern


def test_a_number_is_allowed_exactly_if_it_is_within_its_bounds(speaker):
    draw = random.Random(0)
    for _ in range(25):
        places = draw.choice([0, 2])
        least, most = sorted(Decimal(draw.randint(-(10 ** draw.randint(1, 5)), 10**4)).scaleb(-places) for _ in "ab")
        kind, step = (float if places else int), Decimal(1).scaleb(-places)
        schema = of("number" if places else "integer", minimum=kind(least), maximum=kind(most))
        for value in (least - step, least, least + step, round((least + most) / 2), most, most + step):
            answer = speaker("llama").answer(str(value), QUESTION, schema=schema)
            assert (answer.text == str(value)) == (least <= value <= most), (schema, value)


def test_forced_tokens_take_no_forward_pass(speaker):
    text = '{"name": "A", "city": "B", "member": true}'
    schema = form(name=of("string"), city=of("string"), member=FLAG)
    answer = speaker("llama").answer(text, QUESTION, schema=schema, logprobs=1)
    assert answer.tokens[:-1] == speaker("llama").tokenizer.encode(text, add_special_tokens=False)
    assert answer.passes <= len(answer.tokens) / 2
    assert answer.top_logprobs[1] == [(answer.tokens[1], 0.0)]


def test_a_stream_gives_the_same_text(speaker):
    options = {"schema": SCHEMAS["non-ASCII"], "temperature": 1, "seed": 1}
    stream = pomona.stream(speaker("llama").model, QUESTION, **options)
    assert json.loads("".join(stream)) == stream.result.parsed
    assert stream.result.parsed == pomona.generate(speaker("llama").model, QUESTION, **options).parsed


@pytest.mark.parametrize(("cut", "reason"), [({"max_tokens": 2}, "max tokens"), ({"stop": "3"}, "stop string")])
def test_an_answer_that_is_cut_short_is_not_parsed(speaker, cut, reason):
    answer = speaker("llama").answer("1234", QUESTION, schema=of("integer"), **cut)
    assert (answer.text, answer.parsed, answer.stopped_by) == ("12", None, reason)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass
class Pen:
    colour: Colour
    width: float | None


class Order(pydantic.BaseModel):
    day: datetime.date
    pens: list[Pen] = pydantic.Field(max_length=2)
    count: int = pydantic.Field(gt=0, le=5)


@pytest.mark.parametrize("kind", [Pen, Order])
def test_a_type_gives_an_instance(speaker, kind):
    assert all(type(each.parsed) is kind for each in random_answers(speaker("llama").model, {}, 6, schema=kind))


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("hermes", "<think>\nHm {\n</think>\n\n{}"),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant<|channel|>final<|message|>{}"),
    ],
)
def test_a_model_may_reason_before_its_value(speaker, family, said):
    value = {"a": "<think></think><|channel|>final<|message|>"}
    answer = speaker(family).answer(said.replace("{}", json.dumps(value)), QUESTION, schema=form(a=of("string")))
    assert (answer.reasoning, answer.parsed) == ("Hm {", value)


def test_a_regex_that_also_matches_the_reasoning_holds_for_the_text(speaker):
    answer = speaker().answer("<think>a</think>b!", QUESTION, regex="[^!]{9,20}!", max_tokens=60)
    assert answer.reasoning == "a" and re.fullmatch("[^!]{9,20}!", answer.text)


def test_reasoning_that_the_template_has_closed_stays_closed(speaker):
    answer = speaker().answer("<think>a</think>1", QUESTION, schema=DIGIT, **NO_THINKING)
    assert not answer.reasoning and answer.parsed in range(10)


def nested(depth):
    return of("array", items=nested(depth - 1)) if depth else DIGIT


DOUBLING = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 8} for at in range(12)} | {"12": DIGIT}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (form(a={"not": WORD}), 'at #/properties/a has the keyword "not", which is not supported'),
        (of("array", uniqueItems=True), '"uniqueItems"'),
        (of("string", maxlength=3), '"maxlength"'),
        (of("text"), 'the type "text"'),
        (of("string", minLength="3"), "minLength that is not a whole number"),
        (of("string", format="colour"), 'the format "colour"'),
        (of("string", pattern="a+", maxLength=3), "maxLength beside a pattern"),
        (of("string", pattern="(?!a)."), r"pattern has the lookaround \(\?!"),
        (of("string", pattern=r"C:\\\w+"), "pattern has the character"),
        (of("number", multipleOf=0.5), "multipleOf that is not supported"),
        ({"oneOf": [DIGIT, of("number")]}, "oneOf whose branches 0 and 1 may overlap"),
        ({"oneOf": [CAT, form(lives=DIGIT)]}, "may overlap"),
        ({"$ref": "other.json"}, "no path within the schema"),
        ({"$ref": "#"}, "leads to itself"),
        (False, "cannot be satisfied: at #, the schema is false"),
        (form(a=of("integer", minimum=1.2, maximum=1.8)), "cannot be satisfied: at #/properties/a, the minimum"),
        (of("string", minLength=2, maxLength=1), "cannot be satisfied: .* minLength is above maxLength"),
        (of("array", items=False, minItems=1), "cannot be satisfied: at #/items"),
        (of("string", enum=[1]), "cannot be satisfied: .* enum"),
        ({"allOf": [WORD, DIGIT]}, "cannot be satisfied"),
        ({**form(a=FLAG, b=FLAG), "maxProperties": 1}, "cannot be satisfied: .* maxProperties"),
        (form(next={"$ref": "#"}), r"cannot be satisfied: a \$ref requires"),
        ({"anyOf": [{"$ref": "#"}]}, r"cannot be satisfied: a \$ref requires"),
        (nested(101), "schema nests more than 100 levels"),
        ({"enum": [*range(20_001)]}, "schema is too large: it has more than 20000"),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, "too large once"),
        ("{}", "schema must be a JSON Schema"),
        (object(), "schema must be a JSON Schema, a pydantic model or a dataclass"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_is_refused_by_name(speaker, schema, message):
    with pytest.raises(pomona.PomonaError, match=message):
        pomona.stream(speaker().model, QUESTION, schema=schema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "parenthesis is not closed"),
        ({"regex": r"\bword"}, r"The regex has the escape \\b"),
        ({"regex": "a^b"}, "the anchor"),
        ({"regex": "a", "schema": {}}, "regex goes with neither"),
        ({"regex": "a", "num_beams": 2}, "num_beams goes with neither"),
        ({"regex": "[ab]", "logit_bias": {64: -float("inf"), 65: -float("inf")}}, "No token can come next"),
    ],
)
def test_a_regex_is_refused_by_name(speaker, options, message):
    with pytest.raises(pomona.PomonaError, match=message):
        pomona.generate(speaker("llama").model, QUESTION, **options)
