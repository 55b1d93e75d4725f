"""The data that a draft head is distilled on: texts that the model writes in large batches, with its hidden states."""

import contextlib
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicLayer

from pomona.frontends.hub.checkpoint import Pretrained

_SAMPLED_FROM = 40  # Of the likeliest tokens.
_QUESTION_TEMPERATURE, _ANSWER_TEMPERATURE, _GREEDY = 1.2, 0.6, 1e-4
_SHORT_QUESTION, _LONGEST_QUESTION = 4, 40
# Left to itself, a chat model asks mostly what it was last tuned on. So most questions start with one of these.
_OPENERS = (
    *("What is", "What are", "What does", "What was", "What should I", "What happens", "Why is", "Why do", "Why are"),
    *("How do I", "How does", "How can", "How is", "How many", "Who was", "Where", "When", "Which", "Is it"),
    *("Should I", "Can you", "Could you", "Explain", "Describe", "Tell me about", "Give me", "List", "Suggest"),
    *("Recommend", "Compare", "Help me", "Write a", "Write a short", "Write an", "Create a", "I am", "I want to"),
    *("I need", "My"),
)


@dataclass(frozen=True)
class Samples:
    """All are [texts, positions, ...]. `hidden` is what the model computed from the token there."""

    tokens: Tensor
    hidden: Tensor
    is_answer: Tensor  # Whether the next token is the model's own choice, in an answer.

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> "Samples":
        return Samples(*(getattr(self, each.name)[index] for each in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence["Samples"], axis: int) -> "Samples":
        return cls(*(torch.cat([getattr(part, each.name) for part in parts], axis) for each in fields(cls)))


@dataclass(frozen=True)
class Template:
    """The tokens around a chat's messages. A model with no chat template only has an opening."""

    opening: list[int]
    before_answer: list[int]
    after_answer: list[int]
    openers: list[list[int]]
    stop_ids: Collection[int]
    ends_sentence: Callable[[int], bool]

    @classmethod
    def of(cls, tokenizer: Any, stop_ids: Collection[int]) -> "Template":
        if tokenizer is None:
            return cls([0], [], [], [[]], stop_ids, lambda _: True)

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        def ends_sentence(token: int) -> bool:
            return tokenizer.decode([token]).rstrip().endswith(("?", ".", "\N{FULLWIDTH QUESTION MARK}"))

        openers = [*map(encode, _OPENERS), *[[]] * (len(_OPENERS) // 4)]
        if not (pieces := _around_messages(tokenizer)):
            return cls(tokenizer.encode("\n"), [], [], openers, stop_ids, ends_sentence)
        opening, *_, after_answer, before_answer = map(encode, pieces)
        return cls(opening or encode("\n"), before_answer, after_answer, openers, stop_ids, ends_sentence)


def _around_messages(tokenizer: Any) -> list[str] | None:
    """The text around a question, an answer and another question. Some templates take a message only in parts."""
    mark = "\N{OBJECT REPLACEMENT CHARACTER}"
    for content in (mark, [{"type": "text", "text": mark}]) if tokenizer.chat_template else ():
        turns = [{"role": role, "content": content} for role in ("user", "assistant", "user")]
        with contextlib.suppress(TemplateError, TypeError):
            pieces = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True).split(mark)
            if len(pieces) > len(turns):
                return pieces
    return None


class _Chat:
    """One row of a batch. The model writes both sides, and the template's tokens are put in between."""

    def __init__(self, template: Template, choices: random.Random, passage: Sequence[int], is_greedy: bool) -> None:
        self._template, self._choices, self._is_greedy = template, choices, is_greedy
        self._forced = deque([*template.before_answer, *passage] if passage else choices.choice(template.openers))
        self._asked = None if passage else 0  # The tokens of the question so far, or None in an answer.

    @property
    def is_answering(self) -> bool:
        return self._asked is None and not self._forced

    @property
    def temperature(self) -> float:
        if not self.is_answering:
            return _QUESTION_TEMPERATURE
        return _GREEDY if self._is_greedy else _ANSWER_TEMPERATURE

    def next(self, sampled: int) -> int:
        template = self._template
        if self._forced:
            return self._forced.popleft()
        stops = sampled in template.stop_ids
        if self._asked is None:
            if stops:
                self._forced.extend([*template.after_answer, *self._choices.choice(template.openers)])
                self._asked = 0
        else:
            self._asked += 1
            is_whole = self._asked >= _SHORT_QUESTION and template.ends_sentence(sampled)
            if stops or is_whole or self._asked == _LONGEST_QUESTION:
                self._forced.extend(template.before_answer)
                self._asked = None
        return self._forced.popleft() if stops and self._forced else sampled


class _PreallocatedLayer(DynamicLayer):
    """transformers' own layer copies all its keys and values for each token, which would take most of the time."""

    def __init__(self, filled: Any, length: int) -> None:
        super().__init__()
        vars(self).update(vars(filled))
        self._room = [functional.pad(each, (0, 0, 0, length)) for each in (filled.keys, filled.values)]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + key_states.shape[-2]
        for room, new in zip(self._room, (key_states, value_states), strict=True):
            room[..., start:stop, :] = new
        self.keys, self.values = (room[..., :stop, :] for room in self._room)
        return self.keys, self.values


class _StackedQueries(TorchFunctionMode):
    """Makes the query heads that share a key head the rows of one matmul, which is 5 times as fast in bfloat16."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and kwargs.get("enable_gqa") and args[0].shape[2] == 1:
            query, key, *rest = args
            return func(query.reshape(*key.shape[:2], -1, query.shape[-1]), key, *rest, **kwargs).flatten(1, 2)[
                :, :, None
            ]
        return func(*args, **kwargs)


@dataclass
class Sampler:
    model: Pretrained
    template: Template
    layers: Sequence[int]  # Which of transformers' `hidden_states` to keep.
    length: int  # Of a text, after the opening.
    passages: Iterator[Sequence[int]]  # Of the user's text. Rows take these while there are any.

    def __post_init__(self) -> None:
        self._choices, self._generator = random.Random(0), torch.Generator().manual_seed(0)

    @torch.no_grad()
    def steps(self, count: int, greedy: int) -> Iterator[Samples]:
        """Each position of `count` texts. In the first `greedy` of them, the answers are the likeliest tokens."""
        chats = [
            _Chat(self.template, self._choices, () if row < greedy else next(self.passages, ()), row < greedy)
            for row in range(count)
        ]
        cache, tokens = self._after_opening(count), torch.full([count], self.template.opening[-1])
        for _ in range(self.length):
            with _StackedQueries():
                ids = tokens[:, None].to(self.model.device)
                output = self.model(input_ids=ids, cache=cache, use_cache=True, output_hidden_states=True)
            hidden = torch.cat([output.hidden_states[each] for each in self.layers], -1).bfloat16().cpu()
            yield Samples(tokens[:, None], hidden, torch.tensor([[each.is_answering] for each in chats]))
            logits, likeliest = (each.cpu() for each in output.logits[:, 0].topk(_SAMPLED_FROM))
            weights = (logits.float() / torch.tensor([[each.temperature] for each in chats])).softmax(-1)
            sampled = likeliest.gather(1, torch.multinomial(weights, 1, generator=self._generator))[:, 0]
            tokens = torch.tensor([chat.next(token) for chat, token in zip(chats, sampled.tolist(), strict=True)])

    def _after_opening(self, count: int) -> transformers.Cache:
        """The opening is the same in all texts, so it is computed once. Its last token is left for the first step."""
        cache: Any = transformers.DynamicCache(config=self.model.config)
        device = self.model.device
        ids = self.template.opening[:-1] or self.template.opening
        self.model(input_ids=torch.tensor([ids], device=device), cache=cache, use_cache=True)
        cache.reorder_cache(torch.zeros(count, dtype=torch.int64, device=device))
        for index, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                cache.layers[index] = _PreallocatedLayer(layer, self.length)
        return cache
