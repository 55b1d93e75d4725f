"""The `pomona` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import gc
import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import pomona
from pomona.errors import PomonaError
from pomona.frontends.failures import require_file
from pomona.frontends.locations import is_pretrained
from pomona.tools.cli.commands import command
from pomona.tools.cli.streams import read_standard_input, standard_input_lines
from pomona.tools.flags import (
    FileOrModel,
    Images,
    ModelName,
    PteFile,
    SamplingFlags,
    SidecarDir,
    System,
    Tolerance,
    option,
)
from pomona.tools.flags.options import Backend, CompileOptions, ExportOptions, LoweringOptions, ModelOptions
from pomona.tools.models.guards import model_sources, require_writable, sidecars_near

if TYPE_CHECKING:
    from pomona.runtime_bridge.model import Model
    from pomona.tools.cli.terminal import Terminal
    from pomona.tools.reports import Report

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pomona {pomona.__version__}")
        raise typer.Exit


@app.callback()
def _root(version: Annotated[bool, option("Show the version.", "--version", callback=_show_version)] = False) -> None:
    """Lower PyTorch models to Core AI, MLX or Core ML, and explain, check, run and time the result."""


def _open(terminal: "Terminal", name: str, options: LoweringOptions) -> tuple[Any, Any]:
    """The model, and its partitioner."""
    backend = options.target
    terminal.step(f"Loading {name}")
    from pomona.tools.flags import partitioners

    model = partitioners.load_model(name, options, backend, terminal.step)
    return model, partitioners.make_partitioner(options, model.program)


@command(app, "export")
def _export(
    terminal: "Terminal",
    model: ModelName,
    *,
    output: Annotated[Path, option("The .pte to write.", "--output", "-o", metavar="FILE")],
    options: ExportOptions,
) -> "Report":
    """Lower a model to a .pte, and check it against eager."""
    terminal.step(f"Loading {model}")
    from pomona.tools.models.exporting import export_with

    return export_with(model, output, options, terminal.step)


@command(app, "explain")
def _explain(
    terminal: "Terminal",
    model: ModelName,
    *,
    options: LoweringOptions,
    html: Annotated[Path | None, option("Draw the graph by partition, as one page.", metavar="FILE")] = None,
    method: Annotated[str, option("Of an encoder-decoder: encode, log_mel, or forward for the decoder.")] = "forward",
) -> "Report":
    """Show the partitions, and what falls back and why."""
    from pomona.compile_specs.files import replacing

    require_writable(html, *model_sources(model, options))
    imported, partitioner = _open(terminal, model, options)
    if method not in imported.stages:
        raise PomonaError(f"{model} has no method {method!r}. It has: {', '.join(imported.stages)}.")
    terminal.step("Partitioning")
    from pomona.tools.lowering import for_method

    report = pomona.explain(imported.stages[method].program, for_method(partitioner, method))
    if html:
        terminal.step(f"Writing {html}")
        with replacing(html) as file:
            file.write(report.to_html(model).encode())
    return report


@command(app, "verify")
def _verify(
    terminal: "Terminal",
    model: ModelName,
    *,
    options: LoweringOptions,
    tolerance: Tolerance = None,
    reproducer: Annotated[
        Path | None, option("Where to save a .pt2 that shows a mismatch. mismatch.pt2 by default.", metavar="FILE")
    ] = None,
) -> "Report":
    """Compare with eager, and find the first operator that differs."""
    require_writable(reproducer, *model_sources(model, options))
    names = (Path(f"mismatch{f'-{number}' * (number > 1)}.pt2") for number in itertools.count(1))
    reproducer = reproducer or next(path for path in names if not os.path.lexists(path))
    imported, partitioner = _open(terminal, model, options)
    from pomona.tools.verify.check import verify_imported

    return verify_imported(imported, partitioner, tolerance, reproducer, terminal.step)


@command(app, "inspect")
def _inspect(
    terminal: "Terminal",
    file: PteFile,
    extract: Annotated[
        Path | None, option("Write the tokenizer, the task and any Core AI assets here.", metavar="DIR")
    ] = None,
    sidecar_dir: SidecarDir = None,
) -> "Report":
    """List a .pte's methods, state, delegates and assets."""
    from pomona.tools.contents import extract_file, inspect_file

    contents = inspect_file(file, sidecar_dir)
    return replace(contents, extracted=extract_file(file, extract, sidecar_dir)) if extract else contents


