"""A conversation with a language model, in which each turn prefills only its new tokens."""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias, Unpack

from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.engine import engine_of
from pomona.tasks.generation import Generation, Message, Options, Step, Stream
from pomona.tasks.images import ImageCache

Content: TypeAlias = str | Sequence[Message]  # A text, or a list of parts such as {"type": "text", "text": "Hi"}.
History: TypeAlias = list[dict[str, Any]]


class Chat:
    """It has its own KV cache on the model's weights. `messages` ends with the last answer, and may be edited.

    `options`, such as its tools, apply to each turn that does not give its own.
    """

    def __init__(self, model: Model, system: str | None = None, **options: Unpack[Options]) -> None:
        self._engine, self._image_cache, self._options = engine_of(model).fork(), ImageCache(model), options
        self._engine.require_chat_template()
        self.messages: History = [] if system is None else [_message("system", system)]

    def send(self, text: Content | Message, **options: Unpack[Options]) -> Generation:
        """Answer the user's `text`, with the options of `generate`.

        In its place may be messages with a role, such as the results of tools. An empty list adds none.
        """
        return self.stream(text, **options).finish()

    def stream(self, text: Content | Message, **options: Unpack[Options]) -> Stream:
        """The turn joins `messages` with its first token. If it is cut short, the answer is what has come so far."""
        return _Turn(self._engine, self.messages, _messages(text), self._options | options, self._image_cache)


class _Turn(Stream):
    def __init__(
        self, engine: Any, history: History, added: History, options: Options, image_cache: ImageCache
    ) -> None:
        if options.get("continue_final_message"):
            raise PomonaError("A Chat starts a new message in each turn. Give continue_final_message to generate.")
        super().__init__(engine, [*history, *added], options, image_cache)
        self.steps = _recorded(self.steps, self._native, history, added)


def _recorded(
    steps: Generator[Step, None, None], source: Any, history: History, added: History
) -> Generator[Step, None, None]:
    """Keep the history up with the steps. A turn that fails leaves it as it was."""
    answer = _message("assistant", "")
    turn = [*added, answer]
    try:
        with closing(steps):
            for number, step in enumerate(steps):
                if number == 0:
                    history += turn
                answer["content"] += step.text
                yield step
    except (Exception, KeyboardInterrupt):
        history[:] = [each for each in history if not any(each is own for own in turn)]
        raise
    finally:
        answer.update(json.loads(source.result())["message"])


def _messages(given: Any) -> History:
    listed = given if isinstance(given, list | tuple) else [given]
    if all(isinstance(each, Mapping) and "role" in each for each in listed):
        return [{**each} for each in listed]
    return [_message("user", given)]


def _message(role: str, content: Content) -> dict[str, Any]:
    if not isinstance(content, str | list | tuple):
        raise PomonaError(f"The {role} message must be text or a list of parts, not {type(content).__name__}.")
    return {"role": role, "content": content}
