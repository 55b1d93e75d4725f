"""Where a Hugging Face model's files are: in a folder or on the Hub, and in a base model or an adapter on it.

Nothing here imports torch or transformers, so that finding a model's cached export is quick.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pomona.compile_specs.files import scratch_folder
from pomona.errors import PomonaError
from pomona.frontends.failures import refuse_gguf, reported_as

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PEFT_WEIGHTS, MLX_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin"), "adapters.safetensors"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

HLO_SUFFIXES = (".hlo", ".hlotxt", ".txt", ".pb", ".mlir", ".mlirbc", ".stablehlo")
_FILE_SUFFIXES = (".pt2", ".pte", ".pt", ".pth", ".onnx", ".safetensors", ".gguf", *HLO_SUFFIXES)
_TEXTS = ("*.json", "*.jinja", "*.txt")
# What tokenizers, processors and sentence-transformers read.
_READ_BY_LIBRARIES = [*_TEXTS, "*.model", "*.spm", "*.tiktoken", "*.codes", "[0-9]_*/*", "model*.safetensors"]
_TOKENIZER = ("tokenizer*", "chat_template.*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt")


def is_pretrained(name: str) -> bool:
    """Whether it names a Hugging Face model, and not a file."""
    path, has_slashes = Path(name), name.startswith(("/", ".", "~")) or name.count("/") > 1
    return path.is_dir() or not (path.exists() or path.suffix.lower() in _FILE_SUFFIXES or has_slashes)


def list_files(name: str) -> list[str]:
    """The names in the model's folder. With no network, those of a model on the Hub that were downloaded."""
    if Path(name).is_dir():
        with reported_as(f"{name} cannot be read"):
            return sorted(each.name for each in Path(name).iterdir())
    import huggingface_hub

    try:
        return [each.path for each in huggingface_hub.list_repo_tree(name)]
    except Exception:  # Offline, or a mirror that lists nothing. Each HTTP client has errors of its own.
        return list_files(str(_snapshot(name)))


def find_file(name: str, file: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if it has no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    import huggingface_hub

    with reported_as(f"{name} is no file or folder here, and as a Hugging Face id it cannot be read"):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file))
        except huggingface_hub.errors.EntryNotFoundError:
            return None


def read_json(name: str, file: str) -> Any:
    """One of the model's files, or None if it has no such file."""
    path = find_file(name, file)
    with reported_as(f"{file} of {name} cannot be read"):
        return json.loads(path.read_bytes()) if path else None


def _snapshot(name: str) -> Path:
    """The folder of a model. That of one on the Hub is named by its commit, and holds what was downloaded."""
    if Path(name).is_dir():
        return Path(name)
    if found := find_file(name, CONFIG) or find_file(name, ADAPTER_CONFIG):
        return found.parent
    raise PomonaError(f"{name} is no file or folder here, and as a Hugging Face id its {CONFIG} cannot be downloaded.")


