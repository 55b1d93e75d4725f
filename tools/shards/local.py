"""The ranks of one group as processes of this machine, which talk over loopback and do as they are told."""

import functools
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from pomona.compile_specs.files import scratch_folder
from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model, load

Result = TypeVar("Result")


class Ranks:
    def __init__(self, processes: Sequence[subprocess.Popen[bytes]]) -> None:
        self.processes = processes

    def outcomes(self, function: Callable[..., Result], *arguments: object) -> list[Result | Exception]:
        """Call a function that can be pickled, on all ranks at once. Each gives its result, or what it raised."""
        for process in self.processes:
            with suppress(BrokenPipeError):  # Its answer will be missed.
                _send(cast(IO[bytes], process.stdin), (function, arguments))
        return [self._answer(rank) for rank in range(len(self.processes))]

    def call(self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        """The results, if no rank fails."""
        found = self.outcomes(function, *arguments)
        if error := next((each for each in found if isinstance(each, Exception)), None):
            raise error
        return cast(list[Result], found)

    def _answer(self, rank: int) -> Any:
        try:
            return pickle.load(cast(IO[bytes], self.processes[rank].stdout))
        except (EOFError, pickle.UnpicklingError):
            return PomonaError(f"Rank {rank} has ended with status {self.processes[rank].wait()}.")


class ModelOnRanks:
    """Stands for the `Model` of rank 0, while all the others make the same calls."""

    def __init__(self, ranks: Ranks, path: Path) -> None:
        self._call = functools.partial(ranks.call, _use, path)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._call(method, *arguments)[0]


_loaded: Callable[[Path], Model] = functools.cache(load)


def _use(path: Path, method: str, *arguments: object) -> Any:
    return getattr(_loaded(path), method)(*arguments)


@contextmanager
def environments(count: int) -> Iterator[list[dict[str, str]]]:
    """That of each rank, as `mlx.launch` would make it, but with ports that are free."""
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        hosts = [[f"127.0.0.1:{probe.getsockname()[1]}"] for probe in probes]
    with scratch_folder() as folder:
        (hostfile := folder / "hosts.json").write_text(json.dumps(hosts))
        shared = {**os.environ, "MLX_HOSTFILE": str(hostfile), "PYTHONPATH": os.pathsep.join(sys.path)}
        # MLX compiles its CPU kernels in the temporary folder, and one rank could load what another has half written.
        yield [{**shared, "MLX_RANK": str(rank), "TMPDIR": tempfile.mkdtemp(dir=folder)} for rank in range(count)]


@contextmanager
def local_ranks(count: int) -> Iterator[Ranks]:
    """The processes end with the block."""
    with ExitStack() as stack:
        processes, command, pipe = (
            [],
            [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve()"],
            subprocess.PIPE,
        )
        for environment in stack.enter_context(environments(count)):
            processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))
            stack.callback(_end, processes[-1])
        ranks = Ranks(processes)
        ranks.call(int)  # The ring backs off from a rank that is still starting.
        yield ranks


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """The life of one rank."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints is no answer.
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            outcome = function(*arguments)
        except Exception as error:
            outcome = error
        _send(answers, outcome)
