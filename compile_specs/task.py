"""What a file is for, and all that a caller needs to know to use it so. It travels inside the .pte."""

from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

import torch

from pomona.compile_specs.envelope import Format
from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError

METHOD = "task"  # A constant method, which returns the sealed descriptor as a tensor of bytes.
TEXT_GENERATION, IMAGE_TEXT_TO_TEXT, EMBEDDING = "text-generation", "image-text-to-text", "sentence-similarity"
CAUSAL = TEXT_GENERATION, IMAGE_TEXT_TO_TEXT  # The tasks whose `forward` is a causal language model.
# A decoder's file may have this method too. It reads a few tokens as the decoder does, and gives the logits of each.
SCORE, MOST_SCORED = "score", 16
# And this one, which goes on from the likeliest token a few times. It gives the logits of each step, and those tokens.
UNROLLED, MOST_UNROLLED = "unrolled", 8
# A draft head: `(input_ids [1, 1], cache_position [1]) -> (the next tokens, their probabilities)`, each [1, length].
DRAFT = "draft"
# A recurrent model's `(cache_position [n])`, which keeps only those first tokens of the call of `score` just before.
REWIND = "rewind"
ANY_LENGTH = "enable_dynamic_shape"  # If false, ExecuTorch's runner prefills one token at a time.
# An encoder-decoder's file has the first of these methods, and Whisper's has both.
ENCODE, LOG_MEL = "encode", "log_mel"
# A file that takes images has these. `Vision` explains them, and the id that stands for a token of an image.
PREPARE_IMAGE, ENCODE_IMAGE, STAGE_IMAGES, STAGED_TOKEN = "prepare_image", "encode_image", "stage_images", 2**30

Constant: TypeAlias = torch.Tensor | int | list[int]
Setting: TypeAlias = "str | float | list[Setting] | dict[str, Setting] | None"


def _move_rules(body: Any) -> None:
    """Version 1 had logit rules only for an encoder-decoder, and Whisper only transcribed."""
    if encoding := body.get("encoding"):
        body["decoding"]["rules"] = encoding.pop("rules")
        if speech := encoding["speech"]:
            speech["task_id"] = speech.pop("transcribe_id")


TASK = Format("task descriptor", b"PTSK", 2, (_move_rules,))  # native/generation/task.cpp reads it too.


@dataclass(frozen=True)
class Rules:
    """The logit rules of a model's own settings. The source is an encoder's input, or else the prompt."""

    forced_first: int | None = None
    forced_last: int | None = None  # For an answer that reaches its limit.
    suppressed: list[int] = field(default_factory=list)
    suppressed_first: list[int] = field(default_factory=list)
    min_length: int = 0  # It counts the prompt, or the tokens that start an encoder-decoder's answer.
    min_new_tokens: int = 0
    no_repeat_ngram: int = 0
    source_no_repeat_ngram: int = 0
    source_repetition_penalty: float = 1.0
    bad_words: list[list[int]] = field(default_factory=list)
    sequence_bias: list[tuple[list[int], float]] = field(default_factory=list)
    length_decay: tuple[int, float] | None = None  # After so many new tokens, the stop tokens gain by that factor.


@dataclass(frozen=True)
class Beams:
    count: int = 1
    length_penalty: float = 1.0
    # When a search with enough finished beams stops: "always", by a "heuristic", or "never" while one could improve.
    early_stopping: str = "heuristic"


@dataclass(frozen=True)
class Decoding:
    """A method `(input_ids [1, n], cache_position [n]) -> the last position's logits`, with the text so far as state.

    A call may start at 0, or where the last one ended. Where else it may start follows from the kinds of state.
    """

    context: int  # The most tokens of a text,
    chunk: int  # and of one call.
    method: str = "forward"
    # The tokens that the smallest ring of a sliding layer holds. Once a text has outgrown it, a call can start at
    # most `rollback` tokens before the furthest one that was read.
    ring: int | None = None
    rollback: int = 0
    is_recurrent: bool = False  # If so, the one earlier place to start at is where the last call did. See REWIND.
    stop_ids: list[int] = field(default_factory=list)
    sampling: dict[str, float] = field(default_factory=dict)  # The model's own settings, by the names of `generate`.
    stop_strings: list[str] = field(default_factory=list)
    max_new_tokens: int | None = None  # The default limit of an answer,
    max_length: int | None = None  # or else of the prompt and the answer together.
    rules: Rules = field(default_factory=Rules)
    beams: Beams = field(default_factory=Beams)

    @classmethod
    def implied_by(cls, signature: Signature | None) -> "Decoding | None":
        """What is safe to assume of a program alone, or of a file with no descriptor. None if it is no decoder."""
        if not signature or [slot.name for slot in signature.inputs] != ["input_ids", "cache_position"]:
            return None
        if not signature.symbols:
            return None
        length = signature.symbols[0].max
        if all(slot.name.endswith(("key_cache", "value_cache", "cursor.length")) for slot in signature.state):
            return cls(length, length)
        return cls(length, length, ring=0)  # Of any other state, only that it can carry on.

    def runner_methods(self) -> dict[str, Constant]:
        """The constant methods that ExecuTorch's own `TextLLMRunner` asks a file for."""
        sizes = {"get_max_seq_len": self.chunk, "get_max_context_len": self.context}
        stops = {"get_eos_ids": self.stop_ids} if self.stop_ids else {}
        return {**sizes, **stops, "use_kv_cache": True, ANY_LENGTH: True}


