"""Turn tokens into text as they come, up to a stop string."""

import re
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from pomona.compile_specs.tokenizer import Tokenizer

_MAY_BE_TIDIED = re.compile(r" [ ']*(n'?|v|r)?\Z")


class Transcript:
    """What `add` and `finish` return makes up `text`. It holds back whatever may still turn into a stop string."""

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str]) -> None:
        self.text, self.has_stopped = "", False
        self._tokenizer, self._stops = tokenizer, stops
        self._stream, self._held, self._raw = DecodeStream(skip_special_tokens=True), "", ""

    def add(self, token: int) -> str:
        if words := self._tokenizer:
            self._raw += self._stream.step(words.backend, token) or ""
            is_open = _MAY_BE_TIDIED.search(self._raw) if words.tidies_spaces else None
            self._held = words.tidied(self._raw[: is_open.start()] if is_open else self._raw)[len(self.text) :]
        return self._release(is_last=False)

    def finish(self, tokens: list[int]) -> str:
        """The rest, with a character that never became whole."""
        if self.has_stopped or not (words := self._tokenizer):
            return ""
        if (whole := words.tidied(words.backend.decode(tokens))).startswith(self.text):
            self._held = whole[len(self.text) :]
        return self._release(is_last=True)

    def _release(self, is_last: bool) -> str:
        held = self._held
        ends = [place for stop in self._stops if (place := held.find(stop)) >= 0]
        self.has_stopped = bool(ends)
        if self._stops and not ends and not is_last:
            ends = [place for place in range(len(held)) if any(stop.startswith(held[place:]) for stop in self._stops)]
        end = min(ends, default=len(held))
        self.text, self._held = self.text + held[:end], held[end:]
        return held[:end]
