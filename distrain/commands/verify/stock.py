"""The reference: what was saved, loaded by stock transformers and PEFT, and run a document at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from distrain.data.row import IGNORE_INDEX, Row
from distrain.models.source import locate
from distrain.models.spec import ModelSpec, read_config
from distrain.results.export import export


@torch.no_grad()
def stock_losses(checkpoint: Path, spec: ModelSpec, rows: Sequence[Row], device: torch.device) -> list[np.ndarray]:
    """For each document in `rows`, the cross-entropy of each learned token."""
    model, losses = _stock_model(checkpoint, spec).to(device).eval(), []
    for row in rows:
        cuts = row.starts[1:]
        for ids, labels in zip(np.split(row.input_ids, cuts), np.split(row.labels, cuts), strict=True):
            logits = model(input_ids=torch.tensor(ids, device=device)[None], use_cache=False).logits[0]
            each = F.cross_entropy(logits[:-1], torch.tensor(labels[1:], device=device), reduction="none")
            losses.append(each.double().cpu().numpy()[labels[1:] != IGNORE_INDEX])
    return losses


def _stock_model(checkpoint: Path, spec: ModelSpec) -> Any:
    """The export, loaded in the usual way. An adapter on a quantized folder is merged, so that it runs in fp32."""
    source, folder = locate(str(checkpoint)), checkpoint.parent / "exported"
    load = spec.model_class.from_pretrained
    base = source.base if source.is_adapter else None
    export(source, spec, folder, merge=bool(base and "quantization_config" in read_config(base)), precision="fp32")
    if not (folder / "adapter_config.json").is_file():
        return load(folder, dtype=torch.float32)
    from peft import PeftConfig, PeftModel

    settings = PeftConfig.from_pretrained(str(folder))
    model = load(settings.base_model_name_or_path, revision=settings.revision, dtype=torch.float32)
    model.resize_token_embeddings(source.notes["vocab_size"], mean_resizing=False)
    return PeftModel.from_pretrained(model, str(folder))
