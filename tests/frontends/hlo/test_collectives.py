"""All-reduce runs over the rank's replica group."""

import json
import os
import subprocess
import sys

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower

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


def on_ranks(path, size):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-c", WORKER, str(path), str(rank), str(size)] for rank in range(size)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    return [json.loads(worker.communicate()[0].splitlines()[-1]) for worker in workers]


def test_two_processes_sum_and_take_the_maximum(tmp_path):
    assert on_ranks(write(tmp_path, "{{0,1}}"), 2) == [[[3, -1], [2, 0]]] * 2


@pytest.mark.slow
def test_each_rank_reduces_within_its_own_group(tmp_path):
    assert on_ranks(write(tmp_path, "{{0,2},{1,3}}"), 4) == [[[4, -2], [3, 0]], [[6, -4], [4, -1]]] * 2


def test_no_groups_means_all_ranks(tmp_path):
    program = pomona.import_hlo(write(tmp_path, "{}"))
    nodes = program.graph.find_nodes(op="call_function", target=torch.ops._c10d_functional.all_reduce.default)
    assert [node.args[1:] for node in nodes] == [("sum", "0"), ("max", "0")]


def test_a_rank_alone_in_its_group_keeps_its_value(tmp_path):
    assert "all_reduce" not in operators(pomona.import_hlo(write(tmp_path, "{{0},{1}}"), rank=1))


@pytest.mark.parametrize(
    ("rank", "cause"), [(None, "pass rank="), (4, "rank 4 is in none"), (1, r"group \[1, 3\] needs a process group")]
)
def test_the_group_must_be_clear(tmp_path, rank, cause):
    with pytest.raises(pomona.PomonaError, match=cause):
        pomona.import_hlo(write(tmp_path, "{{0,2},{1,3}}"), rank=rank)


@pytest.mark.parametrize("partitioner", ["MLXPartitioner", "CoreAIPartitioner"])
def test_lowering_a_collective_is_refused(tmp_path, partitioner):
    program = pomona.import_hlo(write(tmp_path, "{}"))
    with pytest.raises(pomona.PomonaError, match="all_reduce"):
        to_edge_transform_and_lower(program, partitioner=[getattr(pomona, partitioner)()])
