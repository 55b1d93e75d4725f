import functools
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from harness import partitioner

from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

from ..tools import tiny_models

# Its history leaves out how an answer was opened, as the templates of models that think first do.
THINKING = tiny_models.TEMPLATE.replace("assistant:{% endif", "assistant: <think>{% endif")
KINDS = {
    "full": ("llama", {"num_hidden_layers": 1}, tiny_models.TEMPLATE),
    "sliding": ("mistral", {"num_hidden_layers": 1}, THINKING),
    "recurrent": ("mamba2", {}, THINKING),
}


@dataclass
class Exported:
    path: Path
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase

    def greedy(self, prompt, count):
        """With no cache. `prompt` is token ids or messages."""
        if isinstance(prompt[0], dict):
            prompt = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        ids = self.model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, use_cache=False)
        return ids[0, len(prompt) :].tolist()


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A file for each kind of state, as `export` writes it, which takes at most 32 tokens in a call."""

    @functools.cache
    def make(kind="full", backend="mlx"):
        (family, settings, template), folder = KINDS[kind], tmp_path_factory.mktemp(kind)
        model = tiny_models.language_model(folder, family, max_position_embeddings=256, **settings)
        tokenizer = tiny_models.byte_tokenizer(folder, template)
        # ExecuTorch's runner hands Python each token as a string, which part of a character cannot be.
        parts = [token for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode(token)]
        model.get_output_embeddings().weight.data[parts] = 0
        model.save_pretrained(folder)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pomona.frontends.hub.traceable.DEFAULT_CONTEXT", 32)
            imported = import_pretrained(folder)
        export(imported, partitioner(backend), folder / "m.pte", check=False)
        return Exported(folder / "m.pte", model, tokenizer)

    return make
