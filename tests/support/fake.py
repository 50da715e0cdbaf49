"""The GPU's path without a GPU: tensors that have shapes, dtypes and strides but no values."""

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from distrain.kernels import attention
from distrain.kernels.base import KernelConfig
from distrain.kernels.experts import GROUPED
from distrain.kernels.linear_cross_entropy import LogitTransform


def gpu_paths(has_experts):
    return KernelConfig(
        flat=True, attention_kernel=True, experts=GROUPED if has_experts else None, head=LogitTransform()
    )


def on_the_host(function):
    """For code that works on the host's tensors, which have values beside a real GPU too."""

    def with_values(*arguments):
        with unset_fake_temporarily():
            return function(*arguments)

    return with_values


window_on_the_host = on_the_host(attention._window_of)


class ValuelessWeights:
    def __init__(self, shapes):
        self.shapes, self.names = shapes, shapes.keys()

    def read(self, name):
        return torch.empty(self.shapes[name])


def make_buffers_fake(model):
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
