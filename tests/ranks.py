"""Groups of processes on loopback that last for the whole run, and what tests have them do."""

import atexit
import contextlib
import functools
import os
import re
import signal
import time

import torch

import pomona
from pomona.runtime_bridge.registry import native
from pomona.tools.shards.local import local_ranks


@functools.cache
def group(count):
    """A test that breaks its group makes its own, with `local_ranks`."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(local_ranks(count))


def saved(program, path):
    from harness import lower  # The ranks import this module too, and need no lowering.

    lowered = lower("mlx", program)
    assert lowered.calls == (1, 0), [str(refusal) for refusal in lowered.refusals]
    pomona.save(lowered.program, path)
    return path


def all_fail(outcomes, cause):
    for outcome in outcomes:
        assert isinstance(outcome, pomona.PomonaError), outcome
        assert re.search(cause, str(outcome)), outcome


def own(values):
    return values[int(os.environ["MLX_RANK"])]


def load(paths, like_metal=False):
    os.environ["POMONA_MLX_LIKE_METAL"] = str(int(like_metal))
    return pomona.load(own(paths))


def run(paths, inputs=None, like_metal=False):
    """Each rank has its own file and inputs."""
    model = load(paths, like_metal)
    return inputs and model(*own(inputs))


def call_in_turn(path, calls, like_metal):
    """Each rank makes its own calls, of a token and a position. None stands for a reset."""
    model = load([path] * 2, like_metal)
    return [model(torch.tensor([each[:1]]), torch.tensor(each[1:])) if each else model.reset() for each in own(calls)]


def lose_rank_1(path, how, whole):
    """Rank 0 gives the errors of two calls, their time, and the result of a `whole` model after them."""
    model = load([path] * 2, like_metal=True)
    model(torch.ones(2, 2))
    if model.rank == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else None
    os.environ["POMONA_GROUP_TIMEOUT"] = "2" if how == "idles" else ""
    since, errors = time.monotonic(), []
    for _ in range(2):
        try:
            model(torch.ones(2, 2))
        except pomona.PomonaError as error:
            errors.append(error)
    return errors, time.monotonic() - since, pomona.load(whole)(torch.ones(1))


def generate(paths, prompts, like_metal=False, options=()):
    """Each rank has its own file and prompt. All but rank 0 dawdle between tokens, so their clocks differ."""
    model = load(paths, like_metal)
    stream = pomona.stream(model, own(prompts), **dict(options))
    for _ in stream.steps:
        time.sleep(0.002 * model.rank)
    return stream.result


def work_of_a_token(path):
    """The collectives of one pass, and how often the host drains the device in an answer of 12 tokens."""
    model = load([path] * 2, like_metal=True)
    native().recording.start()
    model(torch.tensor([[3]]), torch.tensor([0]))
    names = [each.name for one in native().recording.take().evaluations for each in one.operations]
    pomona.generate(model, [3], max_tokens=12, speculate=False)
    drains = native().recording.take().drains
    native().recording.stop()
    return names.count("Collective"), drains
