"""A checkpoint's generation settings give transformers' tokens, or are refused by name."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from harness import partitioner

import pomona
from pomona.compile_specs.task import TEXT_GENERATION, Decoding, Task
from pomona.frontends.hub import import_pretrained
from pomona.frontends.hub.generation import settings
from pomona.frontends.hub.generation.settings import Settings
from pomona.tools.export import export

from ....tools import tiny_models

VOCABULARY, STOP, PROMPTS = 12, 1, ([2, 3, 4], [5], [7, 7, 9, 2, 7])
# These change how fast transformers is, or what it returns beside the tokens.
NO_EFFECT = re.compile(
    r"_from_model_config|transformers_version|output_.*|return_dict_in_generate|.*cache.*|.*compile.*|.*assistant.*"
    r"|use_mtp|speculation_type|prompt_lookup_num_tokens|max_matching_ngram_size|target_lookbehind|low_memory"
    r"|continuous_batching_config|prefill_chunk_size|pad_token_id|remove_invalid_values"
)


class Bigrams(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Its logits follow from the last token and its position. So it has no state, and lowers in a moment."""

    config_class = transformers.PreTrainedConfig

    def __init__(self):
        super().__init__(transformers.PreTrainedConfig(vocab_size=VOCABULARY, num_hidden_layers=1))
        self.tokens, self.positions = torch.nn.Embedding(VOCABULARY, VOCABULARY), torch.nn.Embedding(64, VOCABULARY)

    def get_output_embeddings(self):
        return self.tokens

    def forward(self, input_ids, **_):
        logits = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)


class Stepping(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, cache_position):
        return self.model.tokens(input_ids[:, -1:]) + self.model.positions(cache_position[-1:])


@pytest.mark.parametrize(
    "own",
    [
        {"suppress_tokens": [3, 8, 99], "begin_suppress_tokens": [0, 2, 4, 5, 6], "min_new_tokens": 12},
        {"bad_words_ids": [[1], [6], *([a, (a * 5 + 2) % 12] for a in range(2, 12))], "min_length": 12},
        {"sequence_bias": [[[4], 1.5], [[4, 9], 3.0]], "repetition_penalty": 1.4, "encoder_repetition_penalty": 2.0},
        {"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 1, "forced_bos_token_id": 8, "max_length": 14},
        {"forced_eos_token_id": 1, "max_new_tokens": 3},
        {"exponential_decay_length_penalty": (1, 2.0)},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3, "min_length": 8},
        {"num_beams": 4, "length_penalty": 1.2, "early_stopping": "never", "repetition_penalty": 1.3},
        {"num_beams": 5, "length_penalty": 0.3, "min_new_tokens": 2},
    ],
    ids="-".join,
)
def test_the_tokens_are_transformers(tmp_path, own):
    model, limit = Bigrams().eval(), {} if "max_length" in own else {"max_new_tokens": 20}
    answers = []
    for config in (limit, limit | own):
        model.generation_config = transformers.GenerationConfig(eos_token_id=STOP, use_cache=False, **config)
        answers.append([model.generate(torch.tensor([each]))[0, len(each) :].tolist() for each in PROMPTS])
    assert answers[0] != answers[1]
    task = Task(TEXT_GENERATION, decoding=Settings("m", model).decoding(Decoding(64, 64), None))
    length, example = torch.export.Dim("tokens", min=1, max=64), (torch.tensor([[2, 3]]), torch.arange(2))
    program = torch.export.export(Stepping(model), example, dynamic_shapes=({1: length}, {0: length}))
    lowered = to_edge_transform_and_lower(
        program, partitioner=[partitioner("mlx")], constant_methods=task.constant_methods()
    )
    pomona.save(lowered.to_executorch(), tmp_path / "m.pte")
    ours = pomona.load(tmp_path / "m.pte")
    assert [pomona.generate(ours, each).tokens for each in PROMPTS] == answers[1]


def test_an_encoder_decoder_follows_its_settings_and_the_caller_can_ask_for_greedy_tokens(tmp_path):
    own = {"num_beams": 3, "encoder_no_repeat_ngram_size": 1, "forced_bos_token_id": 9, "max_length": 12}
    theirs, _ = tiny_models.seq2seq(tmp_path, "bart", **own, stop_strings=["never"])
    ours = pomona.load(export(import_pretrained(tmp_path), partitioner("mlx"), tmp_path / "m.pte", check=False).file)
    source = list(range(100, 160))
    for options, same in (({}, {}), ({"temperature": 0}, {"num_beams": 1}), ({"num_beams": 2}, {"num_beams": 2})):
        expected = theirs.generate(torch.tensor([source]), stop_strings=None, **same)[0, 1:].tolist()
        assert pomona.generate(ours, source, **options).tokens == expected


@pytest.mark.parametrize(
    "own",
    [
        {"guidance_scale": 2.0},
        {"penalty_alpha": 0.6},
        {"typical_p": 0.5, "do_sample": True},
        {"num_beams": 2, "do_sample": True},
        {"bad_words_ids": [[2, VOCABULARY]]},
        {"stop_strings": "."},
    ],
    ids="-".join,
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(own):
    model = Bigrams()
    model.generation_config = SimpleNamespace(**own)
    with pytest.raises(pomona.PomonaError, match=f"setting {next(iter(own))}="):
        Settings("m", model).decoding(Decoding(8, 8), None)


def test_each_setting_of_transformers_is_read_or_has_no_effect():
    source = inspect.getsource(settings)
    names = vars(transformers.GenerationConfig())
    assert [name for name in names if f'"{name}"' not in source and not NO_EFFECT.fullmatch(name)] == []


def test_a_tokenizer_that_is_written_in_python_gives_a_file_for_token_ids(tmp_path):
    tiny_models.language_model(tmp_path, num_hidden_layers=1, vocab_size=384, eos_token_id=5)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    imported = import_pretrained(tmp_path)
    assert (imported.tokenizer, imported.task.decoding.stop_ids) == (None, [5, 1])
