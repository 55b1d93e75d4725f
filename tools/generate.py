"""The `generate` and `chat` commands: text as it comes, and then how fast it came."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pomona.compile_specs import task, tokenizer
from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.chat import Chat, Content
from pomona.tasks.engine import engine_of
from pomona.tasks.generation import Generation, Message, Options, Prompt, Stream, stream
from pomona.tools.calling import signature_of
from pomona.tools.reports import Report, counted, printable


@dataclass(frozen=True)
class Answer(Report, Generation):
    def __rich__(self) -> str:
        reused = f" ({self.reused_tokens} reused)" if self.reused_tokens else ""
        decode = f" at {self.decode_tokens_per_second:.1f} tokens/s" if self.decode_tokens_per_second else ""
        return (
            f"{self.prompt_tokens} prompt tokens{reused} at {self.prefill_tokens_per_second:.1f} tokens/s, "
            f"{len(self.tokens)} new{decode}. Stopped by: {self.stopped_by}."
        )


@dataclass(frozen=True)
class Conversation(Report):
    messages: list[dict[str, Any]]
    answers: list[Answer]

    def __rich__(self) -> str:
        return counted(len(self.answers), "answer")


class Screen(Protocol):
    def stream(self, piece: str) -> None: ...

    def stream_reasoning(self, piece: str) -> None: ...

    def end_text(self, report: Report) -> None: ...


def read_schema(path: Path) -> object:
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise PomonaError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise PomonaError(f"{path} is not JSON: {error}.") from error
    if not isinstance(schema, dict | bool):
        raise PomonaError(f"{path} is not a JSON Schema, which is an object.")
    return schema


def _shown(source: Stream, options: Options, screen: Screen | None) -> Answer:
    if screen is None:
        return Answer(**vars(source.finish()))

    def write_json(piece: str) -> None:  # The screen's own escapes, for what a terminal would obey, are not JSON's.
        screen.stream("".join(each if printable(each) == each else json.dumps(each)[1:-1] for each in piece))

    write = screen.stream if options.get("schema") is None else write_json
    report = Answer(**vars(source.finish(write, screen.stream_reasoning)))
    screen.end_text(report)
    return report


def _engine(model: Model) -> Any:
    if model.signature() is None and tokenizer.METHOD in model.methods and task.METHOD not in model.methods:
        length = int(signature_of(model).inputs[1].shape[0])  # type: ignore[arg-type]
        return engine_of(model, length)  # A Core ML file of 0.2 has only its sizes.
    return engine_of(model)


def _content(text: str, images: list[str]) -> Content:
    return [*({"type": "image", "image": each} for each in images), {"type": "text", "text": text}] if images else text


def answer(
    model: Model,
    text: str,
    images: list[str],
    system: str | None,
    chat: bool,
    options: Options,
    screen: Screen | None,
) -> Answer:
    """Through the chat template if there is one and `chat` allows, and else as a plain continuation."""
    prompt: Prompt = text
    engine = _engine(model)
    if engine.takes_audio:
        raise PomonaError(f"{model.path} takes audio, and no text. Use `pomona transcribe`.")
    if engine.has_chat_template and chat:
        opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        prompt = [*opening, {"role": "user", "content": _content(text, images)}]
    elif system is not None:
        raise PomonaError("A system message needs the chat template, and this model has none or it is turned off.")
    elif images:
        options = {**options, "images": images}
    return _shown(stream(model, prompt, **options), options, screen)


def converse(
    model: Model,
    lines: Iterable[str],
    images: list[str],
    system: str | None,
    options: Options,
    screen: Screen | None,
) -> Conversation:
    """Each line that is not blank is a message. The images go with the first."""
    _engine(model)
    chat, answers = Chat(model, system), list[Answer]()
    for line in filter(str.strip, lines):
        answers.append(_shown(chat.stream(_content(line, [] if answers else images), **options), options, screen))
    return Conversation(chat.messages, answers)
