"""The `generate` command: text as it comes, and then how fast it came."""

from collections.abc import Callable
from dataclasses import dataclass

from pomona.compile_specs.tokenizer import METHOD
from pomona.runtime_bridge.model import Model
from pomona.tasks import generation
from pomona.tools.calling import signature_of
from pomona.tools.reports import Report


@dataclass(frozen=True)
class Answer(generation.Generation, Report):
    def __rich__(self) -> str:
        decode = f" at {self.decode_tokens_per_second:.1f} tokens/s" if self.decode_tokens_per_second else ""
        return (
            f"{self.prompt_tokens} prompt tokens at {self.prefill_tokens_per_second:.1f} tokens/s, "
            f"{len(self.tokens)} new{decode}. Stopped by: {self.stopped_by}."
        )


def answer(
    model: Model,
    prompt: str,
    max_tokens: int,
    sampling: generation.Sampling,
    system: str | None,
    chat: bool,
    write: Callable[[str], object],
) -> Answer:
    context = None
    if model.signature() is None and METHOD in model.methods:  # Core ML's files name no inputs.
        context = int(signature_of(model).inputs[1].shape[0])  # type: ignore[arg-type]
    done = generation.generate(
        model, prompt, max_tokens, sampling, system=system, chat=chat, write=write, context=context
    )
    return Answer(**vars(done))
