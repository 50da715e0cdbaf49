"""The names under which a model's files hold its MTP layers.

DeepSeek-V3 and GLM store them as the decoder layers after the last, each with a copy of the embedding and the head.
Qwen stores them under `mtp.`, with names of its own for the first layer's norms and projection.
"""

import re
from typing import Any

from distrain.modules.mtp import MTP, is_mtp, mtp_layers

_AFTER_THE_LAST = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.(.+)")
_UNDER_MTP = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d+)\.)?(.+)")
_QWEN_PARTS = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}
_LIVE_PARTS = {stored: live for live, stored in _QWEN_PARTS.items()} | {live: live for live in _QWEN_PARTS}
_LIVE_PARTS |= {"shared_head.norm": "post_norm"}
_BLOCK = "mtp_block."


class MtpNames:
    """Maps between the stored and the live names of one model's MTP layers. It must have no adapters yet."""

    def __init__(self, model: Any) -> None:
        paths = {module: name for name, module in model.named_modules()}
        layers = model.get_decoder().layers
        self._layers, self._first, self._depth = paths[layers], len(layers), len(mtp_layers(model))
        self._copied = {
            "embed_tokens.weight": f"{paths[model.get_input_embeddings()]}.weight",
            "shared_head.head.weight": f"{paths[model.get_output_embeddings()]}.weight",
        }
        # transformers looks for MTP layers among the tensors that the class ignores.
        self._ignored = list(model._keys_to_ignore_on_load_unexpected or ())
        self._root = next((root for root in ("mtp", "model.mtp") if self._is_found(f"{root}.fc.weight")), None)

    def live(self, key: str) -> str | None:
        """For a stored tensor of an MTP layer, its name before any of transformers' conversions. Else None."""
        if found := _AFTER_THE_LAST.fullmatch(key):
            index = int(found[1]) - self._first
        elif found := _UNDER_MTP.fullmatch(key):
            index = int(found[1] or 0)
        if not found or index not in range(self._depth):
            return None
        part, _, leaf = found[2].rpartition(".")
        within = f"{_LIVE_PARTS[part]}.{leaf}" if part in _LIVE_PARTS else _BLOCK + found[2]
        return self._copied.get(found[2], f"{MTP}.{index}.{within}")

    def stored(self, name: str) -> str:
        """For a tensor that the base does not have. A name outside the MTP layers stays as it is."""
        if not is_mtp(name):
            return name
        _, index, within = name.split(".", 2)
        part, _, leaf = within.partition(".")
        if self._root and part in _QWEN_PARTS and index == "0":
            return f"{self._root}.{_QWEN_PARTS[part]}.{leaf}"
        if self._root:
            return f"{self._root}.layers.{index}.{within.removeprefix(_BLOCK)}"
        within = f"shared_head.norm.{leaf}" if part == "post_norm" else within.removeprefix(_BLOCK)
        return f"{self._layers}.{self._first + int(index)}.{within}"

    def copies(self, index: int) -> dict[str, str]:
        """The copies of the embedding and the head that a new layer is stored with, and their live names."""
        copied = {} if self._root else self._copied
        return {f"{self._layers}.{self._first + index}.{within}": name for within, name in copied.items()}

    def code_to_find_them(self) -> str | None:
        """The line that `generate(use_mtp=True)` needs where the class knows of no MTP layers at this depth."""
        if all(self._is_found(self.stored(f"{MTP}.{index}.enorm.weight")) for index in range(self._depth)):
            return None
        numbers = "|".join(str(self._first + index) for index in range(self._depth))
        return rf'model._keys_to_ignore_on_load_unexpected = [r"layers\.({numbers})\."]'

    def _is_found(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self._ignored)
