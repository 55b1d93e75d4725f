"""A recurrent model goes back to any token of a draft, and does not read the accepted ones again."""

import pytest
import torch
from harness import assert_same, partitioner
from small_families import VOCABULARY, small_model

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

TEXT = torch.randint(3, VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))
QUICK = [("mamba2", "mlx")]
CASES = [(family, backend) for family in ("mamba2", "mamba", "qwen3_5_text", "lfm2") for backend in ("mlx", "coreai")]


@pytest.mark.parametrize(
    ("family", "backend"), [pytest.param(*x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_the_state_goes_back_to_any_accepted_token(tmp_path, family, backend):
    (source := small_model(family, eos_token_id=None)).save_pretrained(tmp_path)
    export(import_pretrained(tmp_path), partitioner(backend), tmp_path / "m.pte", check=False)
    model, expected, start = pomona.load(tmp_path / "m.pte"), source(TEXT, use_cache=False).logits, 0
    assert not any("recorded" in each.name for each in model.signature("forward").state)
    for accepted, rejected in ((3, 2), (1, 15), (15, 1), (5, 0), (2, 3)):
        ids = torch.cat([TEXT[:, start : start + accepted], TEXT[:, :rejected]], 1)
        logits = model.run("score", ids, torch.arange(start, start + accepted + rejected))
        assert_same(logits[:, :accepted], expected[:, start : start + accepted], 1e-3)
        model.run("rewind", torch.arange(start, start := start + accepted))
    with pytest.raises(pomona.PomonaError, match="start of the last call"):
        model.run("rewind", torch.arange(2))
    assert_same(model(TEXT[:, start : start + 1], torch.tensor([start])), expected[:, start : start + 1], 1e-3)

    # An answer that ends inside a draft leaves the state past its end, and the next one still reuses it all.
    second, prompt = pomona.load(tmp_path / "m.pte"), TEXT[0, :6].tolist()
    whole = pomona.generate(second, prompt, max_tokens=20, speculate=False).tokens
    assert pomona.generate(model, prompt, max_tokens=9, draft=second, num_draft_tokens=7).tokens == whole[:9]
    later = pomona.generate(model, prompt + whole[:5], max_tokens=15, num_draft_tokens=3)
    assert (later.tokens, later.reused_tokens) == (whole[5:], len(prompt) + 4)
