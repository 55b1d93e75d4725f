"""LoRA adapters, in peft's formats and mlx-lm's: merged into float weights, and kept beside quantized ones."""

import logging
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_extra
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.weights import mlx_lm
from pomona.frontends.hub.weights.files import read_tensors
from pomona.frontends.hub.weights.low_rank import AdaptedExperts, AdaptedLinear, LowRank
from pomona.frontends.locations import (
    ADAPTER_CONFIG,
    MLX_ADAPTER_WEIGHTS,
    PEFT_WEIGHTS,
    adapter_settings,
    find_file,
    stated_base,
)
from pomona.frontends.quantization.packed_tensor import PackedTensor

logger = logging.getLogger("pomona")

_PEFT_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_PEFT_PREFIX, _PEFT_NAME = "base_model.model.", "default"
_HEAD = re.compile(r"(classifier(\.out_proj)?|score)\.weight")
_LEAVES_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other ways to start LoRA change the base weights.
_MERGED, _SEPARATE = "merged", "kept beside the quantized weights"


@dataclass
class Adapter(ABC):
    name: str
    file: str
    settings: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def task(self) -> str | None:
        """That of the head that it was trained with."""
        return None

    @property
    def labels(self) -> int | None:
        """How many outputs that head has, if the adapter stores it."""
        return None

    @property
    def replaced(self) -> set[str]:
        """The weights that it stores whole, so that the base need not have them."""
        return set()

    def apply(self, model: Pretrained, base: str) -> str:
        """Change `model` in place, and say how."""
        kind = self._apply(model, base)
        if (stated := stated_base(self.name)) and self.name != base and Path(stated).name != Path(base).resolve().name:
            logger.warning("The adapter %s was trained on %s, and is applied to %s.", self.name, stated, base)
        is_separate = any(isinstance(each, AdaptedLinear | AdaptedExperts) for each in model.modules())
        return f"{kind}, {_SEPARATE if is_separate else _MERGED}"

    @abstractmethod
    def _apply(self, model: Pretrained, base: str) -> str: ...

    def _for_another_base(self, base: str, evidence: str) -> PomonaError:
        stated = f" It was trained on {stated_base(self.name)}." if stated_base(self.name) else ""
        return PomonaError(f"The adapter {self.name} is for another base model than {base}: {evidence}.{stated}")

    def _not_beside(self, what: str) -> PomonaError:
        return PomonaError(
            f"The adapter {self.name} has {what}, which cannot be kept beside quantized weights. Apply it to the "
            "original checkpoint, with --quantize for small weights."
        )


def read_adapter(name: str) -> Adapter:
    settings = adapter_settings(name)
    is_peft = "peft_type" in settings or "target_modules" in settings
    kind, files = (_Peft, PEFT_WEIGHTS) if is_peft else (_MlxLm, (MLX_ADAPTER_WEIGHTS,))
    for key, number in (("r", int), ("lora_alpha", int | float)):  # peft does not check these.
        if not isinstance(settings.get(key, 1), number):
            raise PomonaError(f"{ADAPTER_CONFIG} of {name} has {key}={settings[key]!r}, where a whole number belongs.")
    if not (path := next(filter(None, (find_file(name, each) for each in files)), None)):
        raise PomonaError(f"The adapter {name} has an {ADAPTER_CONFIG}, but no {files[0]}.")
    return kind(name, path.name, settings, read_tensors(path, f"{path.name} of {name}")[0])


