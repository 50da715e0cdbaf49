"""DeepSpeed ZeRO, stage 3."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from distrain.checkpoint.format import TensorShard
from distrain.data.micro_batch import MicroBatch
from distrain.engines.base import EngineContext
from distrain.engines.deepspeed.zero import ZeroEngine
from distrain.engines.sharded_reading import gather_parts, read_own_part
from distrain.engines.unused_parameters import hook_end_of_backward
from distrain.modules.layers import decoder_layers, parameters_outside_layers
from distrain.modules.vision import vision_modules
from distrain.objectives.base import Counts
from distrain.runtime import hardware


class Zero3Engine(ZeroEngine):
    """The ZeRO-3 engine. It shards the working weights too, and gathers them one layer at a time."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        # DeepSpeed lets go of a layer when its input's gradient is ready, and too early if that input needs none.
        hook_end_of_backward(self.lazy_model.model, torch.Tensor.requires_grad_)
        self._remove_hooks_of(vision_modules(self.lazy_model.model))

    def _remove_hooks_of(self, modules: set[nn.Module]) -> None:
        """DeepSpeed wants all ranks to run the same modules. A tower's weights are gathered with the head's anyway."""
        hooked = {id_ for module in modules for id_ in (*module._forward_pre_hooks, *module._forward_hooks)}
        offload = self.zero.parameter_offload
        for handle in (*offload.forward_hooks, *offload.backward_hooks):
            if handle.id in hooked:
                handle.remove()

    def _fill(self) -> None:
        self._own_parts: dict[str, torch.Tensor] = {}  # as they were read, until they become the master weights
        model, dtype = self.lazy_model.model, hardware.DTYPES[self.weights]
        outside = parameters_outside_layers(model)
        self._fill_as(outside, dtype)
        self.deepspeed.zero.Init(
            nn.ParameterList(outside), config_dict_or_path=self.config, dtype=dtype, mem_efficient_linear=False
        )
        for layer in decoder_layers(model).values():
            self._fill_as(list(layer.parameters()), dtype)
            outside[0].convert_to_zero_parameters(list(layer.parameters()))  # type: ignore[attr-defined]
            # One gather for the layer, whichever of its parts a rank's tokens then use.
            self.deepspeed.utils.set_z3_leaf_module(layer, True)
        for parameter in outside:  # the chunked head reads its weight outside the head's own forward
            self.deepspeed.zero.register_external_parameter(self.objective, parameter)

    def _fill_as(self, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        self.lazy_model.fill(parameters, self.world.device, dtype, self._read)
        for parameter in parameters:
            parameter.data = parameter.data.to(dtype)

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        own = read_own_part(self.lazy_model, name, self.world)
        if name in self.trainable and self.weights != "fp32":
            self._own_parts[name] = own
        return gather_parts(own, self.lazy_model.shapes[name], dtype, self.world)

    def _unrounded(self, name: str, shard: TensorShard) -> torch.Tensor:
        return self._own_parts.pop(name)

    def accumulate(self, batch: MicroBatch, counts: Counts | None, loss_scale: float, *, last: bool) -> None:
        with torch.autograd.graph.saved_tensors_hooks(_forget_gathered, _find_gathered):
            super().accumulate(batch, counts, loss_scale, last=last)

    def _place_of(self, parameter: Any) -> tuple[torch.Tensor, slice]:
        group, start, size = self.zero.grad_position[self.zero.get_param_id(parameter)]
        return self.zero.fp32_partitioned_groups_flat[group], slice(start, start + size)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        model = self.lazy_model.model
        self.engine.empty_partition_cache()  # it waits for the layers that an earlier pass began to fetch
        with ExitStack() as layers:  # one at a time, as a gather's buffer is a second copy
            for parameters in [
                parameters_outside_layers(model),
                *map(nn.Module.parameters, decoder_layers(model).values()),
            ]:
                layers.enter_context(self.deepspeed.zero.GatheredParameters(list(parameters)))
            yield

    def trained_shards(self, *, saving: bool) -> Iterator[TensorShard]:
        utils = self.deepspeed.utils
        for name, parameter in self.trainable.items():
            shape = self.lazy_model.shapes[name]
            for key, state in self.keys_of(name):
                part = (
                    utils.safe_get_local_optimizer_state(parameter, state)
                    if state
                    else utils.safe_get_local_fp32_param(parameter)
                )
                part = part.detach().to("cpu", copy=True)  # what came from NVMe lies in a buffer that is used again
                start = self.world.rank * len(part)
                if start < shape.numel():  # the last shards end in padding
                    yield TensorShard(key, tuple(shape), start, part[: shape.numel() - start])
                if not saving and state:
                    utils.safe_set_local_optimizer_state(parameter, part, state)
                elif not saving:
                    utils.safe_set_local_fp32_param(parameter, part)


def _forget_gathered(tensor: torch.Tensor) -> Any:
    """Autograd keeps views of weights, such as their transposes, which would keep every gathered layer in memory."""
    weight = tensor._base
    if weight is None or not hasattr(weight, "ds_id"):
        return tensor.detach() if tensor.grad_fn else tensor
    return weight, tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset()


def _find_gathered(kept: Any) -> torch.Tensor:
    if isinstance(kept, torch.Tensor):
        return kept
    weight, shape, strides, offset = kept
    return weight.data.as_strided(shape, strides, weight.storage_offset() + offset)
