"""A loaded model's native generation engine, and the JSON in which Python talks to it."""

import dataclasses
import json
import math
import re
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from typing import Any

from pomona.compile_specs import tokenizer
from pomona.errors import PomonaError
from pomona.runtime_bridge import shutdown
from pomona.runtime_bridge.model import Model
from pomona.runtime_bridge.registry import native
from pomona.tasks.text import TextCodec

_DEEPEST_NESTING = 100
_ENGINES: "weakref.WeakKeyDictionary[Model, Any]" = weakref.WeakKeyDictionary()


def engine_of(model: Model, assumed_context: int | None = None) -> Any:
    """There is one for each `Model`, and it ends with it. `assumed_context` is for a file that does not say its own."""
    if not isinstance(model, Model):
        raise PomonaError(f"The model must be the result of pomona.load(), not {type(model).__name__}.")
    if model not in _ENGINES:
        has_tokenizer = tokenizer.METHOD in model.methods
        codec = TextCodec(tokenizer.Tokenizer.from_tensor(model.run(tokenizer.METHOD))) if has_tokenizer else None
        with shutdown.exit_guard:
            name = str(model.path).encode(errors="replace").decode()
            _ENGINES[model] = native().generation.Engine(model.native, name, codec, assumed_context)
    return _ENGINES[model]


def steps_of(source: Any) -> Generator[dict[str, Any], None, None]:
    """Pull from a native stream or transcriber. One that is dropped gives its KV cache back at once."""

    def pull() -> str | None:
        with shutdown.exit_guard:
            return source.next()

    try:
        while step := pull():
            yield json.loads(step)
    finally:
        source.cancel()
        pull()


def to_json(value: object, what: str) -> str:
    """`what` names the value in an error."""
    text = json.dumps(_plain(value, what, 0), ensure_ascii=False)
    if re.search("[\ud800-\udfff]", text):  # How Python holds an argument's stray bytes.
        raise PomonaError(f"{what} is not UTF-8 text.")
    return text


def options_to_json(options: Mapping[str, object]) -> str:
    """An error names its option."""
    return "{" + ", ".join(f"{json.dumps(name)}: {to_json(value, name)}" for name, value in options.items()) + "}"


def _plain(value: Any, what: str, depth: int) -> object:
    if depth > _DEEPEST_NESTING:
        raise PomonaError(f"{what} nests more than {_DEEPEST_NESTING} levels deep.")
    if hasattr(value, "tolist"):  # The arrays and numbers of NumPy and torch.
        value = value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    elif hasattr(value, "model_dump") and not isinstance(value, type):  # A message of an SDK that uses pydantic.
        value = value.model_dump()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(_plain(key, what, depth + 1)): _plain(each, what, depth + 1) for key, each in value.items()}
    if isinstance(value, Sequence | Set | Iterator) and not isinstance(value, bytes | bytearray):
        return [each if type(each) is int else _plain(each, what, depth + 1) for each in value]
    raise PomonaError(f"{what} must be text, numbers, or lists and dictionaries of those, not {type(value).__name__}.")
