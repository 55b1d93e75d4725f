"""A model's tokenizer and chat template, in a form that travels inside the .pte."""

import functools
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, TypeAlias

import jinja2.sandbox
import tokenizers
import torch

from pomona.errors import PomonaError

METHOD = "tokenizer"  # A constant method: compressed JSON, as a tensor of bytes.

_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

Message: TypeAlias = Mapping[str, object]  # With a "role" and a "content".


@dataclass(frozen=True)
class Tokenizer:
    """It needs nothing from transformers, and no file."""

    definition: str  # What tokenizer.json holds.
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_ids: list[int]
    tidies_spaces: bool = False  # Whether decoded text loses those before punctuation and contractions, as T5's does.

    @classmethod
    def of(cls, tokenizer: Any, stop_ids: list[int]) -> "Tokenizer":
        backend = tokenizer.backend_tokenizer
        return cls(
            backend.to_str(),
            tokenizer.get_chat_template() if tokenizer.chat_template else None,
            {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
            stop_ids,
            tokenizer.clean_up_tokenization_spaces and not isinstance(backend.model, tokenizers.models.BPE),
        )

    def to_tensor(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(zlib.compress(json.dumps(asdict(self)).encode())), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, data: torch.Tensor) -> "Tokenizer":
        try:
            return cls(**json.loads(zlib.decompress(data.numpy().tobytes())))
        except (zlib.error, ValueError, TypeError) as error:
            raise PomonaError(f"The tokenizer in the file is damaged: {error}.") from error

    @functools.cached_property
    def backend(self) -> tokenizers.Tokenizer:
        loaded = tokenizers.Tokenizer.from_str(self.definition)
        loaded.no_truncation()
        loaded.no_padding()
        return loaded

    def __str__(self) -> str:
        template = ", with a chat template" if self.chat_template else ""
        return f"{type(self.backend.model).__name__} of {self.backend.get_vocab_size()} tokens{template}"

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def tidied(self, text: str) -> str:
        for spaced in _SPACED if self.tidies_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The conversation, up to where the assistant's answer starts."""
        given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            text = self._template.render({**self.special_tokens, **given})
        except (jinja2.TemplateError, TypeError) as error:
            raise PomonaError(f"The model's chat template failed: {error}") from error
        return self.backend.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        # The template comes with the model, so it gets a sandbox.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        # transformers has a block of its own, which marks text for training and renders as it is.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", self.chat_template or "")
        return jinja.from_string(source)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