@command(app, "compile")
def _compile(
    terminal: "Terminal",
    file: PteFile,
    compiling: CompileOptions,
    output: Annotated[Path | None, option("Write here, and not in place.", "--output", "-o", metavar="FILE")] = None,
    sidecar_dir: SidecarDir = None,
) -> "Report":
    """Add .aimodelc bundles to a Core AI .pte, on a Mac."""
    require_file(file)
    require_writable(output or file, *sidecars_near(file, sidecar_dir))
    config = compiling.compile_config()
    if not shutil.which("xcrun"):
        raise PomonaError("Compiling needs Xcode's xcrun, which is not on PATH. Run this on a Mac with Xcode 27.")
    terminal.step(f"Compiling for {config.platform}")
    from pomona.backends.coreai import compile_pte
    from pomona.tools.contents import inspect_file

    compile_pte(file, config, output, sidecar_dir)
    return inspect_file(output or file, sidecar_dir)


@command(app, "run")
def _run(
    terminal: "Terminal",
    file: PteFile,
    inputs: Annotated[list[Path] | None, typer.Argument(metavar="INPUT...", help=".npy, .npz or .safetensors.")] = None,
    output: Annotated[Path | None, option("Save the outputs, in one of those formats.", "--output", "-o")] = None,
    method: Annotated[str, option("The method to run.")] = "forward",
    sidecar_dir: SidecarDir = None,
) -> "Report":
    """Run a .pte on inputs from files, and print or save the outputs."""
    require_writable(output, file, *inputs or (), *sidecars_near(file, sidecar_dir))
    from pomona.tools import calling, run

    return run.run(calling.open_file(file, sidecar_dir), method, inputs or [], output)


@command(app, "profile")
def _profile(
    terminal: "Terminal",
    file: PteFile,
    inputs: Annotated[list[Path] | None, typer.Argument(metavar="INPUT...", help=".npy, .npz or .safetensors.")] = None,
    *,
    trace: Annotated[Path | None, option("Write a trace that Perfetto opens.", metavar="FILE")] = None,
    method: Annotated[str, option("The method to profile.")] = "forward",
    runs: Annotated[int, option("How many calls to time.", min=1)] = 10,
    sidecar_dir: SidecarDir = None,
) -> "Report":
    """Show where a call's time goes, by module, operator and source line."""
    require_writable(trace, file, *inputs or (), *sidecars_near(file, sidecar_dir))
    from pomona.tools.calling import open_file
    from pomona.tools.profile.timing import profile_files

    report = profile_files(open_file(file, sidecar_dir), method, runs, inputs or [])
    if trace:
        report.save_trace(trace)
    return report


def _load(terminal: "Terminal", name: str, options: LoweringOptions, sidecar_dir: Path | None = None) -> "Model":
    """A .pte, or the cached export of a model. The report of a new export goes to standard error."""
    from pomona.tools.models.cached import open_model

    return open_model(name, options, sidecar_dir, terminal.step, terminal.show_aside)


def _sampling(terminal: "Terminal", flags: SamplingFlags, options: LoweringOptions) -> Any:
    """A draft model that is named by its id is exported for the same backend."""
    from pomona.tools.generate import read_schema

    name = flags.draft and str(flags.draft)
    own = LoweringOptions(backend=options.backend, compute=options.compute) if name and is_pretrained(name) else None
    draft = _load(terminal, name, own or LoweringOptions()) if name else None
    return {**vars(flags), "draft": draft, "schema": flags.schema and read_schema(flags.schema)}


@command(app, "generate")
def _generate(
    terminal: "Terminal",
    name: FileOrModel,
    prompt: Annotated[str, option("The user's message, or - to read it from standard input.", "--prompt", "-p")],
    sampling: SamplingFlags,
    options: LoweringOptions,
    system: System = None,
    image: Images = None,
    chat: Annotated[bool, option("Use the model's chat template, if it has one.")] = True,
    sidecar_dir: SidecarDir = None,
) -> "Report | None":
    """Stream text from a language model."""
    from pomona.tools.generate import answer

    model, prompt = _load(terminal, name, options, sidecar_dir), read_standard_input() if prompt == "-" else prompt
    screen = None if terminal.as_json or model.rank else terminal
    report = answer(model, prompt, image or [], system, chat, _sampling(terminal, sampling, options), screen)
    return None if screen or model.rank else report


@command(app, "chat")
def _chat(
    terminal: "Terminal",
    name: FileOrModel,
    sampling: SamplingFlags,
    options: LoweringOptions,
    system: System = None,
    image: Images = None,
    sidecar_dir: SidecarDir = None,
) -> "Report | None":
    """Talk with a language model. Each line is a message, and Ctrl-D ends."""
    from pomona.tools.generate import converse

    model = _load(terminal, name, options, sidecar_dir)
    lines = standard_input_lines(bool if model.rank else terminal.prompt)
    screen = None if terminal.as_json or model.rank else terminal
    conversation = converse(model, lines, image or [], system, _sampling(terminal, sampling, options), screen)
    return None if screen or model.rank else conversation


