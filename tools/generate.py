"""The `generate` and `chat` commands: text as it comes, and then how fast it came."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pomona.compile_specs import task, tokenizer
from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.chat import Chat, Content
from pomona.tasks.engine import engine_of
from pomona.tasks.generation import Generation, Options, Prompt, stream
from pomona.tools.calling import signature_of
from pomona.tools.reports import Report, counted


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
    write: Callable[[str], object],
) -> Answer:
    """Through the chat template if there is one and `chat` allows, and else as a plain continuation."""
    prompt: Prompt = text
    engine = _engine(model)
    if engine.takes_audio:
        raise PomonaError(f"{model.path} takes audio, and no text. Use `pomona transcribe`.")
    if engine.has_chat_template and chat:
        opening = [] if system is None else [{"role": "system", "content": system}]
        prompt = [*opening, {"role": "user", "content": _content(text, images)}]
    elif system is not None:
        raise PomonaError("A system message needs the chat template, and this model has none or it is turned off.")
    elif images:
        options = {**options, "images": images}
    return Answer(**vars(stream(model, prompt, **options).finish(write)))


def converse(
    model: Model,
    lines: Iterable[str],
    images: list[str],
    system: str | None,
    options: Options,
    write: Callable[[str], object],
    answered: Callable[[Answer], object],
) -> Conversation:
    """Each line that is not blank is a message. The images go with the first."""
    _engine(model)
    chat, answers = Chat(model, system), []
    for line in filter(str.strip, lines):
        answers.append(Answer(**vars(chat.stream(_content(line, [] if answers else images), **options).finish(write))))
        answered(answers[-1])
    return Conversation(chat.messages, answers)
