import pytest
import torch
from harness import BACKENDS, assert_same, partitioner

import pomona
from pomona import PomonaError
from pomona.frontends.hub import export_pretrained, import_pretrained
from pomona.tools.export import export

from ....tools import tiny_models
from ....tools.conftest import cli  # noqa: F401

RULES = {"forced_bos_token_id": 7, "forced_eos_token_id": 1, "no_repeat_ngram_size": 2, "min_length": 12}
QUICK = {("bart", "mlx")}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (family, backend), marks=() if (family, backend) in QUICK else pytest.mark.slow, id=f"{family}-{backend}"
        )
        for family in tiny_models.SEQ2SEQ
        for backend in BACKENDS
    ],
)
def exported(request, tmp_path_factory):
    (family, backend), folder = request.param, tmp_path_factory.mktemp("seq2seq")
    model, tokenizer = tiny_models.seq2seq(folder, family, **(RULES if "bart" in family else {}))
    report = export(import_pretrained(folder, max_context=32), partitioner(backend), folder / "m.pte")
    assert (report.ok, report.partitions, report.operators_outside) == (True, 2, 0), str(report)
    return pomona.load(report.file), model, tokenizer


def test_each_source_gets_transformers_greedy_answer(exported):
    ours, theirs, tokenizer = exported
    for text in ("the lazy dog sleeps: zzz, zzz", "x", "the fox"):
        # transformers gives T5's cache as many layers as its encoder has, which here are too few.
        ids = theirs.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20, use_cache=False)[
            0, 1:
        ].tolist()
        answer = pomona.generate(ours, text, max_tokens=20)
        assert (answer.tokens, answer.text) == (ids, tokenizer.decode(ids, skip_special_tokens=True))
        assert answer.stopped_by == ("max tokens" if len(ids) == 20 else "stop token")
        assert (answer.prompt_tokens, answer.reused_tokens) == (len(tokenizer(text).input_ids), 0)
    first, second = (pomona.stream(ours, each, max_tokens=20) for each in (text, "another"))
    begun = next(first, "")  # A random model may say nothing.
    second.finish()
    assert begun + "".join(first) == answer.text


def test_the_methods_share_their_caches_and_pass_over_padding(exported):
    ours, theirs, _ = exported
    source, answer = torch.randint(2, 288, (1, 32)), torch.randint(2, 288, (1, 32))
    for mask in (torch.ones_like(source), (torch.arange(32) < 5).long()[None]):
        assert ours.run("encode", input_ids=source, attention_mask=mask) is None
        with pytest.raises(PomonaError, match="no later than where the last call ended"):
            ours(answer[:, 3:4], torch.tensor([3]))
        logits = theirs(input_ids=source, attention_mask=mask, decoder_input_ids=answer).logits
        for start, stop in ((0, 3), (3, 4), (2, 32)):
            assert_same(ours(answer[:, start:stop], torch.arange(start, stop)), logits[:, stop - 1 : stop], 1e-3)
    with pytest.raises(PomonaError, match="may hide only the last ones"):
        ours.run("encode", source, mask.flip(1))


def test_what_it_cannot_do_is_said(exported):
    ours = exported[0]
    with pytest.raises(PomonaError, match=r"has 33 tokens, .* takes from 1 to 32"):
        pomona.generate(ours, [5] * 33)
    with pytest.raises(PomonaError, match="neither takes nor makes drafts"):
        pomona.generate(ours, "a", draft=ours)
    with pytest.raises(PomonaError, match="not a Whisper model: it is for text2text-generation"):
        pomona.transcribe(ours, torch.zeros(10))


def test_the_decoder_makes_no_keys_of_the_source_and_both_halves_are_quantized_alike(tmp_path):
    tiny_models.seq2seq(tmp_path, "t5")
    imported = import_pretrained(tmp_path, max_context=16, quantize="int8")
    encoder, decoder = map(used, imported.methods().values())
    assert {name.split(".")[-2] for name in decoder if "EncDecAttention" in name} == {"q", "o"}
    assert {name.split(".")[-2] for name in encoder if "model.decoder" in name} == {"k", "v"}
    assert torch.equal(*(each["model.shared.weight_codes"] for each in (encoder, decoder)))
    assert 0 < imported.loss.relative_error < 0.2
    with pytest.raises(PomonaError, match="takes several methods"):
        export_pretrained(tmp_path, max_context=16)


def used(program):
    names = program.graph_signature.inputs_to_parameters
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.users and node.name in names]
    return {names[node.name]: program.state_dict[names[node.name]] for node in nodes}


@pytest.mark.slow
def test_verify_and_explain_reach_the_encoder(cli):  # noqa: F811
    tiny_models.seq2seq("t5", "t5")
    model = "t5", "--backend", "mlx", "--max-context", "16"
    calls = [each["call"] for each in cli("verify", *model, "--json", status=0).data["checks"]]
    assert {"encode: a long source", "forward: input_ids[1] = 16"} <= set(calls)
    assert cli("explain", *model, "--method", "encode", status=0).out != cli("explain", *model, status=0).out
    cli("explain", *model, "--method", "decode").assert_refused("It has: encode, forward.")
    cli("export", "t5", "--backend", "coreml", "-o", "t5.pte").assert_refused("which Core ML cannot do")
