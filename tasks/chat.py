"""A conversation with a language model, in which each turn reads only its new tokens."""

from typing import Unpack

from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.decoder import Lender
from pomona.tasks.generation import Generation, Options, Request, Stream
from pomona.tasks.language import Language


class Chat:
    """It has its own state on the model's weights. `messages` ends with the last answer, and may be edited."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self._model, self._language = model, Language.of(model)
        self._language.require_template()
        self._lender = Lender(self._language.decoding)
        self.messages = [] if system is None else [_message("system", system)]

    def send(self, text: str, **options: Unpack[Options]) -> Generation:
        """Answer the user's `text`, with the options of `generate`."""
        return self.stream(text, **options).finish()

    def stream(self, text: str, **options: Unpack[Options]) -> Stream:
        """The turn joins `messages` with its first token. If it is cut short, the answer is what has come so far."""
        turn = [_message("user", text), _message("assistant", "")]

        def record(answer: str) -> None:
            self.messages.extend(waiting)
            waiting.clear()
            turn[1]["content"] = answer

        request, waiting = Request(self._language, [*self.messages, turn[0]], options), [*turn]
        return Stream(request, self._lender.lend(self._model), record)


def _message(role: str, content: str) -> dict[str, str]:
    if not isinstance(content, str):
        raise PomonaError(f"The {role} message must be text, not {type(content).__name__}.")
    return {"role": role, "content": content}
