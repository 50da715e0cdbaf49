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
    seen = _seen(len(query), starts, window_size)
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True).transpose(0, 1)


class VarlenOperators:
    """The operators behind `varlen_attn`. As in the flash kernel, backward trusts the output and the log-sum-exp."""

    @staticmethod
    def _varlen_attn(query, key, value, starts, _, __, ___, is_causal, scale, window, enable_gqa=False, softcap=0):
        assert query.dtype in (torch.bfloat16, torch.float16) and (is_causal or window[0] >= 0)
        assert enable_gqa or not attention._GQA_OPTION or query.shape[1] == key.shape[1]
        scores = _scores(query, key, starts, scale, window, softcap)
        output = torch.einsum("hqk,khd->qhd", scores.softmax(2), _repeated(value, query))
        return output.to(query.dtype), scores.logsumexp(2), torch.zeros(2)

    @staticmethod
    def _varlen_attn_backward(gradient, query, key, value, output, logsumexp, starts, *rest):
        *_, scale, window = rest
        assert logsumexp.dtype == torch.float32 and logsumexp.is_contiguous() and output.dtype == query.dtype
        weights, gradient = (_scores(query, key, starts, scale, window) - logsumexp[..., None]).exp(), gradient.float()
        by_weight = torch.einsum("qhd,khd->hqk", gradient, _repeated(value, query))
        by_score = scale * weights * (by_weight - (gradient * output).sum(2).T[..., None])
        by_query = torch.einsum("hqk,khd->qhd", by_score, _repeated(key, query))
        others = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((by_score, query.float()), (weights, gradient)))
        return [t.to(query.dtype) for t in (by_query, *(t.unflatten(1, (key.shape[1], -1)).sum(2) for t in others))]


def _seen(tokens, starts, window_size):
    place = torch.arange(tokens)
    document, behind = torch.bucketize(place, starts, right=True), place[:, None] - place
    return (document[:, None] == document) & (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))


def _repeated(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


@torch.autocast("cpu", enabled=False)
def _scores(query, key, starts, scale, window_size, softcap=0):
    scores = scale * torch.einsum("qhd,khd->hqk", query.float(), _repeated(key, query))
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return scores.masked_fill(~_seen(len(query), starts, window_size), -torch.inf)


def act_as_an_h100(monkeypatch):
    """`grouped_mm` runs on a CPU as it is, and the CPU's dense flash kernel takes the place of cuDNN's."""
    monkeypatch.setattr(KernelTrial, "gpu_generation", 9)
    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "VARLEN_OPERATORS", VarlenOperators)
    monkeypatch.setattr(attention, "DENSE_BACKEND", SDPBackend.FLASH_ATTENTION)
    monkeypatch.setattr(allocator, "_PROBE_BYTES", 1)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