class _Peft(Adapter):
    @property
    def task(self) -> str | None:
        return _PEFT_TASKS.get(self.settings.get("task_type") or "")

    @property
    def labels(self) -> int | None:
        return next((len(self.tensors[_PEFT_PREFIX + key]) for key in self.replaced if _HEAD.fullmatch(key)), None)

    @property
    def replaced(self) -> set[str]:
        return {key.removeprefix(_PEFT_PREFIX) for key in self.tensors if key.startswith(_PEFT_PREFIX)}

    def _apply(self, model: Pretrained, base: str) -> str:
        require_extra("hub", "peft", f"Applying the adapter {self.name}")
        import peft
        from peft.tuners.tuners_utils import BaseTunerLayer

        method = self.settings.get("peft_type")
        if method not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise PomonaError(
                f"The adapter {self.name} has the peft_type {method!r}, a method that peft does not know."
            )
        with reported_as(f"{ADAPTER_CONFIG} of {self.name} cannot be read"):
            config: Any = peft.PeftConfig.from_peft_type(**{**self.settings, "inference_mode": True})
        if unknown := [key for key, value in self.settings.items() if value and not hasattr(config, key)]:
            logger.warning("The adapter %s has settings that peft does not know: %s.", self.name, ", ".join(unknown))
        config.base_model_name_or_path = None  # Or peft warns that it differs from the loaded model's.
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise PomonaError(
                f"The adapter {self.name} is of the method {method}, which cannot be merged into weights."
            )
        is_packed = any(isinstance(each, PackedTensor) for each in model.parameters())
        if is_packed and (method != "LORA" or config.lora_bias or config.init_lora_weights not in _LEAVES_THE_BASE):
            raise self._not_beside("more than a low-rank term")
        tuned = self._loaded(model, config, base)
        uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        for path, layer in [each for each in model.named_modules() if isinstance(each[1], BaseTunerLayer)]:
            own = layer.get_base_layer()
            if any(isinstance(each, PackedTensor) for each in own.parameters(recurse=False)):
                model.set_submodule(path, self._beside(path, layer))
            elif uses[id(getattr(own, "weight", None))] > 1:  # Merging must not reach the head through a tied table.
                own.weight = nn.Parameter(own.weight.clone())
        tuned.merge_and_unload(safe_merge=True)
        return "DoRA" if self.settings.get("use_dora") else str(method).replace("LORA", "LoRA")

    def _loaded(self, model: Pretrained, config: Any, base: str) -> Any:
        """peft itself passes over the tensors that fit no layer, and leaves a layer that has none as it started."""
        import peft

        # An adapter of a bare encoder names its layers without the prefix that they have under a head.
        keys = [key.removeprefix(_PEFT_PREFIX) for key in self.tensors]
        children = dict(model.named_children())
        is_bare = not any(key.partition(".")[0] in children for key in keys)
        try:
            tuned = peft.get_peft_model(model.base_model if is_bare else model, config)
        except ValueError as error:
            raise self._for_another_base(base, str(error).partition(". Please")[0]) from error
        try:
            found: Any = peft.set_peft_model_state_dict(tuned, dict(self.tensors))
        except (RuntimeError, KeyError) as error:
            raise self._for_another_base(base, str(error).strip().splitlines()[-1].strip().rstrip(".")) from error
        if found.unexpected_keys:
            raise self._for_another_base(base, f"that has no layer for {found.unexpected_keys[0]}")
        if lacking := [key for key in found.missing_keys if f".{_PEFT_NAME}" in key]:
            raise self._for_another_base(base, f"it lacks {lacking[0].removeprefix(_PEFT_PREFIX)}")
        return tuned

    def _beside(self, path: str, layer: Any) -> nn.Module:
        if type(own := layer.get_base_layer()) is not nn.Linear:
            raise self._not_beside(f"a term for {path}")
        up = layer.lora_B[_PEFT_NAME].weight * layer.scaling[_PEFT_NAME]
        magnitude = layer.lora_magnitude_vector[_PEFT_NAME].weight if layer.use_dora[_PEFT_NAME] else None
        return AdaptedLinear(own, LowRank(layer.lora_A[_PEFT_NAME].weight.detach(), up, magnitude))


