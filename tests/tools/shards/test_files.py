"""`export --shards` writes files whose ranks give the tokens of the whole model."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import small_families
import torch

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.contents import inspect_file
from pomona.tools.export import export
from pomona.tools.shards.local import environments, local_ranks

from .. import tiny_models

PROMPT = [5, 286, 9, 140, 5, 286, 9, 140, 5, 286]  # It repeats, so that there are drafts.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
SIZES |= {"eos_token_id": None, "vocab_size": 287, "initializer_range": 0.1}  # No count of ranks divides 287.


def greedy(model, count=16):
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=count, do_sample=False)[0, len(PROMPT) :].tolist()


def sharded(source, path, count, speculate=False, **options):
    imported = import_pretrained(source, shards=count, **options)
    return export(imported, pomona.MLXPartitioner(), path, check=False, speculate=speculate)


def answers(path, count, like_metal=False, **options):
    options = {"max_tokens": 16, **options}
    return ranks.group(count).call(ranks.generate, [path] * count, [PROMPT] * count, like_metal, options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two ranks")
    model = tiny_models.language_model(folder, **SIZES, num_hidden_layers=1)
    return model, sharded(folder, folder / "My Model.pte", 2, speculate=True)


def test_two_ranks_give_the_greedy_tokens_of_one(llama, like_metal):
    model, written = llama
    assert (written.partitions, written.operators_outside) == (1, 0)
    assert [each.tokens for each in answers(written.file, 2, like_metal)] == [greedy(model)] * 2


def test_ranks_with_their_own_draws_and_clocks_choose_alike(llama, like_metal):
    first, second = answers(llama[1].file, 2, like_metal, temperature=2.0, top_k=2, max_tokens=50)
    assert (first.tokens, first.passes) == (second.tokens, second.passes)
    assert first.tokens != greedy(llama[0], 50)


def test_a_rank_holds_its_share_and_a_layer_has_two_collectives(llama):
    model, written = llama
    whole = sum(each.nbytes for each in model.parameters())
    for (name,) in written.shards:
        assert inspect_file(written.file.with_name(name)).delegate_data_size < 0.51 * whole
    for collectives, drains in ranks.group(2).call(ranks.work_of_a_token, written.file):
        assert collectives == 2 * model.config.num_hidden_layers + 2  # And one each for the embedding and the head.
        assert drains <= 3


def test_a_machine_needs_only_its_own_files(llama, tmp_path):
    model, written = llama
    paths = [tmp_path / str(rank) / "renamed.pte" for rank in range(2)]
    for path, (name,) in zip(paths, written.shards, strict=True):
        path.parent.mkdir()
        shutil.copy(written.file, path)
        shutil.copy(written.file.with_name(name), path.parent)
    assert [each.is_present for each in inspect_file(paths[1]).sidecars] == [False, True]
    found = ranks.group(2).call(ranks.generate, paths, [PROMPT] * 2, False, {"max_tokens": 16})
    assert found[1].tokens == greedy(model)
    ranks.all_fail(ranks.group(2).outcomes(ranks.run, paths[::-1]), r"the shard of rank \d, .* is not in")


@pytest.mark.parametrize(
    ("calls", "like_metal"),
    [
        ([[[3, 0]], [[4, 0]]], True),
        pytest.param([[[3, 0], [4, 1]], [[3, 0], [4, 0]]], False, marks=pytest.mark.slow),
        pytest.param([[[3, 0], [4, 0]], [[3, 0], None, [4, 0]]], False, marks=pytest.mark.slow),
    ],
)
def test_ranks_with_different_tokens_positions_or_state_are_errors(llama, calls, like_metal):
    with local_ranks(2) as group:
        ranks.all_fail(group.outcomes(ranks.call_in_turn, llama[1].file, calls, like_metal), "gave different inputs")


def test_ranks_that_do_not_belong_together_are_errors(llama):
    path, group = llama[1].file, ranks.group(2)
    swapped = [path.with_name(name) for (name,) in llama[1].shards[::-1]]
    ranks.all_fail(group.outcomes(ranks.run, swapped), "Rank 0 has the file of rank 1")
    ranks.all_fail(group.outcomes(ranks.generate, [path] * 2, [[1, 2], [1, 3]]), "different prompts or options")
    ranks.all_fail(group.outcomes(ranks.generate, [path] * 2, [[287]] * 2), "the index 287 is out of range")
    with pytest.raises(pomona.PomonaError, match=r"My Model\.pte: It runs on several ranks, and MLX found no group"):
        pomona.load(path)


@pytest.mark.slow
def test_a_model_with_one_other_weight_or_another_count_of_ranks_does_not_load(llama, tmp_path):
    other = tiny_models.language_model(tmp_path, **SIZES, num_hidden_layers=1)
    other.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    other.save_pretrained(tmp_path)
    paths = [llama[1].file, sharded(tmp_path, tmp_path / "m.pte", 2, speculate=True).file]
    ranks.all_fail(ranks.group(2).outcomes(ranks.run, paths), "Ranks 0 and 1 have different models")
    ranks.all_fail(ranks.group(4).outcomes(ranks.run, paths[:1] * 4), "runs on 2 ranks, and the group has 4")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "count"), [("llama", 2), ("llama", 4), ("qwen3", 2), ("qwen3", 4)])
def test_more_ranks_and_families(tmp_path, family, count):
    model = tiny_models.language_model(tmp_path, family, **SIZES)
    path = sharded(tmp_path, tmp_path / "m.pte", count).file
    for like_metal in (False, True):
        assert [each.tokens for each in answers(path, count, like_metal)] == [greedy(model)] * count


@pytest.mark.slow
def test_quantized_experts_equal_the_whole_model(tmp_path, on_metal_path):
    settings = {"hidden_size": 64, "head_dim": 32, "num_key_value_heads": 2, "num_hidden_layers": 1}
    small_families.small_model("qwen3_moe", **settings).save_pretrained(tmp_path)
    imported = import_pretrained(tmp_path, shards=2, max_context=16, quantize="int8", calibration=False)
    written = export(imported, pomona.MLXPartitioner(), tmp_path / "m.pte", speculate=False)
    assert written.check.ok
    assert (written.partitions, written.operators_outside) == (1, 0)


@pytest.mark.slow
def test_the_commands_check_quantized_shards_and_only_rank_0_prints(cli):
    tiny_models.language_model("model", **SIZES | {"vocab_size": 288})
    tiny_models.byte_tokenizer("model")
    flags = ["model", "-b", "mlx", "--quantize", "int4", "--no-calibrate", "--sidecar"]
    report = cli("export", *flags, "--shards", 2, "-o", "two.pte", "--json", status=0).data
    assert report["check"]["ok"]
    assert [[Path(name).suffix for name in names] for names in report["shards"]] == [[".pte", ".ptd"]] * 2
    cli("export", *flags, "-o", "one.pte", "--no-check", "--no-speculate", status=0)
    asked = ["--prompt", "the fox", "--max-tokens", "12"]
    command = [sys.executable, "-m", "pomona.tools.cli.app", "generate", "two.pte", *asked]
    with environments(2) as both:
        started = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for each in both]
        first, second = (each.communicate(timeout=300) for each in started)
    assert first[0].decode() == cli("generate", "one.pte", *asked, status=0).out
    assert (second, [each.returncode for each in started]) == ((b"", b""), [0, 0])


def test_shards_are_for_language_models_on_mlx(cli, stack):
    cli("export", "model", "-b", "coreai", "--shards", 2, "-o", "m.pte").assert_refused("needs --backend mlx")
    cli("export", stack[1], "-b", "mlx", "--shards", 2, "-o", "m.pte").assert_refused("is already traced")


@pytest.mark.slow
def test_three_ranks_of_smollm2(tmp_path):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    path = sharded(name, tmp_path / "m.pte", 3, dtype=torch.float32, max_context=128).file
    assert [each.tokens for each in answers(path, 3, like_metal=True)] == [greedy(model)] * 3
