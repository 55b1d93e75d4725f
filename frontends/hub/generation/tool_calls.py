"""Learn how a chat model writes a tool call, from what its template renders for calls of known names and values."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from pomona.compile_specs.tokenizer import CallForm, Tokenizer, ToolFormat, ValueSyntax
from pomona.frontends.hub.checkpoint import Processor, portable
from pomona.frontends.hub.generation.templates import rendered, response_markers

_QUESTION, _ANSWER = "PomonaQuestion", "PomonaAnswer"
_FIRST, _SECOND = "pomona_first", "pomona_second"
_ARGUMENTS = {"pomona_z": "PomonaOne", "pomona_a": "PomonaTwo"}  # Not in order, to show whether they get sorted.
_ID = "call00000"
_PROPERTIES = {name: {"type": "string", "description": "A text."} for name in _ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [*_ARGUMENTS]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in (_FIRST, _SECOND)
]

_KEY, _VALUE = "pomona_[az]", "Pomona(?:One|Two)"
_BRACES = re.compile(
    rf'\{{(?P<key_quote>"?){_KEY}"?(?P<colon>: ?)(?P<quote>\S+?){_VALUE}(?P=quote)(?P<comma>, ?)'
    rf'"?{_KEY}"?(?P=colon)(?P=quote){_VALUE}(?P=quote)\}}'
)
_TAGS = re.compile(
    rf"(?P<before_key>\s*<[^<]*?){_KEY}(?P<after_key>.+?){_VALUE}(?P<after_value>\s*<.+?>)"
    rf"(?P=before_key){_KEY}(?P=after_key){_VALUE}(?P=after_value)",
    re.DOTALL,
)

# SmolLM3's template, for one, asks for this format and cannot render it.
_HERMES = CallForm(
    "<tool_call>", '\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


def chat_tokenizer(tokenizer: Processor, stop_ids: Sequence[int]) -> Tokenizer | None:
    """A language model's tokenizer as the file holds it, with the formats of its reasoning and its calls."""
    stored = portable(tokenizer, stop_ids, response_markers(tokenizer))
    return stored and replace(stored, tool_format=tool_format(tokenizer, stop_ids))


def tool_format(tokenizer: Processor, stop_ids: Sequence[int]) -> dict[str, Any] | None:
    """A `ToolFormat` as JSON. None if the template shows no tools, or writes calls in a way that this cannot hold."""
    prompt = rendered(tokenizer, [{"role": "user", "content": _QUESTION}], tools=_TOOLS)
    if _FIRST not in prompt:
        return None
    learned = _learned(tokenizer, [tokenizer.convert_ids_to_tokens(each) for each in stop_ids])
    if learned is None and "<tool_call>" in prompt and '"arguments"' in prompt:
        learned = ToolFormat([_HERMES], ValueSyntax())
    if learned is None:
        return None
    return asdict(replace(learned, forms=learned.forms + _other_forms(learned.forms[0], tokenizer)))


def _learned(tokenizer: Processor, stops: list[str | None]) -> ToolFormat | None:
    before, _, rest = _calls_text(tokenizer, [_FIRST]).partition(_FIRST)
    if not (match := _BRACES.search(rest) or _TAGS.search(rest)):
        return None
    parts = match.groupdict()
    if "quote" in parts and (parts.pop("key_quote") == '"') != (parts["quote"] == '"'):
        return None
    syntax = ValueSyntax(**parts, sorts_keys=match[0].index("pomona_a") < match[0].index("pomona_z"))
    middle, closing = rest[: match.start()], rest[match.end() :]
    closing = closing[: min((closing.index(each) for each in stops if each and each in closing), default=None)]
    if _FIRST in middle + closing or "pomona_" in before:
        return None
    separator = _calls_text(tokenizer, [_FIRST, _SECOND]).partition(match[0])[2].rpartition(_SECOND)[0]
    if any(each in separator for each in stops if each):
        separator = ""
    trigger, opening = _split_trigger(before, tokenizer)
    form = CallForm(trigger, opening, middle, separator, closing.rstrip())
    return ToolFormat([form], replace(syntax, quote="") if syntax.quote == '"' else syntax) if before.strip() else None


def _calls_text(tokenizer: Processor, names: list[str]) -> str:
    """What the template writes for an answer with those calls, from where that differs from an answer in text."""
    calls = [{"id": _ID, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}} for name in names]
    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
    plain, text = (
        rendered(tokenizer, [question, each], tools=_TOOLS).rpartition(_QUESTION)[2]
        for each in (answer, {**answer, "content": "", "tool_calls": calls})
    )
    shared = os.path.commonprefix([plain, text])  # noqa: RUF071 (they are no paths)
    text = text[len(re.sub(r"<[^<>]*$", "", shared)) :]
    for marker in response_markers(tokenizer):  # An empty reasoning may come first.
        text = text.rpartition(marker)[2] if marker in text.partition(_FIRST)[0] else text
    return text.replace(f', "id": "{_ID}"', "")  # Mistral's models leave the id to the host.


def _split_trigger(before: str, tokenizer: Processor) -> tuple[str, str]:
    """The text before a call's name, as the part which tells that a call has begun, and the rest."""
    text = before.lstrip()
    added = [token for token in tokenizer.get_added_vocab() if len(token) > 2 and text.startswith(token)]
    if trigger := max(added or re.findall(r"^<[^<>]+>", text), key=len, default=""):
        return trigger, text.removeprefix(trigger)
    return ("", text) if text.startswith(("{", "[")) else (before, "")


def _other_forms(form: CallForm, tokenizer: Processor) -> list[CallForm]:
    """Those that a family's models write, although its template does not."""
    added = tokenizer.get_added_vocab()
    if not form.trigger and "<|python_tag|>" in added:  # Llama 3
        return [replace(form, trigger="<|python_tag|>")]
    if form.trigger == " to=functions." and "<|constrain|>" in added:  # gpt-oss
        return [replace(form, trigger="<|channel|>commentary to=functions.", middle=" <|constrain|>json<|message|>")]
    return []
