"""What a .pte holds, read without running any of it."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from rich.console import Group, RenderableType
from rich.padding import Padding

from pomona.compile_specs.coreai_pte import SavedProgram
from pomona.compile_specs.envelope import MLX_PAYLOAD
from pomona.compile_specs.files import replacing, writing
from pomona.compile_specs.group import SHARDS, shards_from_bytes
from pomona.compile_specs.signature import SIGNATURE_KEY, Signature, Slot
from pomona.compile_specs.task import METHOD as TASK_METHOD
from pomona.compile_specs.task import Task
from pomona.compile_specs.tokenizer import METHOD, Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import require_file
from pomona.tools.arrays import named_outputs
from pomona.tools.reports import Report, facts, in_bytes, table, text

_MLX = "PomonaMLX"
_STATE_SHOWN, _LABELS_SHOWN = 4, 32


@dataclass(frozen=True)
class Value:
    name: str
    type: str  # Such as "int64[1, 1..128]".

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(frozen=True)
class Delegate:
    backend: str
    size: int  # Of its payload, which does not hold our backends' weights.


@dataclass(frozen=True)
class MethodInfo:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    state: list[Value]
    delegates: list[Delegate]
    operators_outside: dict[str, int]
    signature: Signature = field(repr=False)


@dataclass(frozen=True)
class AssetInfo:
    name: str
    architecture: str  # Or "portable".
    platform: str | None
    neural_engine_regions: int
    size: int
    in_sidecar: bool


@dataclass(frozen=True)
class Sidecar:
    name: str
    is_present: bool


@dataclass(frozen=True)
class Contents(Report):
    file: Path
    size: int
    delegate_data_size: int  # The weights and assets that the delegates keep in the file.
    methods: list[MethodInfo]
    assets: list[AssetInfo]
    sidecars: list[Sidecar]
    task: Task | None
    tokenizer: str | None = None  # What kind it is.
    extracted: list[Path] = field(default_factory=list)

    def __rich__(self) -> RenderableType:
        data = f", of which delegates' weights and assets {in_bytes(self.delegate_data_size)}"
        parts: list[RenderableType] = [
            text(f"{self.file}: {in_bytes(self.size)}{data * bool(self.delegate_data_size)}")
        ]
        if self.task:
            parts.append(_task_facts(self.task, self.tokenizer))
        for method in self.methods:
            parts += [text(""), text(method.name, "bold"), Padding(_method_facts(method), (0, 0, 0, 2), expand=False)]
        if self.assets:
            headings = ["Core AI asset", "Architecture", "Platform", "Neural Engine regions", "Size"]
            rows = [
                (a.name, a.architecture, a.platform, a.neural_engine_regions, in_bytes(a.size)) for a in self.assets
            ]
            parts += [text(""), table(headings, rows)]
        sidecars = [each.name + " (missing)" * (not each.is_present) for each in self.sidecars]
        if sidecars or self.extracted:
            rest = {"Sidecars": "\n".join(sidecars), "Extracted": "\n".join(map(str, self.extracted))}
            parts += [text(""), facts(rest)]
        return Group(*parts)


def _task_facts(task: Task, tokenizer: str | None) -> RenderableType:
    more = f" and {len(task.labels) - _LABELS_SHOWN} more, which --json lists" if task.labels[_LABELS_SHOWN:] else ""
    speech = task.encoding and task.encoding.speech
    return facts(
        {
            "Task": task,
            "Left out": ", ".join(task.left_out),
            "Tokenizer": tokenizer,
            "Languages": speech and " ".join(sorted(speech.codes.values())),
            "Labels": "; ".join(task.labels[:_LABELS_SHOWN]) + more,
            "Preprocessing": "\n".join(f"{name}: {json.dumps(value)}" for name, value in task.preprocessing.items()),
        }
    )


def _method_facts(method: MethodInfo) -> RenderableType:
    state = [str(each) for each in method.state]
    if len(state) > _STATE_SHOWN:
        state = [f"{count} x {kind}" for kind, count in Counter(each.type for each in method.state).items()]
    backends = Counter(each.backend for each in method.delegates)
    return facts(
        {
            "Inputs": "\n".join(map(str, method.inputs)),
            "Outputs": "\n".join(map(str, method.outputs)),
            "State": "\n".join(state),
            "Delegates": ", ".join(f"{count} x {name}" for name, count in backends.items()),
            "Outside": ", ".join(f"{count} x {name}" for name, count in method.operators_outside.items()),
        }
    )


def inspect_file(path: Path, sidecar_dir: Path | None = None) -> Contents:
    require_file(path)
    saved = SavedProgram(path, sidecar_dir)
    program, named = saved.file.program, saved.file.named_data
    assets = [
        AssetInfo(each.name, each.kind, each.platform, each.neural_engine_regions, each.size, each.in_sidecar)
        for each in saved.assets
    ]
    on_mlx = [each for plan in program.execution_plan for each in plan.delegates if each.id == _MLX]
    names = {MLX_PAYLOAD.open(_payload(program, each)).get("sidecar") for each in on_mlx} - {None}
    names |= {asset.name for asset in assets if asset.in_sidecar}
    shards = shards_from_bytes(listed) if (listed := _constant(program, SHARDS)) else []
    sidecars = [Sidecar(name, (saved.sidecar_dir / name).exists()) for name in (*shards, *sorted(names))]
    task = Task.from_bytes(described) if (described := _constant(program, TASK_METHOD)) else None
    hidden = task.constant_methods() if task else {}  # They only say what the task does.
    plans = [
        plan for plan in program.execution_plan if plan.name not in hidden and not (shards and plan.name == SHARDS)
    ]
    methods, data_size = [_method(saved, plan) for plan in plans], sum(map(len, named.buffers)) if named else 0
    words = _tokenizer(program)
    return Contents(
        path, path.stat().st_size, data_size, methods, assets, sidecars, task, str(words) if words else None
    )


def extract_file(path: Path, folder: Path, sidecar_dir: Path | None = None) -> list[Path]:
    """Write the task and the tokenizer, and all that an app needs to run any Core AI assets without ExecuTorch."""
    saved = SavedProgram(path, sidecar_dir)
    manifests: dict[str, list[object]] = {}
    for each in saved.delegates:
        manifests.setdefault(each.method, []).append(asdict(each.manifest))
    texts = {"manifest.json": json.dumps(manifests, indent=2)} if saved.assets else {}
    if described := _constant(saved.file.program, TASK_METHOD):
        texts["task.json"] = json.dumps(asdict(Task.from_bytes(described)), indent=2)
    if tokenizer := _tokenizer(saved.file.program):
        settings = {
            **tokenizer.special_tokens,
            "chat_template": tokenizer.chat_template,
            "stop_ids": tokenizer.stop_ids,
            "clean_up_tokenization_spaces": tokenizer.tidies_spaces,
        }
        texts |= {"tokenizer.json": tokenizer.definition, "tokenizer_config.json": json.dumps(settings, indent=2)}
    if not texts:
        raise PomonaError(f"{path} has no Core AI asset, task or tokenizer to extract.")
    for name, content in texts.items():  # The folder may be the source model's, which has files of these names.
        if (folder / name).is_file() and (folder / name).read_bytes() != content.encode():
            raise PomonaError(f"{folder / name} exists, with other contents. Remove it, or extract to another folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    assets = [saved.extract(asset, folder) for asset in saved.assets]
    for name, content in texts.items():
        with replacing(folder / name) as file:
            file.write(content.encode())
    return assets + [folder / name for name in texts]


def _tokenizer(program: schema.Program) -> Tokenizer | None:
    stored = _constant(program, METHOD)
    return Tokenizer.from_tensor(torch.frombuffer(bytearray(stored), dtype=torch.uint8)) if stored else None


def _constant(program: schema.Program, method: str) -> bytes | None:
    """The bytes that a constant method returns, if the file has it."""
    for plan in program.execution_plan:
        is_constant = plan.name == method and not plan.inputs and not plan.delegates
        if is_constant and isinstance(tensor := plan.values[plan.outputs[0]].val, schema.Tensor):
            return bytes(program.constant_buffer[tensor.data_buffer_idx].storage[: tensor.sizes[0]])
    return None


def _payload(program: schema.Program, delegate: schema.BackendDelegate) -> bytes:
    return program.backend_delegate_data[delegate.processed.index].data


def _method(saved: SavedProgram, plan: schema.ExecutionPlan) -> MethodInfo:
    program, loose = saved.file.program, saved.fetch(f"{SIGNATURE_KEY}.{plan.name}")
    specs = [spec.value for each in plan.delegates for spec in each.compile_specs if spec.key == SIGNATURE_KEY]
    signature = Signature.from_bytes(sealed) if (sealed := specs[0] if specs else loose) else _plain_signature(plan)
    steps = [step.instr_args for chain in plan.chains for step in chain.instructions]
    outside = Counter(plan.operators[step.op_index].name for step in steps if isinstance(step, schema.KernelCall))
    inputs, outputs, state = (
        [Value(slot.name, signature.describe(slot)) for slot in slots]
        for slots in (signature.inputs, named_outputs(signature), signature.state)
    )
    delegates = [Delegate(each.id, len(_payload(program, each))) for each in plan.delegates]
    return MethodInfo(plan.name, inputs, outputs, state, delegates, dict(outside.most_common()), signature)


def _plain_signature(plan: schema.ExecutionPlan) -> Signature:
    """Lowered by no partitioner of ours, the file has no names, and only the largest size of each dimension."""

    def slot(name: str, value: Any) -> Slot:
        if isinstance(value, schema.Tensor):
            return Slot(name, str(get_scalar_type(value.scalar_type)).removeprefix("torch."), list(value.sizes))
        return Slot(name, value=next(iter(vars(value).values()), None))

    inputs, outputs = (
        [slot(f"{noun}_{index}", plan.values[place].val) for index, place in enumerate(places)]
        for noun, places in (("input", plan.inputs), ("output", plan.outputs))
    )
    return Signature(inputs, [], outputs)
