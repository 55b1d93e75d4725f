"""Whole answers from a Swift release build, against the same from Python. Both take and give token ids."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import measuring
import torch
import transformers
from mlx_small_decoders import NARROW
from prompts import PROMPTS

import pomona
from pomona.compile_specs import tokenizer
from pomona.frontends.hub import import_pretrained

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "swift"
TOKENS = 64


def installed(distribution: str, path: str) -> str:
    return str(importlib.metadata.distribution(distribution).locate_file(path))


def build() -> None:
    libraries = ":".join(installed(name, f"{name}/lib") for name in ("executorch", "mlx"))
    options = ["-c", "release", "--disable-default-traits", "--scratch-path", BUILD, "--product", "benchmark"]
    for command in ([sys.executable, ".ci/swift_package.py"], ["swift", "build", *options]):
        subprocess.run(command, cwd=ROOT, env={**os.environ, "LIBRARY_PATH": libraries}, stdout=sys.stderr, check=True)


def same_blas() -> dict[str, str]:
    """On Linux, Python loads these two libraries ahead of MLX's slow BLAS."""
    if sys.platform != "linux":
        return {}
    shim = Path(sys.modules["pomona.runtime_bridge._native"].__file__ or "").with_name("libpomona_blas.so")
    return {"LD_PRELOAD": f"{installed('scipy-openblas32', 'scipy_openblas32/lib/libscipy_openblas.so')}:{shim}"}


def lowered(model: str) -> Path:
    imported = import_pretrained(model, dtype=torch.float32, max_context=1024)
    constants = {name: value for name, value in imported.constant_methods.items() if name != tokenizer.METHOD}
    return measuring.lowered(imported.methods(), constants)


def compare(name: str, path: Path, prompt: list[int], rounds: int) -> None:
    way = next(measuring.each_way())  # The Metal code path.
    model, answers = pomona.load(path), set()
    command, environment = [BUILD / "release" / "benchmark", path], {**os.environ, **same_blas()}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as swift:

        def in_swift(speculate: bool, streams: bool) -> None:
            request = {"prompt": prompt, "count": TOKENS, "speculate": speculate, "streams": streams}
            print(json.dumps(request), file=swift.stdin, flush=True)
            answers.add(tuple(json.loads(swift.stdout.readline())))

        def in_python(speculate: bool) -> None:
            answer = pomona.generate(model, prompt, max_tokens=TOKENS, temperature=0, speculate=speculate)
            answers.add(tuple(answer.tokens))

        for speculate in (False, True):
            jobs = (
                partial(in_python, speculate),
                partial(in_swift, speculate, False),
                partial(in_swift, speculate, True),
            )
            python, *ours = measuring.interleaved(*jobs, rounds=rounds)
            assert len(answers) == 1, "Swift's tokens differ from Python's."
            count, how = len(min(answers)), "with" if speculate else "without"
            for call, seconds in zip(("generate", "stream"), ours, strict=True):
                work = f"Swift's {call}, {name}, {how} speculative decoding, rate against Python, {way}"
                detail = f"{count / seconds:.1f} against {count / python:.1f} tokens/s"
                measuring.report(work, python / seconds, detail, at_least=1.0)


def main() -> None:
    build()
    torch.manual_seed(0)
    sizes = {**NARROW, "num_hidden_layers": 30, "vocab_size": 512}
    config = transformers.LlamaConfig(initializer_range=0.2, eos_token_id=None, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        compare("a Llama of 30 layers and width 64", lowered(folder), [1, 2, 3], rounds=11)
    chat = [{"role": "user", "content": next(iter(PROMPTS.values()))[0]}]
    words = transformers.AutoTokenizer.from_pretrained(measuring.LANGUAGE_MODEL)
    prompt = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    compare("SmolLM2 correcting a text", lowered(measuring.LANGUAGE_MODEL), prompt, rounds=5)


if __name__ == "__main__":
    if shutil.which("swift"):
        main()
    else:
        print("| Swift against Python | | | skipped | It needs Swift. |")