class _MlxLm(Adapter):
    def _apply(self, model: Pretrained, base: str) -> str:
        method, family = self.settings.get("fine_tune_type", "lora"), model.config.get_text_config().model_type
        if method not in ("lora", "dora") or "scale" not in self.settings.get("lora_parameters", {}):
            raise PomonaError(
                f"The adapter {self.name} is neither peft's, nor LoRA or DoRA from mlx-lm. If mlx-lm tuned all of its "
                "weights, run mlx_lm.fuse and export the result."
            )
        if family not in mlx_lm.FAMILIES:
            raise PomonaError(f"The adapter {self.name} is from mlx-lm, whose layout of {family} pomona cannot undo.")
        tensors, scale, experts = dict(self.tensors), self.settings["lora_parameters"]["scale"], {}
        layers = [key.removesuffix(".lora_a") for key in tensors if key.endswith(".lora_a")]
        for layer in layers:
            first, second, path = (
                tensors.pop(f"{layer}.lora_a"),
                tensors.pop(f"{layer}.lora_b"),
                mlx_lm.renamed(layer, family),
            )
            if first.ndim == 3:
                experts[f"{path}.weight"] = LowRank(first, scale * second.float())
                continue
            path = self._find(model, f"{path}.weight", base).removesuffix(".weight")
            module, magnitude = model.get_submodule(path), tensors.pop(f"{layer}.m", None)
            # An embedding's term is [tokens, rank] @ [rank, width], and a linear's is stored transposed.
            down, up = (second, first) if isinstance(module, nn.Embedding) else (first.T, second.T)
            self._update(model, path, LowRank(down, scale * up.float(), magnitude), base)
        self._update_experts(model, experts, family, base)
        numbers = {int(found[1]) + 1 for each in layers if (found := re.search(r"\.(\d+)\.", each))}
        count = model.config.get_text_config().num_hidden_layers
        if numbers and self.settings["lora_parameters"].get("keys") is None and max(numbers) != count:
            raise self._for_another_base(base, f"it is for the last of {max(numbers)} layers, and that has {count}")
        if tensors:
            raise PomonaError(f"The adapter {self.name} stores {min(tensors)}, which is no part of LoRA or DoRA.")
        return "DoRA" if method == "dora" else "LoRA"

    def _find(self, model: Pretrained, key: str, base: str) -> str:
        """transformers has its own names for a multimodal model's language model, and for a block of experts."""
        weights = dict(model.named_parameters(remove_duplicate=False))
        for each in (key, key.replace("model.", "model.language_model.", 1), key.replace("block_sparse_moe", "mlp")):
            if each in weights:
                return each
        raise self._for_another_base(base, f"that has no {key}")

    def _update(self, model: Pretrained, path: str, update: LowRank, base: str) -> None:
        module = model.get_submodule(path)
        weight = module.weight
        if weight.shape != (len(update.up), update.down.shape[1]):
            raise self._for_another_base(base, f"its term does not fit {path}, of {list(weight.shape)}")
        if not isinstance(weight, PackedTensor):
            weight.copy_(update.merged(weight))  # In mlx-lm, a term for a tied table reaches the head too.
        elif type(module) is nn.Linear:
            model.set_submodule(path, AdaptedLinear(module, update))
        elif isinstance(module, nn.Embedding | nn.Linear):
            raise self._not_beside(f"a term for {path}")
        else:  # A router, which is small enough to keep in floats.
            module.weight = nn.Parameter(update.merged(weight).to(weight.dtype))

    def _update_experts(self, model: Pretrained, updates: dict[str, LowRank], family: str, base: str) -> None:
        by_block: dict[str, dict[str, LowRank]] = defaultdict(dict)
        for key, update in updates.items():
            # A term for the gate or the up projection is one for the joined weight, with zeros in the other half.
            ups = {key: update.up}
            if re.search(r"\.(gate|up)_proj\.", key):
                halves = (re.sub(r"\.(gate|up)_proj\.", f".{each}_proj.", key) for each in ("gate", "up"))
                ups = dict.fromkeys(halves, torch.zeros_like(update.up)) | ups
            mlx_lm.join_experts(ups, family)
            ((joined, up),) = ups.items()
            block, _, name = self._find(model, joined, base).rpartition(".")
            up, down = up.mT if model.get_submodule(block).is_transposed else up, update.down
            if earlier := by_block[block].get(name):
                up, down = torch.cat([earlier.up, up], 2), torch.cat([earlier.down, down], 1)
            by_block[block][name] = LowRank(down, up)
        for block, terms in by_block.items():
            experts = model.get_submodule(block)
            weights = {
                name: getattr(experts, name).mT if experts.is_transposed else getattr(experts, name) for name in terms
            }
            for name, weight in weights.items():
                if weight.shape != (*terms[name].up.shape[:2], terms[name].down.shape[2]):
                    raise self._for_another_base(base, f"its term does not fit {block}.{name}, of {list(weight.shape)}")
            if any(isinstance(each, PackedTensor) for each in weights.values()):
                model.set_submodule(block, AdaptedExperts(experts, terms))
            else:
                for name, weight in weights.items():
                    weight.copy_(terms[name].merged(weight))