@command(app, "embed")
def _embed(
    terminal: "Terminal",
    name: FileOrModel,
    options: LoweringOptions,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts to embed.")] = None,
    lines: Annotated[Path | None, option("A file with a text on each line.", "--file", metavar="FILE")] = None,
    output: Annotated[Path | None, option("Write a .npy, and print no numbers.", "--output", "-o")] = None,
    prompt_name: Annotated[str | None, option("One of the model's prompts, such as query.")] = None,
    prompt: Annotated[str | None, option("Another text to put before each one.")] = None,
    sidecar_dir: SidecarDir = None,
) -> "Report | None":
    """Embed texts with a sentence-transformers model. With none, each line of standard input is one."""
    from pomona.tools.embed import embed_texts, lines_of

    require_writable(output, *model_sources(name, options), *([lines] if lines else []))
    texts = [*(texts or []), *(lines_of(lines) if lines else [])]
    if not texts and not lines:
        texts = [*filter(str.strip, standard_input_lines(terminal.prompt))]
    report = embed_texts(
        _load(terminal, name, options, sidecar_dir), texts, output, prompt_name=prompt_name, prompt=prompt
    )
    if terminal.as_json or output:
        return report
    for row in report.embeddings or []:
        terminal.stream(" ".join(f"{each:.8g}" for each in row) + "\n")
    return None


@command(app, "transcribe")
def _transcribe(
    terminal: "Terminal",
    name: FileOrModel,
    audio: Annotated[Path, typer.Argument(metavar="AUDIO", help="WAV, MP3, M4A, FLAC, Ogg or a video.")],
    options: LoweringOptions,
    language: Annotated[str | None, option("The spoken one, as in en or german. By default it is detected.")] = None,
    sidecar_dir: SidecarDir = None,
) -> "Report | None":
    """Write down speech with a Whisper model."""
    from pomona.tools.transcribe import transcribe_file

    if not audio.exists():  # Say so before a model is exported for it.
        require_file(audio)
    report = transcribe_file(
        _load(terminal, name, options, sidecar_dir), audio, language, len if terminal.as_json else terminal.stream
    )
    if terminal.as_json:
        return report
    terminal.end_text(report)
    return None


@command(app, "bench")
def _bench(
    terminal: "Terminal",
    model: Annotated[str, typer.Argument(metavar="MODEL_OR_FILE", help="A .pte, or a model as for export.")],
    reading: ModelOptions,
    backend: Annotated[
        list[Backend] | None,
        option("Only this backend and eager. Repeatable.", "--backend", "-b", case_sensitive=False),
    ] = None,
    runs: Annotated[int, option("How often each one is timed.", min=1)] = 20,
    prefill_tokens: Annotated[int, option("The length of a language model's prompt.", min=1)] = 64,
    inputs: Annotated[list[Path] | None, option("Inputs, as for run. Repeatable.", "--input", metavar="FILE")] = None,
    plot: Annotated[Path | None, option("Draw the result, as .png, .svg or .pdf.", metavar="FILE")] = None,
    sidecar_dir: SidecarDir = None,
) -> "Report":
    """Time a .pte, or a model on each backend against eager and XNNPACK."""
    from pomona.tools.bench import chart, timing
    from pomona.tools.flags import partitioners

    if plot:
        require_writable(plot, *model_sources(model, reading), *inputs or (), *sidecars_near(Path(model), sidecar_dir))
        chart.format_of(plot)
    options = timing.Options(runs, prefill_tokens, inputs or (), terminal.step)
    if Path(model).suffix.lower() == ".pte":
        if backend or reading != ModelOptions():
            raise PomonaError(f"{model} is already lowered, so --backend and the flags of a model do not apply.")
        report = timing.bench_file(Path(model), options, sidecar_dir)
    else:
        only = backend[0] if backend and len(backend) == 1 else None
        program = partitioners.load_model(model, reading, only, terminal.step).program
        report = timing.bench_model(model, program, partitioners.contenders(backend, program), options)
    if plot:
        terminal.step(f"Writing {plot}")
        chart.plot(report, plot)
    return report


@command(app, "doctor")
def _doctor(terminal: "Terminal") -> "Report":
    """Say what this machine can lower, compile and run."""
    from pomona.tools.doctor import diagnose

    return diagnose(terminal.step)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # The process is ours. A full collection walks all that torch and transformers have imported.
        gc.set_threshold(100_000, 50, 100)
    app(arguments, prog_name="pomona")


if __name__ == "__main__":
    main()
