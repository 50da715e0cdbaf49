"""A GPU's path at sizes that no test could hold: tensors that have shapes, dtypes and strides but no values."""

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from distrain.kernels import registry
from distrain.kernels.base import KernelConfig
from distrain.kernels.linear_cross_entropy import LogitTransform


def gpu_kernels(has_experts):
    usual = [registry.PACKING, registry.VARLEN_ATTENTION, registry.GROUPED_QUERY_ATTENTION, registry.WORKING_WEIGHTS]
    experts = [registry.SORTED_EXPERTS, registry.GROUPED_MM] if has_experts else []
    return KernelConfig(dict.fromkeys(usual + experts) | {registry.CHUNKED_HEAD: LogitTransform()})


def on_the_host(function):
    """For code that works on the host's tensors, which have values beside a real GPU too."""

    def with_values(*arguments, **options):
        with unset_fake_temporarily():
            return function(*arguments, **options)

    return with_values


class ValuelessWeights:
    def __init__(self, shapes):
        self.shapes, self.names = shapes, shapes.keys()

    def read(self, name, rows=slice(None)):
        return torch.empty(len(range(self.shapes[name][0])[rows]), *self.shapes[name][1:])


def fill_buffers(lazy_model, device):
    for module in lazy_model.model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=device))
