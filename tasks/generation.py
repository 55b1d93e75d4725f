"""`generate` and `stream`: Python's face of the generation engine in native/generation."""

import inspect
import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypedDict, Unpack, cast

from pomona.errors import PomonaError
from pomona.runtime_bridge import shutdown
from pomona.runtime_bridge.model import Model
from pomona.runtime_bridge.registry import native
from pomona.tasks.audio import Audio, read_audio
from pomona.tasks.engine import engine_of, options_to_json, steps_of, to_json
from pomona.tasks.images import ImageCache, ImageSource
from pomona.tasks.structured import Schema, Tool, ToolCall, read_schema, read_tools

Message: TypeAlias = Mapping[str, object]  # With a "role" and a "content".
Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]
Write: TypeAlias = Callable[[str], object]


class Options(TypedDict, total=False):
    """None, or no entry, leaves an option at the model's own setting. docs/language.md explains each."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    num_beams: int | None
    logprobs: bool | int | None
    speculate: bool | None
    num_draft_tokens: int | None
    draft: Model | None
    schema: Schema | None
    regex: str | None
    tools: Sequence[Tool] | None
    tool_choice: str | None
    chat_template_kwargs: Mapping[str, object] | None
    continue_final_message: bool | str | None
    allow_special_tokens: bool | None
    images: Sequence[ImageSource] | None
    processor_kwargs: Mapping[str, Any] | None
    use_processor: bool | None


@dataclass(frozen=True)
class Generation:
    text: str  # Without special tokens, the reasoning or the stop string. Empty if the file has no tokenizer.
    tokens: list[int]  # With those that stopped it.
    prompt_tokens: int
    reused_tokens: int  # Those of the prompt that the KV cache already held.
    passes: int  # Forward passes, with those of the prefill.
    stopped_by: str  # "stop token", "stop string", "max tokens" or "end of context".
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None
    reasoning: str
    logprobs: list[float] | None  # Of each token, if they were asked for.
    top_logprobs: list[list[tuple[int, float]]] | None  # The likeliest tokens in each one's place.
    parsed: Any  # The schema's value. None with no schema, with tool calls, or if the answer was cut short.
    tool_calls: list[ToolCall]
    message: dict[str, Any]  # The answer as a conversation's history should hold it.

    def __str__(self) -> str:
        return self.text


class Step(NamedTuple):
    """A new token, and the text that has become certain with it."""

    token: int
    text: str
    reasoning: str


class Stream(Iterator[str]):
    """An answer's text, piece by piece. Once it has ended, `result` has the whole `Generation`.

    `steps` gives the same answer token by token, and with its reasoning.
    """

    def __init__(self, engine: Any, prompt: Prompt | Audio, options: Options, image_cache: ImageCache) -> None:
        settings: dict[str, Any] = {**options}
        prompt, images = image_cache.take(prompt, settings)
        draft, seed = settings.pop("draft", None), settings.get("seed")
        if not (draft is None or isinstance(draft, Model)):
            raise PomonaError(f"draft must be the result of pomona.load(), not {type(draft).__name__}.")
        if isinstance(seed, int) and seed > 0:
            settings["seed"] = seed % 2**64
        settings["schema"], self._parse = read_schema(settings.get("schema"))
        settings["tools"] = read_tools(settings.get("tools"))
        if engine.takes_audio:
            given: object = read_audio(cast(Audio, prompt), engine.sampling_rate())
        else:
            given = to_json(prompt, "The prompt or the system message")
        with shutdown.exit_guard:
            self._native = native().generation.Stream(
                engine, given, options_to_json(settings), draft and engine_of(draft), images
            )
        self.steps: Generator[Step, None, None] = _steps(self._native)
        self._result: Generation | None = None

    def __next__(self) -> str:
        while not (text := next(self.steps).text):
            pass
        return text

    @property
    def result(self) -> Generation | None:
        has_ended = inspect.getgeneratorstate(self.steps) == inspect.GEN_CLOSED
        if has_ended and self._result is None and (fields := json.loads(self._native.result()))["stopped_by"]:
            if fields["top_logprobs"]:
                fields["top_logprobs"] = [[tuple(pair) for pair in each] for each in fields["top_logprobs"]]
            text = fields.pop("json")
            fields["parsed"] = None if text is None else self._parse(text)
            fields["tool_calls"] = [ToolCall(**each) for each in fields["tool_calls"]]
            self._result = Generation(**fields)
        return self._result

    def close(self) -> None:
        self.steps.close()

    def finish(self, write: Write | None = None, write_reasoning: Write | None = None) -> Generation:
        """Run to the end. The functions get each piece of the text and of the reasoning."""
        for step in self.steps:
            if write_reasoning and step.reasoning:
                write_reasoning(step.reasoning)
            if write and step.text:
                write(step.text)
        if (result := self.result) is None:
            raise PomonaError("The stream was closed before its end.")
        return result


def _steps(source: Any) -> Generator[Step, None, None]:
    with closing(steps_of(source)) as steps:
        for step in steps:
            yield Step(**step)


def stream(model: Model, prompt: Prompt | Audio, **options: Unpack[Options]) -> Stream:
    """The text of `generate`, piece by piece."""
    return Stream(engine_of(model), prompt, options, ImageCache(model))


def generate(model: Model, prompt: Prompt | Audio, **options: Unpack[Options]) -> Generation:
    """Continue a text or a list of token ids, or answer a list of messages through the model's chat template.

    An encoder-decoder answers its prompt, which for Whisper is one window of audio.

    It has a KV cache of its own, apart from the model's, and reuses the prefix that this holds from the last call.
    """
    return stream(model, prompt, **options).finish()