@dataclass(frozen=True)
class Speech:
    """Whisper's method `log_mel(samples [1, window]) -> features [1, bins, frames]`, and its special tokens."""

    sampling_rate: int
    window: int  # In samples,
    hop: int  # as are the step from one frame to the next,
    reach: int  # how far a frame reads to either side,
    tick: int  # and the step from one timestamp to the next.
    no_timestamps_id: int  # The tokens after it are the timestamps.
    max_first_timestamp: int | None = None
    task_id: int | None = None  # The token for transcribing, or for translating.
    languages: dict[str, int] = field(default_factory=dict)  # By code, and then by name. Empty if it is English only.
    language_id: int | None = None  # Of a model that was tuned for one language.
    has_timestamps: bool = False  # Whether audio that fits one window gets them too.
    # A window has no speech if the no-speech token is likelier than this, and its answer less likely than that.
    no_speech_threshold: float = 0.6
    logprob_threshold: float = -1.0

    @property
    def codes(self) -> dict[int | None, str]:
        """By each language's token."""
        return {token: code for code, token in reversed(self.languages.items())} or {None: "en"}


@dataclass(frozen=True)
class Encoding:
    """The method `encode` reads a source into the state that the decoder attends to. An answer then starts at 0."""

    length: int  # The most tokens of a source, or its frames.
    start_id: int
    speech: Speech | None = None


@dataclass(frozen=True)
class Resizing:
    """To `height` by `width`: stretched, or scaled to a `shortest_edge` and cropped in the center."""

    height: int
    width: int
    filter: str  # "bilinear", "bicubic" or "lanczos", with antialiasing.
    shortest_edge: int | None = None


@dataclass(frozen=True)
class Vision:
    """How images reach the decoder.

    - `prepare_image(uint8 [height, width, 3])` gives the encoder's inputs for an image that `resizing` has sized.
    - `encode_image(pixel_values, ...)` gives the embeddings [tokens, width] of one tile, or of the whole image.
    - `stage_images(embeddings [window, width], offsets [window, 1 + axes], first [1])` writes the state for the
      positions from `first` on. The decoder takes a position's embedding from there if its id is `STAGED_TOKEN`. The
      offsets are how many later tokens it attends to, and then what each axis of multimodal RoPE adds to its position.
      Positions beyond the window get its last offsets.
    """

    token_id: int  # Of the placeholders, one for each embedding.
    marker: str  # What the chat template writes for an image. The processor replaces it by a text with placeholders.
    dtype: str
    width: int
    window: int
    axes: int
    has_tiles: bool
    bidirectional: list[str]  # The types of layer in which the tokens of an image attend to each other both ways.
    resizing: Resizing
    processor_kwargs: dict[str, Setting]  # With these, the processor gives what `prepare_image` does.
    text: str  # In place of the marker, for such an image,
    offsets: list[int]  # and those of RoPE for each of its tokens, and then for all that follows it.
    chat_prefix: list[int]  # What the processor puts before the chat template's tokens, such as LLaVA's BOS.


_PARTS = {"beams": Beams, "decoding": Decoding, "encoding": Encoding, "rules": Rules, "speech": Speech}
_PARTS |= {"resizing": Resizing, "vision": Vision}


def _with_parts(fields: dict[str, Any]) -> dict[str, Any]:
    parts = {name: kind(**_with_parts(fields[name])) for name, kind in _PARTS.items() if fields.get(name)}
    return {**fields, **parts}


@dataclass(frozen=True)
class Task:
    """A field that is added later needs a default, which the older files then get."""

    name: str  # As transformers' pipelines are named.
    family: str | None = None  # transformers' model type.
    decoding: Decoding | None = None
    labels: list[str] = field(default_factory=list)  # Of a classifier, by the place of their logits.
    preprocessing: dict[str, Setting] = field(default_factory=dict)  # The settings of the model's own processor.
    left_out: list[str] = field(default_factory=list)  # The parts of a multimodal checkpoint, such as "vision".
    encoding: Encoding | None = None
    vision: Vision | None = None

    def constant_methods(self) -> dict[str, Constant]:
        sealed = torch.frombuffer(bytearray(TASK.seal(asdict(self))), dtype=torch.uint8)
        if self.decoding and self.name in CAUSAL:
            return {METHOD: sealed, **self.decoding.runner_methods()}
        return {METHOD: sealed}

    @classmethod
    def from_bytes(cls, data: bytes) -> "Task":
        body = TASK.open(data)
        try:
            return cls(**_with_parts(body))
        except (TypeError, AttributeError) as error:
            raise PomonaError(f"The {TASK.name} is damaged: {error}.") from error

    def __str__(self) -> str:
        details = [self.family, self.decoding and f"a context of {self.decoding.context} tokens"]
        if self.encoding and not self.encoding.speech:
            details.append(f"a source of {self.encoding.length} tokens")
        details.append(f"{len(self.labels)} label{'s' * (len(self.labels) > 1)}" if self.labels else None)
        return ", ".join([self.name, *(str(each) for each in details if each)])
