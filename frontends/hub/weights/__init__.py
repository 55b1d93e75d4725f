"""Load a checkpoint into its model in transformers, and account for every tensor and adapter that it stores."""

import copy
import re
from collections import Counter
from collections.abc import Iterable

import torch
import transformers
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub.checkpoint import Config, Pretrained
from pomona.frontends.hub.load_report import LoadReport
from pomona.frontends.hub.weights import formats, mlx_lm
from pomona.frontends.hub.weights.adapters import Adapter, read_adapter
from pomona.frontends.hub.weights.files import Stored, read_stored
from pomona.frontends.locations import CONFIG, Source, read_json
from pomona.frontends.quantization.packed_tensor import PackedTensor
from pomona.frontends.quantization.selection import place

_TOKEN_IDS = re.compile(r".*(_token_id|suppress_tokens|words_ids)")


class _Entry:
    """transformers reads a tensor by indexing it, as it does a slice of a file. So this sees which it never reads."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor

    def __getitem__(self, index: object) -> Tensor | None:
        tensor, self.tensor = self.tensor, None  # Its memory is freed once experts have been stacked.
        return tensor


class Checkpoint:
    """`folder` is where the files other than weights are read, and `config` is the model's, which may be changed."""

    def __init__(self, source: Source, folder: str, config: Config) -> None:
        self.name, self._folder = source.base, folder
        self.adapters: list[Adapter] = [read_adapter(each) for each in source.adapters]
        self._settings = read_json(self.name, CONFIG)
        self._stored: Stored | None = read_stored(self.name, config)
        self.config = mlx_lm.config_for(self.name, config) if self._stored.is_from_mlx else config
        self.load_report, self._model, self._missing = LoadReport(), torch.nn.Module(), set[str]()
        self.unread: dict[str, Tensor] = {}  # What the model has no place for, such as a draft head.

    def load(self, kind: type[Pretrained], dtype: torch.dtype | None, is_lossy: bool) -> tuple[Pretrained, list[str]]:
        """The model without its adapters, and the names of the weights that it lacks, which are random.

        `is_lossy` says that it is about to be quantized, so that no dtype has to be widened to keep it exact.
        """
        stored, self._stored = self._stored or read_stored(self.name, self.config), None
        config, tensors = copy.deepcopy(self.config), stored.tensors
        with reported_as(f"The weights of {self.name} cannot be read"):
            decoded = formats.decode(self.name, stored, self._settings, dtype or (config.dtype if is_lossy else None))
            if stored.is_from_mlx:
                mlx_lm.restore(tensors, config)
        dtype = dtype or _exact_dtype(tensors, decoded.dtype, None if stored.is_from_mlx else config.dtype)
        for each in (config, config.get_text_config(decoder=True)):  # Or transformers would look for its own kernels.
            vars(each).pop("quantization_config", None)
        integers = {key for key, tensor in tensors.items() if tensor.ndim > 1 and not tensor.is_floating_point()}
        entries = {key: _Entry(tensors.pop(key)) for key in list(tensors)}
        with reported_as(f"The weights of {self.name} cannot be loaded"):
            model, found = kind.from_pretrained(
                None,
                config=config,
                state_dict=entries,
                dtype=dtype,
                generation_config=self._generation_config(kind),
                ignore_mismatched_sizes=True,  # To name them below.
                output_loading_info=True,
            )
        self.unread = {key: entry.tensor for key, entry in entries.items() if entry.tensor is not None}
        self._require_all_applied(model, found["unexpected_keys"], integers.difference(self.unread))
        replaced = {key for adapter in self.adapters for key in adapter.replaced}
        for key, given, wanted in sorted(found["mismatched_keys"]):
            if key not in replaced:
                raise PomonaError(
                    f"{self.name} stores {key} as {list(given)}, but its {CONFIG} implies {list(wanted)}."
                )
        applied = {each.file for each in self.adapters if each.name == self.name}
        files = [each for each in stored.other_files if each not in applied]
        self.load_report = LoadReport(decoded.description, left_out=[*files, *decoded.left_out, *self.unread])
        self._missing = found["missing_keys"] - replaced
        return model.eval(), sorted(self._missing)

    def adapt(self, model: Pretrained) -> None:
        """Apply the adapters in place. This is the model that `close` accounts for."""
        for adapter in self.adapters:
            with reported_as(f"The adapter {adapter.name} cannot be applied to {self.name}"), torch.no_grad():
                how = adapter.apply(model, self.name)
            self.load_report.adapters.append(f"{adapter.name} ({how})")
        self._model = model.eval()

    def close(self, programs: Iterable[ExportedProgram]) -> LoadReport:
        """Add the weights that were loaded, but that no traced method reads."""
        used = set()
        for program in programs:
            names = program.graph_signature.inputs_to_parameters
            read = (x.name for x in program.graph.find_nodes(op="placeholder") if x.users and x.name in names)
            used |= {place(program.state_dict[names[each]]) for each in read}
        unused = [key for key, weight in self._model.named_parameters() if place(weight) not in used]
        for key in unused:
            if key.endswith(".lora_down") and key.replace(".lora_down", ".weight") not in unused:
                raise PomonaError(f"{self.name} reads the weight beside {key} directly, which would skip the adapter.")
        self.load_report.left_out += [key for key in unused if key not in self._missing]
        return self.load_report

    def _generation_config(self, kind: type[Pretrained]) -> transformers.GenerationConfig | None:
        """transformers itself would pass over a generation_config.json that it cannot parse."""
        if not kind.can_generate():
            return None
        own = read_json(self._folder, "generation_config.json")
        with reported_as(f"The generation settings of {self.name} cannot be read"):
            if own is None:
                return transformers.GenerationConfig.from_model_config(read_json(self._folder, CONFIG))
            for key in filter(_TOKEN_IDS.fullmatch, own):  # An id that is no integer would never match a token.
                if not all(isinstance(each, int | None) for each in tree_leaves(own[key])):
                    raise PomonaError(
                        f"generation_config.json of {self.name} has {key}={own[key]!r}, but ids are integers."
                    )
            return transformers.GenerationConfig.from_dict(own)

    def _require_all_applied(self, model: Pretrained, unexpected: Iterable[str], integers: set[str]) -> None:
        """A tensor that is stored with a weight, as a scale is, changes what that weight means."""
        weights = {key: each for key, each in model.named_parameters(remove_duplicate=False) if each.ndim > 1}
        owners = {key.rpartition(".")[0] for key in weights if key.endswith((".weight", "_proj"))}
        for key in sorted(unexpected):
            parts = key.split(".")
            if any(".".join(parts[:end]) in owners for end in range(1, len(parts))):
                raise PomonaError(
                    f"{self.name} stores {key}, which changes the weight that it belongs to in a way that its "
                    f"{CONFIG} does not describe. Without it the results would be wrong."
                )
        # By the ends of their names, since transformers renames the starts.
        tables = {key.rpartition(".")[2] for key, each in model.state_dict().items() if not each.is_floating_point()}
        if cast := sorted(key for key in integers if key.rpartition(".")[2] not in tables):
            raise PomonaError(f"{self.name} stores {cast[0]} as integers, but its {CONFIG} names no quantization.")


def _exact_dtype(tensors: dict[str, Tensor], decoded: torch.dtype | None, stated: torch.dtype | None) -> torch.dtype:
    """One that holds both the quantized weights and the others. Converters often leave the `stated` one as it was."""
    sizes = Counter[torch.dtype]()
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.dtype.itemsize > 1 and not isinstance(tensor, PackedTensor):
            sizes[tensor.dtype] += tensor.numel()
    commonest = max(sizes, key=sizes.__getitem__, default=decoded or torch.float32)
    return torch.promote_types(decoded, commonest) if decoded else stated or commonest
