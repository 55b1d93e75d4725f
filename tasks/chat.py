"""A conversation with a language model, in which each turn prefills only its new tokens."""

import json
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, TypeAlias, Unpack

from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.engine import engine_of
from pomona.tasks.generation import Generation, Message, Options, Step, Stream
from pomona.tasks.images import Album

Content: TypeAlias = str | Sequence[Message]  # A text, or a list of parts such as {"type": "text", "text": "Hi"}.


class Chat:
    """It has its own KV cache on the model's weights. `messages` ends with the last answer, and may be edited."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self._engine, self._album = engine_of(model).fork(), Album(model)
        self._engine.require_chat_template()
        self.messages: list[dict[str, Any]] = [] if system is None else [_message("system", system)]

    def send(self, text: Content, **options: Unpack[Options]) -> Generation:
        """Answer the user's `text`, with the options of `generate`."""
        return self.stream(text, **options).finish()

    def stream(self, text: Content, **options: Unpack[Options]) -> Stream:
        """The turn joins `messages` with its first token. If it is cut short, the answer is what has come so far."""
        return _Turn(self._engine, self.messages, _message("user", text), options, self._album)


class _Turn(Stream):
    def __init__(
        self, engine: Any, history: list[dict[str, Any]], question: dict[str, Any], options: Options, album: Album
    ) -> None:
        super().__init__(engine, [*history, question], options, album)
        self.steps = _recorded(self.steps, self._native, history, question)


def _recorded(
    steps: Generator[Step, None, None], source: Any, history: list[dict[str, Any]], question: dict[str, Any]
) -> Generator[Step, None, None]:
    """Keep the history up with the steps. A turn that fails leaves it as it was."""
    answer = _message("assistant", "")
    try:
        with closing(steps):
            for number, step in enumerate(steps):
                if number == 0:
                    history += [question, answer]
                answer["content"] += step.text
                yield step
    except (Exception, KeyboardInterrupt):
        history[:] = [each for each in history if each is not question and each is not answer]
        raise
    finally:
        answer.update(json.loads(source.result())["message"])


def _message(role: str, content: Content) -> dict[str, Any]:
    if not isinstance(content, str | list | tuple):
        raise PomonaError(f"The {role} message must be text or a list of parts, not {type(content).__name__}.")
    return {"role": role, "content": content}
