"""The reference: what was saved, loaded by stock transformers and PEFT, and run a document at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from distrain.data.row import Row
from distrain.models.export import export
from distrain.models.source import locate
from distrain.models.spec import ModelSpec, read_config


@torch.no_grad()
def stock_losses(checkpoint: Path, spec: ModelSpec, rows: Sequence[Row], device: torch.device) -> np.ndarray:
    """The summed cross-entropy of each document in `rows`."""
    model, losses = _stock_model(checkpoint, spec).to(device).eval(), []
    for row in rows:
        cuts = row.starts[1:]
        for ids, labels in zip(np.split(row.input_ids, cuts), np.split(row.labels, cuts), strict=True):
            logits = model(input_ids=torch.tensor(ids, device=device)[None], use_cache=False).logits[0]
            losses.append(F.cross_entropy(logits[:-1], torch.tensor(labels[1:], device=device), reduction="sum").item())
    return np.array(losses)


def _stock_model(checkpoint: Path, spec: ModelSpec) -> Any:
    """An adapter goes through PEFT, unless its base is quantized or is not a stock folder."""
    source, folder = locate(str(checkpoint)), checkpoint.parent / "exported"
    load = spec.model_class.from_pretrained
    base = source.base if source.is_adapter else None
    if (
        base is None
        or base.checkpoint
        or base.base
        or source.notes["quantize"]
        or "quantization_config" in read_config(base)
    ):
        export(source, spec, folder, merge=True, precision="fp32")
        return load(folder, dtype=torch.float32)
    from peft import PeftModel

    export(source, spec, folder, precision="fp32")
    config = spec.architecture_at(base).changed(spec.recipe.config_overrides).config
    model = load(base.folder, dtype=torch.float32, config=config)
    model.resize_token_embeddings(source.notes["vocab_size"], mean_resizing=False)
    return PeftModel.from_pretrained(model, str(folder))
