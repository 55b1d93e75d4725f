"""A group that is missing, wrong or broken gives an error in time, and never an answer."""

import json
import subprocess
import sys

import pytest
import ranks
import torch
from harness import export

import pomona
from pomona.tools.shards.local import environments, local_ranks

c10d = torch.ops._c10d_functional


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    def many_sums(x):
        for _ in range(30):
            x = c10d.wait_tensor(c10d.all_reduce(x, "avg", "0"))
        return x

    program = export(many_sums, [torch.ones(2, 2)], [{axis: torch.export.Dim(f"d{axis}", max=9) for axis in (0, 1)}])
    return ranks.saved(program, tmp_path_factory.mktemp("group") / "m.pte")


@pytest.mark.parametrize(
    ("hosts", "cause"),
    [(None, "MLX found no group.*mlx.launch"), ("", "no JSON list"), (json.dumps([[]]), "the group has 1")],
)
def test_no_group_is_never_a_group_of_one(path, tmp_path, monkeypatch, hosts, cause):
    monkeypatch.delenv("MLX_HOSTFILE", raising=False)
    if hosts is not None:
        (tmp_path / "hosts").write_text(hosts)
        monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
    with pytest.raises(pomona.PomonaError, match=cause):
        pomona.load(path)


@pytest.mark.slow
def test_inputs_of_other_shapes_are_not_mixed(path):
    with local_ranks(2) as group:
        ranks.all_fail(
            group.outcomes(ranks.run, [path] * 2, [(torch.ones(2, 3),), (torch.ones(3, 2),)]),
            "different calls, or gave different inputs",
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "cause"),
    [("dies", "connection to a peer was lost"), ("idles", "not answered for 2 s")],
)
def test_a_lost_rank_is_an_error_and_the_process_carries_on(path, tmp_path, how, cause):
    whole = ranks.saved(export(torch.neg, [torch.ones(1)]), tmp_path / "whole.pte")
    with local_ranks(2) as group:
        (errors, seconds, alone), _ = group.outcomes(ranks.lose_rank_1, path, how, whole)
        assert len(errors) == 2
        ranks.all_fail(errors, f"Rank 0 has lost its group: .*{cause}")
        assert seconds < 30
        assert alone.item() == -1
        group.processes[0].stdin.close()
        assert group.processes[0].wait(60) == 0


@pytest.mark.slow
def test_a_rank_that_never_comes_is_an_error(path):
    with environments(2) as (first, _):
        command = [sys.executable, "-c", "import sys, pomona; pomona.load(sys.argv[1])", path]
        done = subprocess.run(command, env=first | {"POMONA_GROUP_TIMEOUT": "1"}, capture_output=True, timeout=120)
    assert done.returncode == 1
    assert b"have not joined within 1 s" in done.stderr
