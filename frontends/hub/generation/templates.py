"""Learn how a chat model ends a turn and marks its reasoning, from what its template renders and from its tokens."""

import contextlib
from typing import Any

import jinja2

from pomona.frontends.hub.checkpoint import Processor

_QUESTION, _ANSWER, _REASONING = "PomonaQuestion", "PomonaAnswer", "PomonaReasoning"
_REASONING_PAIRS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
]
# gpt-oss writes several messages, each on a channel.
_CHANNELS = {
    "<|channel|>analysis<|message|>": "reasoning",
    "<|channel|>commentary<|message|>": "reasoning",  # What it says before a tool call.
    "<|channel|>final<|message|>": "text",
    "<|end|><|start|>assistant": "text",
}


def rendered(tokenizer: Processor, messages: list[dict[str, Any]], **options: Any) -> str:
    """With each content as a text or as a list of parts, whichever the template shows. Empty if it shows neither."""
    in_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
    for form in (messages, in_parts) if tokenizer.chat_template else ():
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            if messages[0]["content"] in (text := tokenizer.apply_chat_template(form, tokenize=False, **options)):
                return text
    return ""


def end_of_turn(tokenizer: Processor) -> int | None:
    """The token that follows an answer. Some templates close none, and have only the token that opens the next turn."""
    question = {"role": "user", "content": _QUESTION}
    exchange = [question, {"role": "assistant", "content": _ANSWER}]
    added = {token: number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
    for messages in (exchange, [*exchange, question]):
        if after := rendered(tokenizer, messages).partition(_ANSWER)[2].lstrip():
            return added.get(max((token for token in added if after.startswith(token)), key=len, default=""))
    return None


def response_markers(tokenizer: Processor) -> dict[str, str]:
    """The texts with which an answer switches to "reasoning", or back to its "text"."""
    if not tokenizer.chat_template:
        return {}
    added, source = tokenizer.get_added_vocab(), tokenizer.get_chat_template()
    if {"<|channel|>", "<|message|>"} <= added.keys():
        return _CHANNELS
    known = (pair for pair in _REASONING_PAIRS if pair[1] in added or pair[1] in source)
    opening, closing = next(known, None) or _around_reasoning(tokenizer)
    if not (opening and closing):
        return {}
    header = _answer_text(tokenizer, {}).partition(_ANSWER)[0]
    if opening not in header or closing in header:
        return {opening: "reasoning", closing: "text"}
    # The same token opens the text, so the reasoning is a message of its own, and only its whole header tells it.
    before, _, after = _answer_text(tokenizer, {"reasoning_content": _REASONING}).partition(_REASONING)
    markers = {before: "reasoning", after.partition(header)[0]: "text", header: "text"}
    return markers if len(markers) == 3 and all(markers) else {}


def _answer_text(tokenizer: Processor, fields: dict[str, str]) -> str:
    """What the template writes for an answer, after its generation prompt."""
    question = {"role": "user", "content": _QUESTION}
    prompt = rendered(tokenizer, [question], add_generation_prompt=True)
    text = rendered(tokenizer, [question, {"role": "assistant", "content": _ANSWER, **fields}])
    return text.removeprefix(prompt) if text.startswith(prompt) else ""


def _around_reasoning(tokenizer: Processor) -> tuple[str, str]:
    """What the template puts around an answer's reasoning. Each starts with a token of its own, or is empty."""
    answer = {"role": "assistant", "content": _ANSWER, "reasoning_content": _REASONING}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "look", "arguments": {}}}
    added = [token for token in tokenizer.get_added_vocab() if token.strip()]
    for message in (answer, {**answer, "tool_calls": [call]}):  # Some show the reasoning only before a tool call.
        text = rendered(tokenizer, [{"role": "user", "content": _QUESTION}, message], enable_thinking=True)
        before, found, after = text.partition(_QUESTION)[2].partition(_REASONING)
        start = max((before.rfind(token) for token in added), default=-1)
        closing = max((token for token in added if after.lstrip().startswith(token)), key=len, default="")
        if found and start >= 0 and closing:
            return before[start:].rstrip(), closing
    return "", ""
