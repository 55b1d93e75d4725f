"""What every command has in common: groups of flags, --json and --verbose, and how it ends."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from pomona.errors import PomonaError
from pomona.frontends.failures import summary
from pomona.frontends.options import Option
from pomona.tools.flags import option
from pomona.tools.models.guards import cleanup_on_termination

if TYPE_CHECKING:
    from pomona.tools.cli.terminal import Terminal

MISMATCH, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def _common(
    as_json: Annotated[bool, option("Print only data on standard output.", "--json")] = False,
    verbose: Annotated[bool, option("Show dependencies' logs, and tracebacks.", "--verbose", "-v")] = False,
) -> None: ...


def command(app: typer.Typer, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorator for a function that takes a Terminal and flags, and returns the Report to show, if any.

    Typer has no groups of flags, so a parameter whose type is a dataclass becomes one flag for each field.
    """

    def register(function: Callable[..., Any]) -> None:
        _, *own = inspect.signature(function).parameters.values()
        groups: dict[str, Any] = {
            each.name: each.annotation for each in own if dataclasses.is_dataclass(each.annotation)
        }
        flags = [each for each in own if each.name not in groups]
        flags += [each for group in [*groups.values(), _common] for each in _flags(group)]

        def run(*, as_json: bool, verbose: bool, **values: Any) -> None:
            def call(terminal: "Terminal") -> Any:
                for key, group in groups.items():
                    values[key] = group(**{each.name: values.pop(each.name) for each in dataclasses.fields(group)})
                return function(terminal, **values)

            try:
                with cleanup_on_termination():
                    status = _status(call, as_json, verbose)
            except BrokenPipeError:
                status = PIPE_CLOSED
            raise typer.Exit(status)

        run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flags])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in flags}
        app.command(name, help=function.__doc__)(run)

    return register


def _flags(group: Any) -> list[inspect.Parameter]:
    """With typer's annotation in place of each `Option`, under the heading of the class that declares it."""
    flags = []
    for each in inspect.signature(group).parameters.values():
        kind, about = get_args(each.annotation)
        if isinstance(about, Option):
            owner = next(base for base in group.__mro__ if each.name in inspect.get_annotations(base))
            metavar = about.metavar or "|".join(about.choices) or None
            flag = option(about.help, *about.flags, panel=owner.__doc__, metavar=metavar)
            each = each.replace(annotation=Annotated[about.typed or kind, flag])
        flags.append(each)
    return flags


def _status(call: Callable[["Terminal"], Any], as_json: bool, verbose: bool) -> int:
    from pomona.tools.cli.terminal import in_command_terms, opened

    with opened(as_json=as_json, verbose=verbose) as terminal:
        try:
            if (report := call(terminal)) is not None:
                terminal.show(report)
            return 0 if getattr(report, "ok", True) else MISMATCH
        except KeyboardInterrupt:
            message, status = "Interrupted.", INTERRUPTED
        except BrokenPipeError:
            raise
        except Exception as error:
            if verbose:
                traceback.print_exc()
            unforeseen = f"{type(error).__name__}: {summary(error)} (--verbose shows where)"
            message, status = f"error: {error if isinstance(error, PomonaError) else unforeseen}", BAD_INPUT
        terminal.end_step(done=False)
        terminal.note(in_command_terms(message), "red")
        return status
