"""A language model that says what it is told to, with any tokenizer, so that a test decides an answer's tokens."""

import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from harness import partitioner
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import pomona
from pomona.compile_specs.task import TEXT_GENERATION, Decoding, Task
from pomona.frontends.hub.generation.settings import Settings
from pomona.frontends.hub.generation.tool_calls import chat_tokenizer

CONTEXT, LONGEST_ANSWER = 512, 128
TURNS = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def sentencepiece(*words, special=(), added=(), template=TURNS):
    """A tokenizer like Llama 2's: it starts a text with <s>, marks a word's start, and spells the rest in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *words]
    made = Tokenizer(
        models.BPE({each: at for at, each in enumerate(pieces)}, [], byte_fallback=True, ignore_merges=True)
    )
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    made.add_special_tokens(["<s>", "</s>", "<|turn|>", "<|done|>", *special])
    made.add_tokens([*added])
    return transformers.TokenizersBackend(
        tokenizer_object=made, bos_token="<s>", eos_token="</s>", chat_template=template
    )


class _Script(torch.nn.Module):
    """Each call gives the script's next token. A token of -1 gives logits that are not finite."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary = vocabulary
        self.register_buffer("script", torch.zeros(LONGEST_ANSWER + 2, dtype=torch.int64))

    def forward(self, input_ids, cache_position):
        token = self.script[:1].clone() + 0 * (input_ids[0, -1] + cache_position[-1])
        self.script.copy_(self.script.roll(-1))
        logits = (torch.arange(self.vocabulary) == token).float() * 50
        return torch.where(token < 0, torch.nan, logits)[None, None]


class ScriptLoader(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.register_buffer("script", model.script)

    def forward(self, script):
        self.script.copy_(script + 0 * self.script)
        return script.sum()


class Reciter:
    def __init__(self, folder, tokenizer, **settings):
        self.tokenizer, model = tokenizer, _Script(len(tokenizer))
        model.generation_config = transformers.GenerationConfig(**settings)
        decoding = Settings("reciter", model).decoding(Decoding(CONTEXT, CONTEXT), tokenizer)
        stored = chat_tokenizer(tokenizer, decoding.stop_ids)
        length, example = torch.export.Dim("tokens", min=1, max=CONTEXT), (torch.ones(1, 3).long(), torch.arange(3))
        methods = {
            "forward": torch.export.export(model, example, dynamic_shapes=({1: length}, {0: length})),
            "load": torch.export.export(ScriptLoader(model), (model.script.clone(),)),
        }
        constants = {"tokenizer": stored.to_tensor(), **Task(TEXT_GENERATION, decoding=decoding).constant_methods()}
        lowered = to_edge_transform_and_lower(methods, partitioner=[partitioner("mlx")], constant_methods=constants)
        pomona.save(lowered.to_executorch(), folder / "reciter.pte")
        self._model = pomona.load(folder / "reciter.pte")

    def saying(self, *tokens):
        """A model whose first answer is those tokens, given as ids or as pieces, and then the end token."""
        ids = [self.tokenizer.convert_tokens_to_ids(each) if isinstance(each, str) else each for each in tokens]
        model = self._model.fork()
        model.run("load", torch.tensor(ids + [self.tokenizer.eos_token_id] * (LONGEST_ANSWER + 2 - len(ids))))
        return model
