"""A model whose weights are loaded on demand, so that an engine can load and shard it one layer at a time."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distrain.errors import UserError
from distrain.models import quantize
from distrain.models.architecture import Architecture
from distrain.models.conversion import ConvertedWeights
from distrain.models.initial_weights import InitialWeights
from distrain.models.mtp_names import MtpNames
from distrain.models.stored_formats import DequantizedWeights
from distrain.models.weights import QUANTIZED, StoredWeights, Weights, rows_of
from distrain.modules import patterns
from distrain.modules.in_place import set_value
from distrain.modules.moe import moe_blocks
from distrain.modules.mtp import is_mtp, mtp_layers
from distrain.modules.vision import TRAINED_PARTS, part_of
from distrain.runtime import hardware

if TYPE_CHECKING:
    from distrain.models.lora import Adapter


class LazyModel:
    """A model on the meta device, and a source for the value of each of its tensors.

    Tensors go by their names in stock transformers, and an adapter's by their names in PEFT's files.
    A value comes from `trained` if that has it, else from `base`, else from the seed. `weight_sources.build` sets them.
    """

    def __init__(self, architecture: Architecture, seed: int) -> None:
        self.architecture, self.seed = architecture, seed
        self.model_class, self.config = architecture.model_class, architecture.config
        self.model = architecture.meta_model()
        self.config_changes: dict[str, Any] = {}  # what the run has changed in the config, besides the overrides
        self.base: ConvertedWeights | None = None
        self.stored_as = StoredWeights({})  # the base's names and dtypes, which a checkpoint may know without the base
        self.trained: Weights | None = None
        self.adapter: Adapter | None = None
        self.starts_as: dict[str, str] = {}  # for a tensor that was tied in the base: the name of its twin there
        self.tensors: dict[str, Any] = {}  # a tied tensor once, under its first name
        self.aliases: dict[str, list[str]] = {}
        self.shapes: dict[str, torch.Size] = {}  # a live tensor loses its own when it is sharded or quantized
        self._name_of: dict[int, str] = {}
        self._add(self.model.state_dict(keep_vars=True))
        self.stock_names = list(self.tensors)
        self.parameter_names = [name for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter)]
        self.code_to_find_mtp_layers = MtpNames(self.model).code_to_find_them() if mtp_layers(self.model) else None
        self.frozen_by_recipe: set[str] = set()
        self._frozen_parts: set[str] = set()  # in a tower or in MTP layers that do not train
        self.quantization: str | None = None
        self.quantized: dict[str, quantize.Quantizable] = {}
        self._stored_in_4_bits: dict[str, Callable[[], Any]] = {}
        self._routers = {id(tensor) for block in moe_blocks(self.model) for tensor in block.router.parameters()}

    def _add(self, tensors: dict[str, Any]) -> None:
        for name, tensor in tensors.items():
            first = self._name_of.setdefault(id(tensor), name)
            self.tensors.setdefault(first, tensor)
            self.shapes.setdefault(first, tensor.shape)
            self.aliases.setdefault(first, []).append(name)

    def quantize(self, kind: str | None, skip: Sequence[str]) -> None:
        """Marks the weights to hold in `kind`. A base that is stored in it already is used as it is."""
        if kind is None:
            return
        targets = quantize.quantizable(self.model)
        skipped = patterns.select(skip, self.parameter_names, "model.quantize_skip")
        stored = self.base and self.base.stored
        if self.base and isinstance(stored, DequantizedWeights) and stored.format == kind != "int8":
            for name in targets:
                keys = self.base.stored_names(name)
                if not keys or stored.headers[keys[0]].dtype != QUANTIZED:
                    skipped.add(name)
                elif self.base.is_unconverted(name):
                    self._stored_in_4_bits[name] = functools.partial(stored.four_bit, keys[0])
        self.quantization, self.quantized = kind, {name: targets[name] for name in targets if name not in skipped}
        for name in self.quantized:
            self.tensors[name].requires_grad_(False)

    def add_adapter(self, config: Any) -> None:
        """`config` is a `peft.LoraConfig`, or the arguments for one."""
        from distrain.models.lora import Adapter

        self.adapter = Adapter(self.model, config)
        self._add(self.adapter.tensors)

    def freeze(self, wanted: Sequence[str]) -> None:
        """`wanted` are patterns. Call it once any adapter is added, whose tensors they may name too."""
        weights = {name: self.aliases[name] for name in [*self.parameter_names, *self.trainable]}
        self.frozen_by_recipe = patterns.select_tensors(wanted, weights, "model.freeze") & self.trainable.keys()
        for name in self.frozen_by_recipe:
            self.tensors[name].requires_grad_(False)

    def freeze_vision(self, train_vision: bool | str) -> None:
        """Of what text passes by, only the parts that `model.train_vision` names stay trainable."""
        self._freeze_part(lambda name: part_of(self.model, name) not in (None, *TRAINED_PARTS[train_vision]))

    def freeze_mtp_layers(self) -> None:
        """For a run that keeps them as an earlier one trained them."""
        if mtp_layers(self.model):
            self._freeze_part(is_mtp)

    def _freeze_part(self, is_within: Callable[[str], bool]) -> None:
        for name, tensor in self.trainable.items():
            if is_within(name):
                self._frozen_parts.add(name)
                tensor.requires_grad_(False)

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._name_of[id(tensor)]

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that training may change, such as router biases. An adapter has no place for them."""
        if self.adapter:
            return {}
        return {name: tensor for name, tensor in self.tensors.items() if not isinstance(tensor, nn.Parameter)}

    def dtype_of(self, name: str, compute: torch.dtype) -> torch.dtype:
        """Frozen matrices are held as they are multiplied. Routers and norms are small, and keep their precision."""
        tensor = self.tensors[name]
        return torch.float32 if tensor.requires_grad or tensor.ndim < 2 or id(tensor) in self._routers else compute

    def value(self, name: str) -> torch.Tensor:
        """A tensor's value on the CPU, as training sees it: in fp32, and after quantization."""
        value = self._stored(name)
        if self.quantization and name in self.quantized and name not in self._stored_in_4_bits:
            return quantize.round_trip(value, self.quantization, self.quantized[name], hardware.default_device())
        return value

    def merged(self, name: str) -> torch.Tensor:
        """`value` with the adapter merged."""
        return self.adapter.merged(self.tensors[name], self._value_of) if self.adapter else self.value(name)

    def fill(
        self,
        parameters: Iterable[nn.Parameter],
        device: torch.device,
        compute: torch.dtype,
        read: Callable[[str, torch.dtype], torch.Tensor] | None = None,
        trained: torch.dtype = torch.float32,
        peers: Any = None,
    ) -> None:
        """Gives parameters their values. A sharded engine has its own way to `read` one onto the device, in a dtype.

        `trained` is the dtype of the trainable ones, for engines that keep their master weights apart. `peers` is the
        process group that divides these parameters by expert; `read` then gives this rank's experts.
        """
        read = read or (lambda name, dtype: self._stored(name).to(device, dtype))
        for parameter in list(parameters):
            name = self.name_of(parameter)
            target = self.quantized.get(name)
            if target and name in self._stored_in_4_bits:
                packed, state = self._stored_in_4_bits[name]()
                quantize.install_stored(packed.to(device), state, target, compute, peers)
            elif target and self.quantization:
                quantize.install(read(name, torch.float32), self.quantization, target, compute, peers)
            else:
                dtype = trained if parameter.requires_grad else self.dtype_of(name, compute)
                set_value(parameter, read(name, dtype).contiguous())

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Some rows of a tensor before any quantization, in its stored dtype. Where it can, it reads only those."""
        count, *row = self.shapes[name]
        weights = next((weights for weights in (self.trained, self.base) if self.is_in(weights, name)), None)
        is_adjusted = self.adapter and self.adapter.adjusts_base and weights is self.base
        if weights and not is_adjusted and (found := self._found(weights, name)):
            # The last rows are read to the end, so that a stored tensor with too many is noticed.
            value = weights.read(found, slice(start, stop if stop < count else None))
            if value.shape == (stop - start, *row):
                return value
        return rows_of(self._stored(name), slice(start, stop))

    def fill_buffers(self, device: torch.device) -> None:
        for buffer in self.model.buffers():
            name = self._name_of.get(id(buffer))
            value = self._stored(name) if name else torch.zeros(buffer.shape) if buffer.is_meta else buffer
            torch.utils.swap_tensors(buffer, value.detach().to(device, copy=True))

    def missing(self) -> list[str]:
        """The stock model's tensors that would be initialised from the seed."""
        return [
            name for name in self.stock_names if not self.is_in(self.trained, name) and not self.is_in(self.base, name)
        ]

    def is_in(self, weights: Weights | None, name: str) -> bool:
        return bool(weights and self._found(weights, name))

    @property
    def needs_base(self) -> bool:
        """Whether checkpoints leave weights out, which then have to come from the base model."""
        return (
            bool(self.adapter) or bool(self.base and self.base.unused) or any(map(self._comes_from_base, self._frozen))
        )

    def frozen_without_base(self) -> dict[str, torch.Tensor]:
        """The values of the frozen weights that the base model cannot give back. Checkpoints have to hold them."""
        return {name: self._stored(name) for name in self._frozen if not self._comes_from_base(name)}

    @property
    def _frozen(self) -> list[str]:
        names = dict.fromkeys([*self.parameter_names, *sorted(self.frozen_by_recipe | self._frozen_parts)])
        return [name for name in names if not self.tensors[name].requires_grad]

    def _comes_from_base(self, name: str) -> bool:
        return self.is_in(self.base, name) and not self.is_in(self.trained, name)

    def _value_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.value(self.name_of(tensor))

    def _found(self, weights: Weights, name: str) -> str | None:
        # A twin that has trained is no longer what the tensor started as. An adapter stores only untrained ones.
        has_twin = name in self.starts_as and (weights is self.base or self.adapter)
        names = [*self.aliases[name], *([self.starts_as[name]] if has_twin else [])]
        return next((alias for alias in names if alias in weights.names), None)

    def _stored(self, name: str) -> torch.Tensor:
        for weights in (self.trained, self.base):
            if weights and (found := self._found(weights, name)):
                value = weights.read(found)
                value = self._fitted(name, value.float() if value.is_floating_point() else value)
                return (
                    self.adapter.beneath(self.tensors[name], value) if self.adapter and weights is self.base else value
                )
        if self.adapter and name in self.adapter.tensors:
            return self.adapter.initial(self.tensors[name], name, self.shapes[name], self.seed, self._value_of)
        return self._initial.read(name)

    @functools.cached_property
    def _initial(self) -> InitialWeights:
        return InitialWeights(self.model_class, self.config, self.seed, with_mtp=self.architecture.has_mtp)

    def _fitted(self, name: str, value: torch.Tensor) -> torch.Tensor:
        shape = self.shapes[name]
        if value.shape == shape:
            return value
        vocabulary = self.config.get_text_config().vocab_size
        if shape and shape[0] == vocabulary > len(value) and shape[1:] == value.shape[1:]:
            # New tokens start at the mean row, which leaves the old tokens' probabilities nearly as they were.
            return torch.cat([value, value.mean(0, keepdim=True).expand(vocabulary - len(value), *shape[1:])])
        raise UserError(
            f"{name} is stored with shape {tuple(value.shape)}, but the model needs {tuple(shape)}. "
            "Check model.config_overrides and model.model_class."
        )
