"""A model in a process that forks, is interrupted, drops models and ends."""

import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from coreai_samples import FORMATS
from harness import Function, export, lower

import pomona


def count(m, n):
    return torch.while_loop(lambda i: i < n, lambda i: (i + 1,), (torch.zeros(()),))[0] + m.calls.add_(1)


@pytest.fixture(scope="module")
def counter():
    """Given 1e9 it never ends, because float32 stops counting before that."""
    return lower("mlx", export(Function(count, calls=torch.zeros(())), [torch.tensor(3.0)]))


def test_a_signal_ends_a_loop_with_its_own_exception_and_leaves_the_state(counter):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, before = counter.load(), signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model(torch.tensor(1e9))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert model(torch.tensor(3.0)) == 4


def test_a_model_is_dropped_while_another_is_in_an_endless_call(counter):
    def drop_then_interrupt():
        time.sleep(0.1)
        spare.clear()
        signal.raise_signal(signal.SIGUSR1)

    model, spare = counter.load(), [counter.load()]
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(len(spare)))
    threading.Thread(target=drop_then_interrupt).start()
    try:
        with pytest.raises(SystemExit, match="0"):
            model(torch.tensor(1e9))
    finally:
        signal.signal(signal.SIGUSR1, before)


SCRIPT = """
import atexit, os, signal, sys, threading, time, torch
signal.alarm(100)
served = []

@atexit.register
def a_handler_still_has_the_daemon_threads():
    if os.getpid() == parent:
        count = len(served)
        while len(served) < count + 2:
            time.sleep(0.01)

import pomona
parent, endless, tally = os.getpid(), *map(pomona.load, sys.argv[1:])
ids = torch.tensor([4, 0])

def serve():
    while True:
        served.append(tally(ids))

threading.Thread(target=serve, daemon=True).start()
threading.Thread(target=endless, args=[torch.tensor(1e9)], daemon=True).start()
time.sleep(0.3)
if not (child := os.fork()):
    signal.alarm(30)
    for work in (lambda: tally(ids), endless.reset, endless.fork, *(lambda p=p: pomona.load(p) for p in sys.argv[1:])):
        try:
            work()
        except pomona.PomonaError as error:
            assert "spawn" in str(error)
        else:
            sys.exit("A forked child was let in.")
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""


def test_a_fork_is_told_why_it_cannot_run_and_both_processes_end_with_calls_under_way(counter, tmp_path):
    pomona.save(counter.program, tmp_path / "endless.pte")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "endless.pte", FORMATS / "coreai_v3.pte"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


def test_an_interrupted_core_ai_call_runs_on_and_blocks_the_state_until_reset():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = lower("coreai", export(Function(count, calls=torch.zeros(())), [torch.tensor(3.0)])).load()
    model(torch.tensor(3.0))
    before, main = signal.signal(signal.SIGUSR1, interrupt), threading.get_ident()
    threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGUSR1]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model(torch.tensor(2e5))
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(pomona.PomonaError, match=r"reset\(\)"):
        model(torch.tensor(3.0))
    model.reset()
    assert model(torch.tensor(3.0)) == 4
