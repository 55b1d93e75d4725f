"""A model's tokenizer and chat template, in a form that travels inside the .pte."""

import contextlib
import functools
import json
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

import tokenizers
import torch

from pomona.errors import PomonaError

METHOD = "tokenizer"  # A constant method: compressed JSON, as a tensor of bytes.

# Where tokenizer libraries tend to differ. A host's own has to encode these as Python's does.
_SAMPLES = (
    "Hello, world! It's 1,234.56 or 7890.",
    " Café, naïve Über-Größe; cafe\u0301.",
    "Привет, 世界、こんにちは 👋🏽",
    "def f(x):\n\treturn  x_1\n\n",
)


@dataclass(frozen=True)
class CallForm:
    """Calls read: trigger, opening, NAME, middle, ARGUMENTS, more of (separator, NAME, middle, ARGUMENTS), closing."""

    trigger: str  # It ends an answer's text. With none, calls are the whole answer.
    opening: str
    middle: str
    separator: str  # Empty if an answer has only one call.
    closing: str


@dataclass(frozen=True)
class ValueSyntax:
    """How a call's arguments are written. The defaults are JSON's."""

    comma: str = ", "
    colon: str = ": "
    quote: str = ""  # If set, it stands on both sides of a string, which has no escapes, and keys are bare.
    # If set, they enclose each argument in place of an object's braces, and an argument that is a string is bare.
    before_key: str = ""
    after_key: str = ""
    after_value: str = ""
    sorts_keys: bool = False


@dataclass(frozen=True)
class ToolFormat:
    forms: list[CallForm]
    syntax: ValueSyntax


@dataclass(frozen=True)
class Tokenizer:
    """It needs nothing from transformers, and no file."""

    definition: str  # What tokenizer.json holds.
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_ids: list[int]
    tidies_spaces: bool = False  # Whether decoded text loses those before punctuation and contractions, as T5's does.
    # The texts with which an answer switches to its "reasoning", or back to its "text".
    markers: dict[str, str] = field(default_factory=dict)
    samples: list[tuple[str, list[int]]] = field(default_factory=list)  # Texts with their ids.
    # For a model that takes images, the JSON files from which transformers rebuilds its processor, by name.
    processor_files: dict[str, str] = field(default_factory=dict)
    tool_format: dict[str, Any] | None = None  # A `ToolFormat`, if the model's is known.

    @classmethod
    def of(cls, tokenizer: Any, stop_ids: list[int], markers: dict[str, str] | None = None) -> "Tokenizer":
        backend = tokenizer.backend_tokenizer
        stored = cls(
            backend.to_str(),
            _one_template(tokenizer) if tokenizer.chat_template else None,
            {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
            stop_ids,
            tokenizer.clean_up_tokenization_spaces and not isinstance(backend.model, tokenizers.models.BPE),
            markers or {},
        )
        for text in _SAMPLES:
            with contextlib.suppress(Exception):  # The library's own type, for a word that a small vocabulary lacks.
                stored.samples.append((text, stored.encode(text)))
        return stored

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


def _one_template(tokenizer: Any) -> str:
    """A model may have another template for tools. Jinja drops a line end after a tag, and one that ends a template."""
    plain, with_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    if plain == with_tools:
        return plain
    plain, with_tools = plain.removesuffix("\n"), with_tools.removesuffix("\n")
    return f"{{% if tools is none %}}\n{plain}{{% else %}}\n{with_tools}{{% endif %}}"
