import functools

import pytest
import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from harness import partitioner

import pomona
from pomona.compile_specs.task import TEXT_GENERATION, Decoding, Task
from pomona.frontends.hub.generation.tool_calls import chat_tokenizer

from ..reciting import ScriptLoader
from .families import FAMILIES

CONTEXT, ROWS = 4096, 256
BASE, ZERO = 32, 40  # The tokens from ZERO on serve as digits.


class _Scripted(torch.nn.Module):
    """After position p it prefers the token `script[p]`, however the tokens are split into calls.

    Where the script has -1 its logits are random, and differ from one position to the next. From -2 down,
    it says the tokens that it has read, from the first, each as two digits.
    """

    def __init__(self, vocabulary):
        super().__init__()
        self.register_buffer("script", torch.full((CONTEXT,), -1))
        self.register_buffer("read", torch.zeros(CONTEXT, dtype=torch.int64))
        self.register_buffer("noise", torch.randn(ROWS, vocabulary, generator=torch.Generator().manual_seed(0)))

    def forward(self, input_ids, cache_position):
        self.script.add_(0)
        self.read.index_copy_(0, cache_position, input_ids[0])
        step = self.script[cache_position]
        token = self.read[(-2 - step).clamp(min=0) // 2]
        digit = ZERO + torch.where(step % 2 == 0, token // BASE, token % BASE)
        wanted = torch.arange(self.noise.shape[1]) == torch.where(step < -1, digit, step)[:, None]
        return (self.noise[(cache_position + input_ids[0]) % ROWS] + 50 * wanted)[None]


class Speaker:
    """A model with that tokenizer, which is random unless it is told what to say."""

    def __init__(self, path, tokenizer: transformers.PreTrainedTokenizerBase, stops):
        self.tokenizer, module = tokenizer, _Scripted(len(tokenizer) + 3)
        self.stop_ids = tokenizer.convert_tokens_to_ids(stops)
        length, example = torch.export.Dim("tokens", min=1, max=CONTEXT), (torch.ones(1, 3).long(), torch.arange(3))
        forward = torch.export.export(module, example, dynamic_shapes=({1: length}, {0: length}))
        load = torch.export.export(ScriptLoader(module), (module.script.clone(),))
        task = Task(TEXT_GENERATION, decoding=Decoding(CONTEXT, CONTEXT, stop_ids=self.stop_ids))
        constants = {"tokenizer": chat_tokenizer(tokenizer, self.stop_ids).to_tensor(), **task.constant_methods()}
        lowered = to_edge_transform_and_lower(
            {"forward": forward, "load": load}, partitioner=[partitioner("mlx")], constant_methods=constants
        )
        pomona.save(lowered.to_executorch(), path)
        self.model = pomona.load(path)

    def prompt(self, messages, tools=None, chat_template_kwargs=None, continue_final_message=False, **_):
        """The tokens that transformers gives."""
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=not continue_final_message,
            continue_final_message=continue_final_message,
            **chat_template_kwargs or {},
        )["input_ids"]

    def own_prompt(self, messages, **options):
        """The tokens that pomona gives. The model reads them back."""
        count = pomona.generate(self.model, messages, max_tokens=1, **options).prompt_tokens
        model = self._scripted(count, range(-2, -2 - 2 * count, -1))
        digits = [each - ZERO for each in pomona.generate(model, messages, max_tokens=2 * count, **options).tokens]
        return [BASE * high + low for high, low in zip(digits[::2], digits[1::2], strict=True)]

    def _scripted(self, prompt_length, answer):
        script, model = torch.full((CONTEXT,), -1), self.model.fork()
        script[prompt_length - 1 :][: len(answer)] = torch.tensor(answer)
        model.run("load", script)
        return model

    def saying(self, text, messages, **options):
        """A model that wants to answer those messages with `text`, and then to stop."""
        lead = len(self.tokenizer.encode("\n", add_special_tokens=False))
        answer = [*self.tokenizer.encode("\n" + text, add_special_tokens=False)[lead:], self.stop_ids[-1]]
        return self._scripted(len(self.prompt(messages, **options)), answer)

    def answer(self, text, messages, **options):
        return pomona.generate(self.saying(text, messages, **options), messages, **options)

    def favouring(self, characters, bias):
        """A logit_bias for the tokens that hold one of those, with which a random answer ends sooner."""
        tokens = range(len(self.tokenizer))
        return {each: bias for each in tokens if set(self.tokenizer.decode(each)) & set(characters)}


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    @functools.cache
    def make(family="hermes"):
        return Speaker(tmp_path_factory.mktemp(family) / "m.pte", FAMILIES[family].tokenizer(), FAMILIES[family].stops)

    return make
