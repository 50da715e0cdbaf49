"""Stand-ins for what only a GPU has, so that a whole run on a CPU selects, checks and uses the GPU's kernels."""

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend

from distrain.kernels import allocator, attention
from distrain.kernels.trial import KernelTrial


def varlen_attn(query, key, value, starts, key_starts, longest, longest_key, *, scale, window_size, enable_gqa=False):
    """Asserts the limits of the flash kernel, and computes what it documents."""
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.bfloat16, torch.float16)
    assert query.shape[2] == key.shape[2] == value.shape[2] <= 256 and query.shape[2] % 8 == 0
    assert all(tensor.ndim == 3 and tensor.stride(2) == 1 for tensor in (query, key, value))
    assert starts.dtype == torch.int32 and starts is key_starts and starts[-1] == len(query)
    assert starts.diff().max() <= longest == longest_key and window_size[1] == 0
    assert enable_gqa or not attention._GQA_OPTION or query.shape[1] == key.shape[1]
    place = torch.arange(len(query))
    document, behind = torch.bucketize(place, starts, right=True), place[:, None] - place
    seen = (document[:, None] == document) & (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True).transpose(0, 1)


def act_as_an_h100(monkeypatch):
    """`grouped_mm` runs on a CPU as it is, and the CPU's dense flash kernel takes the place of cuDNN's."""
    monkeypatch.setattr(KernelTrial, "gpu_generation", 9)
    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "DENSE_BACKEND", SDPBackend.FLASH_ATTENTION)
    monkeypatch.setattr(allocator, "_PROBE_BYTES", 1)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