@dataclass(frozen=True)
class Source:
    """A model's weights, and the adapters to apply to them, in order. Each is an id or a folder."""

    base: str
    adapters: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, adapter: str | None = None) -> "Source":
        """`name` may be an adapter, whose configuration names its base, or have one beside its weights."""
        base, adapters, files = name, list[str](), list_files(name)
        while ADAPTER_CONFIG in files:
            if any(_is_same(base, each) for each in adapters):
                raise PomonaError(f"The adapter {name} has no base model with weights. Name one, with --adapter.")
            adapters.insert(0, base)
            if CONFIG in files and any(each in files for each in WEIGHTS):
                break
            files = list_files(base := _base_of(base))
        if ADAPTER_CONFIG not in files and (stray := {*PEFT_WEIGHTS, MLX_ADAPTER_WEIGHTS}.intersection(files)):
            raise PomonaError(f"{base} has an adapter, {min(stray)}, but no {ADAPTER_CONFIG} to say how it applies.")
        if CONFIG not in files:
            refuse_gguf(base, files)
            raise PomonaError(f"{base} has no {CONFIG}, so it is not a Hugging Face model.")
        if adapter is not None and not any(_is_same(adapter, each) for each in adapters):
            if Path(adapter).is_file() or not find_file(adapter, ADAPTER_CONFIG):
                raise PomonaError(f"{adapter} is not an adapter: a folder or an id with an {ADAPTER_CONFIG}.")
            adapters.append(adapter)
        return cls(base, tuple(adapters))

    def fingerprint(self) -> list[object]:
        """It changes whenever any of the files does."""
        found: list[object] = []
        for name in (self.base, *self.adapters):
            found.append(folder := _snapshot(name).resolve())
            if Path(name).is_dir():
                # The time of the last change cannot be set back, as that of the last write is by `cp -p`.
                states = ((path, path.stat()) for path in _model_files(folder))
                found += [(path, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in states]
        return found

    @contextmanager
    def for_libraries(self) -> Iterator[str]:
        """The name under which transformers and sentence-transformers should read all but the weights.

        It is a temporary folder of links if adapters bring files of their own, such as a chat template, or if a file
        is not plain UTF-8, which those libraries need.
        """
        if not self.adapters and not (Path(self.base).is_dir() and any(map(_recoded, _model_files(Path(self.base))))):
            yield self.base
            return
        with scratch_folder() as folder:
            for name in (self.base, *self.adapters):
                _link_into(folder, name, is_base=name == self.base)
            try:
                yield str(folder)
            except PomonaError as error:
                raise PomonaError(str(error).replace(str(folder), self.base)) from error


def adapter_settings(adapter: str) -> dict[str, Any]:
    if not isinstance(settings := read_json(adapter, ADAPTER_CONFIG), dict):
        raise PomonaError(f"{ADAPTER_CONFIG} of {adapter} must hold a JSON object.")
    return settings


def stated_base(adapter: str) -> str | None:
    """The model that an adapter says it was trained on, in peft's words or mlx-lm's."""
    settings = adapter_settings(adapter)
    return settings.get("base_model_name_or_path") or settings.get("model")


def _base_of(adapter: str) -> str:
    advice = f"Name the base model, with --adapter {adapter}."
    if not (base := stated_base(adapter)):
        raise PomonaError(f"{adapter} is an adapter that does not name its base. {advice}")
    # A relative path starts where the training ran, which is usually above the adapter's folder.
    for start in (Path(), Path(adapter).absolute().parent):
        if (start / base).is_dir():
            return str(start / base)
    try:
        _snapshot(base)
    except PomonaError as error:
        raise PomonaError(f"{adapter} is an adapter for {base}, which cannot be found. {advice}") from error
    return base


def _is_same(first: str, second: str) -> bool:
    return Path(first).resolve() == Path(second).resolve()


def _model_files(folder: Path) -> list[Path]:
    """With those of sentence-transformers' modules, and without hidden files and what pomona wrote there."""
    found = (path for pattern in ("*", "[0-9]_*/*", "additional_chat_templates/*") for path in folder.glob(pattern))
    return sorted(x for x in found if x.is_file() and x.name[0] != "." and x.suffix.lower() not in (".pte", ".ptd"))


def _recoded(path: Path) -> str | None:
    """The text of a file that starts with a byte order mark."""
    if not any(map(path.match, _TEXTS)):
        return None
    with reported_as(f"{path} cannot be read"), path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
        return path.read_bytes().decode(encoding) if encoding in ("utf-8-sig", "utf-16") else None


def _link_into(folder: Path, name: str, is_base: bool) -> None:
    source = Path(name)
    if not source.is_dir():
        import huggingface_hub

        with reported_as(f"{name} cannot be downloaded"):
            source = Path(huggingface_hub.snapshot_download(name, allow_patterns=_READ_BY_LIBRARIES))
    if (source / "tokenizer.json").is_file():  # It replaces the base's tokenizer whole.
        for path in [path for pattern in _TOKENIZER for path in folder.glob(pattern)]:
            path.unlink()
    for path in _model_files(source):
        if path.name.startswith("adapter") or (path == source / CONFIG and not is_base):
            continue
        (target := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        target.unlink(missing_ok=True)
        if (text := _recoded(path)) is None:
            target.symlink_to(path.absolute())
        else:
            target.write_bytes(text.encode())
