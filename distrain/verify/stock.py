"""The reference: what was saved, loaded by stock transformers and PEFT, and run a document at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from distrain.export import export
from distrain.models.config import Architecture
from distrain.models.origin import locate
from distrain.row import Row


@torch.no_grad()
def stock_loss(checkpoint: Path, architecture: Architecture, rows: Sequence[Row], device: torch.device) -> float:
    """The mean loss of `rows`. An adapter goes through PEFT, unless its base is quantized or is not a stock folder."""
    origin, folder = locate(str(checkpoint)), checkpoint.parent / "exported"
    base = origin.base()
    stays_apart = bool(
        origin.is_adapter and base and not base.checkpoint and not base.base() and not origin.notes["quantize"]
    )
    export(origin, architecture, folder, merge=not stays_apart, precision="fp32")
    loader = architecture.model_class.from_pretrained  # type: ignore[attr-defined]
    if stays_apart and base:
        from peft import PeftModel

        model = loader(
            base.folder,
            revision=base.revision,
            dtype=torch.float32,
            config=architecture.config_at(base, architecture.recipe.config_overrides),
        )
        model.resize_token_embeddings(origin.notes["vocab_size"], mean_resizing=False)
        model = PeftModel.from_pretrained(model, str(folder))
    else:
        model = loader(folder, dtype=torch.float32)
    model = model.to(device).eval()
    total = 0.0
    for row in rows:
        for ids, labels in zip(
            np.split(row.input_ids, row.starts[1:]), np.split(row.labels, row.starts[1:]), strict=True
        ):
            logits = model(input_ids=torch.tensor(ids, device=device)[None], use_cache=False).logits[0]
            total += F.cross_entropy(logits[:-1], torch.tensor(labels[1:], device=device), reduction="sum").item()
    return total / sum(row.learned for row in rows)
