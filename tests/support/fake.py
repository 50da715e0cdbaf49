"""A GPU's path at sizes that no test could hold: tensors that have shapes, dtypes and strides but no values."""

import functools
import math

import torch
from torch._C._distributed_c10d import _create_work_from_future
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from distrain.kernels import registry
from distrain.kernels.base import KernelConfig
from distrain.kernels.linear_cross_entropy import LogitTransform

aten = torch.ops.aten
_MOST_WITH_VALUES = 2**21  # elements


def gpu_kernels(has_experts):
    usual = [registry.PACKING, registry.VARLEN_ATTENTION, registry.GROUPED_QUERY_ATTENTION, registry.WORKING_WEIGHTS]
    experts = [registry.SORTED_EXPERTS, registry.GROUPED_MM] if has_experts else []
    return KernelConfig(dict.fromkeys(usual + experts) | {registry.CHUNKED_HEAD: LogitTransform()})


class ValuelessGpu(TorchDispatchMode):
    """A dispatch mode in which weights, activations and whatever else is large are fake tensors.

    What steers a step keeps its values: the host's small tensors, and on the GPU token ids, positions and counts.
    Routers choose their experts evenly, and all that the host reads from a fake tensor is 1.
    """

    def __init__(self):
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def give_weights(self, lazy_model):
        lazy_model.base = _ValuelessWeights(lazy_model, self.fake_mode)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operations on the local tensors
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):  # most calls only ask for that
            return args[0].fake_device
        if FakeTensor not in types and not _creates_a_fake(func, args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        if func is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is torch.ops.c10d.allreduce_.default:
            return args[0], _finished_work(args[0])
        with self.fake_mode:
            result = func(*args, **(kwargs or {}))
        self.fake_mode.fake_tensor_converter.tensor_memo.clear()  # its weak references would forbid `swap_tensors`
        if func is aten.topk.default:
            return result[0], _even_choices(result[1], args[0].shape[-1])
        if func is aten._to_copy.default and args[0].is_cuda and result.is_cpu and result.numel() <= _MOST_WITH_VALUES:
            return torch.ones(result.shape, dtype=result.dtype)
        return result


def _creates_a_fake(func, args, kwargs):
    """Whether an operation makes a tensor out of nothing that is large, or of floats on the GPU."""
    if not _is_factory(func):
        return False
    like = next((each for each in args if isinstance(each, torch.Tensor)), None)
    device = kwargs.get("device") or getattr(like, "device", torch.device("cpu"))
    dtype = kwargs.get("dtype") or (torch.int64 if func.overloadpacket is aten.arange else getattr(like, "dtype", None))
    size = next((each for each in args if isinstance(each, list)), getattr(like, "shape", ()))
    is_float = dtype is None or dtype.is_floating_point
    return (device.type == "cuda" and is_float) or (device.type != "meta" and math.prod(size) > _MOST_WITH_VALUES)


@functools.cache
def _is_factory(func):
    return func is not aten._to_copy.default and any(each.name == "pin_memory" for each in func._schema.arguments)


def _finished_work(tensors):
    """DDP reads an all-reduce's result from its future, which torch's fake one leaves empty."""
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future).boxed()


def _even_choices(chosen, options):
    return (torch.arange(chosen.numel(), device=chosen.device) % options).view(chosen.shape)


class _ValuelessWeights:
    """A base model whose parameters are fake tensors, and whose buffers are zeros."""

    def __init__(self, lazy_model, fake_mode):
        self.shapes, self.names, self.fake_mode = lazy_model.shapes, set(lazy_model.stock_names), fake_mode
        self.parameters = set(lazy_model.parameter_names)

    def read(self, name, rows=slice(None)):
        if name not in self.parameters:
            return torch.zeros(self.shapes[name])
        shaped = torch.empty(self.shapes[name], device="meta")[rows].clone()
        return FakeTensor(self.fake_mode, shaped, torch.device("cpu"))
