"""Python's side of structured output: xgrammar, and Python's types and functions as JSON Schemas."""

import importlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pomona.errors import PomonaError

Schema: TypeAlias = Mapping[str, Any] | type  # A JSON Schema, or a type such as a pydantic model or a dataclass.
Tool: TypeAlias = Mapping[str, Any] | Callable[..., object]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str


def grammar_compiler(vocabulary: list[bytes], stop_ids: list[int], cache_bytes: int) -> Callable[[str], object]:
    """The `GrammarCompiler` of native/generation/constraints/library.h: a function from EBNF to a matcher."""
    xgrammar = _imported("xgrammar")
    compiler = xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo(vocabulary, stop_token_ids=stop_ids), cache_limit_bytes=cache_bytes
    )

    def matcher(ebnf: str) -> object:
        try:
            return xgrammar.GrammarMatcher(compiler.compile_grammar(ebnf))
        except RuntimeError as error:
            raise PomonaError(str(error)) from error

    return matcher


def read_schema(schema: object) -> tuple[object, Callable[[str], Any]]:
    """Its JSON Schema, and the function that makes an answer's text a value."""
    if schema is None or isinstance(schema, Mapping | bool | str | int | float | list):
        return schema, json.loads  # The engine judges it.
    pydantic = _imported("pydantic")
    try:
        adapter = pydantic.TypeAdapter(schema)
        described = adapter.json_schema()
    except (pydantic.PydanticUserError, TypeError, AttributeError) as error:
        raise PomonaError(f"schema must be a JSON Schema, a pydantic model or a dataclass: {error}") from error

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except pydantic.ValidationError as error:  # A validator may ask for more than the JSON Schema says.
            raise PomonaError(f"The answer {text} fails the schema's own validators: {error}") from error

    return described, parse


def read_tools(tools: object) -> object:
    """Each function becomes its JSON Schema, by transformers' rules."""
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        return tools  # The engine judges it.
    return [_described(each) if inspect.isroutine(each) else each for each in tools]


def _described(function: Any) -> object:
    utils = _imported("transformers.utils.chat_template_utils")
    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise PomonaError(f"The function {function.__name__} cannot be a tool: {error}") from error


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise PomonaError(
            f"A schema, a regex or tools need {error.name}, from the hub extra: pip install 'pomona[hub]'"
        ) from error
