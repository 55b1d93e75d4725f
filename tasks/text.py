"""Python's libraries for text, as the engine calls them: `tokenizers`, and Jinja for the chat template."""

import functools
import json
import re
from datetime import datetime
from typing import Any

import jinja2.sandbox

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.tasks.structured import grammar_compiler


class TextCodec:
    """The `Tokenizer` of native/generation/text/tokenizer.h."""

    grammar_compiler = staticmethod(grammar_compiler)

    def __init__(self, stored: Tokenizer) -> None:
        self._backend, self._source = stored.backend, stored.chat_template or ""

    def encode(self, text: str, adds_special_tokens: bool) -> list[int]:
        return self._backend.encode(text, add_special_tokens=adds_special_tokens).ids

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def render(self, variables: str) -> str:
        try:
            return self._template.render(json.loads(variables))
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise PomonaError(f"The model's chat template failed: {error}") from error

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        # The template comes with the model, so it gets a sandbox.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        jinja.filters["tojson"] = _to_json
        # transformers has a block of its own, which marks text for training and renders as it is.
        return jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", self._source))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """With the arguments of transformers' filter, in their order."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
