"""An int64 value that is meaningless, and never chosen, is no error."""

import torch
from harness import Function, check


def test_t5s_encoder_takes_any_length():
    from transformers import T5Config, T5EncoderModel

    encoder = T5EncoderModel(T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))
    model = Function(lambda m, ids: m.encoder(ids).last_hidden_state, encoder=encoder)
    calls = [(torch.randint(9, (1, n)),) for n in (5, 150)]
    check("coreai", model, *calls, dynamic=[{1: torch.export.Dim("n", min=2, max=200)}])
