"""What a loaded file says of its language model, and prompts as that model's tokens."""

import operator
import re
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias, cast

from pomona.compile_specs import task, tokenizer
from pomona.compile_specs.task import Decoding, Encoding, Task
from pomona.compile_specs.tokenizer import Message, Tokenizer
from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.decoder import Lender, shared_length
from pomona.tasks.drafts import Costs

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]

_NEXT_TURN = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
_KNOWN: "weakref.WeakKeyDictionary[Model, Language]" = weakref.WeakKeyDictionary()


def task_of(model: Model) -> Task | None:
    """The file's descriptor, if it has one."""
    return Task.from_bytes(model.run(task.METHOD).numpy().tobytes()) if task.METHOD in model.methods else None


@dataclass(frozen=True)
class Language:
    """There is one for each `Model`. It holds no reference to it, so it ends with it."""

    path: Path
    decoding: Decoding
    tokenizer: Tokenizer | None
    lender: Lender  # For `generate` and `stream`.
    encoding: Encoding | None = None  # Of an encoder-decoder.
    # By the draft model's path. None is for drafts from the text itself.
    costs: dict[Path | None, Costs] = field(default_factory=lambda: defaultdict(Costs))

    @classmethod
    def of(cls, model: Model, assumed: Decoding | None = None) -> "Language":
        """`assumed` is for a file that has neither a descriptor nor a signature."""
        if not isinstance(model, Model):
            raise PomonaError(f"The model must be the result of pomona.load(), not {type(model).__name__}.")
        if model not in _KNOWN:
            words = Tokenizer.from_tensor(model.run(tokenizer.METHOD)) if tokenizer.METHOD in model.methods else None
            described = task_of(model)
            decoding = described.decoding if described else assumed or Decoding.implied_by(model.signature())
            if decoding is None:
                found = f"it is for {described.name}" if described else "its forward takes other inputs"
                raise PomonaError(f"{model.path} is not a language model: {found}.")
            if words and not described:
                decoding = replace(decoding, stop_ids=words.stop_ids)
            _KNOWN[model] = cls(
                model.path, decoding, words, Lender(decoding), described.encoding if described else None
            )
        return _KNOWN[model]

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise PomonaError(
                f"{self.path} has no tokenizer. Export it from a Hugging Face model that has one, or give token ids."
            )
        return self.tokenizer

    def require_template(self) -> Tokenizer:
        if not (words := self.require_tokenizer()).chat_template:
            raise PomonaError(f"{self.path} has no chat template, so it can only continue a text.")
        return words

    def encode(self, prompt: Prompt) -> tuple[list[int], int]:
        """The tokens, and how many of them a later prompt is likely to start with."""
        if isinstance(prompt, str):
            ids = self.require_tokenizer().encode(_text(prompt))
        elif isinstance(prompt, list | tuple) and prompt and all(isinstance(each, Mapping) for each in prompt):
            return self._encode_chat(cast(Sequence[Message], prompt))
        else:
            ids = _ids(prompt)
        return self._fitting(ids), len(ids)

    def _encode_chat(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        words = self.require_template()
        for message in messages:
            if not {"role", "content"} <= message.keys():
                raise PomonaError(f"A message needs a role and a content, and one has {', '.join(message) or 'none'}.")
            _text(str(message["content"]))
        ids = later = self._fitting(words.encode_chat(messages))
        # A template may open the answer in a way that it drops from the history, as for a model that thinks first.
        with suppress(PomonaError):
            later = words.encode_chat([*messages, *_NEXT_TURN])
        return ids, shared_length(ids, later)

    def _fitting(self, ids: list[int]) -> list[int]:
        most = self.encoding.length if self.encoding else self.decoding.context - 1
        if not 0 < len(ids) <= most:
            advice = " Export it with a larger --max-context." if ids else ""
            raise PomonaError(f"The prompt has {len(ids)} tokens, and {self.path} takes from 1 to {most}.{advice}")
        return ids


def _text(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):  # How Python holds an argument's stray bytes.
        raise PomonaError("The prompt or the system message is not UTF-8 text.")
    return text


def _ids(prompt: Prompt) -> list[int]:
    if not isinstance(prompt, bytes | Mapping):
        with suppress(TypeError):
            return [operator.index(each) for each in cast(Sequence[int], prompt)]
    raise PomonaError("The prompt must be text, a list of messages, or a flat list of token ids.")
