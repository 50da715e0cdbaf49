"""Maps between the names that a model's files give its tensors and the names in the live model, in both directions.

transformers renames and converts tensors as it loads them, for instance to fuse experts. Its conversions are applied
here to one tensor at a time, and each is undone exactly where it was done, so a result has the names that were read.
"""

import copy
import functools
import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

from distrain.models.mtp_names import MtpNames
from distrain.models.weights import ALL_ROWS, StoredWeights, rows_of
from distrain.modules.mtp import mtp_layers

Tensors = dict[str, torch.Tensor]


@dataclass
class Conversion:
    """Some stored tensors, and the live tensors that are made of them. Without a converter it only renames."""

    live_names: list[str]
    converter: Any
    sources: list[tuple[str, str, str | None]] = field(
        default_factory=list
    )  # stored name, renamed, converter's pattern

    @property
    def stored_names(self) -> list[str]:
        return [stored for stored, _, _ in self.sources]

    @property
    def stacks_experts(self) -> bool:
        """Whether row N of the live tensor is made of the Nth stored tensor of each pattern alone."""
        first, *rest = self.converter.operations
        is_stack = isinstance(first, MergeModulelist) and first.dim == 0
        return is_stack and all(isinstance(step, Concatenate) and step.dim > 0 for step in rest)


class _Steps:
    """What transformers does to stored tensors: it applies every renaming, and then at most one converter."""

    def __init__(self, steps: list[Any]) -> None:
        self.converters = [step for step in steps if isinstance(step, WeightConverter)]
        self.renamings = [step for step in steps if not isinstance(step, WeightConverter)]
        self.by_pattern = {pattern: each for each in self.converters for pattern in each.source_patterns}


def _for_any_prefix(steps: list[Any]) -> list[Any]:
    """A multimodal model confines its text model's steps to that, and MTP layers lie outside it."""
    steps = copy.deepcopy(steps)
    for step in steps:
        if re.search("language|text", getattr(step, "scope_prefix", None) or ""):
            step.scope_prefix = None
    return steps


class ConvertedWeights:
    """Stored tensors under the names of a live model, which must have no adapters yet."""

    def __init__(self, stored: StoredWeights, model: Any) -> None:
        self.stored, self._prefix = stored, model.base_model_prefix
        live = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
        # Converters ask the model for shapes, and the live one loses them when it is sharded, quantized or adapted.
        self._context = {"model": SimpleNamespace(get_parameter=live.get, config=model.config), "config": model.config}
        steps = get_model_conversion_mapping(model)
        self.mtp_names = MtpNames(model) if mtp_layers(model) else None
        own_steps, mtp_steps = _Steps(steps), _Steps(_for_any_prefix(steps) if self.mtp_names else [])
        self.conversions: dict[str, Conversion] = {}  # by their first live name
        self.unused: list[str] = []  # the stored tensors that this model has no place for
        for key in sorted(stored.headers, key=dot_natural_key):
            in_mtp = self.mtp_names and self.mtp_names.live(key)
            steps_of_key, source = (mtp_steps, in_mtp) if in_mtp else (own_steps, key)
            renamed, _ = rename_source_key(source, steps_of_key.renamings, [])
            name, pattern = rename_source_key(renamed, [], steps_of_key.converters, self._prefix, live)
            if name not in live:
                name, pattern = rename_source_key(source, [], [], self._prefix, live)
            if name not in live:
                self.unused.append(key)
                continue
            converter = steps_of_key.by_pattern.get(pattern)
            targets = converter.target_patterns if converter else [name]
            conversion = Conversion([name.replace(targets[0], target) for target in targets], converter)
            self.conversions.setdefault(name, conversion).sources.append((key, renamed, pattern))
        self._making = {name: each for each in self.conversions.values() for name in each.live_names}
        self.names = self._making.keys()

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        conversion = self._making[name]
        if conversion.converter is None:
            return self.stored.read(conversion.stored_names[0], rows)
        converter, first = copy.deepcopy(conversion.converter), conversion.live_names[0]
        by_pattern = [
            [key for key, _, p in conversion.sources if p == pattern] for pattern in converter.source_patterns
        ]
        if conversion.stacks_experts and by_pattern[0][rows]:
            by_pattern, rows = [keys[rows] for keys in by_pattern], ALL_ROWS
        for pattern, keys in zip(converter.source_patterns, by_pattern, strict=True):
            for key in keys:
                converter.add_tensor(first, key, pattern, functools.partial(self.stored.read, key))
        return rows_of(_single(converter.convert(first, **self._context)[name]), rows)

    def stored_names(self, name: str) -> list[str]:
        return self._making[name].stored_names if name in self._making else []

    def is_unconverted(self, name: str) -> bool:
        return self._making[name].converter is None

    def reverted(self, conversion: Conversion, values: Tensors) -> Tensors:
        """Live tensors under their stored names. Where that cannot be done, under their own, which load too."""
        if conversion.converter is None:
            (value,) = values.values()
            return {key: value.clone() if count else value for count, key in enumerate(conversion.stored_names)}
        reverse = conversion.converter.reverse_transform()
        for name, value in values.items():
            reverse.add_tensor("", name, reverse.rename_source_key(name)[1], value)
        first, _ = reverse.rename_source_key(conversion.live_names[0])
        parts = {self._bare(name): _single(part) for name, part in reverse.convert(first, **self._context).items()}
        stored_as = {self._bare(renamed): key for key, renamed, _ in conversion.sources}
        if parts.keys() != stored_as.keys():
            return values
        return {key: self._as_stored(key, parts[name]) for name, key in stored_as.items()}

    def _bare(self, name: str) -> str:
        return name.removeprefix(f"{self._prefix}.")

    def _as_stored(self, key: str, value: torch.Tensor) -> torch.Tensor:
        """One converter transposes only what does not fit, and so does not know whether to transpose it back."""
        shape = tuple(self.stored.headers[key].shape)
        return value.mT if value.ndim > 1 and value.shape != shape and value.mT.shape == shape else value


def _single(converted: Any) -> torch.Tensor:
    return converted[0] if isinstance(converted, list) else converted
