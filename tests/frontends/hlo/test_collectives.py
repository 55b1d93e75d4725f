"""All-reduce runs over the rank's replica group."""

import json
import os
import subprocess
import sys

import pytest
import ranks
import torch
from harness import lower

import pomona

from .oracle import operators

WORKER = """
import datetime, sys, torch, pomona
import torch.distributed as dist

path, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", f"file://{path}.store", datetime.timedelta(seconds=120), size, rank)
results = pomona.import_hlo(path, rank=rank).module()(torch.tensor([rank + 1.0, -rank]))
print([result.tolist() for result in results])
dist.barrier()
dist.destroy_process_group()
"""


def write(folder, groups):
    reducers = "".join(
        f"{name} {{\na = f32[] parameter(0)\nb = f32[] parameter(1)\nROOT c = f32[] {name}(a, b)\n}}\n"
        for name in ("add", "maximum")
    )
    (path := folder / "model.hlo").write_text(f"""HloModule m
    {reducers}
    ENTRY e {{
      x = f32[2] parameter(0)
      total = f32[2] all-reduce(x), replica_groups={groups}, to_apply=add
      highest = f32[2] all-reduce(x), replica_groups={groups}, to_apply=maximum
      ROOT both = (f32[2], f32[2]) tuple(total, highest)
    }}""")
    return path


def through_gloo(path, size):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-c", WORKER, str(path), str(rank), str(size)] for rank in range(size)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    return [json.loads(worker.communicate(timeout=300)[0].splitlines()[-1]) for worker in workers]


def through_mlx(path, size):
    files = [ranks.saved(pomona.import_hlo(path, rank=rank), path.parent / f"{rank}.pte") for rank in range(size)]
    inputs = [(torch.tensor([rank + 1.0, -rank]),) for rank in range(size)]
    return [[each.tolist() for each in results] for results in ranks.group(size).call(ranks.run, files, inputs)]


on_both_engines = pytest.mark.parametrize("on_ranks", [through_gloo, through_mlx])


@on_both_engines
def test_two_processes_sum_and_take_the_maximum(tmp_path, on_ranks):
    assert on_ranks(write(tmp_path, "{{0,1}}"), 2) == [[[3, -1], [2, 0]]] * 2


def test_no_groups_takes_any_number_of_ranks_through_mlx(tmp_path):
    assert through_mlx(write(tmp_path, "{}"), 2) == [[[3, -1], [2, 0]]] * 2


def test_listed_replicas_need_as_many_ranks(tmp_path):
    path = ranks.saved(pomona.import_hlo(write(tmp_path, "{{0,1,2}}")), tmp_path / "three.pte")
    ranks.all_fail(ranks.group(2).outcomes(ranks.run, [path] * 2), "runs on 3 ranks, and the group has 2")


@pytest.mark.slow
@on_both_engines
def test_each_rank_reduces_within_its_own_group(tmp_path, on_ranks):
    assert on_ranks(write(tmp_path, "{{0,2},{1,3}}"), 4) == [[[4, -2], [3, 0]], [[6, -4], [4, -1]]] * 2


def test_no_groups_means_all_ranks(tmp_path):
    program = pomona.import_hlo(write(tmp_path, "{}"))
    nodes = program.graph.find_nodes(op="call_function", target=torch.ops._c10d_functional.all_reduce.default)
    assert [node.args[1:] for node in nodes] == [("sum", "0"), ("max", "0")]


def test_a_rank_alone_in_its_group_keeps_its_value(tmp_path):
    assert "all_reduce" not in operators(pomona.import_hlo(write(tmp_path, "{{0},{1}}"), rank=1))


def test_pytorch_says_that_a_part_of_the_ranks_needs_a_process_group(tmp_path):
    program = pomona.import_hlo(write(tmp_path, "{{0,2},{1,3}}"), rank=1)
    with pytest.raises(RuntimeError, match=r"\[1, 3\] \(import it on rank 1, after init_process_group"):
        program.module()(torch.ones(2))


@pytest.mark.parametrize(("rank", "cause"), [(None, "pass rank="), (4, "rank 4 is in none")])
def test_the_group_must_be_clear(tmp_path, rank, cause):
    with pytest.raises(pomona.PomonaError, match=cause):
        pomona.import_hlo(write(tmp_path, "{{0,2},{1,3}}"), rank=rank)


def test_core_ai_says_why_it_refuses(tmp_path):
    with pytest.raises(pomona.PomonaError, match=r"all_reduce.*Core AI runs in one process"):
        lower("coreai", pomona.import_hlo(write(tmp_path, "{}")))
