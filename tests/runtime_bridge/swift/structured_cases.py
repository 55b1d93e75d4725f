"""Write requests with schemas and tools for the Swift tests. Each has Python's answer, which is checked here."""

import json

import jsonschema
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import pomona

from ...tasks.structured.conftest import Speaker
from ...tasks.structured.families import FAMILIES
from ...tasks.structured.schemas import SCHEMAS
from ...tasks.structured.test_tools import ARGUMENTS, QUESTION, TOOLS, as_written, calling
from .text_cases import fields


class Recording(Speaker):
    """Keeps what the model was last told to say, so that Swift can tell it the same."""

    def _scripted(self, prompt_length, answer):
        self.script = {"start": prompt_length - 1, "tokens": list(answer)}
        self.scripted = super()._scripted(prompt_length, answer)
        return self.scripted


def request(name, model, messages, options, script=None):
    answer = pomona.generate(model, messages, **options)
    calls = [{"id": each.id, "name": each.name, "arguments": each.arguments} for each in answer.tool_calls]
    ordered = {"messages": messages, "options": options, "parsed": answer.parsed, "calls": calls}
    return answer, {"name": name, "script": script, "json": json.dumps(ordered), "answer": fields(answer)}


def schema_requests(path, closing_tokens):
    model = pomona.load(path)
    options = {"temperature": 1.0, "max_tokens": 200, "seed": 1, "logit_bias": dict.fromkeys(closing_tokens, 4.0)}
    finished = 0
    for name, schema in SCHEMAS.items():
        answer, saved = request(name, model, QUESTION, {**options, "schema": schema})
        if answer.stopped_by == "stop token":
            jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())
            finished += 1
        yield saved
    assert finished >= 30
    yield request("regex", model, QUESTION, {**options, "regex": r"é\d{3}-[a-f]{2,4}"})[1]


def tool_requests(speaker):
    tools = [each if isinstance(each, dict) else get_json_schema(each) for each in TOOLS]
    call = calling([("weather", ARGUMENTS)])
    history = [*QUESTION, call, {"role": "tool", "tool_call_id": "call00001", "content": "12 °C <"}]
    options = {"tools": tools, "chat_template_kwargs": {"enable_thinking": False}}
    prompt = speaker.prompt(history, **options)
    assert speaker.own_prompt(history, **options) == prompt  # The model's answer spells out its prompt.
    yield request("prompt", speaker.scripted, history, {**options, "max_tokens": 2 * len(prompt)}, speaker.script)[1]

    model = speaker.saying(as_written(speaker, call), QUESTION, tools=tools)
    answer, saved = request("call", model, QUESTION, {"tools": tools}, speaker.script)
    assert [each.arguments for each in answer.tool_calls] == [ARGUMENTS]
    yield saved
    yield request("chosen", speaker.model, QUESTION, {**options, "tool_choice": "weather_now", "max_tokens": 40})[1]


def write(folder, backends):
    """It uses the chat models of text_cases.py."""
    closing = AutoTokenizer.from_pretrained(folder / "chat").convert_tokens_to_ids([*'"]}@.'])
    cases = {f"chat_{each}.pte": list(schema_requests(folder / f"chat_{each}.pte", closing)) for each in backends}
    for name, family in FAMILIES.items():
        speaker = Recording(folder / f"tools_{name}.pte", family.tokenizer(), family.stops)
        cases[f"tools_{name}.pte"] = list(tool_requests(speaker))
    listed = [{"file": file, "requests": requests} for file, requests in cases.items()]
    (folder / "structured.json").write_text(json.dumps(listed))
