"""4-bit weights, dequantized in plain PyTorch. bitsandbytes' own AVX-512 kernel misreads matrices as narrow as ours."""

import torch
from transformers.pytorch_utils import Conv1D


def _scaled_codes(indices, state):
    return state.code.float()[indices.long()] * _scales(state).repeat_interleave(state.blocksize)[: len(indices)]


def _scales(state):
    return _scaled_codes(state.absmax, state.state2) + state.offset if state.nested else state.absmax.float()


def unpacked(packed, state):
    """The weight that bitsandbytes' bytes and `QuantState` stand for."""
    pairs = packed.flatten().view(torch.uint8)
    indices = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: state.shape.numel()]
    return _scaled_codes(indices, state).view(state.shape)


def dequantized(weight, kind):
    """An (outputs, inputs) matrix after quantization with bitsandbytes, in blocks of 64 with quantized scales."""
    from bitsandbytes.functional import quantize_4bit

    return unpacked(
        *quantize_4bit(weight.detach().contiguous(), blocksize=64, compress_statistics=True, quant_type=kind)
    )


def with_weights_of(quantized, plain):
    """The model `plain`, given the weights that the same model has when stock transformers loads it in 4 bits."""
    for name, layer in quantized.named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            weight, twin = unpacked(layer.weight.data, state), plain.get_submodule(name)
            twin.weight.data = weight.T.contiguous() if isinstance(twin, Conv1D) else weight
    return plain
